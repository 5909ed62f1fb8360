"""One export: what the user asked for, and the steps that the formats share."""

from __future__ import annotations

import dataclasses
import glob
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rlstats.aliases import Floats
from rlstats.errors import RlstatsError, UsageError, suggest
from rlstats.files.location import Location
from rlstats.formats import jsonfile
from rlstats.formats.stats import Stats
from rlstats.pairing import Target, derivation_of, normalizers_for, presets_by_pattern
from rlstats.selectors import matches
from rlstats.stats.coefficients import build_normalizer
from rlstats.stats.field import FieldStats
from rlstats.stats.normalizer import Normalizer
from rlstats.stats.presets import EVERY_FIELD, assign_presets, flag
from rlstats.trainers.fields import (
    FieldNames,
    assemble,
    assembled,
    main_field,
    no_main_field,
    origins,
    pieces,
    remembered_columns,
    row_shape,
    with_the_others,
)

Fields = Mapping[str, FieldStats]


@dataclass
class Export:
    """The options of an export, and a record of what has gone into the file. An entry is a key of that."""

    stats: Stats
    to: str
    output: Location
    asked: Mapping[str, FieldNames]
    """The user's own mapping from the trainer's names to fields."""
    formula: Mapping[str, Any]
    """`preset` and its parts, as `assign_presets` takes them."""
    actions: str | None = None
    name: str | None = None
    base: Location | None = None
    state_keys: Sequence[str] = ()
    beside: dict[str, bytes] = dataclasses.field(default_factory=dict)
    """Further files for the folder of the output, by name."""
    written: dict[str, str] = dataclasses.field(default_factory=dict)
    """Where each entry of the file came from, for the report."""
    sources: dict[str, FieldNames] = dataclasses.field(default_factory=dict)
    """The fields that fill each entry."""

    def take(self, name: str, source: FieldNames) -> FieldStats:
        """Return the statistics of an entry, and record where they came from."""
        words = [own + (f"[{columns}]" if columns else "") for own, columns in pieces(self.stats, source)]
        self.sources[name], self.written[name] = source, " + ".join(words)
        return assemble(self.stats, name, source)

    def origins(self, name: str) -> list[str]:
        """Return the fields that an entry was made from."""
        return origins(self.stats, self.sources[name])

    def derivation(self, name: str) -> str:
        """Return, as JSON, the options that made each field of an entry from the stored values, or ""."""
        derived = {own: made for own in self.origins(name) if (made := derivation_of(self.stats, own))}
        return json.dumps(derived) if derived else ""

    def slots(self, roles: Mapping[str, str], optional: str = "") -> dict[str, FieldStats]:
        """Fill a format's fixed names, each with the user's choice or the field that has its role."""
        for name in self.asked.keys() - roles.keys():
            raise UsageError(f"the format {self.to} has no entry {name!r}. {suggest(name, roles)}")
        fields = {}
        for name, role in roles.items():
            source = self.asked.get(name, main_field(self.stats, role))
            if source is not None:
                fields[name] = self.take(name, source)
            elif name != optional:
                remedy = f"Say which is {self.to}'s {name}: --field {name}=FIELD, or FIELD+FIELD."
                raise no_main_field(self.stats, role, remedy)
        return fields

    def renamed(self, defaults: Mapping[str, str] | None = None) -> dict[str, FieldStats]:
        """Fill a format that takes any names: the user's, and the `defaults` for all other fields."""
        sources = with_the_others(self.stats, self.asked, defaults)
        return {name: self.take(name, source) for name, source in sources.items()}

    def normalizers(self, fields: Fields, defaults: Mapping[str, str]) -> dict[str, Normalizer]:
        """Return each entry's transform. A pattern may name the entry or the field that it came from."""
        formula = {part: self._by_entry(value) for part, value in self.formula.items()}
        if EVERY_FIELD not in (presets := presets_by_pattern(formula)):
            presets = {glob.escape(name): defaults[name] for name in fields} | dict(presets)
        own = assembled(self.stats, {name: self.sources[name] for name in fields})
        targets = [Target(name, row_shape(field), in_batches=True) for name, field in fields.items()]
        result = normalizers_for(own, targets, formula | {"preset": presets}, self.stats.label)
        for name, normalizer in result.items():
            self.written[name] += f", as {normalizer.formula}"
        return result

    def _by_entry(self, value: Any) -> Any:
        """Return an option with its patterns replaced by the entries that they, or their fields, match."""
        if not isinstance(value, Mapping):
            return value
        result: dict[str, Any] = {}
        for pattern, choice in value.items():
            names = [n for n in self.sources if any(matches(own, pattern) for own in (n, *self.origins(n)))]
            keys = map(glob.escape, names) if names and pattern != EVERY_FIELD else [pattern]
            result |= dict.fromkeys(keys, choice)
        return result

    def refuse_formula(self, fields: Fields, allow: str = "") -> None:
        """Refuse a formula for a file of plain statistics. Check only that a trainer's own preset works."""
        presets = presets_by_pattern(self.formula).values()
        refused = [flag(part) for part in self.formula if part not in ("preset", allow)]
        refused += [f"--preset {preset}" for preset in presets if str(preset).partition("-")[0] != self.to]
        if refused:
            raise UsageError(
                f"{refused[0]} cannot go into the format {self.to}, which holds plain statistics and no "
                "formula. Leave it out, or use --to npz."
            )
        if presets:
            chosen = assign_presets(fields, self._by_entry(self.formula["preset"]), default=self.to)
            for name, field in fields.items():
                build_normalizer(field, chosen[name].preset)

    def columns(self, fields: Fields) -> dict[str, Any]:
        """Return the columns of each entry that has a mask. Those without a pattern are the first entry's."""
        given = self.formula.get("columns", {})
        given = dict(self._by_entry(given)) if isinstance(given, Mapping) else {EVERY_FIELD: given}
        if EVERY_FIELD in given:
            given = {next(iter(fields)): given.pop(EVERY_FIELD)} | given
        remembered = {name: remembered_columns(self.stats, self.sources[name]) for name in fields}
        chosen = assign_presets(fields, columns=given)
        found = {name: chosen[name].parts.get("columns", remembered[name]) for name in fields}
        return {name: columns for name, columns in found.items() if columns is not None}

    def shift_and_scale(self, normalizer: Normalizer, field: FieldStats) -> tuple[Floats, Floats]:
        """Return the numbers for a trainer that computes (x - shift) / scale and nothing else."""
        _refuse_steps(field)
        if normalizer.clips:
            raise UsageError(f"{self.to} has no clip, unlike the formula of {field.name}. Pass --clip none.")
        shape = row_shape(field) or (1,)
        return np.broadcast_to(folded_shift(normalizer), shape), np.broadcast_to(normalizer.divisor, shape)


