"""What is inferred and what is not, what is said about it, and the ways to say otherwise."""

import json
import logging

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats import RlstatsError
from rlstats.datasets.description import Description
from rlstats.describe.opening import open_dataset
from support import rlstats_here


def noise(*shape):
    return np.random.default_rng(shape).normal(size=shape)


FLAT = {"observations": noise(30, 2), "actions": noise(30, 1)}
ROWS = np.arange(30)
NUMBERED = {
    f"{name}_{n}": noise(10, width) + n for n in range(3) for name, width in (("states", 4), ("actions", 2))
}
FOLDED = {"observations": noise(5, 20, 4), "actions": noise(5, 20, 2), "rewards": noise(5, 20)}
JPEG = np.frombuffer(b"\xff\xd8\xff\xe0".ljust(90, b"\1"), np.uint8)


def lengths(path, **said):
    with open_dataset(path, said=Description.of(**said)) as dataset:
        return dataset.episodes.length.tolist() if dataset.has_episodes else None


def normalized(path):
    return [name for name, field in rlstats.inspect(path).fields.items() if field.apply]


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        (FLAT | {"episode_starts": [0, 10, 20]}, [10] * 3),
        (FLAT | {"episode_starts": [0]}, [30]),
        (FLAT | {"episode_lengths": [10, 20], "episode_returns": [1.5, 2.5]}, [10, 20]),
        (FLAT | {"terminals": ROWS == 9, "episode_id": ROWS // 10}, [10] * 3),
        (FLAT | {"is_done": ROWS == 4, "time_outs": ROWS == 19}, [5, 15, 10]),
        (FLAT | {"reward": noise(30), "step_type": np.tile([0, 1, 1, 1, 1, 2], 5)}, [6] * 5),
        ({"obs": noise(33, 2), "acts": noise(30), "indices": [5, 12], "terminal": [True] * 3}, [5, 7, 18]),
        ({"obs": noise(33, 2), "acts": noise(30), "dones": np.isin(ROWS, [4, 11, 29])}, [5, 7, 18]),
        (NUMBERED, [10] * 3),
        ({f"demo{n}/{name}": values for n in (1, 2, 3) for name, values in FLAT.items()}, [30] * 3),
        ({f"w{n}/{k}": v for n in (1, 2) for k, v in (FLAT | {"dones": ROWS % 15 == 14}).items()}, [15] * 4),
        (FOLDED, [20] * 5),
        # None of these has episodes.
        (FLAT, None),
        (FLAT | {"gripper": (ROWS // 5) % 2 == 1, "joint_ids": [0, 2, 5]}, None),
        (FLAT | {"cam_0/depth": noise(30, 3), "cam_1/depth": noise(30, 3)}, None),
        ({f"agent_{n}/{name}": values for n in (0, 1) for name, values in FLAT.items()}, None),
        ({"arr_0": noise(30, 2), "arr_1": noise(30, 2)}, None),
        ({"observations": noise(200, 3, 4), "actions": noise(200, 3, 2), "rewards": noise(200, 3)}, None),
        (
            {
                name: values.cumsum(1).swapaxes(0, 1) + 9 * np.arange(5).reshape(5, *[1] * (values.ndim - 2))
                for name, values in FOLDED.items()
            },
            None,
        ),
    ],
)
def test_episodes(tmp_path, arrays, expected):
    path = write_hdf5(tmp_path / "x.h5", arrays)
    assert lengths(path) == expected
    assert rlstats.check(path).faults == 0


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        (FLAT | {"episode_starts": [0, 10, 40]}, "episode_starts has 3 rows(?s:.*)--layout plain"),
        (FLAT | {"observations": noise(37, 2), "terminals": ROWS % 10 == 9}, "observations has 37 rows"),
    ],
)
def test_lengths_that_nothing_explains(tmp_path, arrays, message):
    path = write_hdf5(tmp_path / "x.h5", arrays)
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(path)
    assert rlstats.fit(path, layout="plain")["actions"].rows == 30


@pytest.mark.parametrize("rival", [{"episode_starts": [0, 10, 20]}, {"terminals": ROWS % 10 == 9}])
def test_markers_that_disagree_leave_the_episodes_open(tmp_path, rival):
    path = write_hdf5(tmp_path / "x.h5", FLAT | rival | {"episode_lengths": [15, 15]})
    assert not rlstats.fit(path).episodes
    with pytest.raises(RlstatsError, match="--episode-ends lengths:episode_lengths --save"):
        rlstats.fit(path, episodes=0)


@pytest.mark.parametrize(("arrays", "key", "rows"), [(NUMBERED, "states_1", 10), (FOLDED, "observations", 5)])
def test_stored_arrays_stay_within_reach(tmp_path, arrays, key, rows, caplog):
    path = write_hdf5(tmp_path / "x.h5", arrays)
    plain = rlstats.fit(path, layout="plain")
    assert plain[key].rows == rows
    # As the first release wrote them: the layout was not asked for, and only the origin tells it.
    document = json.loads(plain.to_json())
    del document["selection"]["layout"], document["origin"]["description"], document["origin"]["stated"]
    rlstats.apply(path, rlstats.Stats.from_json(json.dumps(document)), tmp_path / "copy.h5")
    assert "earlier release" in caplog.text
    with h5py.File(tmp_path / "copy.h5", "r+") as copy:
        record = json.loads(copy.attrs["rlstats"])
        copy.attrs["rlstats"] = json.dumps(
            {k: v for k, v in record.items() if k != "stated"} | {"version": 1}
        )
    with h5py.File(tmp_path / "copy.h5") as copy:
        np.testing.assert_allclose(copy[key][()].mean(0), 0, atol=1e-12)
    with pytest.raises(RlstatsError, match="normalized already"):
        rlstats.apply(tmp_path / "copy.h5", plain, tmp_path / "twice.h5")
    rlstats.apply(tmp_path / "copy.h5", None, tmp_path / "back.h5", inverse=True)
    with h5py.File(tmp_path / "back.h5") as back:
        np.testing.assert_allclose(back[key][()], arrays[key])


def test_what_is_said_is_recorded(tmp_path):
    arrays = {
        f"{who}/{name}": noise(10, n) for who in ("ann", "bob") for name, n in (("pose", 3), ("push", 2))
    }
    path = write_hdf5(tmp_path / "x.h5", arrays)
    rlstats_here(
        "fit",
        path,
        "-o",
        tmp_path / "s.json",
        "--episode-pattern",
        "{episode}/{field}",
        "--role",
        "pose=observation",
    )
    assert list(rlstats.apply(path, tmp_path / "s.json", tmp_path / "copy.h5").fields) == ["pose"]
    report = rlstats.check(path, stats=tmp_path / "s.json")
    assert (report.episodes, report.faults, list(report.comparisons)) == (2, 0, ["pose", "push"])
    # The same statistics still serve data that needs no telling.
    other = write_hdf5(tmp_path / "y.h5", {"pose": noise(9, 3)})
    assert list(rlstats.apply(other, tmp_path / "s.json", tmp_path / "z.h5", keys="pose").fields) == ["pose"]


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ({"episode_ends": "offsets:a"}, [4, 6, 20]),
        ({"episode_ends": "lengths:b"}, [12, 18]),
        ({"roles": {"c": "terminal", "[ab]": "metadata"}}, [7, 1, 22]),
    ],
)
def test_ways_to_say_otherwise(tmp_path, said, expected):
    path = write_hdf5(tmp_path / "x.h5", FLAT | {"a": [0, 4, 10], "b": [12, 18], "c": np.isin(ROWS, [6, 7])})
    assert lengths(path, **said) == expected


