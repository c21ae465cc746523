"""Running a model: enrolling classes and detecting them. Every function takes its classes as an argument."""
