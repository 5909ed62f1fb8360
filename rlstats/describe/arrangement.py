"""What only all the files of a dataset together can tell: that they are steps, or episodes, or disagree."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Layout
from rlstats.datasets.description import UNMARKED, Choice, Description, Fact, Facts, Guess, Key, Question
from rlstats.datasets.views import ViewStore
from rlstats.describe import evidence
from rlstats.describe.boundaries import marked_ends, parse_rule
from rlstats.describe.conventions import hints_in, is_named_as_an_episode, likely_role, signal_of
from rlstats.describe.episode_ends import by_next_observations, guess_flat, proposed_resets, shifted_flags
from rlstats.describe.layouts import GENERIC, episode_axis
from rlstats.describe.layouts.episode_axis import ENVIRONMENT_AXIS, EPISODE_AXIS, FOLDED, SHORT, TwoAxisArrays
from rlstats.describe.layouts.named import D4RL, FLAT, PLAIN
from rlstats.describe.layouts.step_files import (
    STEP_FILES,
    File,
    are_steps,
    ends_by_numbering,
    is_one_step,
    stack,
    step_groups,
    steps_of_episodes,
)
from rlstats.describe.listing import StoreListing
from rlstats.describe.markers import FlatArrays, flag_rule, flags_within
from rlstats.describe.parts import ListedPart, closed, fields_of, split_parts
from rlstats.errors import RlstatsError
from rlstats.storage.base import Store
from rlstats.storage.registry import open_store

Found = Mapping[Key, Fact | Question]


def arranged(listings: Sequence[StoreListing]) -> list[StoreListing]:
    """Return the listings with one layout for all, and with views where the steps are not the stored rows."""
    listings = _like_the_longer_files(listings)
    kinds, said = {found.source.layout for found in listings}, listings[0].source.said
    if kinds == {EPISODE_AXIS.name}:
        return _unless_rows(listings, list(map(_by_episode, listings)))
    if kinds == {ENVIRONMENT_AXIS.name}:
        return _unless_rows(listings, list(map(_by_environment, listings)))
    if said.layout in (None, STEP_FILES.name):
        if _has_a_group_a_step(listings[0]):
            return [_with_stacked_groups(number, found) for number, found in enumerate(listings)]
        if kinds <= {*GENERIC, FLAT.name, STEP_FILES.name}:
            return _as_steps_or_episodes(listings, kinds, said)
    return _with_logs_cut(_unless_agents(listings)) if kinds == {"numbered"} else list(listings)


def _like_the_longer_files(listings: Sequence[StoreListing]) -> Sequence[StoreListing]:
    """Read a file that is too short to show what its axes count as the longer ones with such rows are."""

    def has_axes_in_doubt(found: StoreListing) -> bool:
        verdict = found.source.guess.facts.get("layout")
        return verdict.spoils_rows if isinstance(verdict, Question) else found.source.layout in FOLDED

    def is_short(found: StoreListing) -> bool:
        return all(array.spec.shape[:1] <= (SHORT,) for array in found.parts[0].arrays)

    def rows(found: StoreListing) -> object:
        return {name: array.spec.shape[1:] for name, array in fields_of(found.parts[0]).items()}

    def redone(found: StoreListing, model: StoreListing) -> StoreListing:
        source, said, guess, parts = found.source, found.source.said, model.source.guess, [found.parts[0]]
        if said.layout or not (has_axes_in_doubt(found) and is_short(found)) or rows(found) != rows(model):
            return found
        if not has_axes_in_doubt(model):
            guess = Guess(guess.layout)
            with _opened(found) as store:
                if not said.episode_ends:
                    guess = guess_flat(store, fields_of(parts[0]), said.roles, guess.layout)
                parts = split_parts(store, guess, said, parts)
        return StoreListing(source._replace(layout=guess.layout, guess=guess), parts, [])

    if not {found.source.layout for found in listings} <= {*GENERIC, FLAT.name, *FOLDED}:
        return listings
    model = next(itertools.filterfalse(is_short, listings), None)
    return [redone(found, model) for found in listings] if model else listings


def _unless_rows(stored: Sequence[StoreListing], unfolded: list[StoreListing]) -> list[StoreListing]:
    """Ask about files whose first axes differ as the lengths of episodes do, and may each be one."""
    source = unfolded[0].source
    counts = [
        min(array.spec.shape[0] for array in found.parts[0].arrays if len(array.spec.shape) > 1)
        for found in stored
    ]
    # Batches are equally large, but for the last.
    if source.said.layout or (len(set(counts[:-1])) < 2 and counts[-1] <= counts[0]):
        return unfolded
    parts = [found.parts[0] for found in unfolded]
    if source.layout == EPISODE_AXIS.name:
        may_be_rows = max(counts) < SHORT and all(flag_rule(fields_of(part)) == "none" for part in parts)
    else:
        may_be_rows = all(
            part.ends is not None and not part.unfinished and len(part.ends) * count == part.steps
            for part, count in zip(parts, counts, strict=True)
        )
    if not may_be_rows:
        return unfolded
    doubt = "the first axis differs from file to file, so each may be one episode of agents or keypoints"
    return _asking(unfolded, doubt, [{"layout": FLAT.name}, {"layout": source.layout}])


def _asking(listings: Sequence[StoreListing], doubt: str, choices: list[Choice]) -> list[StoreListing]:
    source = listings[0].source
    guess = source.guess.with_facts({"layout": Question(doubt, choices, spoils_rows=True)})
    return [listings[0]._replace(source=source._replace(guess=guess)), *listings[1:]]


def _unless_agents(listings: Sequence[StoreListing]) -> Sequence[StoreListing]:
    """Ask about numbered names that run in step within each file, as those of agents or arms do."""
    source, lengths = listings[0].source, [{part.steps for part in found.parts} for found in listings]
    pattern, said = source.guess.pattern or "", source.said
    if said.layout or said.episode_pattern or "episode" in hints_in(pattern.replace("{episode}", "0")):
        return listings
    if any(len(own) > 1 for own in lengths):
        return listings
    if len(set.union(*lengths)) == 1 and not is_named_as_an_episode(source.location.name):
        return listings
    doubt = f"the names that fit {pattern!r} are equally long in each file, so they may be agents or episodes"
    return _asking(
        listings, doubt, [{"layout": FLAT.name, "episode_ends": "none"}, {"episode_pattern": pattern}]
    )


@contextlib.contextmanager
def _opened(found: StoreListing) -> Iterator[ViewStore]:
    with contextlib.closing(open_store(found.source.location, found.source.kind)) as store:
        yield ViewStore(lambda _: store, 0)


def _as(found: StoreListing, layout: Layout, parts: Sequence[ListedPart], facts: Found) -> StoreListing:
    if not facts and found.source.layout == layout.name:
        return found
    guess = found.source.guess._replace(layout=layout.name, pattern=None).with_facts(facts)
    return StoreListing(found.source._replace(layout=layout.name, guess=guess), parts, [])


def _as_steps_or_episodes(
    listings: Sequence[StoreListing], kinds: set[str], said: Description
) -> list[StoreListing]:
    files = [(number, s.source.location, fields_of(s.parts[0])) for number, s in enumerate(listings)]
    if said.layout or are_steps(files, said.roles):
        return _stacked(listings, files, said)
    doubts = [found.source.guess.facts.get("episode_ends") for found in listings]
    unmarked = [isinstance(one, Question) and one.doubt == UNMARKED for one in doubts]
    layout = D4RL if kinds == {D4RL.name} else FLAT
    if all(unmarked) and (steps := _steps_if_episodes(listings, files, said)):
        listings = [
            s._replace(parts=[s.parts[0]._replace(steps=n)]) for s, n in zip(listings, steps, strict=True)
        ]
    elif all(unmarked) or kinds == {PLAIN.name}:
        if len(files) == 1 and _is_a_lone_step(files[0], said):
            doubt = "its arrays share no axis of time, so the file may be a single step"
            choices = [{"layout": STEP_FILES.name}, {"layout": PLAIN.name}]
            return [
                _as(listings[0], PLAIN, listings[0].parts, {"layout": Question(doubt, choices, None, True)})
            ]
        return list(listings)
    elif FLAT.name not in kinds and PLAIN.name in kinds:
        return list(listings)
    one_each: Found = {
        "episode_ends": Fact("none", "the arrays of each file agree in length, so it is an episode", True)
    }
    return [
        _as(found, layout, found.parts, one_each if is_unmarked else {})
        for found, is_unmarked in zip(listings, unmarked, strict=True)
    ]


def _steps_if_episodes(
    listings: Sequence[StoreListing], files: Sequence[File], said: Description
) -> list[int] | None:
    """Return each file's steps, unless the files may each hold several episodes."""
    is_named_as_one = is_named_as_an_episode(files[0][1].name)
    steps = steps_of_episodes([*files, *files] if is_named_as_one and len(files) == 1 else files, said.roles)
    with _opened(listings[0]) as store:
        proposed = proposed_resets(store, files[0][2], said.roles) if steps and not is_named_as_one else []
    is_periodic = any(choice["episode_ends"].startswith("every:") for choice in proposed)
    return None if is_periodic or not steps else steps[: len(files)]


