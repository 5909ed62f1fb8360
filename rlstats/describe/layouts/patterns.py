"""Paths that name an episode and a field, as `run{episode}/{field}` and `{field}_{episode}` do."""

from __future__ import annotations

import functools
import re
from typing import Any

from rlstats.datasets.layout import Layout, Part, never, path_within
from rlstats.errors import UsageError
from rlstats.storage.base import Store
from rlstats.storage.discovery import natural_key

DIGITS, ANY_NUMBER = "[0-9]+", "[0-9][^/]*?"
_DEEPEST_FIELD = 4
_DIGIT = re.compile("[0-9]")


class EpisodePattern:
    def __init__(self, text: str, number: str = ANY_NUMBER) -> None:
        """`number` is what `{episode}` stands for, unless it is a whole name. `*` is part of any one name."""
        self.text, head = text, text.strip("/").removesuffix("/{field}")
        pieces = re.split(r"(\{episode\}|\{field\}|\*)", head)
        has_other_braces = re.search("[{}]", "".join(pieces[::2]))
        if text.count("{episode}") != 1 or text.count("{field}") > 1 or has_other_braces:
            raise UsageError(
                f"--episode-pattern needs {{episode}} once and {{field}} at most once, as in "
                f"'run{{episode}}/{{field}}', not {text!r}."
            )
        self._container, self._is_one_group = pieces[0].rpartition("/")[0], "{field}" not in head
        self._depth = head.count("/") + _DEEPEST_FIELD * ("{field}" in head.partition("{episode}")[0])
        if "{episode}" in head.split("/"):
            number = "[^/]+" if self._is_one_group else "[^/]*[0-9][^/]*"
        holes = {
            "{episode}": f"(?P<episode>{number})",
            "{field}": "(?P<field>[^/]+)" if head.endswith("{field}") else "(?P<field>.+)",
        }
        stars = {i: f"star{i}" for i, piece in enumerate(pieces) if piece == "*"}
        expression = "".join(
            f"(?P<{stars[i]}>[^/]*)" if i in stars else holes.get(piece) or re.escape(piece)
            for i, piece in enumerate(pieces)
        )
        self._naming = [*stars.values(), "episode"]
        self._whole = re.compile(expression, re.I)
        self._start = re.compile(f"{expression}(?:/(?P<rest>.+))?", re.I)

    def _episode(self, match: re.Match[str]) -> str:
        return "/".join(match.group(*self._naming)) if len(self._naming) > 1 else match["episode"]

    def read(self, path: str) -> tuple[str, str] | None:
        """Return the episode and the field of an array, or None if its path does not fit."""
        match = self._start.fullmatch(path)
        if not match:
            return None
        field = "/".join(filter(None, [match.groupdict().get("field"), match["rest"]]))
        return self._episode(match), field or "data"

    def field_name(self, part: str, path: str) -> str:
        return path_within(part, path) if self._is_one_group else (self.read(path) or (part, path))[1]

    def parts(self, store: Store) -> list[Part]:
        """Return the episodes in natural order: `demo_2` before `demo_10`, as owners' loaders do."""
        paths = self._sorted_out(store)[0]
        numbers = sorted(paths, key=int if all(map(str.isdecimal, paths)) else natural_key)
        if self._is_one_group:
            return [Part(path, (path,)) for number in numbers for path in paths[number]]
        return [Part(f"episode {number}", tuple(paths[number])) for number in numbers]

    def strays(self, store: Store) -> list[str]:
        return self._sorted_out(store)[1]

    def _sorted_out(self, store: Store) -> tuple[dict[str, list[str]], list[str]]:
        paths: dict[str, list[str]] = {}
        strays: list[str] = []

        def visit(group: str, names: list[str]) -> None:
            for path in (f"{group}/{name}" if group else name for name in names):
                if match := self._whole.fullmatch(path):
                    paths.setdefault(self._episode(match), []).append(path)
                elif path.count("/") < self._depth and (inner := store.members(path)):
                    visit(path, inner)
                else:
                    strays.append(path)

        visit(self._container, store.members(self._container))
        unnumbered = [name for name in paths if not _DIGIT.search(name)]
        for name in unnumbered if 2 * len(unnumbered) < len(paths) else ():
            strays += paths.pop(name)
        return paths, strays

    def has_groups(self, store: Store, names: list[str]) -> bool:
        """Return whether an episode of this name is there, and is a group."""
        container = self._container
        paths = (f"{container}/{name}" for name in store.members(container)) if container else names
        first = next(filter(self._whole.fullmatch, paths), None)
        return first is not None and [a.path for a in store.arrays(first) if not a.spec.problem] != [first]


def grouped(name: str, group: str, **traits: Any) -> Layout:
    """Return a layout with one numbered group for each episode."""
    pattern = EpisodePattern(f"{group}{{episode}}/{{field}}", DIGITS)
    return Layout(name, pattern.has_groups, pattern.parts, boundary=f"one group each ({group}N)", **traits)


@functools.lru_cache(maxsize=64)
def numbered(text: str) -> Layout:
    pattern = EpisodePattern(text)
    return Layout(
        "numbered",
        never,
        pattern.parts,
        pattern.field_name,
        boundary=f"by name ({text})",
        inferred=True,
        strays=pattern.strays,
    )
