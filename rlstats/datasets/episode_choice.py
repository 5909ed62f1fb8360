"""Choose episodes by number, name, split or saved list. A choice never comes to mean other episodes."""

from __future__ import annotations

import contextlib
import csv
import functools
import re
import zlib
from collections.abc import Iterable, Sized

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, counted, log, some, suggest
from rlstats.files.places import read_document
from rlstats.selectors import Numbers, OutOfRange, as_text, format_ranges, parse_ranges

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


_RANGE = re.compile(r"[-+0-9:.\s]*( of [0-9]+)?")
_MARKED = re.compile(r"([0-9]{1,18})~([0-9a-f]{8})(\+?)")


def select_episodes(
    dataset: Dataset, episodes: Numbers = None, split: str | None = None, exclude: Numbers = None
) -> Ints | None:
    """Return the ascending positions of the chosen episodes, or None for all."""
    if episodes is None and split is None and exclude is None:
        return None
    dataset.require_episodes("choosing episodes")
    chosen = np.ones(len(dataset.episodes), bool) if split is None else _in_split(dataset, split)
    if episodes is not None:
        chosen &= _listed(dataset, episodes_text(episodes, "--episodes") or "", "--episodes")
    if exclude is not None and (text := episodes_text(exclude, "--exclude-episodes")):
        chosen &= ~_listed(dataset, text, "--exclude-episodes")
    if not chosen.any():
        raise RlstatsError(f"no episodes of {dataset.name} are selected. Widen --episodes or --split.")
    return np.flatnonzero(chosen)


def _listed(dataset: Dataset, text: str, option: str) -> Flags:
    way, _, rest = text.partition("=") if text.startswith(("numbers=", "positions=")) else ("", "", text)
    words = [word.strip() for word in rest.lstrip(",").split(",")]
    ranges = [word for word in words if _RANGE.fullmatch(word)]
    chosen = np.zeros(len(dataset.episodes), bool)
    if ranges:
        chosen = _in_ranges(dataset, ",".join(ranges), way, option, isinstance(text, SavedList))
    marks, names = Marks(dataset), functools.cache(lambda: _by_name(dataset))
    for word in (word for word in words if not _RANGE.fullmatch(word)):
        if marked := _MARKED.fullmatch(word):
            chosen[marks.find(int(marked[1]), marked[2], bool(marked[3]))] = True
        else:
            chosen[_named(dataset, names(), word, option)] = True
    return chosen


def _in_ranges(dataset: Dataset, text: str, way: str, option: str, is_saved: bool) -> Flags:
    """Mark the episodes in ranges. Where numbers and positions differ, the user must say which are meant."""
    table = dataset.episodes
    numbers = (
        table.numbers_in_names if table.numbers_in_names is not None and (is_saved or way) else table.numbers
    )
    positions = np.arange(len(table))
    try:
        if way == "positions" or " of " in text:
            return _among(positions, text, option)
        chosen = _among(numbers, text, option)
    except OutOfRange as error:
        has = f"numbered from 0, so there is no episode {error.args[0]}. Choose within 0:{len(table)}"
        if numbers[-1] >= len(table) and way != "positions":
            has = (
                f"but no episode {error.args[0]}. Choose among {format_ranges(numbers)[:200]}, or write "
                f"positions={text[:200]} to count from 0"
            )
        raise RlstatsError(f"{dataset.name} has {counted(len(table), 'episode')}, {has}.") from None
    with contextlib.suppress(OutOfRange):
        if not way and not np.array_equal(chosen, _among(positions, text, option)):
            raise RlstatsError(
                f"{dataset.name} numbers its episodes {format_ranges(numbers)[:200]}, so {option} "
                f"{text[:200]} is ambiguous. Write numbers={text[:200]} for those numbers, or "
                f"positions={text[:200]} to count from 0. In a file, put that word on the first line."
            )
    return chosen


def _among(numbers: Ints, text: str, option: str) -> Flags:
    """Mark the numbers that lie in ranges. A range that holds none of them raises `OutOfRange`."""
    chosen = np.zeros(len(numbers), bool)
    for span in parse_ranges(text, int(numbers[-1]) + 1, option):
        first, stop = numbers.searchsorted([span.start, span.stop])
        if span and first == stop:
            raise OutOfRange(span.start)
        chosen[first:stop] = True
    return chosen


def _by_name(dataset: Dataset) -> dict[str, list[int]]:
    """Return the episodes that each name could mean: any end of the path to a file or to a group in it."""
    found: dict[str, list[int]] = {}
    for episode, part in enumerate(dataset.episodes.part.tolist()):
        file, group = str(dataset.sources[dataset.part_sources[part]].location), dataset.part_names[part]
        paths = {file, re.sub(r"\.\w+$", "", file), f"{file}/{group}".rstrip("/")}
        ends = {path[at.end() :] for path in paths for at in re.finditer("^|/", path)}
        for name in ends:
            found.setdefault(name, []).append(episode)
    return found


