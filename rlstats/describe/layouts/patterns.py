"""Paths that name an episode and a field, as `run{episode}/{field}` does, and how to find such a pattern."""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rlstats.datasets.dataset import CORE_ROLES, Layout, Part, path_within
from rlstats.datasets.description import Fact, Guess, Question
from rlstats.describe.conventions import GivenRoles, hints_in, likely_role, role_of
from rlstats.describe.layouts.step_files import is_one_step
from rlstats.errors import UsageError
from rlstats.storage.base import Array, Store
from rlstats.storage.discovery import natural_key

_NUMBER = "[0-9][^/]*?"
_DEEPEST_FIELD = 4
_DIGIT = re.compile("[0-9]")


class EpisodePattern:
    def __init__(self, text: str) -> None:
        """`{episode}` begins with a digit, unless it is a whole name. `*` is part of any one name."""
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
        number = _NUMBER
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
        return "/".join([match[name] for name in self._naming])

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


class NumberedGroups:
    """The groups whose paths are a prefix and a number, as `data/demo_7` is. There may be a great many."""

    def __init__(self, prefix: str) -> None:
        self._container, self._prefix = prefix.rpartition("/")[0], prefix
        self._fits = re.compile(f"{re.escape(prefix)}[0-9]+", re.I).fullmatch

    def _members(self, store: Store) -> Iterator[str]:
        names = store.members(self._container)
        return map(f"{self._container}/".__add__, names) if self._container else iter(names)

    def are_in(self, store: Store, names: list[str]) -> bool:
        """Return whether an episode of such a name is there, and is a group."""
        first = next(filter(self._fits, self._members(store) if self._container else names), None)
        return first is not None and [a.path for a in store.arrays(first) if not a.spec.problem] != [first]

    def paths(self, store: Store) -> list[str]:
        """Return the episodes in natural order: `demo_2` before `demo_10`, as owners' loaders do."""
        start = len(self._prefix)
        return sorted(filter(self._fits, self._members(store)), key=lambda path: int(path[start:]))

    def parts(self, store: Store) -> list[Part]:
        return [Part(path, (path,)) for path in self.paths(store)]

    def strays(self, store: Store) -> list[str]:
        """Return the other names beside the episodes. The root also holds settings, and splits in `mask`."""
        others = itertools.filterfalse(self._fits, self._members(store))
        return [path for path in others if self._container or (path != "mask" and store.members(path))]


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class GroupedLayout(Layout):
    """A layout with one numbered group for each episode."""

    groups: NumberedGroups


def grouped(name: str, group: str, **traits: Any) -> Layout:
    """Return the layout whose episodes are called `group` and a number."""
    own = NumberedGroups(group)
    boundary = f"one group each ({group}N)"
    return GroupedLayout(
        name, own.are_in, own.parts, boundary=boundary, strays=own.strays, groups=own, **traits
    )


@functools.lru_cache(maxsize=64)
def numbered(text: str) -> Layout:
    pattern = EpisodePattern(text)
    return Layout(
        "numbered",
        parts=pattern.parts,
        field_name=pattern.field_name,
        boundary=f"by name ({text})",
        inferred=True,
        strays=pattern.strays,
    )


_SAMPLED, _DEEPEST, _MOST_PATHS, _MOST_PATTERNS = 12, 6, 2000, 200


def guess_pattern(store: Store, given: GivenRoles) -> Guess:
    """Find the pattern of episodes' names. The first few propose it, and all are then held to it."""
    paths = list(itertools.islice(_sampled_paths(store, ""), _MOST_PATHS))
    is_numbered = any(map(_DIGIT.search, paths))
    arrays = [a for path in paths for a in store.arrays(path) if not a.spec.problem] if is_numbered else []
    found, best = _ranked(arrays, given)
    foreign = next((one.foreign_paths() for one in found if one.text.endswith("/{field}")), set[str]())
    if foreign and not (best and best.have_in_step(foreign)):
        found, best = _ranked([array for array in arrays if array.path not in foreign], given)
        if best and any(map(EpisodePattern(best.text).read, foreign)):
            return Guess("plain", facts={"layout": _read_as_fields(best.text)})
    if best and not best.lie_beside_steps(arrays):
        return best.judged()
    if doubt := _about_unnumbered_groups(paths, given):
        return Guess("plain", facts={"layout": doubt})
    lone = next((one.text for one in found if one.are_one_episode()), None)
    return Guess("plain", lone_pattern=None if best else lone)


