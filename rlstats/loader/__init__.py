"""Batches of scattered rows."""
