"""Which fields of a batch are normalized, and the steps that are left until a batch has been gathered."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rlstats.aliases import Batch
from rlstats.datasets.column_names import column_names
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.normalized import fields_to_normalize, matched_to, normalized_fields, target_of
from rlstats.datasets.selection import apply_verdict
from rlstats.derived.chunk_options import ChunkOptions
from rlstats.derived.chunks import ActionChunks
from rlstats.errors import RlstatsError
from rlstats.formats.stats import Stats
from rlstats.loader.request import BatchRequest, Offsets
from rlstats.pairing import Target, derivation_of, is_for_rewards, normalizers_for, singled_out
from rlstats.stats.bulk import BulkNormalizer
from rlstats.stats.normalizer import Normalizer, output_dtype


class Normalization(NamedTuple):
    normalizers: dict[str, Normalizer]
    """By stored field."""
    chunks: list[ActionChunks]
    """The actions whose statistics are of deltas, or of each step of a chunk."""
    windows: dict[str, Offsets]
    """The user's, and those that the chunks need."""
    targets: list[Target]


class Recipe(NamedTuple):
    """How a loader normalizes its batches, for a replay buffer that is mixed with it to follow."""

    stats: Stats
    formula: Mapping[str, Any]
    targets: list[Target]
    zero_pad: bool
    summed: list[str]
    """The rewards that are sums over several steps."""
    fields: dict[str, str]
    """The name of the target behind each normalized array of a batch."""


def plan_normalization(
    dataset: Dataset, read: Sequence[Field], windows: Mapping[str, Offsets], request: BatchRequest
) -> Normalization:
    """Of the fields that are `read`, those that `apply` would change."""
    for field in read:
        column_names(dataset, field)  # Datasets whose columns differ cannot share a batch.
    stats, windows = request.stats, dict(windows)
    if stats is None:
        return Normalization({}, [], windows, [])
    formula, within = request.formula, copy.copy(dataset)
    within.fields = {field.name: field for field in read}
    if not (singled_out(formula) or is_for_rewards(formula) or any(apply_verdict(f)[0] for f in read)):
        raise RlstatsError(
            f"the batch has no floating-point observation for {stats.label}. Give a field its own preset, "
            "as in preset={'actions': 'minmax'}, or leave stats out."
        )
    options, marked, targets, chunks = (
        ChunkOptions.from_record(stats.selection),
        normalized_fields(dataset),
        [],
        [],
    )
    fields = fields_to_normalize(within, stats, formula)
    stats = matched_to(dataset, stats, fields)
    for field in fields:
        target, derivation = target_of(field, marked, in_batches=True), derivation_of(stats, field.name)
        if derivation and "transform" not in derivation and (options.delta_from or options.per_step):
            chunks.append(ActionChunks.of(dataset, field, options))
            _require_window(windows, chunks[-1], options, stats.label)
            steps = (chunks[-1].horizon,) * options.per_step
            target = target._replace(derivation=derivation, row_shape=steps + field.row_shape)
        targets.append(target)
    return Normalization(normalizers_for(stats, targets, formula, dataset.name), chunks, windows, targets)


def _require_window(
    windows: dict[str, Offsets], chunks: ActionChunks, options: ChunkOptions, label: str
) -> None:
    fitted = tuple(chunks.offsets)
    given = (
        windows.setdefault(chunks.action, fitted) if options.horizon else windows.get(chunks.action, fitted)
    )
    if given != fitted:
        raise RlstatsError(
            f"{label} describes chunks of {chunks.action} at the steps {chunks.offsets}. Ask for those, or "
            "fit again with the --horizon and --stride that you want."
        )


class LateStep(NamedTuple):
    """Normalizes one array of a gathered batch."""

    name: str
    normalize: BulkNormalizer
    zero_outside: str | None = None
    """The mask of a window whose padding is to stay zero."""
    chunks: ActionChunks | None = None
    is_window: bool = False

    @property
    def state_name(self) -> str:
        """Under which the stored state of the step is gathered."""
        return f"\0{self.name}"

    def __call__(self, batch: Batch) -> None:
        values = batch[self.name]
        dtype = output_dtype(values.dtype)
        if self.chunks and self.chunks.state:
            windows = {self.name: values if self.is_window else values[:, None]}
            # A field that is relative to itself has offset 0 first in its own window.
            windows.setdefault(self.chunks.state, batch.pop(self.state_name)[:, None])
            values = self.chunks(windows)[self.name].reshape(values.shape)
        batch[self.name] = self.normalize(values, dtype)
        if self.zero_outside:
            batch[self.name][~batch[self.zero_outside]] = 0
