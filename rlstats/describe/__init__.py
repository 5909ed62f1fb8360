"""Decide what a dataset means. Only this package looks at names or values to do that."""
