"""Files in each trainer's shape, written here without rlstats, must give that trainer's numbers."""

import json
import pickle

import numpy as np
import pytest

from rlstats import RlstatsError, Stats, export_stats, import_stats
from rlstats.trainers import READABLE
from trainers.robot import ACTIONS, REWARDS, STATE, assert_same, described

MOMENTS = ("mean", "std", "min", "max")
MASK = [True, True, True, False]
MEAN, STD, LOW, HIGH = (np.array(values) for values in described(STATE, *MOMENTS).values())
OPENVLA = {
    "action": described(ACTIONS, *MOMENTS, "q01", "q99") | {"mask": MASK},
    "proprio": described(ACTIONS * 0, *MOMENTS, "q01", "q99"),
    "num_transitions": 120,
    "num_trajectories": 4,
}
FILES = {
    "lerobot": {
        "observation.state": described(STATE, *MOMENTS, "q01", "q99") | {"count": [120]},
        "observation.images.top": described(STATE[:, :3, None, None] / 3, *MOMENTS) | {"count": [7]},
        "next.done": {"min": [False], "max": [True], "mean": [0.5], "std": [0.5], "count": [120]},
    },
    "openpi": {
        "norm_stats": {
            "state": described(STATE, "mean", "std", "q01", "q99"),
            "actions": described(ACTIONS, "mean", "std") | {"q01": None, "q99": None},
        }
    },
    "openvla": {"kitchen": OPENVLA},
    "octo": {
        "action": described(ACTIONS, *MOMENTS, "p01", "p99") | {"mask": MASK},
        "num_transitions": 120,
        "num_trajectories": 4,
    },
    "robomimic": {
        "obs_normalization_stats": {"pos": {"offset": [[1.0, 2.0]], "scale": [[0.5, 0.001]]}},
        "action_normalization_stats": {"actions": {"offset": [[3.0]], "scale": [[0.25]]}},
    },
    "d3rlpy": {
        "config": {
            "type": "cql",
            "params": {
                "observation_scaler": {
                    "type": "standard",
                    "params": described(STATE, "mean", "std") | {"eps": 0.1},
                },
                "action_scaler": {"type": "none", "params": {}},
                "reward_scaler": {
                    "type": "min_max",
                    "params": {"minimum": -1, "maximum": 3, "multiplier": 5},
                },
            },
        }
    },
}


@pytest.fixture
def imported(tmp_path):
    def read(trainer, document=None, **options):
        (tmp_path / "theirs").write_text(json.dumps(FILES[trainer] if document is None else document))
        import_stats(tmp_path / "theirs", tmp_path / "ours", trainer=trainer, force=True, **options)
        return Stats.load(tmp_path / "ours")

    return read


def openvla_action(x):
    low, high = np.quantile(ACTIONS, [0.01, 0.99], axis=0)
    masked = np.where(MASK, np.clip(2 * (x - low) / (high - low + 1e-8) - 1, -1, 1), x)
    return np.where(np.ptp(ACTIONS, axis=0) == 0, 0, masked)


IMAGES = np.random.default_rng(0).random((2, 3, 4, 5))


@pytest.mark.parametrize(
    ("trainer", "key", "x", "expected"),
    [
        ("lerobot", "observation.state", STATE, (STATE - MEAN) / (STD + 1e-8)),
        (
            "lerobot",
            "observation.images.top",
            IMAGES,
            (IMAGES - MEAN[:3, None, None] / 3) / (STD[:3, None, None] / 3 + 1e-8),
        ),
        ("openpi", "state", STATE, (STATE - MEAN) / (STD + 1e-6)),
        ("openvla", "action", ACTIONS, openvla_action(ACTIONS)),
        (
            "octo",
            "action",
            ACTIONS,
            np.where(MASK, (ACTIONS - ACTIONS.mean(0)) / (ACTIONS.std(0) + 1e-8), ACTIONS),
        ),
        ("robomimic", "obs/pos", [2.0, 3.0], [2, 1000]),
        ("robomimic", "actions", [4.0], [4]),
        ("d3rlpy", "observations", STATE, (STATE - MEAN) / (STD + 0.1)),
        ("d3rlpy", "rewards", REWARDS, 5 * (REWARDS + 1) / 4),
    ],
)
def test_imported_statistics_give_the_trainers_numbers(imported, trainer, key, x, expected):
    stats = imported(trainer)
    np.testing.assert_allclose(
        stats.normalizer(key, **stats.origin["formulas"][key])(x), expected, 1e-12, 1e-12
    )


