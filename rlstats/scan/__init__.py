"""Folds over numbered blocks of a dataset."""
