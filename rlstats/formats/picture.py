"""Statistics as a PNG or SVG: a histogram for each column, or a field's ranges side by side."""

from __future__ import annotations

import io
import math
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.errors import import_extra
from rlstats.stats.field import FieldStats, column_label, column_name, constant_columns, histogram, level_name

FORMATS = ("png", "svg")
MAX_FIELDS = 24
_MAKER = "rlstats"
_HISTOGRAMS_UP_TO, _BINS, _ACROSS, _MAX_BARS = 20, 43, 5, 800
_PANEL_INCHES = (2.2, 1.9)
_INK, _ALERT = "#333333", "#c0392b"
_COLOURS = ("#0072b2", "#d98c00", "#009e73", "#b8609a", "#56b4e9", "#d55e00")
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 9,
    "figure.constrained_layout.w_pad": 0.1,
    "figure.constrained_layout.h_pad": 0.06,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.limits": (-3, 5),
    # Names come from files, and a pair of dollar signs in one is no formula.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "rlstats",
}


def draw(fields: Sequence[FieldStats], kind: str) -> bytes:
    figures = import_extra("matplotlib.figure", "plot", "--plot")
    style = import_extra("matplotlib.style", "plot", "--plot")
    coloured = [(field, _COLOURS[i % len(_COLOURS)]) for i, field in enumerate(fields)]
    wide = [
        (f, colour) for f, colour in coloured if not f.distribution or math.prod(f.shape) > _HISTOGRAMS_UP_TO
    ]
    narrow = [(f, c, i) for f, c in coloured if (f, c) not in wide for i in range(math.prod(f.shape))]
    across = _ACROSS if wide else max(2, min(_ACROSS, len(narrow)))
    top = -(-len(narrow) // across)
    rows, picture = top + len(wide), io.BytesIO()
    with style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = figures.Figure(
            (across * _PANEL_INCHES[0], rows * _PANEL_INCHES[1] + 0.2), layout="constrained"
        )
        grid = figure.add_gridspec(rows, across)
        for number, (field, colour, column) in enumerate(narrow):
            _histogram(figure.add_subplot(grid[divmod(number, across)]), field, column, colour)
        for number, (field, colour) in enumerate(wide):
            _ranges(figure.add_subplot(grid[top + number, :]), field, colour)
        if narrow:
            caption = (
                "Histograms span minimum to maximum. Solid line: mean. Dashed: lowest and highest quantile."
            )
            figure.supxlabel(caption if across > 2 else caption.replace(". S", ".\nS"), size=8, color=_INK)
        metadata = {"Date": None, "Creator": _MAKER} if kind == "svg" else {"Software": _MAKER}
        figure.savefig(picture, format=kind, dpi=110, metadata=metadata)
    return picture.getvalue()


def is_own(path: Path) -> bool:
    """Return whether rlstats drew this picture, so that it may be replaced."""
    with path.open("rb") as file:
        return path.suffix.lower().lstrip(".") in FORMATS and _MAKER.encode() in file.read(1024)


def _title(name: str, most: int) -> str:
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in name)
    return text if len(text) <= most else f"…{text[1 - most :]}"


def _histogram(axes: Any, field: FieldStats, column: int, colour: str) -> None:
    assert field.distribution
    ranks = field.distribution.columns[column]
    label = f"[{(not field.per_step and column_name(field, column)) or column_label(field, column)}]" * (
        math.prod(field.shape) > 1
    )
    axes.set_title(_title(field.name + label, 28))
    axes.set_yticks([])
    axes.spines["left"].set_visible(False)
    if not ranks.count or ranks.values[0] == ranks.values[-1]:
        text = f"constant at {ranks.values[0]:.6g}" if ranks.count else "no finite value"
        axes.text(0.5, 0.5, text, color=_ALERT, ha="center", weight="bold", transform=axes.transAxes)
        axes.set_xticks([])
        return
    edges, shares = histogram(field, column, _BINS)
    # A lone outlier would be thinner than a pixel.
    axes.stairs(
        np.where(shares > 0, np.maximum(shares, shares.max() / 80), 0), edges, fill=True, color=colour
    )
    axes.locator_params("x", nbins=5)
    if field.has("mean"):
        axes.axvline(field.mean.flat[column], color=_INK, linewidth=1)
    for level in sorted(field.quantiles)[:: max(1, len(field.quantiles) - 1)]:
        axes.axvline(field.quantiles[level].flat[column], color=_INK, linewidth=0.7, linestyle="--")


def _ranges(axes: Any, field: FieldStats, colour: str) -> None:
    """Draw a bar for each column. If there are too many, neighbours share a bar that spans them all."""
    width = math.prod(field.shape)
    step = -(-width // _MAX_BARS)
    starts, levels, bands = np.arange(0, width, step), sorted(field.quantiles), []
    middles = starts + (step - 1) / 2
    if field.has("min") and field.has("max"):
        bands.append(("min to max", field.min, field.max, 0.2))
    if len(levels) > 1:
        name = f"{level_name(levels[0])} to {level_name(levels[-1])}"
        bands.append((name, field.quantiles[levels[0]], field.quantiles[levels[-1]], 0.4))
    if field.has("mean") and field.has("std"):
        bands.append(("mean ± std", field.mean - field.std, field.mean + field.std, 0.9))
    for name, lows, highs, alpha in bands:
        low, high = np.fmin.reduceat(lows.ravel(), starts), np.fmax.reduceat(highs.ravel(), starts)
        thickness = step * (0.7 if width <= 100 else 1)
        axes.bar(middles, high - low, thickness, low, color=colour, alpha=alpha, linewidth=0, label=name)
    centre = field.values.get("mean", field.values.get("min"))
    if centre is not None:
        if field.has("mean") and step == 1:
            axes.plot(centre.ravel(), ".", color=_INK, markersize=3 if width <= 100 else 1, label="mean")
        constant = np.flatnonzero(constant_columns(field))
        constant = constant[:: 1 + len(constant) // _MAX_BARS]
        if len(constant):
            axes.plot(constant, centre.ravel()[constant], "x", color=_ALERT, markersize=4, label="constant")
    axes.use_sticky_edges = False
    if bands:
        _tame_scale(axes, np.fmax(abs(bands[0][1]), abs(bands[0][2])))
    axes.set_title(_title(field.name, 100))
    axes.set_xlim(-1, max(width, 8))
    axes.set_xlabel("channel" if field.per == "channel" else "column", labelpad=1)
    if width <= _HISTOGRAMS_UP_TO:
        axes.set_xticks(range(width), [column_label(field, i) for i in range(width)])
    if axes.get_legend_handles_labels()[1]:
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def _tame_scale(axes: Any, sizes: Any) -> None:
    """Make the axis logarithmic beyond the usual size, if one huge column would flatten the others."""
    sizes = sizes[sizes > 0]
    if len(sizes) and sizes.max() > 30 * (usual := np.median(sizes)):
        axes.set_yscale("symlog", linthresh=10 ** np.ceil(np.log10(usual)), linscale=3)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.get_major_locator().set_params(numticks=7)