def _is_a_lone_step(file: File, said: Description) -> bool:
    roles = {likely_role(name, said.roles) for name in file[2]}
    return {"observation", "action"} <= roles and is_one_step(file[2], said.roles)


def _has_a_group_a_step(found: StoreListing) -> bool:
    roles, steps = found.source.said.roles, step_groups((0, found.source.location, fields_of(found.parts[0])))
    acts = bool(steps) and any(likely_role(name, roles) == "action" for name in steps[0][2])
    return acts and are_steps(steps, roles)


def _with_stacked_groups(number: int, found: StoreListing) -> StoreListing:
    source, parts = found.source, []
    with _opened(found) as store:
        for part in found.parts:
            steps = step_groups((number, source.location, fields_of(part)))
            if not steps:
                raise RlstatsError(
                    f"{source.location}: {part.name or 'it'} has no group for each step, as the first "
                    "episode has. Repair the file, or pass --layout plain."
                )
            parts.append(_of_steps(store, part.name, steps, np.array([len(steps)]), source.said))
    return _as(found, STEP_FILES, parts, _each_a_step("numbered group"))


def _each_a_step(what: str) -> Found:
    fact = Fact(STEP_FILES.name, f"the arrays of each {what} share no axis of time, so it is one step", True)
    return {"layout": fact, "episode_ends": Fact("none", "flags, folders and gaps in the numbers end them")}


