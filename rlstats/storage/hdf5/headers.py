"""Read the headers of HDF5 objects directly. The library takes about 100 microseconds for each.

The parser in `kernels.hdf5` interprets nothing but shapes and addresses. The library describes the first
dataset of each kind, and later ones differ from it only in those. Anything unexpected gives None, and is left
to the library.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Ints, Shape
from rlstats.files.location import Blob
from rlstats.files.threads import thread_map
from rlstats.kernels import hdf5 as parser
from rlstats.kernels.compiler import c_address
from rlstats.storage.base import Array, Spec
from rlstats.storage.batches import is_worth_a_kernel
from rlstats.storage.columns import address_of
from rlstats.storage.hdf5.chunks import chunk_bytes

_SUPERBLOCK, _UNDEFINED = struct.Struct("<9s4x2s9xQ8xQQ8xQ"), 2**64 - 1
_GROUP = np.int64(parser.GROUP).tobytes()
_BATCH, _USUAL_WORDS, _MOST_WORDS = 1000, 1 << 17, 1 << 25
_MOST_REMEMBERED = 1 << 14
# A larger array may have a problem of its size, which only the library's route looks for.
_MOST_BYTES, _MOST_CHUNKS = 1 << 30, 1 << 20


class GroupHeader(NamedTuple):
    """The header of a group."""

    members: dict[str, int]
    """For each name, the address of its header, or -1 for a soft link."""
    attributes: bytes
    """The whole header, in which the name of each attribute occurs, or nothing if there are none."""


class ArrayHeader(NamedTuple):
    """The header of a dataset."""

    form: bytes
    """Equal, in any file, for datasets of one shape, type, fill value, layout and pipeline."""
    places: list[int]
    """The offset and the size of its values, or of each of its chunks in turn if they are few."""


class ManyHeaders(NamedTuple):
    """The headers of many objects. An unknown one has an empty form."""

    forms: list[bytes]
    kinds: NDArray[np.int32]
    """For each object, the number of its form."""
    bounds: Ints
    found: Ints
    """Object i holds `found[bounds[i] : bounds[i + 1]]`: its members' addresses, or its places."""


def _read_from_blob(file: Blob, words: memoryview, at: int, size: int, offset: int) -> int:
    with contextlib.suppress(OSError, OverflowError):
        if 0 <= size <= 8 * (len(words) - at) and offset >= 0:
            content = file.read_up_to(offset, size)
            words.cast("B")[8 * at : 8 * at + len(content)] = content
            return len(content)
    return -1


def _interpreted(function: Callable[..., int]) -> Callable[..., int]:
    """Return what the interpreter runs for a kernel of the parser. It can read remote files too."""
    return _read_from_blob if function.__name__ == "read_words" else function


class _Workspace(threading.local):
    """The arrays that a thread's calls of the parser work in."""

    def __init__(self, words: int) -> None:
        sizes = (_BATCH, 1 << 15, 1 << 12, 1 << 13, words, words, 2 * _BATCH + 2, 2)
        arrays = [np.empty(size, np.int64) for size in sizes]
        self._file = np.array([-1, 0, 0, c_address("pread")], np.int64)
        self._views = [array.data for array in arrays]
        self.addresses, self.header, _, _, self.forms, self.found, self.edges, _ = self._views
        self._compiled = parser.read_objects.bind(*arrays, self._file)

    def parse(self, file: Blob, count: int, whole: bool) -> _Workspace | None:
        """Parse the first `count` addresses. Return the workspace with the results, if any is enough."""
        fitted = None
        if is_worth_a_kernel(count) and (place := file.on_disk()):
            self._file[: parser.PREAD] = place
            fitted = self._compiled(count, int(whole))
        if fitted is None or file.on_disk() != place:
            fitted = parser.read_objects.twin(_interpreted)(*self._views, file, count, whole)
        if fitted or len(self.forms) >= _MOST_WORDS:
            return self if fitted else None
        larger = _Workspace(16 * len(self.forms))
        larger.addresses[:] = self.addresses
        return larger.parse(file, count, whole)


_WORKSPACE = _Workspace(_USUAL_WORDS)


def root_address(file: Blob) -> int | None:
    """Return the address of the root's header, if the file is complete and of the classic kind."""
    try:
        start, sizes, base, end, driver, root = _SUPERBLOCK.unpack(file.read_up_to(0, _SUPERBLOCK.size))
    except (OSError, struct.error):
        return None
    is_classic = (start, sizes, base, driver) == (b"\x89HDF\r\n\x1a\n\0", b"\x08\x08", 0, _UNDEFINED)
    return root if is_classic and root < end <= file.size else None


