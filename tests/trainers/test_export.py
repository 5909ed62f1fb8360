"""Each export against its trainer's file shape, filled in with NumPy. tests/peers has the real loaders."""

import csv
import dataclasses
import json
import pickle
import pickletools

import numpy as np
import pytest

from rlstats import FieldStats, RlstatsError, Stats, export_stats
from rlstats.formats.stats import SourceRecord
from rlstats.trainers.fields import is_image, may_be_deltas
from stats.fitted import fitted, stats_of
from trainers.robot import ACTIONS, GRIPPER, POSITION, REWARDS, STATE, assert_same, described, flat, nested

LEROBOT = ("min", "max", "mean", "std", "q01", "q10", "q50", "q90", "q99")
OPENPI = ("mean", "std", "q01", "q99")
MOMENTS = ("mean", "std", "min", "max")
COUNTS = {"num_transitions": 120, "num_trajectories": 4}
DELTAS = {"horizon": 50, "delta_from": "observations", "tail": "repeat"}
NEEDED = {"openpi": {"actions": "absolute"}, "openvla": {"columns": "0:3"}}
PIXELS = np.random.default_rng(1).integers(0, 256, (500, 3), dtype=np.uint8)
CAMERA = described(PIXELS.reshape(-1, 3, 1, 1) / 255, *MOMENTS) | {"count": [100]}


@pytest.fixture
def exported(tmp_path):
    def export(stats, to, **options):
        export_stats(stats, tmp_path / "out", to=to, force=True, **options)
        return tmp_path / "out" if to in ("act", "npz", "csv") else json.loads((tmp_path / "out").read_text())

    return export


def test_lerobot(exported):
    entries = {"observation.state": STATE, "action": ACTIONS, "rewards": REWARDS[:, None]}
    expected = {name: described(data, *LEROBOT) | {"count": [120]} for name, data in entries.items()}
    assert_same(exported(flat(), "lerobot"), expected)


def test_lerobot_images_are_per_channel_on_the_unit_scale(exported):
    camera = fitted(PIXELS.reshape(-1, 1, 1, 3), "top", (), per="channel", row_shape=(1, 5, 3), rows=100)
    found = exported(Stats({"top": camera}), "lerobot", fields={"observation.images.top": "top"})
    assert_same(found, {"observation.images.top": CAMERA})


def lerobot_dataset(folder, **files):
    (folder / "meta").mkdir(parents=True)
    (folder / "meta/info.json").write_text("{}")
    for name, text in files.items():
        (folder / "meta" / name).write_text(text)
    return flat(sources=(SourceRecord(str(folder), 1, "f"),), origin={"layout": "lerobot"})


def test_lerobot_keeps_the_datasets_other_statistics(exported, tmp_path):
    old = {"observation.images.top": CAMERA, "next.done": {"max": [True]}, "actions": {"q20": [9]}}
    stats = lerobot_dataset(tmp_path / "set", **{"stats.json": json.dumps(old)})
    found = exported(stats, "lerobot")
    assert [found[key] == old[key] for key in old] == [True, True, False] and "q20" not in found["actions"]
    assert found.keys() == {*old, *stats}
    (tmp_path / "set").rename(tmp_path / "moved")
    with pytest.raises(RlstatsError, match="--base"):
        exported(stats, "lerobot")
    own = tmp_path / "moved/meta/stats.json"
    assert exported(stats, "lerobot", base=own) == found
    export_stats(stats, own, to="lerobot", force=True)
    assert json.loads(own.read_text()) == found


