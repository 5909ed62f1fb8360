"""Put a report's HTML together. It holds its own scripts, and its policy forbids every request."""

from __future__ import annotations

import base64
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
    plotly = (importlib.resources.files("plotly") / "package_data" / "plotly.min.js").read_bytes()
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    hashes = (base64.b64encode(hashlib.sha256(one).digest()).decode() for one in (script.encode(), plotly))
    # The browser keeps the reader's marks under this name, so they outlive a new report on the same episodes.
    identity = hashlib.sha256(
        json.dumps([context["title"], context["page"]["episodes"]]).encode()
    ).hexdigest()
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
        script_hashes=" ".join(f"'sha256-{digest}'" for digest in hashes),
        plotly=base64.b64encode(gzip.compress(plotly, 6, mtime=0)).decode(),
        version=rlstats.__version__,
    )
    return html.encode(errors="backslashreplace")


def is_report(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _SIGNATURE in file.read(1024)
