"""The instructions that the task numbers of a LeRobot dataset stand for."""

from __future__ import annotations

import io

from rlstats.errors import io_errors
from rlstats.files.documents import interpreting, read_json_lines
from rlstats.files.location import Location
from rlstats.stats.naming import Tasks

TASK_FIELD = "task_index"


def read_tasks(root: Location) -> Tasks:
    """Return the text of each task by its number. It is empty if the dataset lists none."""
    table, lines = root.child("meta/tasks.parquet"), root.child("meta/tasks.jsonl")
    with io_errors(f"read the tasks of {root}"):
        if root.is_folder() and table.stat():
            return _from_table(table)
        if root.is_folder() and lines.stat():
            with interpreting(lines):
                return {str(int(row[TASK_FIELD])): str(row["task"]) for row in read_json_lines(lines)}
    return {}


def _from_table(path: Location) -> Tasks:
    import pyarrow.parquet as pq

    with interpreting(path):
        columns = pq.ParquetFile(io.BytesIO(path.read_bytes())).read().to_pydict()
        # The text is the index of a pandas table, which older datasets leave unnamed.
        texts = columns["task" if "task" in columns else "__index_level_0__"]
        return {str(int(number)): str(text) for number, text in zip(columns[TASK_FIELD], texts, strict=True)}
