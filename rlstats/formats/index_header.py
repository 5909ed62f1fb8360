"""Released pickles name this module."""

from rlstats.index.header import Changes, Header
from rlstats.index.header import DatasetEntry as Part
from rlstats.index.header import FileEntry as Source

__all__ = ["Changes", "Header", "Part", "Source"]
