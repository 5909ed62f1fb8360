"""The sizes of blocks, and the sizes from which a faster path is taken.

None of them changes a result beyond rounding. They are in one record so that tests can shrink them, and
small data then takes the paths of large data.
"""

from dataclasses import dataclass


@dataclass
class Tuning:
    least_block_bytes: int = 4 << 20
    """Of a scan's blocks. They shape the merge tree, so changing this changes the last bits of results."""
    gathered_below_bytes: int = 128 << 10
    """Smaller pieces of a block are gathered and reduced together."""
    listed_parts: int = 1000
    """A store with more parts is listed by several workers."""
    marked_steps: int = 1 << 22
    """The ends of a part with more steps are found by several workers."""
    listed_batches: int = 256
    """Between two reports of progress in listing."""
    evidence_block_bytes: int = 8 << 20
    evidence_cached_from_bytes: int = 16 << 20
    """Less is read again sooner than it is looked up."""
    transform_block_bytes: int = 4 << 20
    ewma_block_values: int = 1 << 19
    chunk_block_bytes: int = 128 << 20
    """Of the action chunks in a block."""
    chunk_source_bytes: int = 4 << 20
    """Of the stored actions that those are made from."""
    chunk_table_bytes: int = 2 << 20
    quantile_held_values: int = 1 << 19
    """Up to here, holding and sorting a column is quicker than a second pass over it."""
    quantile_search_bytes: int = 250_000
    checksum_up_to_bytes: int = 1 << 30
    """Shards are there to share the reading, so none reads more than this for the sake of a checksum."""
    episode_window_bytes: int = 4 << 20
    kernel_from_bytes: int = 8 << 20
    """For a smaller field NumPy is done before a kernel is loaded. Both give the same bits."""
    kernel_from_objects: int = 1500
    """Up to here the parser of HDF5 headers is interpreted, which is done before a kernel is loaded."""
    returns_stride: int = 1 << 17
    """Within a long episode a return is remembered at every so many rows, to save reading far ahead."""
    least_write_bytes: int = 4 << 20
    """A smaller store is written in one go."""
    copy_block_bytes: int = 16 << 20
    """Of one field's rows that `copy` reads and writes together."""
    converted_rows: int = 128
    parquet_batch_bytes: int = 1 << 20
    batches_ahead_bytes: int = 512 << 10
    """Small batches are made this much at a time."""
    read_ahead_from_bytes: int = 1 << 30
    """Smaller tables soon lie in memory, and need no requests ahead."""
    table_block_slots: int = 1 << 17
    prenormalized_up_to_bytes: int = 1 << 30
    """Dividing takes longer than all the rest of a batch, but a larger field waits for the disk anyway."""


TUNING = Tuning()
