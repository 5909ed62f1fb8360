"""Decide what of a dataset fits into a report, and read it. Every rank must call the functions with a job."""

from __future__ import annotations

import base64
import io
import math
from collections.abc import Collection, Iterator

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats, Ints, Json
from rlstats.datasets.cameras import Camera
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.cameras import stored_bytes
from rlstats.diagnosis.report import CheckReport, ColumnLabels
from rlstats.errors import RlstatsError, counted
from rlstats.formats.stats import Stats
from rlstats.images import channel_axis
from rlstats.pairing import derivation_of
from rlstats.parallel.job import Job
from rlstats.reporting.curves import Signal, distribution
from rlstats.stats.field import reordered
from rlstats.storage.frames import Frame

DETAIL_BYTES = 18_000_000
"""What the curves and frames of episodes may take of a page. Curves leave half of it to cameras."""
_MOST_FIELDS, _MOST_COLUMNS, _MOST_CAMERAS = 32, 1024, 6
_PEERS, _LEAST_SAMPLE, _MOST_SAMPLE = 100, 20, 500
_POINTS = (2000, 1000, 500, 250, 100)
_LEAST_FRAMES, _MOST_FRAMES, _FRAME_BYTES = 12, 100, 3500
_ROLES = ("observation", "action", "reward")
# WebP takes no taller picture. It encodes squares of 16 pixels, which must not span two frames.
_TALLEST, _SQUARE = 16383, 16
# With so many bytes for each, frames are made larger and sharper.
_AMPLE_BYTES = 8000


def plotted_fields(
    dataset: Dataset, check: CheckReport, named: Collection[Field], cameras: list[Field]
) -> tuple[list[Field], dict[str, str]]:
    """Return the fields of numbers and the cameras to show, and why each of the others does not fit."""
    flagged = {sign.field for suspect in check.suspects for sign in suspect.signs}
    roles = _ROLES if dataset.with_role("observation") else (*_ROLES, "info")
    wanted = [
        field
        for field in map(dataset.field, check.checked)
        if field.kind == "numeric" and (field.role in roles or field in named or field.name in flagged)
    ]
    fitting, unplotted, room = list[Field](), {}, _MOST_COLUMNS
    for field in sorted(
        wanted, key=lambda one: (one.role not in ("action", "reward"), math.prod(one.row_shape))
    ):
        if (width := math.prod(field.row_shape)) <= room and len(fitting) < _MOST_FIELDS:
            fitting.append(field)
            room -= width
        else:
            unplotted[field.name] = f"a page has room for {_MOST_COLUMNS:,} columns in {_MOST_FIELDS} fields"
    unplotted |= {one.name: f"a page has room for {_MOST_CAMERAS} cameras" for one in cameras[_MOST_CAMERAS:]}
    ordered = sorted(
        (one for one in wanted if one in fitting), key=lambda one: (*_ROLES, one.role).index(one.role)
    )
    return ordered + cameras[:_MOST_CAMERAS], unplotted


