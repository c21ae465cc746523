"""The labeling tool without its HTTP layer: annotations, the classes derived from them, search, export and import."""
