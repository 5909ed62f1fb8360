"""Decode the features of a `tf.Example` into arrays, as TFDS's features.json describes them.

A record stores each feature as one flat list. Whatever disagrees with features.json raises ValueError.
"""

from __future__ import annotations

import functools
import json
import math
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Json, Shape
from rlstats.errors import import_extra
from rlstats.storage.base import BYTES, MAX_CHUNK_BYTES, TEXT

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
    """NumPy's name for the type, bfloat16, or string. For a picture it is the type of the pixels."""
    row_shape: Shape | None
    """It is None for a single value, which has no rows."""
    encoding: str = "none"
    """One of none, bytes, zlib, picture and unknown."""
    item_size: int | None = 1
    """The number of values in each string of bytes, if that is fixed."""
    lengths: bool = False
    """Whether the array holds the number of rows in each string, in place of their values."""
    optional: bool = False


def leaves_of(features: Json) -> list[Leaf]:
    """Return the arrays that features.json describes. A malformed one raises ValueError or the like."""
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
    """Return a feature's class and its settings, from either way in which TFDS writes them."""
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
    """Yield the arrays of one stored list.

    A feature whose size varies from step to step has no row for each step. It becomes one array of all its
    items, and arrays of their lengths.
    """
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
    """Return the axes after the last unknown one."""
    return (*_fixed_tail(axes[:-1]), axes[-1]) if axes and axes[-1] is not None else ()


def _path(key: str) -> str:
    first, _, rest = key.partition("/")
    return rest if first == STEPS else key if first == METADATA and rest else f"{METADATA}/{key}"


_protobuf: Any = {
    name: import_extra(f"google.protobuf.{name}", "rlds", "reading RLDS", package="protobuf")
    for name in ("descriptor_pb2", "message", "message_factory", "text_format")
}

# Protobuf parses each feature, but `_members` finds them: protobuf tells no offsets, and copies all that it
# parses. Nearly all of a record is pictures, and copying them took four fifths of the time.
# A packed list of floats is a string of bytes on the wire. Declared as one, it goes straight to NumPy.
_DECLARATION = """
name: "rlstats_feature.proto" package: "rlstats" syntax: "proto3"
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Strings" oneof_index: 0 }
  field { name: "floats" number: 2 type_name: "Strings" oneof_index: 0 }
  field { name: "integers" number: 3 type_name: "Integers" oneof_index: 0 }
}
message_type { name: "Strings" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Integers" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""
_FEATURE = _protobuf["message_factory"].GetMessages(
    [_protobuf["text_format"].Parse(_DECLARATION, _protobuf["descriptor_pb2"].FileDescriptorProto())]
)["rlstats.Feature"]
_LIST_KINDS = {field.number: field.name for field in _FEATURE.DESCRIPTOR.fields}
_NOT_AN_EXAMPLE = "it is no tf.Example"


def features_in(payload: memoryview) -> dict[str, slice]:
    """Return where each feature lies in a record's payload."""
    found = {}
    for _, features in _members(payload, slice(0, len(payload))):
        for _, entry in _members(payload, features):
            members = dict(_members(payload, entry))
            found[str(payload[members.get(1, slice(0))], "utf-8")] = members.get(2, slice(0, 0))
    return found


def listed_values(feature: memoryview, kind: str) -> Any:
    """Return a feature's list, which must be of `kind`: bytes, floats (packed into strings) or integers."""
    try:
        message = _FEATURE.FromString(feature)
    except _protobuf["message"].DecodeError:
        raise ValueError(_NOT_AN_EXAMPLE) from None
    _expect(kind, message.WhichOneof("kind"))
    return getattr(message, kind).value


def string_sizes(feature: memoryview, kind: str) -> list[int]:
    """Return the length of each string that `listed_values` would give, without copying them."""
    sizes = []
    for number, listed in _members(feature, slice(0, len(feature))):
        _expect(kind, _LIST_KINDS.get(number))
        sizes += [string.stop - string.start for _, string in _members(feature, listed)]
    return sizes


def _expect(kind: str, found: str | None) -> None:
    if found not in (kind, None):
        raise ValueError(f"it holds {found} where features.json calls for {kind}")


