"""What a model sees in place of what is stored: windows, deltas, returns and transforms."""
