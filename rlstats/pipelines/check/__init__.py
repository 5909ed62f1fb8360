"""`rlstats.check`: everything about a dataset that will go wrong in training, in one list."""

from rlstats.pipelines.check.run import check

__all__ = ["check"]
