"""What the bars of a wide field show, read back from matplotlib's axes."""

from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

from rlstats import RlstatsError, Stats
from rlstats.formats import picture
from rlstats.pipelines.stats_files import write_picture
from rlstats.stats.distribution import Distribution
from rlstats.stats.quantiles import from_sorted
from stats.fitted import fitted

ROWS = np.array([[0.0, 5, -4], [1, 5, 0], [5, 5, 1]])


@pytest.fixture(scope="module")
def drawn():
    axes = Figure().add_subplot()

    def draw(field):
        axes.clear()
        picture._ranges(axes, field, "black")
        bars = {
            one.get_label(): np.array([[*bar.get_center()[:1], *bar.get_bbox().intervaly] for bar in one]).T
            for one in axes.containers
        }
        return axes, bars, {line.get_label(): line.get_xydata().tolist() for line in axes.lines}

    return draw


def test_each_column_has_bars_for_its_range_its_quantiles_and_its_std(drawn):
    axes, bars, marks = drawn(fitted(ROWS, levels=(0.25, 0.5, 0.75)))
    mean, std = ROWS.mean(0), ROWS.std(0)
    expected = {
        "min to max": np.quantile(ROWS, [0, 1], 0),
        "q25 to q75": np.quantile(ROWS, [0.25, 0.75], 0),
        "mean ± std": [mean - std, mean + std],
    }
    assert list(bars) == list(expected)
    for name, ends in expected.items():
        np.testing.assert_allclose(bars[name], [range(3), *ends], atol=1e-12)
    assert marks == {"mean": [[0, 2], [1, 5], [2, -1]], "constant": [[1, 5]]}
    assert (axes.get_yscale(), axes.get_xlabel(), list(axes.get_xticks())) == ("linear", "column", [0, 1, 2])


@pytest.mark.parametrize(
    ("known", "labels"),
    [("min mean", ["mean"]), ("max std", []), ("min max", ["min to max", "constant"])],
)
def test_imported_statistics_show_what_they_have(drawn, known, labels):
    field = fitted(ROWS, levels=(0.5,))
    _, bars, marks = drawn(replace(field, values={key: field.values[key] for key in known.split()}))
    assert [*bars, *marks] == labels


def test_neighbours_share_a_bar_and_a_huge_column_does_not_flatten_the_rest(drawn, monkeypatch):
    monkeypatch.setattr(picture, "_MAX_BARS", 2)
    axes, bars, marks = drawn(fitted([[0.0, -1, 1, 0], [1, 0, 31, 1]], levels=()))
    np.testing.assert_allclose(bars["min to max"], [[0.5, 2.5], [-1, 0], [1, 31]])
    assert axes.get_yscale() == "symlog" and not marks
    assert drawn(fitted([[0.0, 0, 0], [1, 30, 1]], levels=()))[0].get_yscale() == "linear"


def test_columns_of_zeros_do_not_count_towards_the_usual_size(drawn):
    for row in ([0.0, 0, 0], [0.0, 0, 0, 5, 6]):
        assert drawn(fitted([row, row], levels=()))[0].get_yscale() == "linear"


def summarized(rows, name="x", **details):
    columns = np.sort(np.reshape(rows, (len(rows), -1)), axis=0).T
    summary = Distribution([from_sorted(column, []).ranks for column in columns])
    return fitted(rows, name, (0.25, 0.5, 0.75), distribution=summary, **details)


def test_narrow_fields_get_histograms_and_wide_ones_a_row_of_bars_below(monkeypatch):
    figures, lone = [], np.array([0.0, 1, 2, 3] * 50 + [43])
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    monkeypatch.setattr(picture, "_HISTOGRAMS_UP_TO", 2)
    named = summarized(ROWS[:, :2], "named", names=("a", "b"))
    steps = summarized(ROWS[:, :2, None], "steps", names=("a",), per_step=True)
    picture.draw([summarized(ROWS, "wide"), summarized(lone), named, steps, fitted(ROWS, "plain")], "svg")
    panels = figures[0].axes
    assert [(one.get_title("left"), one.get_subplotspec().rowspan[0]) for one in panels] == [
        *((title, 0) for title in ("x", "named[a]", "named[b]", "steps[0,0]", "steps[1,0]")),
        ("wide", 1),
        ("plain", 2),
    ]
    assert [line.get_xdata()[0] for line in panels[0].lines] == [lone.mean(), 1, 3]
    heights = panels[0].patches[0].get_data().values
    assert np.flatnonzero(heights).tolist() == [0, 1, 2, 3, 42] and heights[42] >= heights.max() / 80


def test_a_long_title_keeps_its_end():
    assert [picture._title(name, 4) for name in ("abcd", "abcde")] == ["abcd", "…cde"]


def test_only_a_picture_that_rlstats_drew_is_its_own(tmp_path):
    files = {"a.SVG": "by rlstats", "b.svg": "by hand", "c.json": "by rlstats"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert [name for name in files if picture.is_own(tmp_path / name)] == ["a.SVG"]


def test_a_picture_has_at_least_one_field_and_says_which_it_leaves_out(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(picture, "MAX_FIELDS", 1)
    options = {"output": tmp_path / "p.svg", "source": tmp_path / "s.json", "force": False}
    with pytest.raises(RlstatsError, match="left to draw"):
        write_picture(Stats({}), **options)
    write_picture(Stats({name: fitted([1.0, 2], name, ()) for name in ("first", "second")}), **options)
    text = options["output"].read_text()
    assert ">first<" in text and ">second<" not in text and "first 1 of 2 fields" in caplog.text
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    write_picture(Stats({"only": fitted([1.0, 2])}), **options | {"force": True})
    assert len(caplog.records) == 1
