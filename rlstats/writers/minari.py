"""Minari's layout: a folder with `data/main_data.hdf5`, a group for each episode, and its metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from rlstats.aliases import Json
from rlstats.copying.metadata import SPACES, dataset_id, new_scores, new_space
from rlstats.describe.purposes import Purpose
from rlstats.errors import RlstatsError
from rlstats.files.writes import write_whole
from rlstats.storage.discovery import MINARI_DATA, MINARI_METADATA
from rlstats.storage.writer import to_json
from rlstats.writers.endings import with_final_rows
from rlstats.writers.recording import Column, Recording, Target, Work
from rlstats.writers.trees import Tree, write_trees

# Each release of Minari reads only the versions that it knows, so an old number is read most widely.
_VERSION = "0.5.0"


def _name(field: Purpose) -> str:
    if field.role in ("observation", "action"):
        return f"{field.role}s" if field.is_alone else f"{field.role}s/{field.key}"
    return (
        "rewards" if field.role == "reward" and field.is_main else f"infos/{field.key.removeprefix('infos/')}"
    )


def _adapt(recording: Recording) -> None:
    with_final_rows(recording)
    for group in SPACES:
        if not _below(recording.columns, group):
            raise RlstatsError(
                f"Minari needs {group}, and the copy has none. If a field holds them, say so, as in "
                f"--role FIELD={group[:-1]}."
            )
    if "rewards" not in recording.columns:
        recording.losses.append("There are no rewards. Minari needs some, so they are written as 0.")
        zeros = np.dtype(np.float32)
        recording.add(Column("rewards", "reward", (), zeros, lambda _, steps: np.zeros(len(steps), zeros)))
    rewards = recording.columns["rewards"]
    if rewards.row_shape == (1,):
        recording.change(rewards, row_shape=(), read=lambda *steps: rewards.read(*steps)[:, 0])


def _below(columns: Mapping[str, Column], group: str) -> dict[str, Column]:
    """Return the columns at or below a group, by the rest of their paths."""
    return {n[len(group) + 1 :]: c for n, c in columns.items() if group in (n, n.partition("/")[0])}


def _space(columns: Mapping[str, Column], former: Json) -> Json:
    """Return the space of some columns. `former` is the space that they had in a Minari dataset, if any."""
    if "" in columns:
        return _leaf_space(columns[""], former)
    inner = former.get("subspaces", {})
    inner = {f"_index_{i}": one for i, one in enumerate(inner)} if isinstance(inner, list) else inner
    groups = {path.partition("/")[0] for path in columns}
    spaces = {name: _space(_below(columns, name), inner.get(name, {})) for name in sorted(groups)}
    if groups == set(places := [f"_index_{i}" for i in range(len(groups))]):
        return {"type": "Tuple", "subspaces": [spaces[name] for name in places]}
    return {"type": "Dict", "subspaces": spaces}


def _leaf_space(column: Column, former: Json) -> Json:
    fits = column.kind == "pictures" or former.get("shape", [*column.row_shape]) == [*column.row_shape]
    if column.change:
        return new_space(former if fits else {}, column.change)
    if former and "subspaces" not in former and fits:
        return former
    if column.kind == "text":
        return {"type": "Text", "min_length": 0, "max_length": 1 << 20, "charset": ""}
    ends: Any = {"f": (-np.inf, np.inf), "b": (0, 1)}.get(column.dtype.kind)
    ends = ends or (np.iinfo(column.dtype).min, np.iinfo(column.dtype).max)
    low, high = (np.full(column.row_shape, end) for end in ends)
    return {"type": "Box", "dtype": column.dtype.name, "shape": column.row_shape, "low": low, "high": high}


def _write(recording: Recording, work: Work) -> None:
    lengths, columns, folder = recording.kept.lengths.tolist(), recording.columns, work.stage.output / "data"
    attributes, recording.extras.attributes = recording.extras.attributes, {}
    # Before version 0.5, Minari kept its metadata in the attributes.
    metadata = json.loads(attributes.pop("minari_metadata", "{}"))
    if recording.keeps_layout and not metadata:
        metadata, attributes = attributes, {}
    tree = Tree(folder / MINARI_DATA, range(len(lengths)), lambda name, episode: f"episode_{episode}/{name}")
    for episode, steps in enumerate(lengths):
        # Minari would read a small array among an episode's members as one of its fields.
        own, recording.episode_extras[episode].attributes = recording.episode_extras[episode].attributes, {}
        tree.attributes[f"episode_{episode}"] = own | {"id": episode, "total_steps": steps}
    tree.attributes[""] = attributes
    write_trees(recording, work, [tree])

    for group, key in SPACES.items():
        metadata[key] = to_json(_space(_below(columns, group), json.loads(metadata.get(key) or "{}")))
    if change := columns["rewards"].change:
        metadata |= new_scores(metadata, change)
    metadata |= {
        "dataset_id": dataset_id(work.stage.target) or work.stage.target.name,
        "minari_version": _VERSION,
        "data_format": "hdf5",
        "total_episodes": len(lengths),
        "total_steps": sum(lengths),
        "dataset_size": round(tree.file.stat().st_size / 1e6, 1),
        "jpeg_encoding": any(column.kind == "pictures" for column in columns.values()),
    }
    content = to_json({key: value for key, value in metadata.items() if value is not None}).encode()
    work.job.team.on_root(lambda: write_whole(folder / MINARI_METADATA, content, work.journal.unflushed))


MINARI = Target(
    "Minari", "minari", ("hdf5",), _name, ("terminations", "truncations"), _adapt, _write, True, None, True
)
