"""The built-in datasets and their registration."""
