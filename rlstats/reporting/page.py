"""Put a report's HTML together. It holds its own scripts, and its policy forbids every request."""

from __future__ import annotations

import base64
import functools
import gzip
import hashlib
import importlib.resources
import json
from pathlib import Path

import rlstats
from rlstats.aliases import Json

_SCRIPTS = ("data.js", "marks.js", "table.js", "plots.js", "episode.js", "main.js")
_SIGNATURE = b'<meta name="generator" content="rlstats report">'


def render(context: Json) -> bytes:
    """Fill the template. The scripts get `page` and `details` of the context as JSON."""
    import jinja2

    assets = importlib.resources.files("rlstats.reporting") / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    plotly, plotly_hash = _plotly()
    # The browser keeps the reader's marks under this name, so that they never pass to other data.
    identity = hashlib.sha256(json.dumps(context["page"]).encode()).hexdigest()
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["grouped"] = "{:,}".format
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    html = environment.from_string((assets / "page.html").read_text("utf-8")).render(
        context,
        page=context["page"] | {"id": identity},
        style=(assets / "style.css").read_text("utf-8"),
        script=script,
        script_hashes=f"{_script_hash(script.encode())} {plotly_hash}",
        plotly=plotly,
        version=rlstats.__version__,
    )
    return html.encode(errors="backslashreplace")


@functools.cache
def _plotly() -> tuple[str, str]:
    """Return the plotting library and its hash. Gzipping saves 3 MB, and lets the table open first."""
    source = (importlib.resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    return base64.b64encode(gzip.compress(source, 6, mtime=0)).decode(), _script_hash(source)


def _script_hash(source: bytes) -> str:
    """Return what the page's policy has to list so that this script may run."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(source).digest()).decode()}'"


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(1024)
