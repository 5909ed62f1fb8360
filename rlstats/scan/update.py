"""`fit --update`: tell the files that are already counted from those that are new, grown or changed."""

from __future__ import annotations

import collections
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from rlstats.aliases import Ints
from rlstats.datasets.dataset import Dataset, Source
from rlstats.describe.opening import assemble
from rlstats.describe.survey import SurveyOptions, survey
from rlstats.errors import RlstatsError, UsageError, log, some
from rlstats.files.location import Location
from rlstats.files.places import is_url, unpinned
from rlstats.formats.stats import SourceRecord, Stats
from rlstats.parallel.job import Job
from rlstats.scan.combining import combine
from rlstats.scan.growth import episodes_by_source, episodes_counted, has_only_grown
from rlstats.scan.options import DEFAULTS, FitOptions, differences
from rlstats.selectors import format_ranges

_REFIT = "Its old rows cannot be taken out again, so fit the whole dataset afresh."
# A few new files alone might be taken for another layout than all the files were.
_GUESSED_LAYOUTS = ("plain", "d4rl", "step-files", "episode-axis")
_NOT_WITH_UPDATE = {
    "episodes": "whose numbers new files would shift. Use merge",
    "exclude_episodes": "whose numbers new files would shift. Use merge",
    "weights": "since a mixture has no true counts. Update each dataset's own fit, then merge those",
}


def inherited_options(earlier: Stats, given: FitOptions) -> FitOptions:
    """The earlier fit's options carry over. Any that are given must agree with them."""
    if not earlier.sources:
        raise RlstatsError(
            f"{earlier.label} does not say which files it counted. Fit the new ones, then merge."
        )
    for option, why in _NOT_WITH_UPDATE.items():
        if getattr(given, option) or earlier.selection.get(option):
            raise UsageError(f"--update does not go with --{option.replace('_', '-')}, {why}.")
    stated = {name: value for name, value in given.to_selection().items() if value != DEFAULTS[name]}
    if conflicts := differences(stated, earlier.selection, {*stated, "transform"}):
        raise RlstatsError(
            f"the options differ from those of {earlier.label}: {'; '.join(conflicts)}. Leave them out, and "
            "the earlier ones apply."
        )
    try:
        return FitOptions(**earlier.selection)
    except (TypeError, UsageError) as error:
        raise RlstatsError(
            f"{earlier.label} has options that this rlstats cannot follow ({error}). Fit afresh."
        ) from None


class Uncounted(NamedTuple):
    dataset: Dataset
    """The files that are new, or have grown."""
    grown: dict[int, SourceRecord]
    """For each of its sources that has grown, the record of what it was."""

    def new_episodes(self, chosen: Ints | None) -> Ints | None:
        """Those of `chosen` that are not counted yet."""
        if not self.grown:
            return chosen
        wanted = np.zeros(len(self.dataset.episodes), bool)
        wanted[slice(None) if chosen is None else chosen] = True
        for source, record in self.grown.items():
            assert record.extent
            old = episodes_by_source(self.dataset)[source][: record.extent.episodes]
            counted = record.episodes or format_ranges(range(len(old)))
            if (format_ranges(np.flatnonzero(wanted[old])) or "0:0") != counted:
                raise RlstatsError(
                    f"episodes {counted} of {record.path} were counted, but others of that time are selected "
                    "now. Fit the whole dataset afresh."
                )
            wanted[old] = False
        return np.flatnonzero(wanted)

    def added_to(self, earlier: Stats, new: Stats, chosen: Ints | None) -> Stats:
        """A source that has grown keeps one record, as in a whole fit."""
        total, sources = combine([earlier, new]), list(new.sources)
        for source in self.grown:
            own = episodes_by_source(self.dataset)[source]
            sources[source] = sources[source]._replace(episodes=episodes_counted(own, chosen))
        return replace(
            total, sources=(*(s for s in earlier.sources if s not in self.grown.values()), *sources)
        )


def open_uncounted(
    paths: Sequence[Location], earlier: Stats, options: FitOptions, job: Job
) -> Uncounted | None:
    """None if there is nothing new. Files that are counted are only fingerprinted."""
    counted = {record.fingerprint: record for record in earlier.sources}
    reading, layout = options.reading, earlier.origin.get("layout")
    if layout in _GUESSED_LAYOUTS and not (reading.layout or reading.episode_pattern):
        reading = replace(reading, layout=layout)
    surveys = survey(paths, SurveyOptions(reading, True, frozenset(counted)), job)
    new = [found for found in surveys if _digest(found.source) not in counted]
    known = [found.source for found in surveys if _digest(found.source) in counted]
    dataset = assemble(new, reading) if new else None
    grown = job.team.on_root(lambda: _grown(dataset, earlier, known)) if dataset else {}
    _refuse_changed(earlier, known, [found.source for i, found in enumerate(new) if i not in grown])
    _warn_about_copies(earlier, known)
    _warn_about_subsets(earlier, known)
    log.info("%s of %s files are already counted", f"{len(known):,}", f"{len(surveys):,}")
    return Uncounted(dataset, grown) if dataset else None


