"""Layouts, fields, episodes and the plan of blocks."""
