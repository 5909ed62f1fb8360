"""The statistics file, its shards, and its picture."""
