"""What the library has said about each form of header, in whichever file, so that it is asked only once.

Episodes differ in length, and so do the shapes of their chunks. All that is left of a form without those is
its kind, and one array of a kind tells the specs of all others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from rlstats.aliases import Shape
from rlstats.kernels.hdf5 import AXES, KIND, SHAPE, SIDES, SIZE
from rlstats.storage.base import Array, Spec
from rlstats.storage.columns import address_of
from rlstats.storage.hdf5.headers import ArrayHeader

_MOST_REMEMBERED = 1 << 14
# A larger array may have a problem of its size, which only the library's route looks for.
_MOST_BYTES, _MOST_CHUNKS = 1 << 30, 1 << 20


class Known(NamedTuple):
    spec: Spec
    is_raw: bool
    """Whether the values can be read from their places, without the library."""


_FORMS: dict[bytes, Known] = {}
_KINDS: dict[bytes, Known] = {}


def storage_text(sides: Shape, filters: Sequence[str]) -> str:
    return ", ".join([f"chunks {'x'.join(map(str, sides))}", *filters])


def known(form: bytes) -> Known | None:
    """Return what arrays of this form are, or None if the library has to say."""
    found = _FORMS.get(form)
    if not found and (model := _KINDS.get(_kind(form))) and (spec := _reshaped(model.spec, form)):
        found = _remember(_FORMS, form, Known(spec, model.is_raw))
    return found


def learn(header: ArrayHeader, array: Array) -> None:
    """Take note of the library's description of an array, if it agrees with what the header seemed to say."""
    _, spec, address = array
    is_raw = address is not None or spec.decoding is not None
    agrees = not is_raw or (address or None) == address_of(spec, header.places)
    if agrees and not spec.problem and spec.nbytes <= _MOST_BYTES:
        _remember(_FORMS, header.form, Known(spec, is_raw))
        if _reshaped(spec, header.form) == spec:
            _remember(_KINDS, _kind(header.form), Known(spec, is_raw))


def _kind(form: bytes) -> bytes:
    return form[: 8 * SIZE] + form[8 * KIND :]


def _reshaped(model: Spec, form: bytes) -> Spec | None:
    """Return the spec of an array like `model` that has the shapes of this form, unless they are unusual."""
    words = memoryview(form).cast("q")
    shape, sides = (tuple(words[at : at + words[AXES]]) for at in (SHAPE, SIDES))
    if model.chunks is None:
        spec = model._replace(shape=shape)
        is_usual = spec.nbytes == words[SIZE]
    else:
        spec = model._replace(shape=shape, chunks=sides, storage=storage_text(sides, model.codecs))
        is_usual = (
            math.prod(sides) * spec.dtype.itemsize <= _MOST_BYTES and math.prod(spec.grid) < _MOST_CHUNKS
        )
    return spec if is_usual and 0 < spec.nbytes <= _MOST_BYTES else None


def _remember(table: dict[bytes, Known], key: bytes, value: Known) -> Known:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value
