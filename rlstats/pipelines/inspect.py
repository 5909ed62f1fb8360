"""`rlstats.inspect`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from rlstats.arguments import checks_arguments
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.field import Field
from rlstats.datasets.reading import Reading, Roles
from rlstats.datasets.selection import Verdict, apply_verdict, fit_verdict, matching
from rlstats.describe.opening import open_dataset
from rlstats.errors import some
from rlstats.files.places import Paths, anonymously
from rlstats.parallel.job import start_job
from rlstats.selectors import Patterns


@dataclass(frozen=True)
class FieldReport:
    role: str
    kind: str
    rows: int
    shape: tuple[int, ...]
    """Of one row."""
    dtype: str
    storage: str
    extra_rows: int
    """1 if each episode stores its final observation too."""
    fit: bool
    fit_reason: str
    apply: bool
    apply_reason: str
    problem: str | None


@dataclass(frozen=True)
class Inspection:
    layout: str
    format: str
    files: int
    episodes: int
    """0 in the plain layout, which knows none."""
    unfinished_episodes: int
    steps: int
    boundary: str
    fields: Mapping[str, FieldReport]
    assumptions: tuple[str, ...] = ()
    """The evidence for this reading, and what is in doubt."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@checks_arguments
def inspect(
    datasets: Paths,
    *,
    keys: Patterns = None,
    exclude: Patterns = None,
    layout: str | None = None,
    episode_ends: str | None = None,
    episode_pattern: str | None = None,
    roles: Roles = None,
    anonymous: bool = False,
    workers: int | None = None,
    comm: Any = None,
) -> Inspection:
    """Describe a dataset, and what `fit` and `apply` would do with these keys. It reads only flags."""
    with (
        anonymously(anonymous),
        start_job(workers, None, comm) as job,
        open_dataset(
            datasets, job, Reading.of(layout, episode_ends, episode_pattern, roles, keys), fingerprints=False
        ) as dataset,
    ):
        named, excluded = _matched(dataset, keys), _matched(dataset, exclude)

        def verdict(field: Field, default: Callable[[Field], Verdict]) -> Verdict:
            if field.name in excluded or (default is apply_verdict and field.twin in excluded):
                return False, "excluded"
            if not named or field.kind in ("encoded", "video", "other"):
                return default(field)
            if default is apply_verdict and field.twin in named:
                return True, f"with the statistics of {field.twin}"
            return field.name in named, "named" if field.name in named else "not named"

        return Inspection(
            dataset.layout.name,
            some(sorted({source.format for source in dataset.sources})),
            len(dataset.sources),
            len(dataset.episodes) * dataset.has_episodes,
            int((~dataset.episodes.finished).sum()),
            dataset.steps,
            dataset.boundary,
            {
                name: _report(f, verdict(f, fit_verdict), verdict(f, apply_verdict))
                for name, f in dataset.fields.items()
            },
            tuple(one.text for one in dataset.assumptions),
        )


def _matched(dataset: Dataset, patterns: Patterns) -> set[str]:
    return {field.name for field in matching(dataset, patterns)}


def _report(field: Field, fit: Verdict, apply: Verdict) -> FieldReport:
    storages = list(dict.fromkeys(array.spec.storage for array in field.arrays))
    storage = storages[0] + " (varies)" * (len(storages) > 1)
    facts = (field.role, field.kind, field.rows, field.row_shape, field.dtype.name, storage, field.extra_rows)
    return FieldReport(*facts, *fit, *apply, field.problem)
