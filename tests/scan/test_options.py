"""Each rule of a fit's options, with a case on either side of it."""

import numpy as np
import pytest

from rlstats.derived.chunks import ChunkOptions
from rlstats.errors import UsageError
from rlstats.scan.options import FitOptions, parse_shard, quantile_levels


@pytest.mark.parametrize(
    ("allowed", "change", "message"),
    [
        ({"quantiles": [0, 1]}, {"quantiles": [0.5, 1.01]}, "between 0 and 1"),
        ({}, {"quantiles": [-0.01]}, "between 0 and 1"),
        ({"ewma": 0}, {"ewma": -0.1}, "--ewma must"),
        ({"ewma": 0.99}, {"ewma": 1}, "--ewma must"),
        ({"ewma": 0.5, "ewma_batch": 1}, {"ewma_batch": 0}, "--ewma-batch must"),
        ({"ewma": 0.5, "ewma_batch": 2**62 - 1}, {"ewma_batch": 2**62}, "--ewma-batch must"),
        ({"ewma": 0.5, "ewma_batch": 2}, {"ewma": None}, "need --ewma"),
        ({"ewma": 0.5, "ewma_per_element": True}, {"ewma": None}, "need --ewma"),
        ({"row_axes": 2}, {"horizon": 2}, "do not go with --row-axes"),
        ({"row_axes": 1}, {"row_axes": 0}, "--row-axes must"),
        ({"transform": "f"}, {"delta_from": "s"}, "or a transform"),
        ({"horizon": 2, "per_step": True, "per": "element"}, {"per": "channel"}, "--per-step is for"),
        ({"horizon": 2, "per": "field"}, {"per_step": True}, "--per-step is for"),
        ({"horizon": 2}, {"ewma": 0.5}, "--ewma follows stored rows"),
        ({"transform": "f"}, {"ewma": 0.5}, "--ewma follows stored rows"),
        ({"weights": [1]}, {"ewma": 0.5}, "--ewma follows all rows"),
        ({"group_by": "task"}, {"ewma": 0.5}, "--ewma follows all rows"),
        ({"group_by": "task"}, {"group_by": ""}, "--group-by takes"),
        ({"weights": [1], "group_by": "dataset"}, {"group_by": "episode"}, "--weights are shares"),
        ({"horizon": 1}, {"horizon": 0}, "--horizon must"),
        ({"horizon": 1, "stride": 1}, {"stride": 0}, "--stride must"),
        ({"horizon": 1000, "stride": 1000}, {"horizon": 1001}, "limited to 1,000,000"),
        ({"horizon": 2, "tail": "drop"}, {"tail": "pad"}, "repeat or drop"),
        ({"horizon": 2, "tail": "drop"}, {"horizon": None}, "--tail needs"),
        ({"horizon": 2, "stride": 2}, {"horizon": None}, "--stride needs"),
        ({"horizon": 2, "per_step": True}, {"horizon": None}, "--per-step needs"),
        ({"delta_from": "s", "delta_columns": "0"}, {"delta_from": None}, "--delta-columns needs"),
        (
            {"delta_from": "s", "relative_pose": ["0:6=xyz-euler"]},
            {"delta_from": None},
            "--relative-pose needs",
        ),
        ({"delta_from": "s"}, {"relative_pose": ["xyz-euler"]}, "COLUMNS=FORMAT"),
        ({"delta_from": "s"}, {"relative_pose": ["0:6=xyz-oiler"]}, "Did you mean xyz-euler"),
    ],
)
def test_options_are_recorded_up_to_each_limit_and_refused_beyond(allowed, change, message):
    assert FitOptions(**allowed).to_selection().items() >= allowed.items()
    with pytest.raises(UsageError, match=message):
        FitOptions(**allowed | change).pooling  # noqa: B018


def test_only_options_that_apply_are_recorded():
    assert FitOptions().to_selection() == {"row_axes": 1, "nonfinite": "error", "gamma": 0.99}
    assert ChunkOptions.of().record() == {}
    assert ChunkOptions.of(3, 2, True, "drop", "s[1:7] ", [0], {"1:7": "xyz-euler"}).record() == {
        "horizon": 3,
        "stride": 2,
        "per_step": True,
        "tail": "drop",
        "delta_from": "s",
        "state_columns": "1:7",
        "delta_columns": "0",
        "relative_pose": ["1:7=xyz-euler"],
    }


@pytest.mark.parametrize(
    ("given", "levels"),
    [
        (np.True_, [0.01, 0.1, 0.5, 0.9, 0.99]),
        (False, None),
        ([], None),
        ("0.25", [0.25]),
        (0, [0]),
        (np.array(0.01, "f4"), [0.01]),
        ((0.9, 0.1, 0.9), [0.1, 0.9]),
    ],
)
def test_levels_may_be_given_in_any_form(given, levels):
    assert quantile_levels(given) == levels


def test_a_shard_is_one_of_its_total():
    assert [parse_shard(shard) for shard in (" 7 / 8 ", (0, 1), [1, 3])] == [(7, 8), (0, 1), (1, 3)]
    for shard in ("8/8", "-1/8", "1", (1, 2, 3)):
        with pytest.raises(UsageError, match="I/N"):
            parse_shard(shard)