@pytest.mark.parametrize(
    ("trainer", "options"), [("openpi", {"actions": "delta"}), ("openvla", {"name": "kitchen"}), ("octo", {})]
)
def test_a_round_trip_gives_the_file_back(imported, tmp_path, trainer, options):
    export_stats(imported(trainer), tmp_path / "again", to=trainer, **options)
    assert_same(json.loads((tmp_path / "again").read_text()), FILES[trainer])


def test_what_the_file_lacks_stays_absent(imported):
    stats = imported("openpi")
    assert not any(map(stats["state"].has, ("count", "min", "max"))) and stats["state"].rows is None
    for preset, missing in [
        ("act", "no count"),
        ("minmax", "no min"),
        ("openpi-quantile", "no 0.01 quantile"),
    ]:
        with pytest.raises(RlstatsError, match=missing):
            stats.normalizer("actions", preset)
    assert list(imported("openvla")) == ["action"]


def test_fields_are_renamed_and_cut_with_their_mask(imported):
    stats = imported("openpi", fields={"obs/arm": "state[0:3]", "obs/hand": "state[3]"})
    assert {name: field.shape for name, field in stats.items()} == {
        "actions": (4,),
        "obs/arm": (3,),
        "obs/hand": (1,),
    }
    assert (stats["obs/arm"].std == STD[:3]).all() and stats["obs/hand"].role == "observation"
    formulas = imported("openvla", fields={"actions": "action[1:]"}).origin["formulas"]
    assert formulas == {"actions": {"preset": "openvla", "columns": "0:2"}}


@pytest.mark.parametrize(
    "wrap", [lambda datasets: datasets, lambda datasets: {"norm_stats": datasets, "n": 1}]
)
def test_a_mixture_needs_a_name(imported, wrap):
    document = wrap({"kitchen": OPENVLA, "garden": OPENVLA | {"num_transitions": 9}})
    assert imported("openvla", document, name="garden")["action"].rows == 9
    with pytest.raises(RlstatsError, match="--name: kitchen, garden"):
        imported("openvla", document)
    with pytest.raises(RlstatsError, match="Did you mean garden"):
        imported("openvla", document, name="gardn")


@pytest.mark.parametrize("trainer", READABLE)
def test_other_files_are_refused(imported, tmp_path, trainer):
    foreign = [
        document
        for name, document in FILES.items()
        if name != trainer and {name, trainer} not in ({"octo", "openvla"}, {"lerobot", "groot"})
    ]
    for document in [[], {}, 3, "text", {"norm_stats": {}}, *foreign]:
        with pytest.raises(RlstatsError, match=f"as {trainer} statistics"):
            imported(trainer, document)
    assert not (tmp_path / "ours").exists()


@pytest.mark.parametrize(
    "std", [[-1, 1], [1], [1, None], [1, "1"], [1, float("nan")], [1, float("inf")], [[1], 1]]
)
def test_impossible_numbers_are_refused(imported, std):
    with pytest.raises(RlstatsError, match="'state'"):
        imported("openpi", {"norm_stats": {"state": {"mean": [0, 0], "std": std}}})


def test_a_pickle_is_never_loaded(tmp_path):
    class Trap:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    (tmp_path / "stats.pkl").write_bytes(pickle.dumps(Trap()))
    for trainer, message in [("act", "is a pickle"), ("robomimic", "not valid JSON")]:
        with pytest.raises(RlstatsError, match=message):
            import_stats(tmp_path / "stats.pkl", trainer=trainer)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [({"mask": mask}, "the mask of 'action'") for mask in ([1, 1, 1, 0], [True], [False] * 4)]
    + [(dict.fromkeys(MOMENTS), "has no mean, std, min or max")],
)
def test_a_damaged_record_is_refused(imported, change, message):
    with pytest.raises(RlstatsError, match=message):
        imported("openvla", {"kitchen": OPENVLA | {"action": OPENVLA["action"] | change}})