def _members(data: memoryview, message: slice) -> Iterator[tuple[int, slice]]:
    """Yield the number and place of each field of a message. All must be a tag, a length and some bytes."""
    at, end = message.start, message.stop
    while at < end:
        tag, size = data[at], 0
        for place, byte in enumerate(data[at + 1 : at + 6]):
            size |= (byte & 0x7F) << 7 * place
            if byte < 0x80:
                break
        else:
            raise ValueError(_NOT_AN_EXAMPLE)
        at += 2 + place + size
        if tag & 0x87 != 2 or at > end:
            raise ValueError(_NOT_AN_EXAMPLE)
        yield tag >> 3, slice(at - size, at)


@functools.cache
def dtype_of(leaf: Leaf) -> np.dtype[Any]:
    if leaf.encoding == "picture" or leaf.dtype == "string":
        return BYTES if leaf.encoding == "picture" else TEXT
    return np.dtype("int64" if leaf.lengths else "float32" if leaf.dtype == "bfloat16" else leaf.dtype)


def shape_of(leaf: Leaf, feature: memoryview) -> Shape:
    """Return the shape of a feature's array, with as little decoding as possible."""
    kind = _list_kind(leaf)
    if kind == "integers":
        return _shaped(leaf, len(listed_values(feature, kind)))
    sizes = string_sizes(feature, kind)
    if kind == "floats":
        return _shaped(leaf, sum(sizes) // 4)
    if leaf.lengths:
        return (len(sizes),)
    if leaf.encoding not in ("bytes", "zlib"):
        return _shaped(leaf, len(sizes))
    if leaf.item_size is None:
        return _shaped(leaf, sum(_unpacked(leaf, item).size for item in listed_values(feature, kind)))
    return _shaped(leaf, len(sizes) * leaf.item_size)


def decode(leaf: Leaf, feature: memoryview) -> NDArray[Any]:
    """Return a feature's whole array."""
    items, dtype = listed_values(feature, _list_kind(leaf)), dtype_of(leaf)
    if leaf.lengths:
        return np.array([_shaped(leaf, _unpacked(leaf, item).size)[0] for item in items], dtype)
    values: NDArray[Any]
    if dtype.hasobject:
        cells = (np.frombuffer(item, np.uint8) for item in items) if leaf.encoding == "picture" else items
        values = np.fromiter(cells, dtype, len(items))
    elif leaf.encoding != "none":
        values = np.concatenate([np.empty(0, dtype), *(_unpacked(leaf, item) for item in items)])
    elif dtype.kind == "f":  # Even float64 is stored as float32.
        values = np.frombuffer(b"".join(items), "<f4").astype(dtype, copy=False)
    else:  # And uint64 by its bits, which this cast restores.
        values = np.array(items, np.int64).astype(dtype, copy=False)
    return values.reshape(_shaped(leaf, values.size))


def _list_kind(leaf: Leaf) -> str:
    kind = dtype_of(leaf).kind
    return "bytes" if kind == "O" or leaf.encoding != "none" else "floats" if kind == "f" else "integers"


def _shaped(leaf: Leaf, count: int) -> Shape:
    width = math.prod(leaf.row_shape or ())
    if count % max(width, 1) or (leaf.row_shape is None and count != 1):
        raise ValueError(f"its {count:,} values do not fit the shape {leaf.row_shape or ()} in features.json")
    return () if leaf.row_shape is None else (count // max(width, 1), *leaf.row_shape)


def _unpacked(leaf: Leaf, item: bytes) -> NDArray[Any]:
    """Return one step's values, from the encoding `bytes` or `zlib`."""
    stored = np.dtype("uint16" if leaf.dtype == "bfloat16" else leaf.dtype).newbyteorder("<")
    due = None if leaf.item_size is None else leaf.item_size * stored.itemsize
    if leaf.encoding == "zlib":
        inflater = zlib.decompressobj()
        try:
            item = inflater.decompress(item, MAX_CHUNK_BYTES if due is None else due + 1)
        except zlib.error as error:
            raise ValueError(error) from None
        if not inflater.eof:
            raise ValueError("a step is cut short, or inflates to more than its shape allows")
    if due not in (None, len(item)):
        raise ValueError(f"a step has {len(item):,} bytes where features.json calls for {due:,}")
    values = np.frombuffer(item, stored)
    return (values.astype(np.uint32) << 16).view(np.float32) if leaf.dtype == "bfloat16" else values
