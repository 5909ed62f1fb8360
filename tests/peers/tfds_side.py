"""Run by the Python that has TensorFlow: writes every kind of feature, and records what TFDS reads back."""

import pickle
import sys
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

F = tfds.features
SPLITS = [
    "val",
    "all",
    "train[:85%]",
    "train[85%:]",
    "train[25%:37.5%]+val[1:]",
    "train[-3:]",
    "train[1shard]",
]
NUMBERS = [
    "bool",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "uint32",
    "uint64",
    "float16",
    "float32",
    "float64",
]
rng = np.random.default_rng(0)


def numbers(shape, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    return rng.random(shape) < 0.5 if dtype.kind == "b" else rng.normal(size=shape).astype(dtype)


def tensor(shape, dtype, encoding="none"):
    def draw():
        return numbers([rng.integers(1, 4) if n is None else n for n in shape], dtype)

    return F.Tensor(shape=shape, dtype=np.dtype(dtype).type, encoding=encoding), draw


def image(channels, dtype, kind="png"):
    shape = (16, 24, channels)
    return F.Image(shape=shape, dtype=np.dtype(dtype).type, encoding_format=kind), lambda: numbers(
        shape, dtype
    )


def sequence(inner, length=None):
    return F.Sequence(inner[0], length), lambda: [inner[1]() for _ in range(length or rng.integers(1, 4))]


def group(**members):
    features = F.FeaturesDict({name: member[0] for name, member in members.items()})
    return features, lambda: {name: member[1]() for name, member in members.items()}


STEP = group(
    action=group(
        world=tensor((3,), "float32"), gripper=(F.Scalar(np.float32), lambda: np.float32(rng.random()))
    ),
    observation=group(
        **{
            f"{dtype}_{way}": tensor((2, 3), dtype, way)
            for dtype in NUMBERS
            for way in ("none", "bytes", "zlib")
            if dtype != "uint32" or way == "none"
        },
        jpeg=image(3, "uint8", "jpeg"),
        png=image(3, "uint8"),
        deep_png=image(3, "uint16"),
        depth=image(1, "uint16"),
        float_depth=image(1, "float32"),
        box=(F.BBoxFeature(), lambda: F.BBox(0.1, 0.2, 0.5 + rng.random() / 2, 0.9)),
        label=(F.ClassLabel(num_classes=5), lambda: rng.integers(5)),
        contacts=sequence(tensor((2,), "float32")),
        cloud=tensor((None, 3), "float64", "zlib"),
        patch=tensor((None, None, 2), "int16", "bytes"),
    ),
    reward=tensor((), "float64"),
    language_instruction=(F.Text(), lambda: f"öffne Tür {rng.integers(9)}"),
)
EPISODE = group(
    steps=(F.Dataset(STEP[0]), lambda: [STEP[1]() for _ in range(rng.integers(1, 5))]),
    episode_metadata=group(origin=tensor((3,), "float32"), path=(F.Text(), lambda: "a/b")),
    serial=tensor((), "int64"),
)

# TFDS writes these, but fails to read them back.
HAND = group(fingers=sequence(tensor((2,), "float32"), 3), ticks=tensor((2,), "uint32", "zlib"))
WRITE_ONLY = group(steps=(F.Dataset(HAND[0]), lambda: [HAND[1]() for _ in range(4)]))


def write(version, episode, **counts):
    version.mkdir(parents=True)
    identity = tfds.core.DatasetIdentity("robot", tfds.core.Version("1.0.0"), str(version), "robot")
    writer = tfds.core.SequentialWriter(tfds.core.DatasetInfo(builder=identity, features=episode[0]), 4)
    given = {split: [episode[1]() for _ in range(count)] for split, count in counts.items()}
    writer.initialize_splits(list(given))
    writer.add_examples(given)
    writer.close_all()
    return given


def main(folder):
    write(folder / "robot/1.0.0", EPISODE, train=10, val=3)
    builder = tfds.builder_from_directory(folder / "robot/1.0.0")
    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    episodes = tfds.as_numpy(builder.as_dataset("all", read_config=in_order))
    serials = tfds.decode.PartialDecoding({"serial": True})
    read = {
        "episodes": [{**episode, "steps": list(episode["steps"])} for episode in episodes],
        "splits": {
            split: [int(one["serial"]) for one in builder.as_dataset(split, decoders=serials)]
            for split in SPLITS
        },
        "write-only": write(folder / "write-only", WRITE_ONLY, train=2)["train"],
    }
    (folder / "read.pickle").write_bytes(pickle.dumps(read))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