def _of_steps(store: Store, name: str, steps: Sequence[File], ends: Ints, said: Description) -> ListedPart:
    views = stack(steps)
    part = ListedPart(name, tuple(views), tuple(views.values()), len(steps), ends=ends)
    flags = flag_rule(views, said.roles)
    return _cut(store, part, said.episode_ends or (None if flags == "none" else flags), said)


def _stacked(
    listings: Sequence[StoreListing], files: Sequence[File], said: Description
) -> list[StoreListing]:
    """Stack the files of each dataset argument as the steps of one part, which its first file holds."""
    stores = functools.lru_cache(maxsize=1)(
        lambda n: open_store(listings[n].source.location, listings[n].source.kind)
    )
    parts, folders = {}, len({found.source.argument for found in listings}) < len(listings)
    for _, run in itertools.groupby(files, lambda file: listings[file[0]].source.argument if folders else 0):
        own = list(run)
        first = own[0][0]
        parts[first] = [_of_steps(ViewStore(stores, first), "", own, ends_by_numbering(own), said)]
    facts = {**_each_a_step("file"), "padding": Fact("none", "each file is a step")}
    return [_as(found, STEP_FILES, parts.get(number, []), facts) for number, found in enumerate(listings)]


def _folded(store: Store, found: StoreListing) -> TwoAxisArrays:
    folded = TwoAxisArrays(store, fields_of(found.parts[0]), found.source.said.roles)
    if not folded.arrays:
        raise RlstatsError(
            f"{store.location} has no arrays whose first two axes agree, as the {found.source.layout} layout "
            "needs. Pass another --layout."
        )
    return folded


