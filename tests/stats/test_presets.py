"""Each preset against its tool's formula, stated afresh in plain NumPy."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

from rlstats import Normalizer, RlstatsError
from rlstats.errors import UsageError
from rlstats.stats.coefficients import build_normalizer
from rlstats.stats.field import MovingStats
from rlstats.stats.presets import PRESETS, assign_presets
from stats.fitted import fitted

RNG = np.random.default_rng(0)
ROWS = 300
DATA = np.column_stack(
    [
        RNG.normal(3, 2, ROWS),
        RNG.standard_t(2, ROWS),
        np.full(ROWS, 0.75),
        RNG.normal(0, 1e-5, ROWS),
        RNG.normal(0, 1e-9, ROWS) * 0.1,
        np.arange(ROWS) == 7,
    ]
)
PROBE = np.vstack([DATA, DATA[:20] * 40 + 1])
MEAN, STD, STD1, LOW, HIGH = DATA.mean(0), DATA.std(0), DATA.std(0, ddof=1), DATA.min(0), DATA.max(0)
Q01, Q10, Q90, Q99 = np.quantile(DATA, [0.01, 0.1, 0.9, 0.99], axis=0)
RETURNS, DISCOUNTED = RNG.normal(500, 100, 9), RNG.normal(20, 0.3, 200)
EPISODES = {"return": fitted(RETURNS), "discounted_return": fitted(DISCOUNTED)}
MOVING = MovingStats(0.9, 1, False, np.ones(6), MEAN + 1, STD**2 / 2)


def running(data):
    """Baselines' update, one row at a time from its starting state."""
    mean, var, count = 0.0, 1.0, 1e-4
    for row in data:
        delta, total = row - mean, count + 1
        mean, var, count = mean + delta / total, (var * count + delta**2 * count / total) / total, total
    return mean, var


def baselines(x):
    mean, var = running(DATA)
    return (x - mean) / np.sqrt(var + 1e-8)


def her(x):
    mean = DATA.sum(0) / (ROWS + 1)
    return (x - mean) / np.sqrt(np.maximum(1e-4, (DATA**2).sum(0) / (ROWS + 1) - mean**2))


def onto_unit(x, low, high, flat, top=1.0):
    return np.where(flat, x - low, top * (2 * (x - low) / np.where(flat, 1, high - low) - 1))


def lerobot(x, low, high):
    return 2 * (x - low) / np.where(high == low, 1e-8, high - low) - 1


def bounded(x, low, high):
    return np.clip(2 * (x - low) / (high - low + 1e-8) - 1, -1, 1)


def groot(x, low, high):
    close = np.isclose(high, low)
    return np.where(close, 0, np.clip(2 * (x - low) / np.where(close, 1, high - low) - 1, -1, 1))


