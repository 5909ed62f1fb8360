"""The TFDS side of the RLDS benchmark, run by the Python that has TensorFlow."""

import io
import json
import sys

import numpy as np
import tensorflow as tf
import tensorflow_datasets as tfds
from PIL import Image

CAMERAS, STEPS = ("image_0", "image_1"), (20, 60)


def write_shard(folder: str, episodes: int) -> None:
    """Like Bridge: two cameras of 256 by 256 in JPEG, a state, an action and a sentence's embedding."""
    kinds, random = tfds.features, np.random.default_rng(0)
    observation = {name: kinds.Image(shape=(256, 256, 3), encoding_format="jpeg") for name in CAMERAS}
    step = {
        "observation": observation | {"state": kinds.Tensor(shape=(7,), dtype=np.float32)},
        "action": kinds.Tensor(shape=(7,), dtype=np.float32),
        "language_embedding": kinds.Tensor(shape=(512,), dtype=np.float32),
        "language_instruction": kinds.Text(),
        "reward": np.float32,
    } | dict.fromkeys(("is_first", "is_last", "is_terminal"), np.bool_)
    picture = io.BytesIO()
    noise = Image.fromarray(random.integers(256, size=(40, 40, 3), dtype=np.uint8))
    noise.resize((256, 256)).save(picture, "jpeg")

    def steps(count: int) -> list[dict[str, object]]:
        return [
            {
                "observation": dict.fromkeys(CAMERAS, picture.getvalue()) | {"state": random.random(7, "f")},
                "action": random.standard_normal(7, "f"),
                "language_embedding": random.random(512, "f"),
                "language_instruction": "put the carrot on the plate",
                "is_first": number == 0,
            }
            | dict.fromkeys(("reward", "is_last", "is_terminal"), number == count - 1)
            for number in range(count)
        ]

    identity = tfds.core.DatasetIdentity("robot", tfds.core.Version("1.0.0"), folder, "robot")
    info = tfds.core.DatasetInfo(
        builder=identity, features=kinds.FeaturesDict({"steps": kinds.Dataset(step)})
    )
    writer = tfds.core.SequentialWriter(info, episodes)
    writer.initialize_splits(["train"])
    writer.add_examples({"train": [{"steps": steps(random.integers(*STEPS))} for _ in range(episodes)]})
    writer.close_all()


def statistics(folder: str) -> dict[str, object]:
    """As Octo and OpenVLA do: whole episodes, shards read in parallel, and no picture decoded."""
    parallel = tfds.ReadConfig(num_parallel_calls_for_interleave_files=tf.data.AUTOTUNE, try_autocache=False)
    episodes = tfds.builder_from_directory(folder).as_dataset(
        "all", decoders={"steps": tfds.decode.SkipDecoding()}, read_config=parallel
    )
    pairs = episodes.map(lambda one: (one["steps"]["action"], one["steps"]["observation"]["state"]))
    columns = zip(*pairs.prefetch(tf.data.AUTOTUNE).as_numpy_iterator(), strict=True)
    return {
        name: {key: getattr(values, key)(axis=0).tolist() for key in ("mean", "std", "min", "max")}
        | {"quantiles": {level: np.quantile(values, level, axis=0).tolist() for level in (0.01, 0.99)}}
        for name, parts in zip(("action", "observation/state"), columns, strict=True)
        for values in [np.concatenate(parts, dtype=np.float64)]
    }


if __name__ == "__main__":
    if sys.argv[1] == "write":
        write_shard(sys.argv[2], int(sys.argv[3]))
    else:
        print(json.dumps(statistics(sys.argv[2])))
