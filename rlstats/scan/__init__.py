"""The work of `fit` and `merge`: plan sums over the blocks of a dataset, run them, and combine results."""