REFERENCES = {
    "zscore": lambda x: (x - MEAN) / np.where(LOW == HIGH, 1, STD),
    "minmax": lambda x: onto_unit(x, LOW, HIGH, LOW == HIGH),
    "quantile": lambda x: onto_unit(x, Q01, Q99, Q01 == Q99),
    "baselines": baselines,
    "her": her,
    "rllib": lambda x: np.clip((x - MEAN) / (STD1 + 1e-8), -10, 10),
    "ewma": lambda x: (x - MOVING.mean) / np.sqrt(np.maximum(MOVING.var, 1e-2)),
    "sb3": lambda x: np.clip(baselines(x), -10, 10),
    "gymnasium": baselines,
    "td3bc": lambda x: (x - MEAN) / (STD + 1e-3),
    "dt": lambda x: (x - MEAN) / (STD + 1e-6),
    "d3rlpy": lambda x: (x - MEAN) / (STD + 1e-3),
    "d3rlpy-minmax": lambda x: onto_unit(x, LOW, HIGH, LOW == HIGH),
    "robomimic": lambda x: (x - MEAN) / (STD + 1e-3),
    "robomimic-minmax": lambda x: onto_unit(x, LOW, HIGH, HIGH - LOW < 1e-4, 0.999999),
    "robomimic-gaussian": lambda x: (x - MEAN) / np.where(STD < 1e-6, 1, STD),
    "act": lambda x: (x - MEAN) / np.clip(STD1, 1e-2, np.inf),
    "diffusion-policy": lambda x: onto_unit(x, LOW, HIGH, HIGH - LOW < 1e-4),
    "diffusion-policy-gaussian": lambda x: (x - MEAN) / np.where(STD1 < 1e-4, 1, STD1),
    "lerobot": lambda x: (x - MEAN) / (STD + 1e-8),
    "lerobot-minmax": lambda x: lerobot(x, LOW, HIGH),
    "lerobot-quantile": lambda x: lerobot(x, Q01, Q99),
    "lerobot-quantile10": lambda x: lerobot(x, Q10, Q90),
    "openpi": lambda x: (x - MEAN) / (STD + 1e-6),
    "openpi-quantile": lambda x: (x - Q01) / (Q99 - Q01 + 1e-6) * 2 - 1,
    "openvla": lambda x: np.where(LOW == HIGH, 0, bounded(x, Q01, Q99)),
    "openvla-bounds": lambda x: np.where(LOW == HIGH, 0, bounded(x, LOW, HIGH)),
    "openvla-normal": lambda x: (x - MEAN) / (STD + 1e-8),
    "octo": lambda x: (x - MEAN) / (STD + 1e-8),
    "octo-bounds": lambda x: bounded(x, Q01, Q99),
    "groot": lambda x: groot(x, Q01, Q99),
    "groot-minmax": lambda x: groot(x, LOW, HIGH),
    "groot-meanstd": lambda x: np.where(LOW == HIGH, x, (x - MEAN) / np.where(LOW == HIGH, 1, STD)),
    "none": lambda x: x,
    "affine": lambda x: x,
    "iql": lambda x: x / (RETURNS.max() - RETURNS.min()) * 1000,
    "iql-antmaze": lambda x: x - 1,
    "sb3-reward": lambda x: np.clip(x / np.sqrt(running(DISCOUNTED)[1] + 1e-8), -10, 10),
}
FIELD = fitted(DATA, ewma=MOVING)


