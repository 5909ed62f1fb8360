"""Statistics that keep learning during training, and can start from a statistics file."""