def _ranked(arrays: Sequence[Array], given: GivenRoles) -> tuple[list[_NumberedNames], _NumberedNames | None]:
    """Return the patterns that could name episodes, by merit, and the first that repeats one schema."""
    proposed = dict.fromkeys(text for array in arrays for text in _patterns_for(array.path))
    found = [_NumberedNames(text, arrays, given) for text in itertools.islice(proposed, _MOST_PATTERNS)]
    found = sorted((one for one in found if one.could_be_episodes()), key=_NumberedNames.merit, reverse=True)
    return found, next((one for one in found if one.repeat_one_schema()), None)


class _NumberedNames:
    """The sampled arrays that fit a pattern."""

    def __init__(self, text: str, arrays: Sequence[Array], given: GivenRoles) -> None:
        self.text, self._given = text, given
        self._episodes: dict[str, dict[str, Array]] = {}
        pattern = EpisodePattern(text)
        for array in arrays:
            if (read := pattern.read(array.path)) and _DIGIT.search(read[0]):
                self._episodes.setdefault(read[0], {})[read[1]] = array
        self._lengths = [
            {name: array.spec.shape[0] for name, array in fields.items() if array.spec.shape}
            for fields in self._episodes.values()
        ]
        self._names = {name for own in self._lengths for name in own}
        self._longest = {max(own.values(), default=0) for own in self._lengths}
        numbered_name = next(name for name in text.split("/") if "{episode}" in name)
        self._hints = hints_in(re.sub(r"\{\w+\}", " ", numbered_name))

    def merit(self) -> tuple[int, ...]:
        """Rank a pattern: first by covering most arrays with fewest fields, then by how telling it is."""
        has_fields = len(self._names) > 1 or self.text.endswith("/{field}")
        counts = collections.Counter(name for fields in self._episodes.values() for name in fields)
        return (
            # A looser pattern gains nothing by taking a setting such as `cam2world` for one more episode.
            sum(count for count in counts.values() if count > 1 or len(self._episodes) == 1),
            -len(self._names),
            -self.text.count("*"),
            "episode" in self._hints,
            len(self.text) if has_fields else 0,
        )

    def could_be_episodes(self) -> bool:
        """Return False if the siblings are steps or parts of an episode, or a `*` stands for fields."""
        starred = {hint for name in self._episodes for hint in hints_in(name.rpartition("/")[0])}
        if not self._episodes or starred & {"channel", "observation", "action", "reward"}:
            return False
        own = self._hints.union(*(hints_in(name.rpartition("/")[2]) for name in self._episodes))
        if "episode" in starred and "channel" in own and "episode" not in own:
            return False
        if "*" in self.text and not self._tell_of_steps():
            return False
        # Where the fields are whole episodes of steps, the shorter ones are missing from the last siblings.
        are_alike = len({pair for own in self._lengths for pair in own.items()}) == len(self._names)
        first = next(iter(self._episodes.values()))
        return "episode" in self._hints or not (are_alike and is_one_step(first, self._given))

    def repeat_one_schema(self) -> bool:
        counts = collections.Counter(
            (name, array.spec.shape[1:])
            for fields in self._episodes.values()
            for name, array in fields.items()
            if array.spec.shape
        )
        shared = {name for (name, _), count in counts.items() if count > max(1, len(self._episodes) / 2)}
        return 2 * len(shared) > len(self._names)

    def foreign_paths(self) -> set[str]:
        """Return the arrays of siblings that have no role, and no field of those that observe or act."""
        roles = {
            episode: {likely_role(name, self._given) for name in (episode, *fields)} - {None}
            for episode, fields in self._episodes.items()
        }
        stepping = [self._episodes[name] for name, own in roles.items() if own & {"observation", "action"}]
        known = {name for fields in stepping for name in fields}
        return {
            array.path
            for episode, fields in self._episodes.items()
            if known and not roles[episode] and known.isdisjoint(fields)
            for array in fields.values()
        }

    def have_in_step(self, paths: set[str]) -> bool:
        """Return whether each episode has one of these arrays, with as many rows as one of its others."""
        return all(
            {array.spec.shape[0] for array in fields.values() if array.spec.shape and array.path in paths}
            & {
                array.spec.shape[0]
                for array in fields.values()
                if array.spec.shape and array.path not in paths
            }
            for fields in self._episodes.values()
        )

    def are_one_episode(self) -> bool:
        return len(self._episodes) == 1 and len(self._names) > 1 and self._tell_of_steps()

    def lie_beside_steps(self, arrays: Sequence[Array]) -> bool:
        """Return whether equally long arrays lie beside the siblings, as beside cameras and agents."""
        beside = {path: spec.shape[0] for path, spec, _ in arrays if spec.shape and not _DIGIT.search(path)}
        return any(
            role_of(path, self._given) in CORE_ROLES or self._longest == {length}
            for path, length in beside.items()
            if length != len(self._episodes)
        )

    def _tell_of_steps(self) -> bool:
        roles = {likely_role(name, self._given) for name in self._names}
        return "episode" in self._hints or bool(roles & {"action", "reward"})

    def judged(self) -> Guess:
        lone_field, vary = len(self._names) == 1, len(self._longest) > 1
        hints = self._hints | hints_in(min(self._names)) if lone_field else self._hints
        have_finals = all(max(own.values(), default=0) - 1 in own.values() for own in self._lengths)
        likely = (
            vary and len(self._episodes) > 2 if lone_field else vary or have_finals or self._tell_of_steps()
        )
        if "episode" in hints or (likely and "channel" not in hints):
            why = "repeat one schema" + ", at different lengths" * vary
            because = f"the names that fit {self.text!r} {why}, so each is an episode"
            return Guess("numbered", self.text, facts={"layout": Fact("numbered", because, True)})
        if vary or not (lone_field or "channel" in hints):
            return Guess("plain", facts={"layout": _read_as_fields(self.text)})
        return Guess("plain")