def normalizer(preset="zscore", **parts):
    return build_normalizer(FIELD, preset, episodes=EPISODES, **parts)


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_is_its_tools_formula(preset):
    np.testing.assert_allclose(normalizer(preset)(PROBE), REFERENCES[preset](PROBE), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_inverse_restores_what_was_not_clipped(preset):
    norm = normalizer(preset, clip=None)
    kept = (norm.low < norm.high) | (LOW == HIGH)
    np.testing.assert_allclose(norm.inverse(norm(DATA))[:, kept], DATA[:, kept], rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_record_is_strict_json_and_restores_the_very_numbers(preset):
    norm = normalizer(preset, columns="0:2,3")
    again = Normalizer.from_json(json.loads(json.dumps(norm.to_json(), allow_nan=False)))
    assert (
        again(PROBE).tobytes() == norm(PROBE).tobytes() == pickle.loads(pickle.dumps(norm))(PROBE).tobytes()
    )
    assert repr(again) == repr(norm)


@pytest.mark.parametrize(
    ("preset", "parts", "expected"),
    [
        ("td3bc", {"center": False}, lambda x: x / (STD + 1e-3)),
        ("zscore", {"scale": False}, lambda x: x - MEAN),
        ("minmax", {"scale": False}, lambda x: x - (LOW + HIGH) / 2),
        ("minmax", {"center": False}, lambda x: x / np.where(LOW == HIGH, 1, np.maximum(-LOW, HIGH))),
        ("td3bc", {"ddof": 1, "eps": 0.5}, lambda x: (x - MEAN) / (STD1 + 0.5)),
        ("td3bc", {"eps_mode": "root"}, lambda x: (x - MEAN) / np.sqrt(STD**2 + 1e-3)),
        ("td3bc", {"floor": 0.5}, lambda x: (x - MEAN) / np.maximum(STD + 1e-3, 0.5)),
        ("act", {"floor": 1e-6}, lambda x: (x - MEAN) / np.maximum(STD1, 1e-6)),
        ("act", {"eps": 0.3}, lambda x: (x - MEAN) / np.maximum(STD1, 0.3)),
        ("sb3", {"prior_count": 0, "clip": "none"}, lambda x: (x - MEAN) / np.sqrt(STD**2 + 1e-8)),
        ("dt", {"clip": "-1,2"}, lambda x: np.clip((x - MEAN) / (STD + 1e-6), -1, 2)),
        ("dt", {"constant": "unit"}, lambda x: (x - MEAN) / np.where(STD == 0, 1, STD + 1e-6)),
        (
            "minmax",
            {"target_range": (0, 1)},
            lambda x: (REFERENCES["minmax"](x) + 1) / 2 + (x - LOW) * (STD == 0) / 2,
        ),
        ("quantile", {"quantile_range": "0.1,0.9"}, lambda x: onto_unit(x, Q10, Q90, Q10 == Q90)),
        ("affine", {"multiply": 10, "add": -5, "clip": 7}, lambda x: np.clip(10 * x - 5, -7, 7)),
        ("minmax", {"multiply": -3, "add": 1}, lambda x: 1 - 3 * REFERENCES["minmax"](x)),
        ("iql", {"multiply": 1}, lambda x: x / np.ptp(RETURNS)),
    ],
)
def test_each_part_can_be_overridden(preset, parts, expected):
    np.testing.assert_allclose(normalizer(preset, **parts)(PROBE), expected(PROBE), rtol=1e-9, atol=1e-10)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int64"])
def test_ranges_end_exactly_on_one_and_constants_become_exactly_zero(dtype):
    data = np.random.default_rng(1).uniform(0, 200, (50, 400)).astype(dtype)
    data[:, 0] = np.array(0.7).astype(dtype)
    scaled = build_normalizer(fitted(data), "minmax")(data)
    assert (scaled.min(0)[1:] == -1).all() and (scaled.max(0)[1:] == 1).all()
    assert not scaled[:, 0].any() and not build_normalizer(fitted(data))(data)[:, 0].any()
    assert scaled.dtype == (dtype if "float" in dtype else "float32")


def test_known_answers():
    data = np.array([0, 100, 200], np.uint8)
    assert build_normalizer(fitted(data))(data) == pytest.approx([-1.2247449, 0, 1.2247449])
    tiny = np.array([0, 2e-7])
    added, floored = (build_normalizer(fitted(tiny), eps=1e-8, eps_mode=mode) for mode in ("add", "floor"))
    assert added(tiny) == pytest.approx([-1 / 1.1, 1 / 1.1]) and "(std + 1e-8)" in added.formula
    assert floored(tiny) == pytest.approx([-1, 1]) and "max(std, 1e-8)" in floored.formula
    three = fitted(np.array([1.0, 2, 3]))
    for preset, mean, var in [("baselines", 1.99993334, 0.6668111), ("her", 1.5, 1.25), ("rllib", 2, 1)]:
        norm = build_normalizer(three, preset)
        assert (norm.shift, norm.divisor**2) == pytest.approx((mean, var), rel=1e-7)


def test_one_row_has_no_sample_variance():
    assert build_normalizer(fitted(np.array([5.0])), "rllib").divisor == 1e-8


@pytest.mark.parametrize("columns", ["0:2,-1", ":2,5", [0, 1, 5], [True, True, False, False, False, True]])
def test_unselected_columns_keep_their_bits(columns):
    probe = np.vstack([PROBE, np.full(6, -0.0)]).astype(np.float32)
    norm = normalizer("sb3", columns=columns)
    assert norm(probe)[:, 2:5].tobytes() == norm.inverse(probe)[:, 2:5].tobytes() == probe[:, 2:5].tobytes()
    np.testing.assert_array_equal(norm(probe)[:, [0, 1, 5]], normalizer("sb3")(probe)[:, [0, 1, 5]])


def test_openvla_zeroes_a_constant_column_outside_its_mask():
    norm = normalizer("openvla", columns="0")
    assert not norm(PROBE)[:, 2].any() and (norm.inverse(norm(PROBE))[:, 2] == 0.75).all()


def test_pooled_statistics_take_any_length_and_a_column_mask():
    pixels = RNG.integers(0, 256, (5, 3, 4, 4), dtype=np.uint8)
    field = fitted(pixels.transpose(0, 2, 3, 1).reshape(-1, 3, 1, 1), per="channel", row_shape=(3, 4, 4))
    result = build_normalizer(field, columns="1")(pixels)
    assert (result[:, [0, 2]] == pixels[:, [0, 2]]).all() and result[:, 1].std() == pytest.approx(1)
    whole = build_normalizer(fitted(DATA.ravel(), per="field", row_shape=(6,)), columns="1:")(DATA)
    np.testing.assert_allclose(whole, np.where(np.arange(6), (DATA - DATA.mean()) / DATA.std(), DATA))


@pytest.mark.parametrize("shape", [(), (1,), (5,), (6, 1), (12,), (6, 3)])
def test_a_wrong_shape_is_an_error_even_if_it_would_broadcast(shape):
    for transform in (normalizer(), normalizer().inverse):
        with pytest.raises(RlstatsError, match="shape"):
            transform(np.zeros(shape))


def test_the_input_is_left_alone_and_overflow_is_refused():
    probe = PROBE.copy()
    normalizer()(probe)
    assert (probe == PROBE).all()
    with pytest.raises(RlstatsError, match="too large for float16"):
        normalizer()(PROBE.astype(np.float16))


@pytest.mark.parametrize(
    ("preset", "parts", "message"),
    [
        ("td3", {}, "Did you mean td3bc"),
        ("zscore", {"epsilon": 1}, "no part 'epsilon'"),
        ("zscore", {"eps": -1}, "--eps must be"),
        ("zscore", {"eps": "nan"}, "--eps must be"),
        ("zscore", {"clip": "nan"}, "--clip must be"),
        ("zscore", {"clip": (2, 1)}, "--clip must be"),
        ("zscore", {"multiply": 0}, "--multiply must be"),
        ("zscore", {"target_range": (0, 1)}, "no effect on the preset zscore"),
        ("minmax", {"ddof": 1}, "no effect on the preset minmax"),
        ("zscore", {"columns": "0:7"}, "has 6 columns"),
        ("zscore", {"columns": [True, False]}, "2 booleans for 6"),
        ("zscore", {"columns": "3:1"}, "ascending ranges"),
        ("quantile", {"quantile_range": (0.02, 0.98)}, "-q 0.02"),
    ],
)
def test_a_bad_choice_says_what_to_do(preset, parts, message):
    with pytest.raises(RlstatsError, match=message):
        normalizer(preset, **parts)


@pytest.mark.parametrize(
    ("preset", "remedy"),
    [("openvla", "--quantiles"), ("ewma", "--ewma"), ("iql", "rewards and episode ends")],
)
def test_missing_statistics_say_how_to_get_them(preset, remedy):
    with pytest.raises(RlstatsError, match=remedy):
        build_normalizer(fitted(DATA, levels=()), preset)


def test_equal_returns_cannot_be_divided_by():
    with pytest.raises(RlstatsError, match="every episode's return is 1"):
        build_normalizer(FIELD, "iql", episodes={"return": fitted(np.ones(3))})


def test_each_field_gets_its_own_choice():
    fields = ["obs/a", "obs/b", "actions", "rewards"]
    presets = {"act*": "minmax", "*": "td3bc", "rewards": "affine"}
    assert assign_presets(fields, presets, clip=5, columns={"obs": "0", "obs/b": "1"}) == {
        "obs/a": ("td3bc", {"clip": 5, "columns": "0"}),
        "obs/b": ("td3bc", {"clip": 5, "columns": "1"}),
        "actions": ("minmax", {"clip": 5}),
        "rewards": ("affine", {"clip": 5}),
    }
    assert assign_presets(["x"]) == {"x": ("zscore", {})}
    with pytest.raises(UsageError, match=r"--preset reward=\.\.\. matches none"):
        assign_presets(fields, {"reward": "iql"})


def test_the_command_line_options_load_without_numpy():
    code = "import sys, rlstats_cli.commands; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_preset_follows_its_tool_for_the_role_of_the_field(caplog):
    rewards, actions = fitted([1.0, 2, 5], role="reward"), fitted([1.0, 2, 5], role="action")
    assert build_normalizer(rewards, "d3rlpy-minmax")([1.0, 2, 5]).tolist() == [0, 0.25, 1]
    assert build_normalizer(actions, "d3rlpy-minmax")([1.0, 2, 5]).tolist() == [-1, -0.5, 1]
    assert build_normalizer(rewards, "d3rlpy-minmax", target_range="-1,1")([1.0]).tolist() == [-1]
    assert (
        build_normalizer(actions, "groot-meanstd")([50.0])
        == 1
        < build_normalizer(rewards, "groot-meanstd")([50.0])
    )
    assert not caplog.text
    build_normalizer(rewards, "sb3")
    assert "sb3-reward" in caplog.text