def _named(dataset: Dataset, by_name: dict[str, list[int]], word: str, option: str) -> list[int]:
    episodes = by_name.get(word.removeprefix("./").rstrip("/"))
    if not episodes:
        names = filter(None, map(dataset.episode_name, range(min(len(dataset.episodes), 10_000))))
        raise RlstatsError(
            f"{option} takes numbers, ranges such as 0:100,120, and the names of files or groups, but "
            f"{dataset.name} has no episode {word!r}. {suggest(word, dict.fromkeys(names))}"
        )
    if len(np.unique(dataset.part_sources[dataset.episodes.part[episodes]])) > 1:
        whole = some(dict.fromkeys(map(dataset.episode_name, episodes)), 4)
        raise RlstatsError(f"{option}: {word} could be {whole}. Write the whole name.")
    return episodes


class Marks:
    """Checksums of episodes' values, by which a list knows them after others are deleted or renumbered."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        fields = [f for f in dataset.fields.values() if f.per_step and f.kind == "numeric" and not f.problem]
        # A normalized copy mostly keeps its actions, and so its marks.
        self._fields = sorted(fields, key=lambda f: (f.role != "action", f.role != "observation"))[:1]
        self.of = functools.cache(self._of)

    @functools.cached_property
    def _streams(self) -> list[Stream]:
        return [Stream(self._dataset, field) for field in self._fields]

    def _of(self, episode: int) -> str:
        checksum = int(self._dataset.episodes.length[episode])
        for stream in self._streams:
            start, stop = stream.bounds[stream.episodes.searchsorted([episode, episode + 1])].tolist()
            with (
                contextlib.suppress(RlstatsError),
                np.errstate(over="ignore"),
            ):  # It may be listed as damaged.
                checksum = zlib.crc32(stream.read(start, stop).astype("<f4").tobytes(), checksum)
        return f"{checksum:08x}"

    def find(self, number: int, mark: str, is_a_copy: bool) -> list[int]:
        """Return the position of the episode that had this number and mark, or nothing if it was deleted."""
        numbers = self._dataset.episodes.numbers
        own: list[int] = np.flatnonzero(numbers == number).tolist()
        if own and self.of(own[0]) == mark:
            return own
        alike = [episode for episode in range(len(numbers)) if self.of(episode) == mark][is_a_copy:]
        if len(alike) == 1:
            return alike
        if not own and not alike:
            log.info("episode %d of the list is no longer in %s", number, self._dataset.name)
            return []
        raise RlstatsError(
            f"episode {number} of {self._dataset.name} is not the one that the list was made for, which has "
            "been changed or deleted since. Delete its line, or make the list again with `rlstats check`."
        )


def hold_out(chosen: Ints, share: float, seed: int, split: str) -> Ints:
    """Divide whole episodes at random, and return those of the split `train` or `val`."""
    if split not in ("train", "val"):
        raise RlstatsError(f"hold_out makes the splits train and val, not {split!r}. Name one of those.")
    if len(chosen) < 2:
        raise RlstatsError("hold_out needs two episodes or more to divide. Widen the selection.")
    held = int(np.clip(round(share * len(chosen)), 1, len(chosen) - 1))
    shuffled = np.random.default_rng(seed).permutation(chosen)
    return np.sort(shuffled[:held] if split == "val" else shuffled[held:])


def as_positions(chosen: Iterable[int], count: int) -> str:
    """Return a choice as text that is refused by a dataset with another number of episodes."""
    return f"{format_ranges(chosen)} of {count}"


def _in_numbered_split(dataset: Dataset, split: str, numbered_by: Field) -> Flags:
    stream, chosen = Stream(dataset, numbered_by), np.zeros(len(dataset.episodes), bool)
    numbers, sources = stream.take(stream.bounds[:-1]).ravel(), dataset.part_sources[dataset.episodes.part]
    for source in range(len(dataset.sources)):
        for span in dataset.layout.split(dataset.store(source), split):
            first, stop = map(int, span.split(":"))
            chosen |= (sources == source) & (numbers >= first) & (numbers < stop)
    return chosen


def _in_split(dataset: Dataset, split: str) -> Flags:
    if dataset.layout.numbered_by:
        return _in_numbered_split(dataset, split, dataset.field(dataset.layout.numbered_by))
    numbers = {
        (source, name.rpartition("/")[2]): part
        for part, (source, name) in enumerate(
            zip(dataset.part_sources.tolist(), dataset.part_names, strict=True)
        )
    }
    chosen = np.zeros(len(dataset.part_names), bool)
    for source in range(len(dataset.sources)):
        store = dataset.store(source)
        names = dataset.layout.split(store, split)
        if unknown := [name for name in names if (source, name) not in numbers]:
            raise RlstatsError(
                f"{store.location}: the split {split} lists {some(unknown)}, which the file lacks. Repair "
                f"the mask."
            )
        chosen[[numbers[source, name] for name in names]] = True
    return chosen[dataset.episodes.part]
