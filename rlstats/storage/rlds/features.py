"""From TFDS's features.json to the flat lists in a record, and how each becomes an array."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from rlstats.aliases import Json, Shape

STEPS, METADATA = "steps", "episode_metadata"
FLAT_VALUES, ROW_LENGTHS = "ragged_flat_values", "ragged_row_lengths_"
Dimensions = tuple[int | None, ...]

_KINDS = {
    "featuresDict": "FeaturesDict",
    "sequence": "Sequence",
    "tensor": "Tensor",
    "classLabel": "ClassLabel",
    "image": "Image",
    "video": "Video",
    "audio": "Audio",
    "boundingBox": "BBoxFeature",
    "text": "Text",
}
_SUBCLASSES = {"Dataset": "Sequence", "Scalar": "Tensor", "LabeledImage": "Image"}
# What these classes hold unless they say otherwise.
_TENSORS: dict[str, Json] = {
    "Tensor": {},
    "Audio": {},
    "ClassLabel": {"dtype": "int64"},
    "BBoxFeature": {"dtype": "float32", "shape": [4]},
    "Text": {"dtype": "string"},
}


class Leaf(NamedTuple):
    """One list of a record, and the array that is made of it."""

    path: str
    key: str
    dtype: str
    """NumPy's name, bfloat16, or string. Of a picture, that of its pixels."""
    row_shape: Shape | None
    """None for a lone value, which has no rows."""
    encoding: str = "none"
    """none, bytes, zlib, picture, or unknown."""
    item_size: int | None = 1
    """The values in each string of bytes, if that is fixed."""
    lengths: bool = False
    """The array holds the number of rows in each string, not their values."""
    optional: bool = False


def leaves_of(features: Json) -> list[Leaf]:
    """Raises one of the usual errors of a document that is not as it should be."""
    return sorted(_walk(features, "", ()))


def _walk(node: Json, key: str, sequences: Dimensions) -> Iterator[Leaf]:
    kind, content = _unwrapped(node)
    if kind == "FeaturesDict":
        for name, member in content.get("features", {}).items():
            yield from _walk(member, f"{key}/{name}" if key else name, sequences)
    elif kind == "Sequence":
        yield from _walk(content["feature"], key, (*sequences, _dimension(content.get("length", 0))))
    elif kind in ("Image", "Video"):
        frames = _shape(content)[:1] if kind == "Video" else ()
        yield from _lists(key, (*sequences, *frames), (), content.get("dtype", "uint8"), "picture")
    elif kind in _TENSORS and not (content.get("lazyDecode") or content.get("use_encoder")):
        yield from _tensor(key, sequences, _TENSORS[kind] | content)
    else:
        yield Leaf(_path(key), key, kind, (), "unknown")


def _unwrapped(node: Json) -> tuple[str, Json]:
    if "type" not in node and "jsonFeature" not in node:
        known = [(kind, node[name]) for name, kind in _KINDS.items() if name in node]
        return known[0] if known else (_class(node), {})
    # As TFDS wrote every feature before 4.5, and still writes those without a message of their own.
    content = node["content"] if "type" in node else node["jsonFeature"]["json"]
    content = json.loads(content) if isinstance(content, str) else content
    kind = _SUBCLASSES.get(_class(node), _class(node))
    return kind, {"features": content} if kind == "FeaturesDict" and not node.get("proto_cls") else content


def _class(node: Json) -> str:
    return str(node.get("type") or node["pythonClassName"]).rpartition(".")[2]


def _dimension(stored: Any) -> int | None:
    return None if stored is None or int(stored) < 0 else int(stored)


def _shape(content: Json) -> Dimensions:
    shape = content.get("shape", [])
    return tuple(map(_dimension, shape.get("dimensions", []) if isinstance(shape, dict) else shape))


def _tensor(key: str, sequences: Dimensions, content: Json) -> Iterator[Leaf]:
    shape, encoding = _shape(content), (content.get("encoding") or "none").lower()
    dtype = "string" if content["dtype"] in ("object", "str", "bytes") else content["dtype"]
    if dtype not in ("string", "bfloat16"):
        np.dtype(dtype)
    if shape.count(None) > 1:
        leaves = [
            *_lists(f"{key}/shape", sequences, (len(shape),), "int32", "none"),
            *_lists(f"{key}/value", sequences, shape, dtype, encoding),
        ]
    else:
        leaves = list(_lists(key, sequences, shape, dtype, encoding))
    return (leaf._replace(optional=bool(content.get("optional"))) for leaf in leaves)


def _lists(key: str, sequences: Dimensions, shape: Dimensions, dtype: str, encoding: str) -> Iterator[Leaf]:
    """What varies in size from step to step has no row a step. It is all its items, beside their lengths."""
    path, axes = _path(key), (*sequences, *shape)
    fixed = _fixed_tail(axes[1:])
    size = int(np.prod(_fixed_tail(shape))) if None not in shape else None
    stored = f"{key}/{FLAT_VALUES}" if len(sequences) > 1 else key
    if len(fixed) >= len(axes) - 1:
        yield Leaf(path, stored, dtype, fixed if axes else None, encoding, size)
        return
    values = Leaf(f"{path}/{FLAT_VALUES}", stored, dtype, fixed, encoding, size)
    yield values
    levels = [f"{ROW_LENGTHS}{level}" for level in range(max(len(sequences), 1))]
    yield from (Leaf(f"{path}/{name}", f"{key}/{name}", "int64", ()) for name in levels[:-1])
    if size is None and encoding != "none":
        yield values._replace(path=f"{path}/{levels[-1]}", lengths=True)


def _fixed_tail(axes: Dimensions) -> Shape:
    """Those after the last unknown one."""
    return (*_fixed_tail(axes[:-1]), axes[-1]) if axes and axes[-1] is not None else ()


def _path(key: str) -> str:
    first, _, rest = key.partition("/")
    return rest if first == STEPS else key if first == METADATA and rest else f"{METADATA}/{key}"
