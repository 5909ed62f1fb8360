"""Draw docs/images/speed.png from the output of `python -m benchmarks.fit`, given on standard input."""

from __future__ import annotations

import json
import sys

from matplotlib.figure import Figure

from benchmarks.harness import ROOT

NAMES = {
    "rlstats": ("rlstats", "#0173b2"),
    "chunked_loop": ("chunked loop", "#de8f05"),
    "episode_loop": ("h5py loop over episodes", "#ca9161"),
    "tensorstore_loop": ("tensorstore", "#cc78bc"),
    "dask_array": ("dask", "#029e73"),
    "numpy_load_all": ("NumPy, all in memory", "#949494"),
}
SHOWN = ("contiguous", "gzip", "zarr2-lz4", "zarr3-zstd", "zarr3-sharded", "episodes", "images")


def main() -> None:
    cases = {line["case"]: line for line in map(json.loads, filter(lambda text: text[:1] == "{", sys.stdin))}
    figure = Figure((8, 5.5), layout="constrained")
    axes, top, middles, bars = figure.subplots(), 0, [], {}
    for name in SHOWN:
        seconds = {"rlstats": cases[name]["scan_s"]} | cases[name]["peer_scan_s"]
        ranked = sorted(seconds, key=seconds.get)
        for place, who in enumerate(ranked, top):
            bars[who] = axes.barh(place, seconds["rlstats"] / seconds[who], color=NAMES[who][1])
            axes.bar_label(bars[who], [f"{seconds[who]:.2f} s"], padding=3, fontsize=7)
        middles.append(top + (len(ranked) - 1) / 2)
        top += len(ranked) + 1
    axes.set(
        yticks=middles, yticklabels=SHOWN, xlim=(0, 1.1), xlabel="speed of the scan, as a share of rlstats'"
    )
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        [bars[who] for who in NAMES],
        [label for label, _ in NAMES.values()],
        loc="outside upper center",
        ncols=3,
        frameon=False,
    )
    figure.savefig(ROOT / "docs/images/speed.png", dpi=100)


if __name__ == "__main__":
    main()