def _grown(dataset: Dataset, earlier: Stats, known: Sequence[Source]) -> dict[int, SourceRecord]:
    present, grown = set(map(_digest, known)), dict[int, SourceRecord]()
    for record in earlier.sources:
        if record.fingerprint not in present and (extent := record.extent) and extent.closing:
            for number, source in enumerate(dataset.sources):
                if number not in grown and has_only_grown(dataset, number, extent):
                    log.info(
                        "%s has grown: its first %s episodes are counted",
                        source.location,
                        f"{extent.episodes:,}",
                    )
                    grown[number] = record
                    break
    return grown


def _path(source: Source) -> str:
    return unpinned(str(source.location.absolute()))


def _digest(source: Source) -> str:
    assert source.fingerprint
    return source.fingerprint.digest


def _warn_about_copies(earlier: Stats, known: Sequence[Source]) -> None:
    """A whole fit would count a copy beside its original, so leaving it out must not go unsaid."""
    places = collections.Counter(record.fingerprint for record in earlier.sources)
    paths = {unpinned(record.path) for record in earlier.sources}
    for source in sorted(known, key=lambda source: _path(source) not in paths):
        places[_digest(source)] -= 1
        if places[_digest(source)] < 0:
            log.warning(
                "%s looks like a copy of a file that is counted, and is left out. If it is new data, fit the "
                "whole dataset afresh.",
                source.location,
            )


def _warn_about_subsets(earlier: Stats, known: Sequence[Source]) -> None:
    """A merge of unlike selections keeps none of them, and only its sources tell what was left out."""
    present = {_digest(source) for source in known}
    partial = [
        f"{r.episodes} of {r.path}" for r in earlier.sources if r.episodes and r.fingerprint in present
    ]
    if partial and not earlier.selection.get("split"):
        log.warning(
            "%s counted episodes %s. --update adds no others from there", earlier.label, some(partial, 3)
        )


def _refuse_changed(earlier: Stats, known: Sequence[Source], new: Sequence[Source]) -> None:
    by_digest = {record.fingerprint: record for record in earlier.sources}
    by_path = {unpinned(record.path): record for record in earlier.sources}
    # Where the counted files' folders are now.
    moves = {
        (os.path.dirname(unpinned(by_digest[_digest(s)].path)), os.path.dirname(_path(s))) for s in known
    }
    for source in known:
        record = by_path.get(_path(source))
        if record and record.fingerprint != _digest(source):
            raise _changed(source, record, earlier)
        _refuse_rewritten(source, by_digest[_digest(source)], earlier)
    present = {_digest(source) for source in known}
    unseen: dict[str, list[SourceRecord]] = {}
    for record in earlier.sources:
        if record.fingerprint not in present:
            unseen.setdefault(os.path.basename(unpinned(record.path)), []).append(record)
    for source in new:
        path = _path(source)
        if path in by_path:
            raise _changed(source, by_path[path], earlier)
        for record in unseen.get(os.path.basename(path), ()):
            if (os.path.dirname(unpinned(record.path)), os.path.dirname(path)) in moves:
                raise _changed(source, record, earlier)
            if is_url(path) or is_url(record.path):  # Their fingerprints may differ for the same bytes.
                raise RlstatsError(
                    f"{source.location} may be a copy of {record.path}, which {earlier.label} counted. If it "
                    "is, name that place instead, or fit afresh. If it is new data, fit it alone and merge."
                )
            if not os.path.exists(record.path):
                raise RlstatsError(
                    f"{source.location} may be {record.path}, which {earlier.label} counted, moved and "
                    f"changed. "
                    "If it is, fit afresh. If it is new data, fit it alone and merge."
                )


def _refuse_rewritten(source: Source, record: SourceRecord, earlier: Stats) -> None:
    """A sampled fingerprint can miss a small edit, but the same inode with a new time gives it away."""
    assert source.fingerprint
    stamp = source.fingerprint.stamp
    in_place = record.path == _path(source) and record.identity.split(":")[0] == stamp.split(":")[0]
    if in_place and record.identity != stamp:
        raise RlstatsError(
            f"{source.location} has changed since {earlier.label} counted it: it was written to. {_REFIT}"
        )


def _changed(source: Source, record: SourceRecord, earlier: Stats) -> RlstatsError:
    assert source.fingerprint
    size = source.fingerprint.size
    reason = (
        "its content differs" if size == record.size else f"it had {record.size:,} bytes and has {size:,}"
    )
    return RlstatsError(f"{source.location} has changed since {earlier.label} counted it: {reason}. {_REFIT}")