@pytest.mark.parametrize(
    ("said", "message"),
    [
        ({"episode_pattern": "run{n}"}, "needs {episode} once"),
        ({"episode_pattern": "run{episode}"}, "holds no episodes"),
        ({"episode_pattern": "a{episode}", "layout": "d4rl"}, "Pass one of them"),
        ({"roles": "actions=acton"}, "Did you mean action"),
        ({"roles": "acton=action"}, "matches 'acton'"),
        ({"episode_ends": "lengths:b"}, "do not add up"),
    ],
)
def test_wrong_ways(tmp_path, said, message):
    with pytest.raises(RlstatsError, match=message):
        rlstats.fit(write_hdf5(tmp_path / "x.h5", FLAT | {"b": [12, 12]}), **said)


def test_assumptions_are_told(tmp_path, caplog):
    path = write_hdf5(tmp_path / "x.h5", FLAT | {"observations": noise(33, 2), "episode_starts": [0, 10, 20]})
    told = " ".join(rlstats.inspect(path).to_dict()["assumptions"])
    assert "offsets:episode_starts" in told and "final observation" in told
    with caplog.at_level(logging.INFO, "rlstats"):
        rlstats.fit(path)
    assert "offsets:episode_starts" in caplog.text


def test_only_observations_are_normalized(tmp_path):
    arrays = {
        "observation/head_camera/intrinsic_cv": np.ones((30, 3, 3)),
        "observation/head_camera/cam2world_gl": np.ones((30, 4, 4)),
        "observation/head_camera/rgb": np.array([JPEG.tobytes()] * 30),
        "observation/timestamp": ROWS * 0.1,
        "observation/goal": noise(3),
        "observation/joints": noise(30, 7),
        "actions.left": noise(30, 7),
        "terminals": ROWS == 29,
    }
    path = write_hdf5(tmp_path / "x.h5", arrays)
    fields = rlstats.inspect(path).fields
    assert normalized(path) == ["observation/joints"]
    assert (fields["actions.left"].role, fields["observation/head_camera/rgb"].kind) == ("action", "encoded")