def _by_episode(found: StoreListing) -> StoreListing:
    said = found.source.said
    with _opened(found) as store:
        folded = _folded(store, found)
        views, lengths, padding = episode_axis.by_episode(folded, said.answers.get("padding"))
        ends, numbers = np.cumsum(lengths)[lengths > 0], np.flatnonzero(lengths)
        part = ListedPart("", tuple(views), tuple(views.values()), int(ends[-1]), None, ends, (), numbers)
        # The first axis may count environments, each with a run of episodes.
        rule = said.episode_ends or (None if folded.finals else flags_within(views, said.roles, part.steps))
        cut = _cut(store, part, rule, said)
    assert cut.ends is not None
    is_cut = said.episode_ends or (len(cut.ends) > len(ends) and _stand_alone(cut.ends))
    return _as(found, EPISODE_AXIS, [cut if is_cut else part], {"padding": padding})


def _by_environment(found: StoreListing) -> StoreListing:
    said = found.source.said
    with _opened(found) as store:
        folded = _folded(store, found)
        views, lengths, padding = episode_axis.by_environment(folded, said.answers.get("padding"))
        steps, seams = int(lengths.sum()), np.cumsum(lengths)[lengths > 0]
        facts: Facts = {"padding": padding}
        rule = said.episode_ends or flags_within(views, said.roles, steps) or "none"
        marked = marked_ends(store, views, rule, steps, range(steps), said.roles)
        state = None if said.episode_ends else evidence.state_among(views, steps, said.roles)
        marks_limits = any(
            signal_of(term.argument, said.roles) == "timeout" for term in parse_rule(rule, views)
        )
        if state and (shifted := shifted_flags(store, views, state, rule, marked)):
            rule, facts["episode_ends"] = shifted.answer, shifted
        elif not (said.episode_ends or marks_limits):
            rows = {name: view for name, view in views.items() if view.spec.shape[:1] == (steps,)}
            arrays = FlatArrays(store, rows, said.roles)
            if shown := by_next_observations(arrays, rule, "no flag marks time limits", seams.tolist()):
                rule, facts["episode_ends"] = shown.answer if isinstance(shown, Fact) else rule, shown
        closing = marked_ends(store, views, rule.removesuffix("+jump"), steps, range(steps), said.roles)
        part = _cut(store, ListedPart("", tuple(views), tuple(views.values()), steps, ends=seams), rule, said)
    if rule.startswith("before:"):  # A flag on an environment's last row says nothing of the next one.
        part = part._replace(ends=np.setdiff1d(np.union1d(closing, seams), seams[:-1] + 1))
    unfinished = seams if rule.startswith("starts:") else np.setdiff1d(seams, closing)
    return _as(found, ENVIRONMENT_AXIS, [part._replace(unfinished=tuple(unfinished.tolist()))], facts)


def _cut(store: Store, part: ListedPart, rule: str | None, said: Description) -> ListedPart:
    """Return the part with the ends that a rule marks, beside those that its structure gives."""
    if rule is None:
        return part
    assert part.ends is not None
    marked = marked_ends(store, fields_of(part), rule, part.steps, range(part.steps), said.roles)
    cut = closed(store, part._replace(rule=rule), np.union1d(part.ends, marked))
    assert cut.ends is not None
    return cut._replace(numbers=part.numbers if len(cut.ends) == len(part.ends) else None)


def _stand_alone(ends: Ints) -> bool:
    """Return whether few episodes have one step. Many do when the flag is one of success, which stays set."""
    lengths = np.diff(ends, prepend=0)
    return bool(3 * np.count_nonzero(lengths[1:] == 1) <= len(lengths))


def _with_logs_cut(listings: Sequence[StoreListing]) -> list[StoreListing]:
    """Keep the cuts that flags make within groups only if some group holds a whole log of episodes."""
    guessed = [part for found in listings if not found.source.said.episode_ends for part in found.parts]
    several = [
        part.ends for part in guessed if part.ends is not None and len(part.ends) - len(part.unfinished) > 1
    ]
    if several and all(map(_stand_alone, several)):
        return list(listings)
    return [
        found
        if found.source.said.episode_ends
        else found._replace(parts=[ListedPart(*part[:4], padding=part.padding) for part in found.parts])
        for found in listings
    ]