class Contents:
    """The plots of a report. Episodes are given by their positions in the dataset."""

    def __init__(
        self, dataset: Dataset, chosen: Ints, check: CheckReport, fields: list[Field], job: Job
    ) -> None:
        self._dataset, self._chosen, self._check = dataset, chosen, check
        self._suspects = {int(dataset.episodes.numbers.searchsorted(s.episode)): s for s in check.suspects}
        suspects = np.array(list(self._suspects), np.int64)
        sound = np.random.default_rng(0).permutation(np.setdiff1d(chosen, suspects))
        self._are_peers_sound = len(sound) >= min(len(chosen), 5)
        self._peers = np.sort((sound if self._are_peers_sound else chosen)[:_PEERS])
        self.signals = [Signal(dataset, one, self._peers, job) for one in fields if one.kind == "numeric"]
        self._cameras = [Stream(dataset, one) for one in fields if one.kind != "numeric"]
        # However many suspects there are, the reader needs a few sound episodes to compare them with.
        few = _LEAST_SAMPLE
        wanted = np.r_[suspects[:few], sound[:few], suspects[few:], sound[few:_MOST_SAMPLE]]
        self.details, size = self._curves(wanted, len(suspects) + few, job)
        self._filmed = self._add_films(DETAIL_BYTES - size, job)

    def _curves(self, wanted: Ints, needed: int, job: Job) -> tuple[dict[int, Json], int]:
        """Read as many episodes as fit, at the finest resolution that leaves room for the first `needed`."""
        room = DETAIL_BYTES // (2 if self._cameras else 1)
        for points in _POINTS:
            sizes = sum((signal.size(wanted, points) for signal in self.signals), np.full(len(wanted), 100))
            if sizes[:needed].sum() <= room:
                break
        fitting = wanted[sizes.cumsum() <= room]

        def read(episode: int) -> list[Json]:
            signs = self._suspects[episode].signs if episode in self._suspects else ()
            return [
                one.curves(
                    episode, points, {c for s in signs if s.field == one.field.name for c in s.columns}
                )
                for one in self.signals
            ]

        in_order, most = sorted(fitting.tolist()), max((one.bytes_each for one in self.signals), default=0)
        costs = self._dataset.episodes.length[in_order] * sum(one.field.row_bytes for one in self.signals)
        found = job.map("plots", costs, lambda i: read(in_order[i]), bytes_each=most)
        curves = dict(zip(in_order, found, strict=True))
        details = {episode: {"curves": curves[episode], "films": []} for episode in fitting.tolist()}
        return details, int(sizes[: len(fitting)].sum())

    def _add_films(self, room: int, job: Job) -> int:
        """Give the first episodes their frames, and a suspect twice as many. Return how many have theirs."""
        if not self._cameras:
            return len(self.details)
        frames = room // _FRAME_BYTES // len(self._cameras)
        weights = np.array([1 + (episode in self._suspects) for episode in self.details])
        weights = weights[weights.cumsum() * _LEAST_FRAMES <= frames]
        shares, episodes = weights / weights.sum(), list(self.details)[: len(weights)]
        counts = np.minimum(shares * frames, _MOST_FRAMES).astype(int)

        def read(i: int) -> list[Json]:
            size = int(shares[i] * room / len(self._cameras))
            return [film(camera, episodes[i], int(counts[i]), size) for camera in self._cameras]

        frame_bytes = sum(map(stored_bytes, self._cameras))
        costs = np.minimum(counts, self._dataset.episodes.length[episodes]) * frame_bytes
        found = job.map("thumbnails", costs.astype(int), read, bytes_each=64 << 20)
        for episode, films in zip(episodes, found, strict=True):
            self.details[episode]["films"] = films
        return len(weights)

    @property
    def peers_label(self) -> str:
        """What the band and the distributions are taken from."""
        return counted(len(self._peers), "sound episode" if self._are_peers_sound else "episode")

    @property
    def coverage(self) -> str:
        """Sentences that tell the reader which episodes have plots."""
        total, suspects = len(self._chosen), len(self._suspects.keys() & self.details.keys())
        text = "Every episode is in the table and has plots."
        if not self._dataset.has_episodes:
            text = "No episodes are known, so the rows of each file are plotted as they are stored."
        elif len(self.details) < total:
            all_suspects = len(self._suspects) + self._check.omitted_suspects
            text = (
                f"All {total:,} episodes are in the table. To keep the page small, {len(self.details):,} "
                f"have plots: {suspects:,} of the {counted(all_suspects, 'suspect')}, and a random sample "
                f"of {len(self.details) - suspects:,} others."
            )
        if self._filmed < len(self.details):
            text += f" Of those, {self._filmed:,} have camera frames."
        if self._check.omitted_suspects:
            text += f" The table shows the worst {len(self._suspects):,} suspects as such. "
            text += "`rlstats check --suspects` lists them all."
        return text

    def distributions(self, returns: Floats, stats: Stats, has_chunks: bool) -> Iterator[Json]:
        """Yield a group of histograms for the episodes and for each field, each beside the statistics."""
        if self._dataset.has_episodes:
            values = {"length": self._dataset.episodes.length.astype(float), "return": returns}
            columns = [
                distribution(own[self._chosen], stats.episodes.get(name))
                | {"label": name, "hasDrifted": any(change.kind == name for change in self._check.drift)}
                for name, own in values.items()
                if np.isfinite(own).any()
            ]
            yield {"title": "Episodes", "remark": f"all {len(self._chosen):,}", "columns": columns}
        for signal in self.signals:
            name, labels = signal.field.name, ColumnLabels(signal.field.row_shape)
            given = reordered(stats[name], signal.names) if name in stats else None
            # Statistics of action chunks or of deltas do not describe the stored values.
            if given and (derivation_of(stats, name) or (has_chunks and signal.field.role == "action")):
                given = given.stored
            given = given if given and math.prod(given.shape) == signal.width else None
            drifted = {change.column for change in self._check.drift if change.field == name}
            columns = [
                distribution(own, given, i)
                | {"label": signal.label(i), "hasDrifted": labels.at(i) in drifted}
                for i, own in enumerate(signal.sample.T)
            ]
            whose = f" of {self.peers_label}" * self._dataset.has_episodes
            yield {"title": name, "remark": counted(len(signal.sample), "row") + whose, "columns": columns}


