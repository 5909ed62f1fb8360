"""Find the pattern in groups or arrays that repeat one schema under numbered names."""

from __future__ import annotations

import collections
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlstats.datasets.assumptions import Assumption, Guess
from rlstats.datasets.boundaries import marked_ends, parse_rule
from rlstats.datasets.evidence import flag_rule
from rlstats.datasets.layouts.patterns import EpisodePattern
from rlstats.datasets.roles import CORE_ROLES, GivenRoles, hints_in, role_of
from rlstats.selectors import matches
from rlstats.storage.base import Array, Store

_SAMPLED, _DEEPEST, _MOST_PATHS = 12, 6, 2000
_FLAG_ROWS = 1 << 16

Episodes = dict[str, dict[str, Array]]


def guess_pattern(store: Store, given: GivenRoles) -> Guess | None:
    """None if there are no such siblings. A guess of the plain layout has its doubts."""
    paths = list(itertools.islice(_sampled_paths(store, ""), _MOST_PATHS))
    proposed = dict.fromkeys(text for path in paths for text in _patterns_for(path))
    if not proposed:
        return None
    arrays = [array for path in paths for array in store.arrays(path) if not array.spec.problem]
    found = []
    for text in itertools.islice(proposed, 200):
        pattern, episodes = EpisodePattern(text), Episodes()
        for array in arrays:
            if (read := pattern.read(array.path)) and re.search("[0-9]", read[0]):
                episodes.setdefault(read[0], {})[read[1]] = array
        if _repeats_one_schema(episodes):
            names = {name for fields in episodes.values() for name in fields}
            found.append(
                (
                    (
                        sum(map(len, episodes.values())),
                        -len(names),
                        "episode" in hints_in(_literal(text)),
                        len(text) * (len(names) > 1 or text.endswith("/{field}")),
                    ),
                    text,
                    episodes,
                )
            )
    guesses = (
        _judge(store, text, episodes, arrays, given)
        for _, text, episodes in sorted(found, key=lambda entry: entry[0], reverse=True)
    )
    return next(guesses, None)


def names_stored_arrays(store: Store, text: str, keys: Sequence[str]) -> bool:
    """Whether a key means the arrays of some episode, and no field."""
    if not keys:
        return False
    pattern = EpisodePattern(text)
    paths = [path for part in pattern.parts(store) for path in part.paths]
    sampled = [array.path for path in paths[:_SAMPLED] for array in store.arrays(path)]
    fields = {(pattern.read(path) or ("", path))[1] for path in sampled}
    return any(
        any(matches(path, key) or matches(key.strip("/"), path) for path in (*sampled, *paths))
        for key in keys
        if not any(matches(field, key) for field in fields)
    )


def _sampled_paths(store: Store, group: str) -> Iterator[str]:
    """Of arrays. Among many numbered names, only those with the first few numbers."""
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
    if "{" in path or "}" in path:
        return
    for number in re.finditer("[0-9]+", path):
        before, after = path[: number.start()], path[number.end() :]
        folder, slash, _ = before.rpartition("/")
        tail, inside, _ = after.partition("/")
        if inside:
            yield from (f"{before}{{episode}}/{{field}}", f"{folder}{slash}{{episode}}/{{field}}")
        if re.match(r"[\W_]*[^\W\d_]", tail):
            yield f"{before}{{episode}}{re.split('[^-_. ]', tail)[0]}{{field}}"
        if not inside:
            yield f"{before}{{episode}}{tail}"
        # The field comes first. The number may follow a separator, or a word of its own.
        for lead in {
            re.sub(f".*?({ending})$", r"\1", before) for ending in ("[-_./ ]*", "[-_./ ][^-_./ ]+[-_./ ]*")
        } - {before}:
            field = before.removesuffix(lead)
            for top in {"", field.rpartition("/")[0] + "/" * ("/" in field)}:
                yield f"{top}{{field}}{lead}{{episode}}{tail}"


def _literal(text: str) -> str:
    """The words beside the number."""
    return re.sub(r"\{\w+\}", " ", next(name for name in text.split("/") if "{episode}" in name))


def _repeats_one_schema(episodes: Episodes) -> bool:
    schemas = [
        {(name, array.spec.shape[1:]) for name, array in fields.items() if array.spec.shape}
        for fields in episodes.values()
    ]
    counts = collections.Counter(entry for schema in schemas for entry in schema)
    shared = {name for (name, _), count in counts.items() if count > max(1, len(schemas) / 2)}
    return 2 * len(shared) > len({name for name, _ in counts})


def _judge(
    store: Store, text: str, episodes: Episodes, arrays: list[Array], given: GivenRoles
) -> Guess | None:
    lengths = [
        {name: a.spec.shape[0] for name, a in fields.items() if a.spec.shape} for fields in episodes.values()
    ]
    longest = {max(own.values(), default=0) for own in lengths}
    inside = {array.path for fields in episodes.values() for array in fields.values()}
    for path, spec, _ in arrays:
        # Cameras and agents lie beside arrays as long as they are, and episodes do not.
        beside = (
            path not in inside
            and spec.shape
            and spec.shape[0] != len(episodes)
            and not re.search("[0-9]", path)
        )
        if beside and (role_of(path, given) in CORE_ROLES or longest == {spec.shape[0]}):
            return None
    names = {name for own in lengths for name in own}
    roles = {
        role_of(name, given) or next(iter(hints_in(name) & {"action", "reward"}), None) for name in names
    }
    hints = hints_in(_literal(text)) | (hints_in(min(names)) if len(names) == 1 else set())
    has_finals = all(max(own.values(), default=0) - 1 in own.values() for own in lengths)
    if len(names) == 1:
        sure = "episode" in hints or (len(longest) > 1 and len(episodes) > 2 and "channel" not in hints)
    else:
        sure = "episode" in hints or (
            "channel" not in hints and (len(longest) > 1 or has_finals or bool(roles & {"action", "reward"}))
        )
    if not sure:
        doubt = (
            f"names that fit {text!r} were read as fields of their own. If they are episodes, pass "
            f"--episode-pattern '{text}'"
        )
        return Guess("plain", assumptions=(Assumption(doubt, "doubt"),) * (len(names) > 1))
    why = "repeat one schema" + ", at different lengths" * (len(longest) > 1)
    said = f"names that fit {text!r} are episodes, since they {why}. --layout plain reads each as a field"
    return Guess(
        "numbered", text, _inner_rule(store, next(iter(episodes.values())), given), None, (Assumption(said),)
    )


def _inner_rule(store: Store, fields: Mapping[str, Array], given: GivenRoles) -> str | None:
    """A sibling may be a worker's whole log. Its flags then stand alone, where those of success stay set."""
    rule = flag_rule(fields, given)
    flags = [fields[term.argument] for term in parse_rule(rule)]
    if len({flag.spec.shape[0] for flag in flags}) != 1 or not all(
        f.spec.numeric and math.prod(f.spec.shape[1:]) == 1 for f in flags
    ):
        return None
    steps = flags[0].spec.shape[0]
    ends = marked_ends(store, fields, rule, steps, range(min(steps, _FLAG_ROWS)))
    return rule if len(ends) > 1 and np.diff(ends).min() > 1 else None
