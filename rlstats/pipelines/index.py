"""Released pickles name this module."""

from rlstats.index.priority_index import PriorityIndex, _reopen

__all__ = ["PriorityIndex", "_reopen"]
