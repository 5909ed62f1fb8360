"""`tf.Example`, declared so that each feature can be found, and later parsed, on its own."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rlstats.aliases import Bytes
from rlstats.errors import import_extra

_protobuf: Any = {
    name: import_extra(f"google.protobuf.{name}", "rlds", "reading RLDS")
    for name in ("descriptor_pb2", "message", "message_factory", "text_format")
}

# On the wire a message, and a packed list of floats, are strings of bytes. Declared as such they stay
# unparsed, and floats go straight to NumPy.
_DECLARATION = """
name: "rlstats_example.proto" package: "rlstats" syntax: "proto3"
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
message_type { name: "Features" field { name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED } }
message_type {
  name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "feature" number: 2 type: TYPE_BYTES }
}
message_type {
  name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes" number: 1 type_name: "Strings" oneof_index: 0 }
  field { name: "floats" number: 2 type_name: "Strings" oneof_index: 0 }
  field { name: "integers" number: 3 type_name: "Integers" oneof_index: 0 }
}
message_type { name: "Strings" field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "Integers" field { name: "value" number: 1 type: TYPE_INT64 label: LABEL_REPEATED } }
"""
_MESSAGES = _protobuf["message_factory"].GetMessages(
    [_protobuf["text_format"].Parse(_DECLARATION, _protobuf["descriptor_pb2"].FileDescriptorProto())]
)


def features_in(payload: Bytes) -> Iterator[tuple[str, int, bytes]]:
    """Each feature's key, its offset in the payload, and its bytes. Raises ValueError."""
    end = next((frame for frame in range(2, 7) if _framed(len(payload) - frame) == len(payload)), 0)
    for entry in _parsed("Example", payload.data).features.entries:
        feature = entry.feature
        end += _framed(_framed(len(entry.key.encode())) + _framed(len(feature)))
        yield entry.key, end - len(feature), feature
    if end != len(payload):
        raise ValueError("it is not laid out as TensorFlow writes it")


def listed_values(feature: bytes | memoryview, kind: str) -> Any:
    """The feature's list, which must be one of `bytes`, (packed) `floats` or `integers`. Raises
    ValueError.
    """
    message = _parsed("Feature", feature)
    if (found := message.WhichOneof("kind")) not in (kind, None):
        raise ValueError(f"it holds {found} where features.json calls for {kind}")
    return getattr(message, kind).value


def _parsed(name: str, data: bytes | memoryview) -> Any:
    try:
        return _MESSAGES[f"rlstats.{name}"].FromString(data)
    except _protobuf["message"].DecodeError:
        raise ValueError("it is no tf.Example") from None


def _framed(size: int) -> int:
    """With its tag and its length, which takes a byte for every seven bits."""
    return 1 + max(1, -(-size.bit_length() // 7)) + size
