"""Bytes and where they lie: reading, locking and publishing them. Nothing here knows what an array is."""
