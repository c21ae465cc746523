"""Training the guided head on cached features."""
