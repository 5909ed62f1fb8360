"""`Store`, the interface of every file format, and the records that describe its arrays."""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints, Shape
from rlstats.errors import RlstatsError
from rlstats.files.buffers import PIECE_BYTES, Scratch, borrow
from rlstats.files.location import Blob, Location

if TYPE_CHECKING:
    from rlstats.storage.columns import ArrayColumn


class Clip(NamedTuple):
    """The part of a video file that shows one episode. Times are seconds within the file."""

    location: Location
    start: float
    """The time from which the episode's timestamps count."""
    stop: float
    """Where the metadata says that the episode ends."""
    limit: float
    """Where another episode begins, at or after `stop`. No row may take a frame from there on."""


class VideoIndex(NamedTuple):
    """Which video file, and which seconds of it, show each row of a camera. Nothing here decodes."""

    clips: list[Clip]
    ends: Ints
    """For each clip, the row of the array at which it ends."""
    period: float
    """The seconds from one row to the next."""
    timestamps: Callable[[range], Floats]
    """Given all rows of a clip, it returns their seconds since the clip's start."""
    depths: Floats | None = None
    """For a depth camera, the distance that each 12-bit code stands for."""

    def in_units(self, frame: NDArray[Any]) -> NDArray[Any]:
        """Turn a depth camera's codes into distances. Other frames are returned as they are."""
        return frame if self.depths is None or frame.itemsize == 1 else self.depths.take(frame, mode="clip")


Box = tuple[slice, ...]
Content = Literal["values", "text", "bytes", "video", "nothing"]
"""What an array holds. Text and bytes are strings of any length. An array of nothing has not even a shape."""
# Wide rows get taller pieces, up to this size, since each column of a piece has a fixed cost.
WIDE_PIECE_BYTES, WIDE_PIECE_ROWS = 8 << 20, 128
MAX_CHUNK_BYTES = 2 << 30
AHEAD_BYTES = 32 << 20
# These are marked as h5py marks them, so that every back end describes such rows alike.
BYTES = np.dtype(object, metadata={"vlen": np.dtype(np.uint8)})
TEXT = np.dtype(object, metadata={"vlen": str})


