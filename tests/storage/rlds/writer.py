"""Writes RLDS as TFDS does, with neither TensorFlow nor protobuf. The peer tests use TFDS itself."""

import json
import struct
import zlib
from typing import NamedTuple

import google_crc32c
import numpy as np


class Encoded(NamedTuple):
    """A tensor for each step, in the encoding `bytes` or `zlib`."""

    values: np.ndarray
    encoding: str


class Pictures(NamedTuple):
    files: list[bytes]
    dtype: str = "uint8"


def varint(number):
    number, out = number % 2**64, bytearray()
    while number > 127:
        out.append(number & 127 | 128)
        number >>= 7
    return bytes([*out, number])


def framed(tag, data):
    return bytes([tag << 3 | 2]) + varint(len(data)) + data


def feature(value):
    if isinstance(value, Pictures):
        items = value.files
    elif isinstance(value, Encoded):
        pack = zlib.compress if value.encoding == "zlib" else bytes
        items = [pack(step.tobytes()) for step in value.values]
    elif value.dtype.kind == "U":
        items = [text.encode() for text in value.ravel().tolist()]
    elif value.dtype.kind == "f":
        return framed(2, framed(1, value.astype("<f4").tobytes()))
    else:
        return framed(3, framed(1, b"".join(varint(int(number)) for number in value.ravel().tolist())))
    return framed(1, b"".join(framed(1, item) for item in items))


def checksum(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def record(payload):
    length = struct.pack("<Q", len(payload))
    return length + checksum(length) + payload + checksum(payload)


def example(episode):
    entries = (framed(1, key.encode()) + framed(2, feature(value)) for key, value in episode.items())
    return framed(1, b"".join(framed(1, entry) for entry in entries))


def described(value, per_step):
    if isinstance(value, Pictures):
        return {"image": {"shape": {"dimensions": ["-1", "-1", "3"]}, "dtype": value.dtype}}
    values, encoding = value if isinstance(value, Encoded) else (value, "none")
    if values.dtype.kind == "U":
        return {"text": {}}
    shape = {"dimensions": [str(n) for n in values.shape[per_step:]]}
    return {"tensor": {"shape": shape, "dtype": values.dtype.name, "encoding": encoding}}


def features_of(episode):
    root = {"featuresDict": {"features": {}}}
    for key, value in episode.items():
        *groups, name = key.split("/")
        members = root["featuresDict"]["features"]
        for group in groups:
            members = members.setdefault(group, {"featuresDict": {"features": {}}})["featuresDict"][
                "features"
            ]
        members[name] = described(value, key.startswith("steps/"))
    members = root["featuresDict"]["features"]
    if "steps" in members:
        members["steps"] = {"sequence": {"feature": members["steps"], "length": "-1"}}
    return root


def write_rlds(folder, splits, name="robot"):
    """`splits` maps names to lists of shards; a shard is a list of episodes, keyed as in a record."""
    folder.mkdir(parents=True)
    listed = []
    for split, shards in splits.items():
        size = 0
        for number, episodes in enumerate(shards):
            with open(folder / f"{name}-{split}.tfrecord-{number:05}-of-{len(shards):05}", "wb") as file:
                size += sum(file.write(record(example(episode))) for episode in episodes)
        listed.append({"name": split, "numBytes": str(size), "shardLengths": [str(len(s)) for s in shards]})
    (folder / "dataset_info.json").write_text(json.dumps({"name": name, "splits": listed}))
    (folder / "features.json").write_text(json.dumps(features_of(next(iter(splits.values()))[0][0])))
    return folder


def robot_episode(rng, steps, **observations):
    last = np.arange(steps) == steps - 1
    return {
        "steps/action": rng.normal(size=(steps, 7)).astype(np.float32),
        "steps/observation/state": rng.normal(3, 2, (steps, 4)).astype(np.float32),
        **{f"steps/observation/{name}": value for name, value in observations.items()},
        "steps/reward": rng.random(steps, np.float32),
        "steps/discount": np.ones(steps, np.float32),
        "steps/is_first": np.arange(steps) == 0,
        "steps/is_last": last,
        "steps/is_terminal": last,
        "steps/language_instruction": np.array(["öffne die Tür"] * steps),
        "episode_metadata/episode_id": np.array(rng.integers(100), np.int32),
    }
