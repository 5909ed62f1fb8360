"""Released pickles name this module."""

from rlstats.index.origin import IndexedDataset as Origin
from rlstats.index.reader import RowReader

__all__ = ["Origin", "RowReader"]