class Spec(NamedTuple):
    """What an array is and how it is stored. Arrays that are alike may share one."""

    shape: Shape
    dtype: np.dtype[Any]
    """The stored type, with its byte order. It is `object` for anything without a NumPy equivalent."""
    chunks: Shape | None = None
    storage: str = "contiguous"
    """A few words that are shown to the user, and have no other use."""
    problem: str | None = None
    """Why the values cannot be read, and the remedy."""
    caution: str | None = None
    """A warning for whoever reads the values."""
    image_codec: bool = False
    decoding: Hashable = None
    """Whatever the store needs in order to decode the values."""
    content: Content = "values"
    codecs: tuple[str, ...] = ()
    """The names of its filters and compressors, in the order of writing."""
    elsewhere: bool = False
    """Whether its values lie in other arrays or files, as those of a virtual dataset do."""

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    @property
    def grid(self) -> Shape:
        """The number of chunks along each axis."""
        return tuple(-(-n // c) for n, c in zip(self.shape, self.chunks or self.shape, strict=True))


class NpyHeader(NamedTuple):
    """The length of a .npy file's header, and whether the values follow in Fortran order."""

    header_bytes: int
    fortran: bool


class Array(NamedTuple):
    """A small, picklable reference to an array. Its store reads it."""

    path: str
    spec: Spec
    address: Any = None
    """Where the store found the bytes, so that it need not look again."""


Run = tuple[Array, int, int]
"""An array, a first row, and the row after the last."""


class Tile(NamedTuple):
    """A box of an array, in the shape that it is stored in. The memory is reused for the next tile."""

    origin: Shape
    values: NDArray[Any]

    @property
    def box(self) -> Box:
        return tuple(slice(at, at + n) for at, n in zip(self.origin, self.values.shape, strict=True))


class Store(ABC):
    """A read-only tree of arrays, safe under threads. Paths have no leading slash, and the root is "".

    A format implements `arrays` and `read_box`. The other methods have defaults, which it may speed up.
    """

    format: str
    _blob: Blob | None = None

    def __init__(self, location: Location) -> None:
        self.location, self.is_remote = location, not location.is_local
        self.linked_files: set[Location] = set()
        """Other files that hold data of the arrays listed so far."""

    @property
    def blob(self) -> Blob:
        """The open file of a store that is one file. If two threads open it at once, either will do."""
        self._blob = blob = self._blob or self.location.open()
        return blob

    def members(self, group: str = "") -> list[str]:
        """Return the names in a group, sorted. There are none if the group does not exist."""
        return names_in(group, (array.path for array in self.arrays(group)))

    @abstractmethod
    def arrays(self, path: str = "") -> list[Array]:
        """Return the array at `path`, or every array below it. A broken link is an array with a `problem`."""

    def columns(self, groups: Sequence[str], threads: int = 1) -> list[ArrayColumn] | None:
        """Return the arrays below many groups by name, if all have the same names and that is quick."""
        return None

    def attributes(self, path: str = "") -> dict[str, Any]:
        """Return the attributes of a group or an array."""
        return {}

    @abstractmethod
    def read_box(self, array: Array, box: Box, scratch: Scratch) -> NDArray[Any]:
        """Read one whole chunk, cropped to the array, or one run of unchunked storage.

        The result may lie in `scratch`.
        """

    def leads_back(self, group: str) -> bool:
        """Return whether a group is a link to one above it, which `arrays` does not follow."""
        return False

    def may_have_attribute(self, name: str) -> bool:
        """Return False if the root surely lacks this attribute, and that can be told cheaply."""
        return True

    def read_whole(self, array: Array) -> NDArray[Any]:
        """Read a small array of any kind, such as a scalar, strings or a table of episode ends."""
        shape = self._readable(array).shape
        return self.read(array, 0, shape[0]) if shape else self.read_box(array, (), Scratch()).copy()

    def absent_chunks(self, array: Array) -> int:
        """Return how many chunks are not stored, and so read as the fill value."""
        return 0

    def contradictions(self) -> list[str]:
        """Return a message for each piece of metadata that disagrees with the data.

        This is for metadata that rlstats ignores, but the format's own loader relies on.
        """
        return []

    def absent_rows(self, array: Array) -> Iterator[int]:
        """Yield the first row of each band of chunks in which a chunk is absent.

        This looks for every chunk, so call it only if `absent_chunks` is not 0.
        """
        spec = array.spec
        if spec.chunks is None:
            yield from [0] * self.absent_chunks(array)
            return
        tops, *across = (range(0, n, side) for n, side in zip(spec.shape, spec.chunks, strict=True))
        for top in tops:
            if any(self._lacks_chunk(array, (top, *rest)) for rest in itertools.product(*across)):
                yield top

    def _lacks_chunk(self, array: Array, origin: Shape) -> bool:
        return False

    def tile_shape(self, array: Array) -> Shape:
        """Return the shape of the boxes in which an array is read."""
        return array.spec.chunks or piece_shape(array.spec.shape, array.spec.dtype.itemsize)

    def files(self) -> list[Location]:
        """Return the files that hold this store, without `linked_files`."""
        return [self.location]

    def side_files(self) -> list[Location]:
        """Return the files beside `files` that shape results too, such as metadata and videos."""
        return []

    def video_index(self, array: Array) -> VideoIndex:
        """Return where the frames lie of an array whose content is video."""
        raise NotImplementedError

    def listing_bytes(self, path: str) -> int:
        """Return about how many bytes are read to list a group's arrays, if more than headers are."""
        return 0

    def prefetch_listing(self, paths: Sequence[str]) -> None:  # noqa: B027
        """Tell a remote store that the arrays at and below these paths will be listed."""

    def prefetch(self, runs: Sequence[Run]) -> None:  # noqa: B027
        """Tell a remote store that these rows will be read, so that it can send for them all at once."""

    def stored_bytes(self) -> int:
        return sum(file.state().size for file in self.files())

    def close(self) -> None:
        """Release files and locks now, not with the last reference. No other thread may be reading."""
        self._blob = None

    def tiles(self, array: Array, start: int, stop: int, height: int = 0) -> Iterator[Tile]:
        """Yield the tiles of rows `start` to `stop`, in a fixed order, one band of chunks after another.

        A band has `height` rows, which must be whole chunks, or else as many as is quickest.
        """
        spec = self._readable(array)
        if start >= stop or not spec.nbytes:
            return
        quickest, *sides = self.tile_shape(array)
        height = height or quickest
        bands = range(start - start % height if spec.chunks else start, stop, height)
        across = [
            [slice(at, min(at + side, n)) for at in range(0, n, side)]
            for n, side in zip(spec.shape[1:], sides, strict=True)
        ]
        # Prefetching gains nothing for a single chunk.
        fetches = self.is_remote and (len(bands) > 1 or any(len(cuts) > 1 for cuts in across))
        stride = max(1, AHEAD_BYTES * spec.shape[0] // (spec.nbytes * height)) if fetches else 0
        with borrow() as scratch:
            for number, top in enumerate(bands):
                first = max(top, start)
                if stride and not number % stride:
                    self.prefetch([(array, first, min(top + 2 * stride * height, stop))])
                band = slice(top, min(top + height, spec.shape[0] if spec.chunks else stop))
                for rest in itertools.product(*across):
                    values = self.read_box(array, (band, *rest), scratch)
                    yield Tile((first, *[side.start for side in rest]), values[first - top : stop - top])

    def read_into(self, array: Array, start: int, out: NDArray[Any]) -> None:
        """Fill `out` with the rows from `start`, converting to its dtype."""
        for tile in self.tiles(array, start, start + len(out)):
            top = tile.origin[0] - start
            out[(slice(top, top + len(tile.values)), *tile.box[1:])] = tile.values

    def read_runs(self, runs: Sequence[Run], out: NDArray[Any]) -> None:
        """Fill `out` with these runs of rows, end to end. All rows must have one shape and dtype."""
        at = 0
        for array, start, stop in runs:
            self.read_into(array, start, out[at : at + stop - start])
            at += stop - start

    def read_column(self, column: ArrayColumn, runs: Ints, out: NDArray[Any]) -> None:
        """Do as `read_runs` does, for runs that are rows of an array's number, a first row and a stop."""
        separate = [(column[number], start, stop) for number, start, stop in runs.tolist()]
        if self.is_remote:
            self.prefetch(separate)
        self.read_runs(separate, out)

    def read(self, array: Array, start: int, stop: int) -> NDArray[Any]:
        """Return rows `start` to `stop` as a new array in native byte order."""
        spec = self._readable(array)
        if not 0 <= start <= stop <= spec.shape[0]:
            raise IndexError(f"rows {start}:{stop} are outside {array.path}")
        out = np.empty((stop - start, *spec.shape[1:]), spec.dtype.newbyteorder("="))
        self.read_into(array, start, out)
        return out

    def _readable(self, array: Array) -> Spec:
        if array.spec.problem or array.spec.content == "video":
            raise self.fault(array, array.spec.problem or "it is a video. Choose another field.")
        return array.spec

    def fault(self, array: Array, cause: str) -> RlstatsError:
        """Return an error that names the store and the array.

        If a transfer has failed, raise that instead.
        """
        self.location.raise_transfer_failure()
        return RlstatsError(f"{self.location}: {array.path or 'data'}: {cause}")

    def damaged(self, array: Array, box: Box, cause: object) -> RlstatsError:
        if isinstance(cause, RlstatsError):
            return cause
        rows = f"rows {box[0].start} to {box[0].stop - 1}" if box else "its value"
        return self.fault(array, f"{rows} cannot be read ({cause}). Restore the file from a good copy.")


def piece_shape(shape: Shape, itemsize: int) -> Shape:
    """Return the shape in which unchunked storage is read: whole rows, or part of one if they are huge."""
    row = math.prod(shape[1:]) * itemsize
    if row > WIDE_PIECE_BYTES:
        return (1, *piece_shape(shape[1:], itemsize))
    rows = PIECE_BYTES // max(row, 1)
    if len(shape) < 3:
        rows = max(rows, min(WIDE_PIECE_ROWS, WIDE_PIECE_BYTES // max(row, 1)))
    return (max(rows, 1), *shape[1:])


def oversized_chunk(chunks: Shape, dtype: np.dtype[Any]) -> str | None:
    """Return the `problem` of an array whose chunks are too large to decode, or None."""
    size = math.prod(chunks) * dtype.itemsize
    if size <= MAX_CHUNK_BYTES:
        return None
    return f"one chunk decodes to {size / 2**30:,.1f} GiB, and the limit is 2 GiB. Rechunk the array."


def is_within(path: str, group: str) -> bool:
    """Return whether a path is the group's own, or lies below it."""
    return not group or path == group or path.startswith(f"{group}/")


def names_in(group: str, paths: Iterable[str]) -> list[str]:
    """Return the names right below a group, sorted, given paths at or below it."""
    return sorted({path[len(group) :].lstrip("/").partition("/")[0] for path in paths} - {""})


class ListedStore(Store):
    """A store that knows the paths of all its arrays once it is open, and describes each on demand."""

    def __init__(self, location: Location, paths: Collection[str]) -> None:
        super().__init__(location)
        self._index(paths)

    def _index(self, paths: Collection[str]) -> None:
        self._paths = paths
        self._groups: dict[str, set[str]] = {}
        for path in paths:
            while path:
                path, _, last = path.rpartition("/")
                self._groups.setdefault(path, set()).add(last)

    @abstractmethod
    def _array(self, path: str) -> Array: ...

    def _below(self, path: str) -> list[str]:
        """Return the paths of the array at `path` and of all arrays below it."""
        if not path:
            return sorted(self._paths, key=lambda one: one.split("/"))
        inner = [one for name in self.members(path) for one in self._below(f"{path}/{name}")]
        return [path, *inner] if path in self._paths else inner

    def members(self, group: str = "") -> list[str]:
        return sorted(self._groups.get(group, ()))

    def arrays(self, path: str = "") -> list[Array]:
        return list(map(self._array, self._below(path)))


_HUGE_BYTES, _HUGE_CHUNKS, _LEAST_STORED_SHARE = 64 << 30, 1 << 24, 1000


def refuse_unwritten(spec: Spec, pieces: int, count_stored: Callable[[int], int]) -> Spec:
    """Return `spec`, with a problem if the array is huge and hardly any of it is stored.

    Scanning its fill value could take days. Stored whole, it would have `pieces` chunks or files.
    `count_stored` may stop counting at the number that it is given.
    """
    is_huge = spec.nbytes > _HUGE_BYTES or math.prod(spec.grid) > _HUGE_CHUNKS
    if spec.problem or not is_huge:
        return spec
    enough = pieces // _LEAST_STORED_SHARE + 1
    stored = count_stored(enough)
    if stored >= enough:
        return spec
    amount = f"almost nothing is stored ({stored:,} of {pieces:,} chunks)" if stored else "nothing is stored"
    return spec._replace(
        problem=f"its shape is {spec.shape}, but {amount}. Resize it to the rows that were written, or leave "
        "it out with --exclude."
    )