def film(stream: Stream, episode: int, frames: int, size: int) -> Json:
    """Return so many evenly spaced frames of an episode, one below the other, in at most `size` bytes."""
    from PIL import Image

    start, stop = stream.bounds[stream.episodes.searchsorted([episode, episode + 1])].tolist()
    side, quality = (256, 70) if size > min(frames, stop - start) * _AMPLE_BYTES else (160, 45)
    stride = max(1, math.ceil((stop - start) / min(frames, _TALLEST // side)))
    thumbnails: list[NDArray[np.uint8]] = []
    shape, problem = (side, side), "This episode has no frames."
    try:
        for _, frame in Camera(stream, stride).frames(start, stop):
            picture = Image.fromarray(_as_bytes(frame)).convert("RGB")
            if not thumbnails:
                aspect, scale = picture.width / picture.height, min(1, side / max(picture.size))
                width, height = (math.ceil(length * scale) for length in picture.size)
                shape = width, math.ceil(height / _SQUARE) * _SQUARE
            thumbnails.append(np.asarray(picture.resize(shape, Image.Resampling.BILINEAR, reducing_gap=1)))
    except RlstatsError as error:
        problem = str(error)
    if not thumbnails:
        return {"name": stream.field.name, "problem": problem}
    steps = min(len(thumbnails) * stride, stop - start)
    while len(strip := _encoded(thumbnails, quality)) > size and len(thumbnails) > 1:
        thumbnails, stride = thumbnails[::2], 2 * stride
    facts = {"name": stream.field.name, "aspect": aspect, "steps": steps, "stride": stride}
    return facts | {"frames": len(thumbnails), "strip": strip}


def _as_bytes(frame: Frame) -> NDArray[np.uint8]:
    """Return a frame, or the last of a stack, as RGB or grey bytes. Depth is stretched to its range."""
    axis = channel_axis(frame.shape)
    frame = np.atleast_3d(frame) if axis is None else np.moveaxis(frame, axis, -1)
    frame = frame.reshape(-1, *frame.shape[-3:])[-1]
    channels = frame.shape[-1]
    frame = frame[..., -3:] if channels % 3 == 0 else frame[..., :3] if channels == 4 else frame[..., -1]
    if frame.dtype == np.uint8:
        return np.ascontiguousarray(frame)
    values = np.nan_to_num(frame.astype(float), posinf=0, neginf=0)
    low, high = values.min(), values.max()
    if frame.ndim == 3 and low >= 0 and high <= 255:
        low, high = 0, 1 if high <= 1 else 255
    return np.asarray(255 * (values - low) / ((high - low) or 1), np.uint8)


def _encoded(thumbnails: list[NDArray[np.uint8]], quality: int) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.concatenate(thumbnails)).save(file, "WEBP", quality=quality, method=2)
    return base64.b64encode(file.getvalue()).decode()
