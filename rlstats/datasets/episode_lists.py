"""Files that list episodes, as people type them and as `check`, pandas and NumPy write them."""

from __future__ import annotations

import csv
import re
from collections.abc import Sized

from rlstats.errors import RlstatsError
from rlstats.files.documents import read_document
from rlstats.selectors import Numbers, as_text

_RANGES = re.compile(r"(?:numbers=|positions=)?[-+0-9:.eE\s]*")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_HEADING = re.compile(
    r"(bad[_ ]?)?(episodes?|demos?|ep)([_ ]?(index|idx|ids?|numbers?|names?))?", re.IGNORECASE
)
_MARK = re.compile(r"\[([0-9a-f]{8}\+?)\]\s*$")


def episodes_text(choice: Numbers, option: str) -> str | None:
    """Return a choice of episodes as it is recorded: `@FILE` gives way to what the file lists."""
    if option == "--exclude-episodes" and isinstance(choice, Sized) and not len(choice):
        return ""
    text = as_text(choice, option)
    if not (text and text.startswith("@")):
        return text
    try:
        words = listed_in(read_document(text[1:]).decode("utf-8-sig"), text[1:])
    except UnicodeDecodeError:
        raise RlstatsError(f"{text[1:]} is not UTF-8 text. Save the list of episodes as that.") from None
    return SavedList(",".join(words))


class SavedList(str):
    """Ranges and names that came from a file, which may be older than the dataset as it is now."""


def listed_in(content: str, file: str) -> list[str]:
    """Return the numbers, ranges and names in a file. A number keeps the mark that its comment ends with."""
    rows = []
    for line in content.splitlines():
        text, _, comment = line.partition("#")
        cells = _cells(text)
        if len(cells) == 1 and cells[0].isdecimal() and (mark := _MARK.search(comment)):
            cells = [f"{cells[0]}~{mark[1]}"]
        rows += [cells] if any(cells) else []
    if rows and not content.lstrip().startswith("["):
        rows = _column_of_episodes(rows, file)
    return [_whole(cell, file) for row in rows for cell in row if cell]


def _cells(text: str) -> list[str]:
    bare = re.sub(r"\s*:\s*", ":", text).strip(" ").removeprefix("[").removesuffix("]")
    cells = [
        cell.strip() for cell in next(csv.reader([re.sub("[;\t]", ",", bare)], skipinitialspace=True), [])
    ]
    cells = [word for cell in cells for word in (cell.split() or [""] if _RANGES.fullmatch(cell) else [cell])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _column_of_episodes(rows: list[list[str]], file: str) -> list[list[str]]:
    """Return the rows of a list, or of a table only its column of episodes, without an index or scores."""
    head, *body = rows
    named = [column for column, cell in enumerate(head) if _HEADING.fullmatch(cell)]
    if len(named) == 1:
        return [row[named[0] : named[0] + 1] for row in body]
    # pandas writes a Series without a name under the heading 0, beside its own count of the rows.
    if head == ["", "0"] and [row[0] for row in body] == [str(number) for number in range(len(body))]:
        return [row[1:] for row in body]
    is_table = body and len(head) > 1 and all(len(row) == len(head) for row in body)
    if is_table and any(_NUMBER.fullmatch(cell) for cell in body[0]) and ":" not in str(rows):
        raise RlstatsError(
            f"{file} has {len(head)} values on each line, so it may be a table, or all of them may be "
            "episodes. Give the column of episodes the heading `episode`, or list one episode a line."
        )
    return rows


def _whole(cell: str, file: str) -> str:
    """Return a whole number in plain digits, since `np.savetxt` writes 14 as 1.400000000000000000e+01."""
    if not _NUMBER.fullmatch(cell) or cell.lstrip("+-").isdecimal():
        return cell
    if not float(cell).is_integer():
        raise RlstatsError(f"{file} lists {cell}, which is no episode's number. List whole numbers or names.")
    return str(int(float(cell)))
