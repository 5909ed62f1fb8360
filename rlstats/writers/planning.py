"""Decide all that goes into a copy, and refuse it before anything is written if it would lose something."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints
from rlstats.copying.returns import NAME as RETURNS
from rlstats.copying.steps import refuse_losses
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import STEP, Key
from rlstats.datasets.episode_choice import choose
from rlstats.datasets.names import TASK_FIELD, stored_info
from rlstats.datasets.provenance import Record
from rlstats.describe import layouts
from rlstats.describe.needs import require_rows
from rlstats.describe.purposes import Purpose, expected_role, structural_fields
from rlstats.errors import RlstatsError, counted, some
from rlstats.kernels.derived import returns_to_go
from rlstats.parallel.job import Job
from rlstats.writers.columns import Changes, add_fields, chosen_fields, count_clipped
from rlstats.writers.endings import add_flags, as_transitions, flags_behind_terminations
from rlstats.writers.extras import gather_extras
from rlstats.writers.recording import Column, Options, Recording, Target
from rlstats.writers.steps import KeptSteps, runs_of
from rlstats.writers.tasks import add_tasks, has_even_times, set_rate, task_field


def plan_copy(
    dataset: Dataset, target: Target, options: Options, records: Sequence[Record], changes: Changes, job: Job
) -> Recording:
    """Return what is to be written. `records` are those of the sources. Every rank must call this."""
    dataset.require_episodes("writing episodes")
    dataset.require_steps("writing steps")
    own_endings = _own_endings(dataset, target)
    replaced = structural_fields(dataset, with_flags=own_endings is None)
    replaced |= flags_behind_terminations(dataset) if own_endings is None else set()
    if numbered := task_field(dataset) or (
        target.layout == dataset.layout.name == "lerobot" and dataset.fields.get(TASK_FIELD)
    ):
        replaced.add(numbered.name)
    chosen = chosen_fields(dataset, options["keys"], options["exclude"])
    per_step = [field for field in chosen if field.per_step and field.name not in replaced]
    if not per_step:
        raise RlstatsError(f"no per-step field of {dataset.name} is left to copy. Widen -k or --exclude.")
    recording = _with_kept_steps(dataset, target, options, per_step)
    require_rows(dataset, [f for f in per_step if f.kind != "video"], recording.kept.episodes, job)
    if dataset.layout.name == "lerobot" and "timestamp" in {field.name for field in per_step}:
        is_even = has_even_times(recording.kept)
        if is_even or target.layout == "lerobot":
            per_step.remove(dataset.fields["timestamp"])
            recording.losses += ["timestamp: it is not even, and LeRobot's has to be."] * (not is_even)
    recording.losses += _lost_sound(dataset, per_step)
    names = add_fields(recording, per_step, target, options["rename"] or {}, changes)
    if unchanged := [name for name in changes if name not in names]:
        raise RlstatsError(
            f"{some(unchanged)}: a new dataset has its own counters and flags, and takes small arrays as "
            "they are, so these cannot be normalized. Leave them out with --exclude."
        )
    gather_extras(recording, [f for f in chosen if not f.per_step and f.name not in replaced], names)
    if own_endings is None:
        add_flags(recording, target)
    for key, rule in (own_endings or {}).items():
        if rule in names or rule not in dataset.fields:  # Or else its flag was left out.
            recording.stated[key] = names.get(rule, rule)
    if options.get("returns_to_go") is not None:
        _add_returns(recording, options["returns_to_go"], target, records[0].added)
    if target.next_prefix:
        as_transitions(recording, target.next_prefix)
    set_rate(recording, options["fps"])
    add_tasks(recording, options["task"], target)
    target.adapt(recording)
    _state_meaning(recording, target)
    _record_normalization(recording, records, names)
    refuse_losses(
        recording.losses,
        options["allow_loss"],
        "Choose a layout that can with --to, leave out fields with --exclude",
    )
    for transform in changes.values():
        if transform.change.normalizer.clips:
            recording.clipped[transform.change.field.name] = count_clipped(recording, transform, job)
    return recording


def _own_endings(dataset: Dataset, target: Target) -> Mapping[Key, Any] | None:
    """Return what is stated about the dataset's flags if the copy can keep them as they are, and else None.

    It can within an owner's layout, and then nothing needs to be asked about what they mean.
    """
    first, *others = (source.said.only("terminations", "time_limit").answers for source in dataset.sources)
    keeps_flags = dataset.layout.name == target.layout and not target.needs_flags
    return first if keeps_flags and all(other == first for other in others) else None


def _lost_sound(dataset: Dataset, fields: Sequence[Field]) -> list[str]:
    """Return a loss for each video among these fields that has sound, according to its dataset's metadata."""
    videos = [field.name for field in fields if field.kind == "video"]
    listed = [
        stored_info(dataset.store(i)).get("features", {}) for i in range(len(dataset.sources)) if videos
    ]
    return [
        f"the sound of {name}: only the pictures of a video are copied."
        for name in videos
        if any((features.get(name, {}).get("info") or {}).get("has_audio") for features in listed)
    ]