def test_a_record_has_steps_and_a_cut_has_a_normalized_column(imported):
    with pytest.raises(RlstatsError, match="the count of 'action' is 0"):
        imported("openvla", OPENVLA | {"num_transitions": 0})
    with pytest.raises(RlstatsError, match=r"no column of action\[3\]"):
        imported("openvla", fields={"gripper": "action[3]"})
    with pytest.raises(RlstatsError, match="'action' is missing"):
        imported("openvla", {"kitchen": OPENVLA, "note": "an action"})


def test_a_d3rlpy_scaler_without_statistics_is_left_out_with_a_word(imported, caplog):
    config = FILES["d3rlpy"]["config"]["params"]
    assert list(imported("d3rlpy", config)) == ["observations", "rewards"] and not caplog.text
    assert list(imported("d3rlpy", config | {"reward_scaler": {"type": "clip"}})) == ["observations"]
    assert "reward scaler is left out" in caplog.text


@pytest.mark.parametrize(("scale", "preset"), [(0.0009999999, "robomimic"), (0.00099, "zscore")])
def test_robomimics_epsilon_is_taken_out_only_where_it_can_be_in(imported, scale, preset):
    stats = imported("robomimic", {"obs_normalization_stats": {"x": {"mean": [[0, 0]], "std": [[scale, 1]]}}})
    assert stats.origin["formulas"]["obs/x"] == {"preset": preset}
    np.testing.assert_allclose(stats.normalizer("obs/x", preset)([scale, 1]), 1, 1e-6)


def test_groot_scales_by_the_extremes_where_it_has_no_quantiles(imported):
    stats = imported(
        "groot", {"a": described(STATE, *MOMENTS), "b": described(STATE, *MOMENTS, "q01", "q99")}
    )
    assert stats.origin["formulas"] == {"a": {"preset": "groot-minmax"}, "b": {"preset": "groot"}}


def test_lerobots_features_get_their_roles_and_a_camera_may_have_any_size(imported):
    stats = imported("lerobot", FILES["lerobot"] | {"action": described(ACTIONS, *MOMENTS)})
    assert {name: (field.role, field.row_shape) for name, field in stats.items()} == {
        "observation.state": ("observation", (4,)),
        "observation.images.top": ("observation", None),
        "next.done": (None, (1,)),
        "action": ("action", (4,)),
    }


def test_the_sixty_four_first_datasets_of_a_mixture_are_offered(imported):
    with pytest.raises(RlstatsError, match="62, 63 and 1 more"):
        imported("openvla", {str(number): {"action": {}} for number in range(65)})


def test_d3rlpy_maps_only_its_rewards_onto_zero_to_one(imported):
    scaler = {"type": "min_max", "params": {"minimum": 2, "maximum": 4}}
    stats = imported("d3rlpy", {"action_scaler": scaler, "reward_scaler": scaler})
    found = [stats.normalizer(name, **stats.origin["formulas"][name])([2, 4]).tolist() for name in stats]
    assert found == [[-1, 1], [0, 1]]


ONE, STEPS = described(STATE, *MOMENTS), described(STATE.reshape(len(STATE) // 2, 2, -1), *MOMENTS)


@pytest.mark.parametrize(
    ("trainer", "document", "per_step"),
    [
        ("openpi", {"norm_stats": {"state": STEPS, "actions": STEPS}}, {"state": False, "actions": True}),
        ("robomimic", {"action_normalization_stats": {"a": {"offset": [[3]], "scale": [[1]]}}}, {"a": False}),
        ("groot", {"robot": {"state": {"arm": ONE}}}, {"state.arm": False}),
        ("groot", {"robot": {"action": {"arm": STEPS}}}, {"action.arm": True}),
        ("lerobot", {"x": ONE, "empty": {}, "null": None}, {"x": False}),
    ],
)
def test_a_file_may_lack_sections_and_only_actions_have_steps(imported, trainer, document, per_step):
    assert {name: field.per_step for name, field in imported(trainer, document).items()} == per_step
