"""`rlstats.report`, which writes one HTML file that shows the episodes and what a check finds in them."""

from __future__ import annotations

import base64
import functools
import gzip
import hashlib
import importlib.resources
import json
import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import numpy as np

import rlstats
from rlstats.aliases import Json, PathLike
from rlstats.arguments import ChunkKeywords, ReportKeywords
from rlstats.datasets.cameras import is_camera
from rlstats.datasets.dataset import Dataset
from rlstats.datasets.description import Fact, Facts
from rlstats.datasets.field_choice import matching
from rlstats.describe.summary import all_facts, in_words
from rlstats.diagnosis.report import CheckReport
from rlstats.episodes import Source, takes_datasets
from rlstats.errors import import_extra, printable, some
from rlstats.files.location import Location
from rlstats.files.places import anonymously, locate_datasets
from rlstats.keywords import PATH, given, takes_options
from rlstats.pipelines.check import Checked, checking
from rlstats.reporting.cleaning import Paths, clean_up, episode_names, list_keys
from rlstats.reporting.contents import Contents, plotted_fields
from rlstats.reporting.curves import episode_returns
from rlstats.storage.guard import GuardedOutput
from rlstats.writers.targets import TARGETS, stand_in

_SCRIPTS = ("data.js", "marks.js", "table.js", "plots.js", "episode.js", "main.js")
_SIGNATURE = b'<meta name="generator" content="rlstats report">'


@takes_datasets
@takes_options(ReportKeywords, output=PATH)
def report(datasets: Source, output: PathLike, **options: Unpack[ReportKeywords]) -> CheckReport:
    """Write a page that shows the episodes and the findings, and return what `rlstats.check` returns.

    The page is one HTML file that needs no network. Its reader marks episodes to drop and steps to keep, and
    gets the `rlstats copy` command for the cleaned dataset. Cameras show as thumbnails, unless `exclude`
    names them.
    """
    for module, package in {"jinja2": "", "plotly": "", "PIL": "pillow"}.items():
        import_extra(module, "report", "writing a report", package)
    files = _files_among(options)
    with anonymously(options["anonymous"]):
        locations = locate_datasets(datasets)
        GuardedOutput(output, [*locations, *files], options["force"], is_report).check()
        with checking(locations, options) as checked:
            files += {source.said.file for source in checked.dataset.sources if source.said.file}
            target = GuardedOutput(
                output, [*checked.dataset.input_paths(), *files], options["force"], is_report
            )
            context = _context(checked, options, target.place, files)
            checked.job.team.on_root(lambda: target.write(_render(context)))
            return checked.report


def _files_among(options: Mapping[str, Any]) -> list[str]:
    """Return the files that the options name. They are inputs too."""
    texts = {name: os.fspath(one) for name, one in options.items() if isinstance(one, str | os.PathLike)}
    paths = ("stats", "description", "keep_steps")
    return [text.removeprefix("@") for name, text in texts.items() if name in paths or text.startswith("@")]