def _with_kept_steps(dataset: Dataset, target: Target, options: Options, fields: list[Field]) -> Recording:
    episodes, first, stop, keeps_ending = choose(dataset, options)
    flags_stop, every = np.where(keeps_ending, dataset.episodes.length[episodes], stop), options["every"]
    losses, has_final = [], {f.next_of for f in fields} | {f.name for f in fields if f.final_rows}
    lacking = [field.name for field in fields if field.role == "observation" and field.name not in has_final]
    if lacking and not target.next_prefix:
        # The last observation that is stored has to serve as the final one.
        stop = flags_stop = first + (stop - first - 1) // every * every
        losses.append(
            f"Each episode loses its last step, and its termination. {target.title} needs the observation "
            f"after each step, and none is stored after the last for {some(lacking)}."
        )
    if not (has_steps := stop > first).any():
        raise RlstatsError(
            f"the chosen episodes of {dataset.name} have no step{' before their last' * bool(losses)}. "
            "Widen the selection."
        )
    kept = KeptSteps(
        dataset, episodes[has_steps], first[has_steps], stop[has_steps], flags_stop[has_steps], every
    )
    recording = Recording(kept, dataset.layout.name == target.layout, losses=losses)
    if not has_steps.all():
        recording.notes.append(f"{counted(int((~has_steps).sum()), 'episode')} without a step: left out.")
    return recording


def _add_returns(
    recording: Recording, gamma: float, target: Target, added_before: Container[str | None]
) -> None:
    """Add each step's discounted sum of the copy's rewards. They are summed an episode at a time."""
    found = [c for c in recording.columns.values() if c.role == "reward" and c.row_shape in ((), (1,))]
    if len(found) != 1:
        raise RlstatsError(
            "--returns-to-go needs one reward field of one number a step. Leave the option out."
        )
    (rewards,), lengths = found, recording.kept.lengths
    name, dtype = target.name_of(Purpose("info", RETURNS)), np.promote_types(rewards.dtype, np.float32)

    def read(episodes: Ints, steps: Ints) -> NDArray[Any]:
        parts = []
        for run in runs_of(episodes):
            later = np.arange(steps[run][0], lengths[episodes[run][0]])
            sums = rewards.read(np.full(len(later), episodes[run][0]), later).astype(np.float64).ravel()
            returns_to_go(sums, later == later[-1], gamma, 0.0)
            if not (abs(sums) <= np.finfo(dtype).max).all():
                place = recording.kept.dataset.describe_episode(
                    int(recording.kept.episodes[episodes[run][0]])
                )
                raise RlstatsError(f"{place} has no finite return in {dtype}. Repair or scale its rewards.")
            parts.append(sums[steps[run] - later[0]])
        return np.concatenate(parts).astype(dtype)

    if (earlier := recording.columns.get(name)) and earlier.made_from in added_before:
        del recording.columns[name]
    recording.add(Column(name, "info", (), dtype, read))
    recording.added[name] = {"kind": RETURNS, "from": rewards.name, "gamma": gamma}


def _state_meaning(recording: Recording, target: Target) -> None:
    """State what the copy's rows are, and the role of each field whose name would not give it that role."""
    dataset, layout = recording.kept.dataset, layouts.named(target.layout)
    recording.stated |= {"layout": target.layout, "padding": "none", "last_row": STEP}
    for name, column in recording.columns.items():
        reader, role = column.reader, column.role.replace("_", "-")
        given = reader and dataset.sources[0].said.about(reader.field.name, "role")
        if given or column.role != expected_role(layout, name):
            recording.stated[name, "role"] = given if given in ("terminal", "timeout") else role
        if reader and not reader.is_decoded and dataset.answer((reader.field.name, "channel_order")):
            recording.stated[name, "channel_order"] = reader.field.channel_order
        # LeRobot has the names and the rate in meta/info.json, where its own tools keep them up to date.
        if column.names and target.layout != "lerobot":
            recording.stated[name, "columns"] = list(column.names)
    if recording.fps and target.layout != "lerobot":
        recording.stated["fps"] = recording.fps
    # Without this, a small array that happens to be as long as its episode would pass for a field of steps.
    for name in dict.fromkeys(name for own in recording.episode_extras for name in own.arrays):
        if target.layout in ("robomimic", "act") and not name.startswith(layout.static):
            recording.stated[name, "role"] = "metadata"


def _record_normalization(recording: Recording, records: Sequence[Record], names: Mapping[str, str]) -> None:
    """Record how each column is normalized, by this run or an earlier one, so that it can be undone."""
    kept = recording.kept
    used = [records[source] for source in np.unique(kept.sources).tolist()]
    loses_rewards = kept.every > 1 or (kept.stop < kept.dataset.episodes.length[kept.episodes]).any()
    for name, column in recording.columns.items():
        field = column.made_from or ""
        if any(record.fields.get(field) != used[0].fields.get(field) for record in used):
            raise RlstatsError(
                f"the datasets do not normalize {field} alike. Restore them with `rlstats apply --inverse`."
            )
        if column.change and not column.change.inverse:
            recording.normalized[name] = column.change.to_json()
        elif field in used[0].fields and not column.change:
            recording.normalized[name] = used[0].fields[field]
        if name in recording.normalized and column.role == "reward" and kept.every > 1:
            raise RlstatsError(
                f"--every adds up {field}, and the normalization of such sums could not be undone. Copy the "
                "original first, then fit and apply."
            )
        if (how := used[0].added.get(field)) and how.get("from") in names:
            rewards = recording.columns.get(names[how["from"]])
            if not rewards or rewards.change or loses_rewards or any(r.added.get(field) != how for r in used):
                raise RlstatsError(
                    f"{field} would no longer be the sum of the rewards by one discount. Pass --exclude "
                    f"{field}, or make it anew with `rlstats apply --returns-to-go`."
                )
            recording.added[name] = how | {"from": names[how["from"]]}
