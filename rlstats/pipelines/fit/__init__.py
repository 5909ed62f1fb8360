"""`rlstats.fit`."""