def test_dreamers_observations(tmp_path):
    flags = {"is_first": ROWS == 0, "is_last": ROWS == 29, "is_terminal": ROWS < 0}
    arrays = {"orientations": noise(30, 14), "height": noise(30), "action": noise(30, 6), "reward": noise(30)}
    path = write_hdf5(tmp_path / "x.h5", arrays | flags | {"discount": np.ones(30), "log_entropy": noise(30)})
    assert normalized(path) == ["height", "orientations"]


def test_files_that_differ_in_what_no_model_sees(tmp_path, caplog):
    for number, width in enumerate((47, 84)):
        demo = {"obs/pos": noise(9, 3), "actions": noise(9, 2), "states": noise(9, width)}
        demo |= {"obs/cam": np.tile(JPEG[:width], (9, 1)), "compress_len": np.full((1, 9), width)}
        write_hdf5(
            tmp_path / f"{number}.h5", {f"data/demo_0/{name}": values for name, values in demo.items()}
        )
    assert list(rlstats.fit(tmp_path)) == ["actions", "obs/pos"]
    assert "states: its rows are" in caplog.text
    assert rlstats.check(tmp_path).faults == 0


def test_a_file_with_one_episode_follows_the_others(tmp_path):
    write_hdf5(tmp_path / "a.h5", NUMBERED)
    write_hdf5(tmp_path / "b.h5", {"states_7": noise(4, 4), "actions_7": noise(4, 2)})
    assert lengths(tmp_path) == [10, 10, 10, 4]


@pytest.mark.parametrize(
    ("numbers", "choice", "mean"),
    [
        ([0, 1, 5], 5, 5),
        ([0, 1, 5], 2, "no episode 2"),
        ([0, 1, 5], "0:2", 0.5),
        ([0, 1, 5], "0:3", "ambiguous"),
        ([0, 1, 5], "positions=0:3", 2),
        ([0, 1, 5], "1:6", 3),
        ([0, 1, 5], -1, 5),
        ([0, 1, 5], [False, True, True], 3),
        ([0, 1, 5], 4, "no episode 4"),
        ([1, 2, 3], 1, "ambiguous. Write numbers=1"),
        ([1, 2, 3], "numbers=1", 1),
        ([1, 2, 3], "positions=1", 2),
    ],
)
def test_episodes_go_by_their_owners_numbers(tmp_path, numbers, choice, mean):
    index = np.repeat(numbers, 10)
    # Without `frame_index`, as GR00T has them.
    path = write_hdf5(
        tmp_path / "x.h5", {"episode_index": index, "timestamp": ROWS * 0.1, "action": index * 1.0}
    )
    if isinstance(mean, str):
        with pytest.raises(RlstatsError, match=mean):
            rlstats.fit(path, episodes=choice)
    else:
        assert rlstats.fit(path, episodes=choice)["action"].mean == mean
    with open_dataset(path) as dataset:
        assert (dataset.layout.name, dataset.describe_episode(2)) == ("lerobot", f"episode {numbers[2]}")
