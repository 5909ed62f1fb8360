"""Lists of episodes and of their steps, as users write them. A list never comes to mean other episodes."""

from __future__ import annotations

import contextlib
import csv
import functools
import operator
import os
import re
import zlib
from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from rlstats.aliases import Flags, Ints
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.stream import Stream
from rlstats.errors import RlstatsError, UsageError, counted, log, some, suggest
from rlstats.files.places import read_document
from rlstats.selectors import Numbers, OutOfRange, as_text, format_ranges, parse_ranges

_RANGES = re.compile(r"(?:numbers=|positions=)?[-+0-9:.eE\s]*")
_NUMBER = re.compile(r"[-+]?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?")
_HEADING = re.compile(
    r"(bad[_ ]?)?(episodes?|demos?|ep)([_ ]?(index|idx|ids?|numbers?|names?))?", re.IGNORECASE
)
_STEP_HEADINGS = [
    re.compile(f"(keep[_ ]?)?({words})([_ ]?(step|frame|index|idx))?", re.IGNORECASE)
    for words in ("start|first|begin", "stop|end", "steps|range|frames")
]
# A # begins no comment within quotes, in a name that a range follows, or in a spreadsheet's #N/A.
_BEFORE_COMMENT = re.compile(
    r'^(?:"[^"]*"|[^#]|(?<=[^\s,;])#(?=\S*\s+-?[0-9]*:)|(?<=[,;\t])#(?=[A-Z]{3}|N/A))*'
)
_EPISODE_AND_STEPS = re.compile(r'\s*"?([^"]*?[^"\s,;])"?[\s,;]+"?(-?[0-9]* *: *-?[0-9]*)"?[\s,;]*')
_MARK = re.compile(r"\[([0-9a-f]{8}\+?)\]\s*$")


def episodes_text(choice: Numbers, option: str) -> str | None:
    """Return a choice of episodes as it is recorded: `@FILE` gives way to what the file lists."""
    if option == "--exclude-episodes" and isinstance(choice, Sized) and not len(choice):
        return ""
    if isinstance(choice, list | tuple) and any(isinstance(one, str) for one in choice):
        choice = ",".join(as_text(one, option) or "" for one in choice)  # Names may stand beside numbers.
    text = as_text(choice, option, sorts=True)
    if not (text and text.startswith("@")):
        return text
    return SavedList(",".join(listed_in(_text_of(text[1:]), text[1:])))


def _text_of(file: str) -> str:
    try:
        return read_document(file).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RlstatsError(f"{file} is not UTF-8 text. Save the list of episodes as that.") from None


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


