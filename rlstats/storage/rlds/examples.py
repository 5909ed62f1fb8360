"""`tf.Example`. Protobuf parses each feature; only finding them is done here.

Protobuf tells no offsets, and copies all that it parses. Nearly all of a record is pictures, and copying
them took four fifths of the time.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rlstats.errors import import_extra

_protobuf: Any = {
    name: import_extra(f"google.protobuf.{name}", "rlds", "reading RLDS", package="protobuf")
    for name in ("descriptor_pb2", "message", "message_factory", "text_format")
}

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
_KINDS = {field.number: field.name for field in _FEATURE.DESCRIPTOR.fields}
_NOT_AN_EXAMPLE = "it is no tf.Example"


def features_in(payload: memoryview) -> dict[str, slice]:
    """Where each feature lies in the payload. Like the others here, it raises ValueError."""
    found = {}
    for _, features in _members(payload, slice(0, len(payload))):
        for _, entry in _members(payload, features):
            members = dict(_members(payload, entry))
            found[str(payload[members.get(1, slice(0))], "utf-8")] = members.get(2, slice(0, 0))
    return found


def listed_values(feature: memoryview, kind: str) -> Any:
    """The feature's list, which must be one of `bytes`, `floats` (packed into strings) or `integers`."""
    try:
        message = _FEATURE.FromString(feature)
    except _protobuf["message"].DecodeError:
        raise ValueError(_NOT_AN_EXAMPLE) from None
    _expect(kind, message.WhichOneof("kind"))
    return getattr(message, kind).value


def string_sizes(feature: memoryview, kind: str) -> list[int]:
    """The lengths of what `listed_values` would give, for `bytes` or `floats`."""
    sizes = []
    for number, listed in _members(feature, slice(0, len(feature))):
        _expect(kind, _KINDS.get(number))
        sizes += [string.stop - string.start for _, string in _members(feature, listed)]
    return sizes


def _expect(kind: str, found: str | None) -> None:
    if found not in (kind, None):
        raise ValueError(f"it holds {found} where features.json calls for {kind}")


def _members(data: memoryview, message: slice) -> Iterator[tuple[int, slice]]:
    """Each field's number and place, in a message whose fields are all a tag, a length and some bytes."""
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
