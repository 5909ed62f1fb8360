"""`rlstats.inspect`, which reports what a dataset is taken to mean, and saves its description."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from dataclasses import field as default
from pathlib import Path
from typing import Any, Unpack

from rlstats.aliases import Json, PathLike
from rlstats.arguments import InspectKeywords, MeaningKeywords, ReadingKeywords, WorkerKeywords
from rlstats.datasets.dataset import Dataset, Field
from rlstats.datasets.description import (
    FORMAT,
    Description,
    Fact,
    Facts,
    Key,
    Question,
    commands_for,
    path_of,
)
from rlstats.datasets.field_choice import Verdict, apply_verdict, fit_verdict, matching
from rlstats.describe import saved
from rlstats.describe.opening import open_dataset
from rlstats.describe.summary import all_facts, in_words, remarks_about
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import UsageError, some
from rlstats.files.places import anonymously
from rlstats.formats import jsonfile
from rlstats.keywords import PATH, given, pick, takes_options
from rlstats.parallel.job import start_job
from rlstats.storage.columns import specs_of
from rlstats.storage.guard import GuardedOutput


@dataclass(frozen=True)
class FieldReport:
    role: str
    kind: str
    rows: int
    shape: tuple[int, ...]
    """The shape of one row."""
    dtype: str
    storage: str
    final_rows: int
    """1 if each episode stores its final observation too."""
    fit: bool
    fit_reason: str
    apply: bool
    apply_reason: str
    problem: str | None


@dataclass(frozen=True)
class OpenFact:
    """A question that the data does not settle."""

    key: str
    doubt: str
    commands: tuple[str, ...]
    """Each gives one answer, the likeliest first."""


@dataclass(frozen=True)
class Inspection:
    layout: str
    format: str
    files: int
    episodes: int
    """0 where they are unknown."""
    unfinished_episodes: int
    steps: int
    boundary: str
    fields: Mapping[str, FieldReport]
    assumptions: tuple[str, ...] = ()
    """What was decided and why, a sentence each."""
    questions: tuple[OpenFact, ...] = ()
    description: Json = default(default_factory=dict)
    """The content of a description file."""
    saved: tuple[str, ...] = ()
    """The files that it was written to."""

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


@takes_datasets
@takes_options(InspectKeywords, output=PATH)
def inspect(
    datasets: Source, *, output: PathLike | None = None, **options: Unpack[InspectKeywords]
) -> Inspection:
    """Say what a dataset is taken to mean and why, and what `fit` and `apply` would do with these keys.

    The keywords from `last_row` to `fps` state what the data does not show. `save` keeps the description
    beside the dataset, where every command finds it. `output` keeps it elsewhere.
    """
    said = Description.of(**pick(options, ReadingKeywords), **given(options, MeaningKeywords))
    renews = options["save"] or output is not None
    with (
        anonymously(options["anonymous"]),
        start_job(**pick(options, WorkerKeywords)) as job,
        open_dataset(datasets, job, said, fingerprints=False, renews=renews) as dataset,
    ):
        facts = all_facts(dataset)
        document = saved.document(dataset, facts)
        files = job.team.on_root(lambda: _save(dataset, document, options["save"], output, options["force"]))
        named = {field.name for field in matching(dataset, options["keys"])}
        excluded = {field.name for field in matching(dataset, options["exclude"])}

        def verdict(field: Field, default: Callable[[Field], Verdict]) -> Verdict:
            if field.name in excluded or (default is apply_verdict and field.next_of in excluded):
                return False, "excluded"
            if not named or field.kind in ("encoded", "video", "other"):
                return default(field)
            if default is apply_verdict and field.next_of in named:
                return True, f"with the statistics of {field.next_of}"
            return field.name in named, "named" if field.name in named else "not named"

        fields = {
            name: _report(field, verdict(field, fit_verdict), verdict(field, apply_verdict))
            for name, field in dataset.fields.items()
        }
        questions = tuple(
            _open_fact(dataset, key, one) for key, one in facts.items() if isinstance(one, Question)
        )
        return Inspection(
            dataset.layout.name,
            some(sorted({source.format for source in dataset.sources})),
            len(dataset.sources),
            len(dataset.episodes) * dataset.has_episodes,
            int((~dataset.episodes.finished).sum()),
            dataset.steps,
            dataset.boundary,
            fields,
            _sentences(dataset, facts),
            questions,
            document,
            files,
        )


def _open_fact(dataset: Dataset, key: Key, question: Question) -> OpenFact:
    commands = commands_for(question.all_choices(), dataset.arguments, dataset.said)
    return OpenFact(path_of(key), question.doubt, tuple(commands))


def _sentences(dataset: Dataset, facts: Facts) -> tuple[str, ...]:
    decided = [in_words(key, fact) for key, fact in facts.items() if isinstance(fact, Fact)]
    remarks = [text for source in dataset.sources for text in source.remarks]
    return tuple(dict.fromkeys(filter(None, [*decided, *remarks, *remarks_about(dataset.fields.values())])))


def _save(
    dataset: Dataset, document: Json, save: bool, output: PathLike | None, force: bool
) -> tuple[str, ...]:
    """Write the description, and return the files written.

    A description that was just read is replaced without `force`, since its answers are in the new one.
    """
    if save and not all(argument.local for argument in dataset.arguments):
        raise UsageError(f"--save writes beside local files only, which {dataset.name} is not. Use -o FILE.")
    read = {Path(source.said.file).resolve() for source in dataset.sources if source.said.file}
    outputs = [(output, document)] if output is not None else []
    for number, argument in enumerate(dataset.arguments) if save else ():
        is_alone = len(dataset.arguments) == 1
        said = next((source.said for source in dataset.sources if source.argument == number), dataset.said)
        outputs.append((str(saved.file_beside(argument)), document if is_alone else saved.stated_alone(said)))
    inputs = [*dataset.arguments, *dataset.input_paths()]
    guards = [
        GuardedOutput(path, inputs, force or Path(path).resolve() in read, _is_a_description)
        for path, _ in outputs
    ]
    for guard in guards:
        guard.check()
    for guard, (_, content) in zip(guards, outputs, strict=True):
        guard.write(f"{jsonfile.dumps(content)}\n".encode())
    return tuple(str(path) for path, _ in outputs)


def _is_a_description(path: Path) -> bool:
    return path.is_file() and path.stat().st_size < 1 << 24 and FORMAT.encode() in path.read_bytes()


def _report(field: Field, fit: Verdict, apply: Verdict) -> FieldReport:
    storages = list(dict.fromkeys(spec.storage for spec in specs_of(field.arrays)))
    storage = storages[0] + " (varies)" * (len(storages) > 1)
    facts = (field.role, field.kind, field.rows, field.row_shape, field.dtype.name, storage, field.final_rows)
    return FieldReport(*facts, *fit, *apply, None if field.is_uneven_metadata else field.problem)