def read_header(file: Blob, address: int) -> GroupHeader | ArrayHeader | None:
    """Read one header, from a file with 8-byte addresses and no user block."""
    if not 0 <= address < 1 << 63:
        return None
    _WORKSPACE.addresses[0] = address
    if not (space := _WORKSPACE.parse(file, 1, True)) or not space.edges[2]:
        return None
    form, found = space.forms[: space.edges[2]].tobytes(), space.found[: space.edges[3]].tolist()
    if not form.startswith(_GROUP):
        return ArrayHeader(form, found)
    if (names := (_names_of_small if len(found) < 64 else names_of)(form)) is None:
        return None
    header = space.header[: space.forms[parser.HEADER_WORDS]].tobytes()
    return GroupHeader(dict(zip(names, found, strict=True)), header)


def read_headers(file: Blob, addresses: Ints, threads: int) -> ManyHeaders | None:
    """Read many headers at once, without their attributes."""
    pieces = [addresses[first : first + _BATCH] for first in range(0, len(addresses), _BATCH)]
    read = thread_map(functools.partial(_read_batch, file), pieces, threads)
    if len(batches := [batch for batch in read if batch]) < len(read):
        return None
    numbers: dict[bytes, int] = {}
    kinds = np.concatenate([_numbered(batch.forms, numbers)[batch.kinds] for batch in batches])
    bounds = np.concatenate([[0], *(np.diff(batch.bounds) for batch in batches)]).cumsum()
    return ManyHeaders(list(numbers), kinds, bounds, np.concatenate([batch.found for batch in batches]))


def _read_batch(file: Blob, addresses: Ints) -> ManyHeaders | None:
    if not file.on_disk():  # Each header would take several requests, one after another.
        return None
    np.asarray(_WORKSPACE.addresses)[: len(addresses)] = addresses
    if not (space := _WORKSPACE.parse(file, len(addresses), False)):
        return None
    edges, numbers = np.array(space.edges[: 2 * len(addresses) + 2], np.int64), dict[bytes, int]()
    forms, spans = space.forms[: edges[-2]].tobytes(), itertools.pairwise((8 * edges[::2]).tolist())
    kinds = _numbered([forms[start:stop] for start, stop in spans], numbers)
    return ManyHeaders(list(numbers), kinds, edges[1::2], np.array(space.found[: edges[-1]], np.int64))


def _numbered(forms: list[bytes], numbers: dict[bytes, int]) -> NDArray[np.int32]:
    """Return the number of each form, and give the next ones to those that are new."""
    return np.array([numbers.setdefault(form, len(numbers)) for form in forms], np.int32)


def names_of(form: bytes) -> list[str] | None:
    """Return the names of a group's members, or None if the form is not that of a sound group."""
    if not form.startswith(_GROUP):
        return None
    words: Any = memoryview(form).cast("q")
    end = parser.HEAP + words[parser.HEAP_WORDS]
    heap, offsets = form[8 * parser.HEAP : 8 * end], words[end:]
    if offsets and not 0 < min(offsets) <= max(offsets) < heap.rfind(0):
        return None
    names = [heap[at : heap.index(0, at)].decode("utf-8", "surrogateescape") for at in offsets]
    # The format has no checksums, but it keeps names in order, and each begins a word.
    is_in_order = all(itertools.starmap(operator.lt, itertools.pairwise(["", *names])))
    return names if is_in_order and not functools.reduce(operator.or_, offsets, 0) % 8 else None


# The files of a folder mostly have the same groups.
_names_of_small = functools.lru_cache(maxsize=64)(names_of)


class Known(NamedTuple):
    spec: Spec
    is_raw: bool
    """Whether the values can be read from their places, without the library."""


# What the library has said about each form, in whichever file. Episodes differ in length, and so do their
# chunks. A form without those shapes is a kind, and one array of a kind tells the specs of all others.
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
    return form[: 8 * parser.SIZE] + form[8 * parser.KIND :]


def _reshaped(model: Spec, form: bytes) -> Spec | None:
    """Return the spec of an array like `model` that has the shapes of this form, unless they are unusual."""
    words = memoryview(form).cast("q")
    shape, sides = (tuple(words[at : at + words[parser.AXES]]) for at in (parser.SHAPE, parser.SIDES))
    if model.chunks is None:
        spec = model._replace(shape=shape)
        is_usual = spec.nbytes == words[parser.SIZE]
    else:
        spec = model._replace(shape=shape, chunks=sides, storage=storage_text(sides, model.codecs))
        is_usual = chunk_bytes(spec) <= _MOST_BYTES and math.prod(spec.grid) < _MOST_CHUNKS
    return spec if is_usual and 0 < spec.nbytes <= _MOST_BYTES else None


def _remember(table: dict[bytes, Known], key: bytes, value: Known) -> Known:
    if len(table) >= _MOST_REMEMBERED:
        table.clear()
    table[key] = value
    return value