def _context(checked: Checked, options: ReportKeywords, output: Location, files: list[str]) -> Json:
    """Read all that the page shows. Every rank must call this."""
    check, dataset, chosen, stats, job = checked
    table, paths = dataset.episodes, Paths(dataset, output, files)
    chosen = np.arange(len(table)) if chosen is None else chosen
    named, excluded = matching(dataset, options["keys"]), matching(dataset, options["exclude"])
    cameras = [
        field
        for field in named or dataset.fields.values()
        if field.per_step
        and not (field.problem or field.next_of or field in excluded)
        and is_camera(dataset, field)
    ]
    fields, unplotted = plotted_fields(dataset, check, named, cameras)
    contents, returns = Contents(dataset, chosen, check, fields, job), episode_returns(dataset, chosen, job)
    facts, names, found = all_facts(dataset.untrimmed), episode_names(dataset, chosen), check.to_dict()
    preamble, keys = list_keys(dataset, chosen, names)
    for suspect in found["suspects"]:
        suspect["name"] = names[chosen.searchsorted(table.numbers.searchsorted(suspect["episode"]))]
    for detail in contents.details.values():
        detail["films"] = [paths.shorten(one) if "problem" in one else one for one in detail["films"]]
    totals = [total if math.isfinite(total) else None for total in returns[chosen].tolist()]
    steps = (part[chosen].tolist() for part in (table.first_step, table.length))
    found, fps = paths.shorten(found), facts.get("fps")
    is_folder = any(one.is_folder for one in TARGETS.values() if one.layout == dataset.layout.name)
    return {
        "title": some([(one.local.resolve() if one.local else one).name for one in dataset.arguments], 2),
        "check": found,
        "dataset": paths.shorten(_meaning(dataset, facts)),
        "coverage": contents.coverage,
        "unplotted": unplotted,
        "has_stats": bool(stats),
        "details": {int(chosen.searchsorted(episode)): own for episode, own in contents.details.items()},
        "page": {
            "hasEpisodes": dataset.has_episodes,
            "fps": fps.answer if isinstance(fps, Fact) else None,
            "episodes": list(
                zip(table.numbers[chosen].tolist(), map(printable, names), keys, *steps, totals, strict=True)
            ),
            "suspects": [
                {key: one[key] for key in ("episode", "reasons", "signs")} for one in found["suspects"]
            ],
            "signals": [signal.to_json() for signal in contents.signals],
            "peers": contents.peers_label,
            "distributions": list(
                contents.distributions(returns, stats, bool(given(options, ChunkKeywords)))
            ),
            "cleanUp": clean_up(dataset, chosen, {**options, "to": stand_in(dataset)}, paths, is_folder)
            | {"preamble": preamble},
        },
    }


def _meaning(dataset: Dataset, facts: Facts) -> Json:
    """Return what the dataset is taken to be, as `rlstats inspect` tells it."""
    sentences = [in_words(key, fact) for key, fact in facts.items() if isinstance(fact, Fact)]
    sentences += [remark for source in dataset.sources for remark in source.remarks]
    fields = []
    for name, field in dataset.fields.items():
        row = f"{field.dtype.name} {list(field.row_shape) if field.per_step and field.row_shape else ''}"
        row = {"video": "video", "encoded": "encoded pictures"}.get(field.kind, row)
        fields.append({"name": name, "role": field.role.replace("_", " "), "row": row})
    return {
        "layout": dataset.layout.name,
        "format": some(sorted({source.format for source in dataset.sources})),
        "files": len(dataset.sources),
        "steps": dataset.steps,
        "boundary": dataset.boundary,
        "assumptions": list(dict.fromkeys(filter(None, sentences))),
        "fields": fields,
    }


def _render(context: Json) -> bytes:
    """Fill the template. The scripts get `page` and `details` of the context as JSON."""
    # The browser keeps the reader's marks under this name, so that they never pass to other data.
    identity = hashlib.sha256(json.dumps(context["page"]).encode()).hexdigest()
    html: str = _template().render(context, page=context["page"] | {"id": identity})
    return html.encode(errors="backslashreplace")


@functools.cache
def _template() -> Any:
    """Return the page with all that is the same in every report. Its policy forbids every request."""
    import jinja2

    assets = importlib.resources.files("rlstats.reporting") / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    plotly = (importlib.resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["grouped"] = "{:,}".format
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    fixed = {
        "style": (assets / "style.css").read_text("utf-8"),
        "script": script,
        "script_hashes": f"{_script_hash(script.encode())} {_script_hash(plotly)}",
        # Gzipping saves 3 MB, and lets the table open first.
        "plotly": base64.b64encode(gzip.compress(plotly, 6, mtime=0)).decode(),
        "version": rlstats.__version__,
    }
    return environment.from_string((assets / "page.html").read_text("utf-8"), fixed)


def _script_hash(source: bytes) -> str:
    """Return what the page's policy has to list so that this script may run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source).digest()).decode()}'"


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(1024)
