"""Training, and loading what it produced."""