def _read_as_fields(pattern: str) -> Question:
    """Ask whether names are episodes. Until then each array is a field with statistics of its own."""
    doubt = f"the names that fit {pattern!r} may be episodes, or fields of their own"
    return Question(doubt, [{"episode_pattern": pattern}, {"layout": "plain"}])


def _about_unnumbered_groups(paths: Sequence[str], given: GivenRoles) -> Question | None:
    """Ask about groups that each have their actions, since they may as well be tasks or splits."""
    acting = [path.rpartition("/") for path in paths]
    groups = {group for group, _, name in acting if group and role_of(name, given) == "action"}
    containers = {group[: group.rfind("/") + 1] for group in groups}
    are_parts = any(hints_in(group) & {"channel", "observation", "action", "logged"} for group in groups)
    if len(groups) < 2 or len(containers) > 1 or are_parts:
        return None
    return _read_as_fields(f"{min(containers)}{{episode}}/{{field}}")


def _sampled_paths(store: Store, group: str) -> Iterator[str]:
    """Yield the paths of arrays. Among many numbered names, only those with the first few numbers come."""
    names = store.members(group)
    if group and not names:
        yield group
    if len(names) > 4 * _SAMPLED:
        numbers = {name: re.findall("[0-9]+", name)[-1:] for name in names}
        kept = sorted({int(number) for own in numbers.values() for number in own})[:_SAMPLED]
        names = [name for name, own in numbers.items() if not own or int(own[0]) in kept]
    for name in names if group.count("/") < _DEEPEST else ():
        yield from _sampled_paths(store, f"{group}/{name}" if group else name)


def _patterns_for(path: str) -> Iterator[str]:
    """Yield the patterns that a path fits. Any number in it may be the episode's."""
    for number in () if re.search("[{}*]", path) else re.finditer("[0-9]+", path):
        before, after = path[: number.start()], path[number.end() :]
        tail, is_group, _ = after.partition("/")
        if is_group:
            yield from _patterns_of_groups(before)
        else:
            yield f"{before}{{episode}}{tail}"
        if separator := re.match(r"[-_. ]*(?=[^\W\d_])", tail):
            yield f"{before}{{episode}}{separator[0]}{{field}}"
        # The field comes first. The number may follow a separator, or a word of its own.
        for ending in ("[-_./ ]*$", "[-_./ ][^-_./ ]+[-_./ ]*$"):
            if (lead := re.search(ending, before)) and lead.start():
                folder = before[: before.rfind("/", 0, lead.start()) + 1]
                yield f"{{field}}{lead[0]}{{episode}}{tail}"
                yield f"{folder}{{field}}{lead[0]}{{episode}}{tail}"


def _patterns_of_groups(before: str) -> Iterator[str]:
    """Yield the patterns of a numbered group. The groups above it may be tasks or splits."""
    *folders, word = before.split("/")
    for kept in range(len(folders), -1, -1):
        above = [*folders[:kept], *"*" * (len(folders) - kept)]
        yield "/".join([*above, f"{word}{{episode}}", "{field}"])
        yield "/".join([*above, "{episode}", "{field}"])
