"""ALOHA's layout, which ACT trains on: a folder with a file `episode_N.hdf5` for each episode."""

from __future__ import annotations

from rlstats.describe.purposes import Purpose
from rlstats.writers.recording import Recording, Target, Work
from rlstats.writers.trees import Tree, write_trees


def _name(field: Purpose) -> str:
    if field.role == "observation":
        key = field.key.replace("/", "_")
        return f"observations/{'images/' + key if field.is_camera else 'qpos' if field.is_main else key}"
    return field.role if field.role in ("action", "reward") and field.is_main else field.key


def _adapt(recording: Recording) -> None:
    recording.require("action", "action", ACT)
    recording.require("observations/qpos", "observation", ACT)
    kept, cameras = recording.kept, sum(column.kind == "pictures" for column in recording.columns.values())
    for own, first, stop in zip(recording.episode_extras, kept.first, kept.stop, strict=True):
        # It has the bytes of each frame, and does not say which of its rows is which camera.
        if (sizes := own.arrays.pop("compress_len", None)) is not None and sizes.shape[:1] == (cameras,):
            own.arrays["compress_len"] = sizes[..., first : stop : kept.every]


def _write(recording: Recording, work: Work) -> None:
    is_compressed = any(column.kind == "pictures" for column in recording.columns.values())
    shared, recording.extras.attributes = recording.extras.attributes, {}
    trees = []
    for episode in range(len(recording.kept)):
        own, file = recording.take_extras(episode), work.stage.output / f"episode_{episode}.hdf5"
        attributes = {"sim": False} | shared | own.attributes | {"compress": is_compressed}
        trees.append(
            Tree(file, range(episode, episode + 1), lambda name, _: name, True, {"": attributes}, own.arrays)
        )
    write_trees(recording, work, trees)


ACT = Target("ALOHA", "act", ("hdf5",), _name, ("terminals", "timeouts"), _adapt, _write, is_folder=True)
