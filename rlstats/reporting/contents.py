"""Decide what of a dataset fits into a report, and read it. Every rank must call the functions with a job."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

import numpy as np

from rlstats.aliases import Floats, Ints, Json
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.stream import Stream
from rlstats.diagnosis.cameras import stored_bytes
from rlstats.diagnosis.report import CheckReport, ColumnLabels
from rlstats.errors import counted
from rlstats.formats.stats import Stats
from rlstats.pairing import derivation_of
from rlstats.parallel.job import Job
from rlstats.reporting.curves import Signal, distribution
from rlstats.reporting.films import film
from rlstats.stats.field import reordered

DETAIL_BYTES = 18_000_000
"""What the curves and frames of episodes may take of a page. Curves leave half of it to cameras."""
_MOST_FIELDS, _MOST_COLUMNS, _MOST_CAMERAS = 32, 1024, 6
_PEERS, _LEAST_SAMPLE, _MOST_SAMPLE = 100, 20, 500
_POINTS = (2000, 1000, 500, 250, 100)
_LEAST_FRAMES, _MOST_FRAMES, _FRAME_BYTES = 12, 100, 3500
_ROLES = ("observation", "action", "reward")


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
        if 0 < (width := math.prod(field.row_shape)) <= room and len(fitting) < _MOST_FIELDS:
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
        """Give the first episodes their frames, and a suspect twice as many. Return how many got any."""
        if not self._cameras:
            return 0
        frames = room // _FRAME_BYTES // len(self._cameras)
        weights = np.array([1 + (episode in self._suspects) for episode in self.details])
        weights = weights[weights.cumsum() * _LEAST_FRAMES <= frames]
        shares, episodes = weights / max(weights.sum(), 1), list(self.details)[: len(weights)]
        counts = np.minimum(shares * frames, _MOST_FRAMES).astype(int)

        def read(i: int) -> list[Json]:
            size = int(shares[i] * room / len(self._cameras))
            return [film(camera, episodes[i], int(counts[i]), size) for camera in self._cameras]

        costs = np.minimum(counts, self._dataset.episodes.length[episodes]) * sum(
            map(stored_bytes, self._cameras)
        )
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
        if self._cameras and self._filmed < len(self.details):
            text += f" Of those, {self._filmed:,} have camera frames."
        if self._check.omitted_suspects:
            text += f" The table shows the worst {len(self._suspects):,} suspects as such. "
            text += "`rlstats check --suspects` lists them all."
        return text

    def distributions(self, returns: Floats, stats: Stats | None, has_chunks: bool) -> Iterator[Json]:
        """Yield a group of histograms for the episodes and for each field, each beside the statistics."""
        if self._dataset.has_episodes:
            values = {"length": self._dataset.episodes.length.astype(float), "return": returns}
            columns = [
                distribution(own[self._chosen], stats.episodes.get(name) if stats else None)
                | {"label": name, "hasDrifted": any(change.kind == name for change in self._check.drift)}
                for name, own in values.items()
                if np.isfinite(own).any()
            ]
            yield {"title": "Episodes", "remark": f"all {len(self._chosen):,}", "columns": columns}
        for signal in self.signals:
            name, labels = signal.field.name, ColumnLabels(signal.field.row_shape)
            given = reordered(stats[name], signal.names) if stats and name in stats else None
            # Statistics of action chunks or of deltas do not describe the stored values.
            if (
                stats
                and given
                and (derivation_of(stats, name) or (has_chunks and signal.field.role == "action"))
            ):
                given = given.stored
            given = given if given and math.prod(given.shape) == signal.width else None
            drifted = {change.column for change in self._check.drift if change.field == name}
            columns = [
                distribution(own, given, i)
                | {"label": signal.label(i), "hasDrifted": labels.at(i) in drifted}
                for i, own in enumerate(signal.sample.T)
            ]
            remark = (
                counted(len(signal.sample), "row") + f" of {self.peers_label}" * self._dataset.has_episodes
            )
            yield {"title": name, "remark": remark, "columns": columns}
