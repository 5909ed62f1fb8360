"""What a TFDS folder says of itself: its splits, their shards, and its features."""

from __future__ import annotations

from typing import NamedTuple

from rlstats.aliases import Json
from rlstats.errors import RlstatsError, some
from rlstats.files.documents import metadata_json
from rlstats.files.location import Location
from rlstats.storage.rlds.features import STEPS, Leaf, leaves_of
from rlstats.storage.signatures import tfds_versions

_USUAL_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"


class TfdsShard(NamedTuple):
    location: Location
    episodes: int
    episode_bytes: int
    """On average."""


class TfdsFolder(NamedTuple):
    splits: dict[str, list[TfdsShard]]
    leaves: list[Leaf]


def read_folder(root: Location) -> TfdsFolder:
    names = {entry.name for entry in root.entries()}
    if "dataset_info.json" not in names and (versions := tfds_versions(root, names)):
        raise RlstatsError(f"{root} holds the versions {some(versions)} of one dataset. Name one of them.")
    with metadata_json(root.child("dataset_info.json")) as info:
        # Converting in place keeps the first format, and lists the new one as an alternative.
        container = info.get("fileFormat") or "tfrecord"
        if "tfrecord" not in (container, *info.get("alternativeFileFormats", ())):
            # `tfds convert_format` is no remedy: TFDS 4.9 fails to convert array_record and parquet.
            raise RlstatsError(
                f"{root} is stored as {container}, and rlstats reads RLDS only from TFRecord files. Prepare "
                "it again with `tfds build --file_format tfrecord`, or convert it with the script in "
                "docs/reference/rlds.md."
            )
        splits = {str(split["name"]): _shards(root, info["name"], split) for split in info.get("splits", [])}
    with metadata_json(root.child("features.json")) as features:
        leaves = leaves_of(features)
    if not any(leaf.key.startswith(f"{STEPS}/") for leaf in leaves):
        raise RlstatsError(f"{root} is a TFDS dataset without `steps`, and so not RLDS. Check the path.")
    files = [shard.location for shards in splits.values() for shard in shards]
    if missing := [file.name for file in files if file.name not in names and not file.stat()]:
        raise RlstatsError(
            f"{root} lacks {some(missing, 3)}, which dataset_info.json lists. Download all shards."
        )
    return TfdsFolder(splits, leaves)


def _shards(root: Location, dataset: str, split: Json) -> list[TfdsShard]:
    lengths = [int(length) for length in split.get("shardLengths", [])]
    if min(lengths, default=0) < 0:
        raise ValueError("a shard's length is negative")
    each = int(split.get("numBytes", 0)) // max(sum(lengths), 1)
    shards = []
    for number, length in enumerate(lengths):
        index, count = (f"{n:0{max(5, len(str(len(lengths))))}}" for n in (number, len(lengths)))
        name = (split.get("filepathTemplate") or _USUAL_TEMPLATE).format(
            DATASET=dataset,
            SPLIT=split["name"],
            FILEFORMAT="tfrecord",
            SHARD_INDEX=index,
            NUM_SHARDS=count,
            SHARD_X_OF_Y=f"{index}-of-{count}",
        )
        shards.append(TfdsShard(root.child(name), length, each))
    return shards