def is_transparent(stats: Stats) -> bool:
    """Return whether the statistics record all that was done to the rows, unlike imported ones."""
    return "imported_from" not in stats.origin and not stats.selection.get("transform")


def folded_shift(normalizer: Normalizer) -> Floats:
    """Return the shift that makes the offset unnecessary, at the price of one rounding."""
    return np.asarray(normalizer.shift - normalizer.offset * normalizer.divisor)


def quantile_keys(field: FieldStats) -> list[str]:
    """Return the trainers' names for the field's quantiles that are whole percentages, such as `q01`."""
    return [f"q{n:02d}" for n in range(100) if n / 100 in field.quantiles]


def statistic(field: FieldStats, key: str) -> NDArray[Any]:
    """Return a statistic such as `mean`, `q01` or `p99`, which must have a value in every column."""
    values: NDArray[Any] = field.quantile(int(key[1:]) / 100) if key[1:].isdigit() else getattr(field, key)
    if np.isnan(values).any():
        raise RlstatsError(
            f"{field.name!r} has a column without any finite value, which a trainer cannot normalize. Repair "
            "the data, or leave the column out with --field NAME=FIELD[COLUMNS]."
        )
    return values


def vector(field: FieldStats, key: str) -> NDArray[Any]:
    """Return a statistic with one value for each column of a flat row."""
    _refuse_steps(field)
    shape = row_shape(field) or (1,)
    if len(shape) > 1:
        raise RlstatsError(
            f"{field.name!r} has rows of shape {shape}, and this format holds vectors. If the trainer "
            f"flattens them, say so with --field '{field.name}=FIELD[:]'."
        )
    return np.broadcast_to(statistic(field, key), shape)


def json_bytes(document: Mapping[str, Any]) -> bytes:
    return (jsonfile.dumps(document) + "\n").encode()


def _refuse_steps(field: FieldStats) -> None:
    if field.per_step:
        raise RlstatsError(
            f"{field.name!r} has statistics for each step of a chunk, which this format cannot hold. Run "
            "`rlstats fit` again without --per-step."
        )