def test_lerobot_pools_the_image_statistics_of_version_2_episodes(exported, tmp_path):
    episodes = np.split(PIXELS.reshape(-1, 3, 1, 1) / 255, [50])
    lines = [{"stats": {"top": described(e, *MOMENTS) | {"count": [len(e) // 5]}}} for e in episodes]
    stats = lerobot_dataset(tmp_path / "set", **{"episodes_stats.jsonl": "\n".join(map(json.dumps, lines))})
    assert_same(exported(stats, "lerobot")["top"], CAMERA)


def test_openpi_with_joined_and_reordered_fields(exported):
    found = exported(nested(), "openpi", actions="absolute", fields={"state": "obs/gripper+obs/position[1:]"})
    state = np.hstack([GRIPPER, POSITION[:, 1:]])
    assert_same(
        found, {"norm_stats": {"state": described(state, *OPENPI), "actions": described(ACTIONS, *OPENPI)}}
    )


def test_openpi_without_quantiles_has_nulls_and_says_so(exported, caplog):
    stats = Stats({name: dataclasses.replace(field, quantiles={}) for name, field in flat().items()})
    assert exported(stats, "openpi", actions="absolute")["norm_stats"]["state"]["q99"] is None
    assert "only pi0" in caplog.text
    with pytest.raises(RlstatsError, match="--quantiles"):
        exported(stats, "openpi", actions="absolute", preset="openpi-quantile")
    with pytest.raises(RlstatsError, match="--quantiles"):
        exported(stats, "openvla", columns="0")


def test_deltas_are_exported_only_as_deltas(exported):
    assert exported(flat(selection=DELTAS), "openpi", actions="delta")
    assert exported(flat(selection={"transform": "to_deltas"}), "openpi", actions="delta")
    for selection, to, actions, message in [
        ({}, "openpi", None, "--actions delta if it has DeltaActions"),
        ({}, "openpi", "delta", "as stored, not deltas"),
        ({"delta_from": "observations"}, "openpi", "delta", "span one step"),
        (DELTAS, "openpi", "absolute", "are deltas from 'observations'"),
        (DELTAS, "lerobot", None, "are deltas from 'observations'"),
    ]:
        with pytest.raises(RlstatsError, match=message):
            exported(flat(selection=selection), to, actions=actions)


def test_openvla(exported):
    keys = (*MOMENTS, "q01", "q99")
    action = described(ACTIONS, *keys) | {"mask": [True, True, True, False]}
    found = exported(flat(), "openvla", columns="0:3", name="kitchen")
    assert_same(found, {"kitchen": {"action": action, "proprio": described(STATE, *keys)} | COUNTS})
    without = exported(nested(), "openvla", columns="0:3")["dataset"]
    assert without["proprio"] == {key: [0.0] * 4 for key in keys}


def test_octo(exported):
    keys = (*MOMENTS, "p01", "p99")
    expected = {"action": described(ACTIONS, *keys), "proprio": described(STATE, *keys)} | COUNTS
    assert_same(exported(flat(), "octo"), expected)
    masked = exported(flat(), "octo", name="kitchen", columns={"observations": "1"})["kitchen"]
    assert masked["proprio"]["mask"] == [False, True, False, False] and "mask" not in masked["action"]


def test_act_is_a_pickle_that_any_numpy_reads(exported):
    content = exported(flat(), "act").read_bytes()
    assert not any("core" in str(argument) for _, argument, _ in pickletools.genops(content))
    found = pickle.loads(content)
    assert content[1] <= 4, "Python 3.7 reads no later protocol"
    assert len(found) == 4
    for name, data in (("action", ACTIONS), ("qpos", STATE)):
        np.testing.assert_array_equal(found[f"{name}_mean"], np.float32(data.mean(0)), strict=True)
        np.testing.assert_array_equal(
            found[f"{name}_std"], np.float32(data.std(0, ddof=1).clip(1e-2)), strict=True
        )


def test_robomimic(exported):
    def observation(data):
        offset, scale = data.mean(0, keepdims=True), data.std(0, keepdims=True) + 1e-3
        return {"offset": offset, "scale": scale, "mean": offset, "std": scale}

    span = np.ptp(ACTIONS, axis=0, keepdims=True)
    action = {"offset": ACTIONS.min(0) + span / 2, "scale": np.where(span < 1e-4, 1, span / 1.999998)}
    expected = {
        "obs_normalization_stats": {"position": observation(POSITION), "gripper": observation(GRIPPER)},
        "action_normalization_stats": {"actions": action},
    }
    assert_same(exported(nested(), "robomimic"), expected)
    untouched = exported(nested(), "robomimic", preset={"actions": "affine"})
    assert untouched["action_normalization_stats"] == {"actions": {"offset": [[0] * 4], "scale": [[1] * 4]}}
    assert_same(untouched["obs_normalization_stats"], expected["obs_normalization_stats"])


def test_d3rlpy(exported):
    bounds = {"minimum": ACTIONS.min(0) - [0, 0, 1, 0], "maximum": ACTIONS.max(0) + np.array([0, 0, 1, 0])}
    expected = {
        "observation_scaler": {"type": "standard", "params": described(STATE, "mean", "std") | {"eps": 1e-3}},
        "action_scaler": {"type": "min_max", "params": bounds},
    }
    assert_same(exported(flat(), "d3rlpy"), expected)
    discrete = stats_of({"observations": STATE, "actions": np.arange(120) % 3})
    assert list(exported(discrete, "d3rlpy")) == ["observation_scaler"]


@pytest.mark.parametrize("preset", ["zscore", "minmax", "sb3", "openvla", "iql"])
def test_npz_needs_two_lines_of_numpy(exported, preset):
    path = exported(nested(), "npz", preset=preset, columns={"actions": "0:2"})
    with np.load(path, allow_pickle=False) as z:
        assert (z["obs/gripper/shift"].shape, z["rewards/shift"].shape) == ((1,), ())
        for name, data in {"obs/position": POSITION, "actions": ACTIONS, "rewards": REWARDS}.items():
            x = data * 20
            y = np.clip((x - z[f"{name}/shift"]) / z[f"{name}/divisor"], *z[f"{name}/clip"])
            expected = nested().normalizer(name, preset, columns="0:2" if name == "actions" else None)(x)
            np.testing.assert_allclose(y, expected, rtol=1e-12, atol=1e-12)


def test_csv_keeps_every_bit_and_names_stay_text(exported):
    names = ["=1+1", "+a", "-a", "@a", "\t=a", 'a,"b"\nc', "größe"]
    with exported(stats_of(dict.fromkeys(names, STATE)), "csv").open(newline="", encoding="utf-8") as file:
        lines = list(csv.DictReader(file))
    assert [line["field"] for line in lines[::4]] == [f"'{name}" for name in names[:5]] + names[5:]
    assert [(line["column"], line["count"]) for line in lines[:2]] == [("0", "120"), ("1", "120")]
    assert [float(line["mean"]) for line in lines[:4]] == STATE.mean(0).tolist()
    assert [float(line["q0.99"]) for line in lines[:4]] == np.quantile(STATE, 0.99, axis=0).tolist()


@pytest.mark.parametrize(
    ("to", "options", "message"),
    [
        ("lerobto", {}, "Did you mean lerobot"),
        ("act", {}, r"several observation fields \(obs/position, obs/gripper\).*--field qpos="),
        ("act", {"fields": {"state": "obs/position"}}, "no entry 'state'"),
        ("act", {"fields": {"qpos": "obs/positon"}}, "Did you mean obs/position"),
        ("act", {"fields": {"qpos": "obs/position[0:4]"}}, "has 3 columns"),
        ("act", {"fields": {"qpos": "obs/position[2,0]"}}, "must ascend"),
        ("act", {"fields": {"qpos": []}}, "at least one field"),
        ("openvla", {}, "--columns 0:3 if the gripper is the last, or --columns 0:4 for all"),
        ("openvla", {"fields": {"action": "actions[0]"}}, "normalize: --columns 0:1 for all"),
        ("openvla", {"fields": {"action": "actions[0:2]"}}, "--columns 0:1 if .* --columns 0:2 for all"),
        (
            "d3rlpy",
            {"fields": {"observations": "obs/position", "rewards": "actions"}},
            r"single numbers.*\(4,\)",
        ),
        (
            "robomimic",
            {"fields": {"position": "rewards", "obs/position": "obs/position"}},
            "the key 'position'",
        ),
        ("lerobot", {"preset": "td3bc"}, "holds plain statistics"),
        ("octo", {"clip": 5}, "holds plain statistics"),
        ("robomimic", {"preset": "sb3"}, "has no clip"),
        ("npz", {"preset": {"nothing": "minmax"}}, "matches none"),
        ("csv", {"name": "x"}, "--name means nothing"),
    ],
)
def test_what_would_be_wrong_is_refused_and_nothing_is_written(to, options, message, tmp_path):
    with pytest.raises(RlstatsError, match=message):
        export_stats(nested(), tmp_path / "out", to=to, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("to", ["lerobot", "openpi", "openvla", "octo"])
def test_a_column_without_values_reaches_no_file_of_plain_statistics(exported, to):
    empty = fitted(np.where([0, 1, 0, 0], np.nan, STATE), "observations", role="observation")
    empty.values["count"][1] = 0
    with pytest.raises(RlstatsError, match="without any finite value"):
        exported(Stats({**flat(), "observations": empty}), to, **NEEDED.get(to, {}))


def test_nothing_is_replaced_by_accident(tmp_path):
    source, other = tmp_path / "stats.json", tmp_path / "other"
    flat().save(source), other.write_text("mine")
    with pytest.raises(RlstatsError, match="--force"):
        export_stats(source, other, to="csv")
    with pytest.raises(RlstatsError, match="never replaced"):
        export_stats(source, source, to="lerobot", force=True)
    assert other.read_text() == "mine" and Stats.load(source)


@pytest.mark.parametrize(
    ("axes", "per", "dtype", "expected"),
    [
        (3, "channel", "f4", True),
        (3, "element", "u1", True),
        (3, "element", "f4", False),
        (2, "channel", "u1", True),
        (2, "channel", "f4", False),
        (2, "element", "u1", False),
        (1, "field", "u1", False),
    ],
)
def test_an_image_is_known_by_its_axes_its_type_and_its_pooling(axes, per, dtype, expected):
    assert is_image(fitted(np.ones((2,) * (axes + 1), dtype), per=per)) == expected


@pytest.mark.parametrize(
    ("trainer", "action", "state", "expected"),
    [
        ("lerobot", [0.9, 2], [2, 2, 9], True),
        ("lerobot", [1, 2], [2, 2], False),
        ("lerobot", [0.9, 2, 2], [2, 2, 2], False),
        ("lerobot", [0, 0, 0], [2, 2], False),
        ("lerobot", [0, 0], None, False),
        ("lerobot", [[2, 2]], [2, 2], True),
        ("octo", [0, 0], [2, 2], False),
        ("openpi", [2, 2], [2, 2], True),
        (None, [[0, 0]], [2, 2], False),
    ],
)
def test_actions_may_be_deltas_if_half_of_them_are_under_half_the_state(trainer, action, state, expected):
    fields = {"action": fitted([action], per_step=np.ndim(action) == 2)}
    fields |= {"state": fitted([state])} if state else {}
    assert may_be_deltas(Stats(fields, origin={"imported_from": trainer}), "action") == expected


@pytest.mark.parametrize(
    ("to", "fields", "message"),
    [
        ("act", {"qpos": "grid", "action": "flat"}, r"shape \(2, 2\).*'qpos=FIELD\[:\]'"),
        ("csv", {"x": "steps+flat"}, "differ in the steps"),
        ("robomimic", {}, "no observation field"),
        ("robomimic", {"top": "top"}, "images such as 'top'"),
        ("lerobot", {}, "per element"),
    ],
)
def test_fields_of_the_wrong_shape_are_refused(exported, to, fields, message):
    grid = STATE.reshape(-1, 2, 2)
    own = {"grid": fitted(grid), "steps": fitted(grid, per_step=True), "flat": fitted(STATE)}
    with pytest.raises(RlstatsError, match=message):
        exported(Stats(own | {"top": fitted(PIXELS.reshape(-1, 2, 2, 3))}), to, fields=fields)


def test_a_single_number_is_a_vector_and_columns_may_be_left_out_by_name(exported):
    found = exported(flat(), "octo", fields={"action": "rewards", "proprio": "observations[0:4,!1]"})
    assert_same([found["action"]["max"]], [[REWARDS.max()]])
    assert_same(found["proprio"]["max"], STATE.max(0)[[0, 2, 3]])


def test_robomimic_knows_actions_by_their_role_or_their_new_name(exported):
    stats = stats_of({"torque": ACTIONS, "extra": STATE}, {"torque": "action"})
    found = exported(stats, "robomimic", fields={"action_extra": "extra"})
    assert found["obs_normalization_stats"] is None
    assert list(found["action_normalization_stats"]) == ["torque", "action_extra"]
    assert exported(stats_of({"obs": STATE}), "robomimic")["action_normalization_stats"] is None


@pytest.mark.parametrize(
    "options",
    [
        {"preset": {"rewards": "d3rlpy-minmax", "observations": "minmax"}},
        {"preset": {"gain": "zscore", "observations": "td3bc"}},
        {"preset": {"gain": "act", "observations": "act"}},
        {"preset": "d3rlpy-minmax", "fields": {"rewards": "gain"}},
    ],
)
def test_d3rlpys_scalers_compute_what_the_presets_do(exported, options):
    stats = stats_of({"observations": STATE, "gain": REWARDS}, {"gain": "reward"})
    found, presets = exported(stats, "d3rlpy", **options), options["preset"]
    assert list(found) == ["observation_scaler", "reward_scaler"]
    presets = [presets] * 2 if isinstance(presets, str) else reversed(presets.values())
    for scaler, name, x, preset in zip(found.values(), stats, (STATE, REWARDS), presets, strict=True):
        p = {key: np.array(value) for key, value in scaler["params"].items()}
        assert (scaler["type"] == "min_max") == ("minmax" in preset)
        if scaler["type"] == "standard":
            theirs = (x - p["mean"]) / (p["std"] + p["eps"])
        else:
            theirs = (x - p["minimum"]) / (p["maximum"] - p["minimum"])
            theirs = theirs if name == "gain" else 2 * theirs - 1
        np.testing.assert_allclose(theirs, stats.normalizer(name, preset)(x), atol=1e-12)


def test_d3rlpy_takes_imported_bounds_which_have_no_type_and_no_std(exported):
    bounds = FieldStats("x", (1,), {"min": np.array([0.1]), "max": np.array([0.7])})
    found = exported(
        Stats(dict.fromkeys(["obs", "actions", "rewards"], bounds)),
        "d3rlpy",
        preset={"*": "minmax", "rewards": "minmax"},
    )
    assert found["action_scaler"]["params"] == {"minimum": [0.1], "maximum": [0.7]}
    assert found["reward_scaler"]["params"] == pytest.approx({"mean": 0.4, "std": 0.3, "eps": 0})


@pytest.mark.parametrize(
    ("low", "high", "channels", "dtype", "white"),
    [
        (0, 255, 3, "f4", 255),
        (0, 2, 4, "f4", 255),
        (0, 256, 3, "f4", 1),
        (0, 1, 3, "f4", 1),
        (-1, 9, 3, "f4", 1),
        (0, 9, 1, "f4", 1),
        (0, 1, 1, "u1", 255),
    ],
)
def test_lerobot_scales_bytes_and_what_looks_like_them(exported, low, high, channels, dtype, white):
    pixels = np.repeat(np.array([low, high], dtype), channels).reshape(2, 1, 1, -1)
    found = exported(Stats({"top": fitted(pixels, per="channel", row_shape=(4, 4, channels))}), "lerobot")
    assert found["top"]["max"] == [[[high / white]]] * channels


@pytest.mark.parametrize(
    ("change", "stays"),
    [({}, True), ({"count": None}, True), ({"count": [119]}, False), ({"q20": [np.nan]}, False)]
    + [({"mean": [REWARDS.mean() + shift]}, shift < 0.004) for shift in (0.003, 0.005)]
    + [({"mean": [[REWARDS.mean()]]}, False)],
)
def test_lerobots_earlier_quantiles_stay_with_the_same_values(exported, tmp_path, change, stays):
    earlier = described(REWARDS[:, None], *MOMENTS, "q20") | {"count": [120]} | change
    (base := tmp_path / "base.json").write_text(json.dumps({"rewards": earlier}))
    assert ("q20" in exported(flat(), "lerobot", base=base)["rewards"]) == stays


def test_lerobots_own_names_stay_and_a_damaged_entry_is_not_passed_on(exported, tmp_path):
    stats = stats_of({"obs": STATE, "action.arm": ACTIONS}, {"action.arm": "action"})
    assert list(exported(stats, "lerobot")) == ["action.arm", "observation.state"]
    (base := tmp_path / "base.json").write_text(json.dumps({"top": {"mean": [np.inf]}}))
    with pytest.raises(RlstatsError, match=r"base.json is damaged \(a mean is not finite"):
        exported(stats, "lerobot", base=base)


@pytest.mark.parametrize(
    ("version", "actions", "stays"), [("v2.1", None, True), ("v3.0", None, False), ("v2.1", "delta", False)]
)
def test_groots_fingerprints_stay_where_they_still_hold_and_harm_no_reader(
    exported, tmp_path, version, actions, stays, caplog
):
    stats = lerobot_dataset(tmp_path / "set", **{"stats.json": '{"__fingerprints__": {"a": "b"}}'})
    (tmp_path / "set/meta/info.json").write_text(json.dumps({"codebase_version": version}))
    found = exported(
        dataclasses.replace(stats, selection=DELTAS if actions else {}), "lerobot", actions=actions
    )
    assert ("__fingerprints__" in found) == stays and "no quantiles" not in caplog.text


def test_a_main_field_keeps_the_name_that_the_datasets_file_has(exported, tmp_path):
    (base := tmp_path / "base.json").write_text('{"obs":{"a":1}}')
    assert list(exported(stats_of({"obs": STATE}), "lerobot", base=base)) == ["obs"]