def steps_by_episode(given: Any) -> dict[str, str]:
    """Return `--keep-steps` as it is recorded: from each episode's number or name to START:STOP."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not re.fullmatch(r"[-\d:\s]*", given)):
        file = os.fspath(given).removeprefix("@")
        return _steps_in(_text_of(file), file)
    try:
        return {as_text(episode, "--keep-steps") or "": _span(own) for episode, own in (given or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise UsageError(
            "--keep-steps takes @FILE, a file with a line such as `demo_3 20:350` for each episode to cut, "
            f"or in Python a dict such as {{3: (20, 350)}}. It does not take {str(given)[:60]}."
        ) from None


def _span(steps: Any) -> str:
    if isinstance(steps, slice | range) and steps.step in (None, 1):
        steps = steps.start, steps.stop
    if isinstance(steps, str):
        steps = [int(end) if end.strip() else None for end in steps.split(":")]
    start, stop = ("" if end is None else operator.index(end) for end in steps)
    return f"{start}:{stop}"


def _steps_in(content: str, file: str) -> dict[str, str]:
    """Read lines such as `demo_3 20:350`, or a table with the columns episode, start and stop."""
    found: dict[str, str] = {}
    way, columns = "", None
    for number, line in enumerate(content.splitlines(), 1):
        text = _BEFORE_COMMENT.findall(line)[0]
        pair = _EPISODE_AND_STEPS.fullmatch(text)
        cells = [pair[1], *pair[2].split(":")] if pair and not columns else _cells(text)
        cells = cells[0].split() if len(cells) == 1 else cells
        if not any(cells):
            continue
        if not found and cells[0] in ("numbers=", "positions="):
            way = cells[0]
        elif not (found or columns) and any(map(_HEADING.fullmatch, cells)):
            columns = _columns_of_steps(cells, file)
        else:
            own = [[*cells, *[""] * max(columns)][column] for column in columns] if columns else cells
            own = [own[0], *own[1].split(":")] if len(own) == 2 and ":" in own[1] else own
            episode, *ends = (_whole(cell.strip(), file) for cell in own)
            ends += [""] * (len(ends) == 1 and bool(re.search("[,;\t]\\s*$", text)))
            is_one = episode and not re.fullmatch(r"[-0-9:]+\s[-0-9:\s]*", episode)
            if not (is_one and len(ends) == 2 and all(re.fullmatch("(-?[0-9]+)?", end) for end in ends)):
                raise RlstatsError(
                    f"line {number} of {file} is {line.strip()[:80]!r}. Write an episode and the steps to "
                    "keep, as in `demo_3 20:350`, or a table with the heading episode,start,stop."
                )
            mark = _MARK.search(line[len(text) :]) if episode.isdecimal() else None
            episode = f"{episode}~{mark[1]}" if mark else way + episode
            if found.setdefault(SavedList(episode), ":".join(ends)) != ":".join(ends):
                raise RlstatsError(
                    f"{file} gives {own[0]} two ranges of steps. Keep one line for each episode."
                )
    return found


def _columns_of_steps(heading: list[str], file: str) -> list[int]:
    """Return which columns of a table hold the episode, and its start and stop or its range."""
    episode, start, stop, both = (
        [column for column, cell in enumerate(heading) if pattern.fullmatch(cell)][:1]
        for pattern in (_HEADING, *_STEP_HEADINGS)
    )
    if not (both or (start and stop)):
        raise RlstatsError(
            f"{file} has the heading {','.join(heading)[:80]}. Call the columns episode, start and stop, "
            "where stop is the step after the last that is kept."
        )
    return episode + (start + stop if start and stop else both)


_RANGE = re.compile(r"[-+0-9:.\s]*( of [0-9]+)?")
_MARKED = re.compile(r"([0-9]{1,18})~([0-9a-f]{8})(\+?)")


class EpisodeFinder:
    """Finds the episodes that numbers, ranges and names mean."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._marks = dataset, Marks(dataset)
        self._names = functools.cache(lambda: episodes_by_name(dataset))

    def listed(self, text: str, option: str) -> Flags:
        """Mark the episodes in a list, as `episodes_text` gives it."""
        dataset = self._dataset
        way, _, rest = text.partition("=") if text.startswith(("numbers=", "positions=")) else ("", "", text)
        words = [word.strip() for word in rest.lstrip(",").split(",")]
        words = [rest] if "," in rest and re.search("[A-Za-z]", rest) and rest in self._names() else words
        ranges = [word for word in words if _RANGE.fullmatch(word)]
        chosen = np.zeros(len(dataset.episodes), bool)
        if ranges:
            chosen = _in_ranges(dataset, ",".join(ranges), way, option, isinstance(text, SavedList))
        for word in (word for word in words if not _RANGE.fullmatch(word)):
            if marked := _MARKED.fullmatch(word):
                chosen[self._marks.find(int(marked[1]), marked[2], bool(marked[3]))] = True
            else:
                chosen[_named(dataset, self._names(), word, option)] = True
        return chosen

    def steps(self, kept: Mapping[str, str]) -> tuple[Ints, Ints]:
        """Return each episode's first kept step and the one after its last, by `steps_by_episode`."""
        dataset, lengths = self._dataset, self._dataset.episodes.length
        first, stop, named = np.zeros_like(lengths), lengths.copy(), dict[int, range]()
        for word, text in kept.items():
            for episode in np.flatnonzero(self.listed(word, "--keep-steps")).tolist():
                span, steps = range(0), int(lengths[episode])
                with contextlib.suppress(OutOfRange, UsageError):
                    (span,) = parse_ranges(text, steps)
                if not span:
                    raise RlstatsError(
                        f"--keep-steps gives the steps {text} for {dataset.describe_episode(episode)} of "
                        f"{dataset.name}, which has {counted(steps, 'step')}. Keep one or more within "
                        f"0:{steps}, or leave the episode out with --exclude-episodes."
                    )
                if named.setdefault(episode, span) != span:
                    raise RlstatsError(
                        f"--keep-steps gives {dataset.describe_episode(episode)} two ranges. Name it once."
                    )
                first[episode], stop[episode] = span.start, span.stop
        return first, stop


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


def episodes_by_name(dataset: Dataset) -> dict[str, list[int]]:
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
        self._dataset = dataset = dataset.untrimmed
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
