"""`once serve`: an HTTP API over one Detector, and the labeling page that uses it."""
