"""Datasets that Minari itself wrote: its arrow and parquet formats must show the tree of its HDF5 format."""

from contextlib import closing

import h5py
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import rlstats
from rlstats.files.location import LocalPath
from rlstats.storage.tables.minari import MinariTableStore

pytestmark = [
    pytest.mark.filterwarnings("ignore::UserWarning"),
    pytest.mark.parametrize("data_format", ["arrow", "parquet"]),
]

OBSERVATIONS = spaces.Dict(
    {
        "arm": spaces.Dict(
            {"pose.xy": spaces.Box(-9, 9, (2, 3)), "speed": spaces.Box(-9, 9, (1,), np.float64)}
        ),
        "pair": spaces.Tuple([spaces.Discrete(5), spaces.MultiDiscrete([[3, 4], [5, 6]])]),
        "bits": spaces.MultiBinary([2, 2]),
        "camera": spaces.Box(0, 255, (32, 32, 3), np.uint8),
        "mission": spaces.Text(6),
    }
)
ACTIONS = spaces.Tuple([spaces.Box(1, 2, (2,)), spaces.Discrete(3, start=1), spaces.Text(4)])


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def sample(space, rows):
    if isinstance(space, spaces.Dict):
        return {name: sample(inner, rows) for name, inner in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(sample(inner, rows) for inner in space)
    values = [space.sample() for _ in range(rows)]
    return values if isinstance(space, spaces.Text) else np.array(values)


def nested_episode(number, steps):
    random = np.random.default_rng(number)
    infos = {
        "qpos": random.normal(size=(steps + 1, 2, 2)),
        "success": random.random(steps + 1) > 0.5,
        "inner": {"count": list(range(steps + 1)), "both": (np.arange(steps + 1.0), np.ones((steps + 1, 2)))},
    }
    return EpisodeBuffer(
        id=number,
        seed=number,
        options={"reset": {"noise": 0.5}},
        observations=sample(OBSERVATIONS, steps + 1),
        actions=sample(ACTIONS, steps),
        rewards=random.normal(5, 1, steps).tolist(),
        terminations=[False] * (steps - 1) + [True],
        truncations=[False] * steps,
        infos=infos,
    )


def create(name, episodes, data_format, observations, actions, **options):
    return minari.create_dataset_from_buffers(
        f"{name}-v0",
        episodes,
        observation_space=observations,
        action_space=actions,
        data_format=data_format,
        **options,
    ).storage.data_path


@pytest.mark.parametrize("jpeg", [True, False])
def test_the_tree_is_that_of_hdf5(data_format, jpeg):
    OBSERVATIONS.seed(0)
    ACTIONS.seed(0)
    episodes = [nested_episode(number, steps) for number, steps in enumerate([5, 1, 9])]
    tables = create("tables", episodes, data_format, OBSERVATIONS, ACTIONS, jpeg_encoding=jpeg)
    hdf5 = create("hdf5", episodes, "hdf5", OBSERVATIONS, ACTIONS, jpeg_encoding=jpeg)
    with (
        closing(MinariTableStore(LocalPath(str(tables)))) as store,
        h5py.File(hdf5 / "main_data.hdf5") as file,
    ):
        paths = []
        file.visit(paths.append)
        assert {array.path for array in store.arrays()} == {p for p in paths if hasattr(file[p], "shape")}
        for array in store.arrays():
            found, due = store.read_whole(array), file[array.path]
            if h5py.check_string_dtype(due.dtype):
                assert found.tolist() == due.asstr()[:].tolist()
            elif found.dtype.hasobject:
                assert [row.tobytes() for row in found] == [row.tobytes() for row in due]
            else:
                np.testing.assert_array_equal(found, due[:], strict=True, err_msg=array.path)
        assert store.attributes("episode_2") == dict(file["episode_2"].attrs)
    ours, theirs = (rlstats.inspect(path).fields for path in (tables, hdf5))
    assert {n: (f.role, f.rows, f.fit) for n, f in ours.items()} == {
        n: (f.role, f.rows, f.fit) for n, f in theirs.items()
    }


def test_statistics_match_the_loader(data_format):
    random, episodes = np.random.default_rng(0), []
    for number, steps in enumerate(range(1, 13)):
        observations, actions = random.normal(size=(steps + 1, 2, 3)), random.integers(1, 4, steps)
        flags, infos = np.zeros(steps, bool), {"lists": random.normal(size=(steps + 1, 3)).tolist()}
        episodes.append(
            EpisodeBuffer(number, None, None, observations, actions, actions / 2, flags, flags, infos)
        )
    folder = create("flat", episodes, data_format, spaces.Box(-9, 9, (2, 3), np.float64), spaces.Discrete(4))
    stats = rlstats.fit(folder.parent)
    loaded = [vars(e) | {"infos/lists": e.infos["lists"]} for e in minari.load_dataset("flat-v0")]
    for name in ("observations", "actions", "rewards", "infos/lists"):
        values = np.concatenate([episode[name] for episode in loaded])
        assert stats[name].rows == len(values)
        np.testing.assert_allclose(stats[name].mean, values.mean(0), rtol=1e-12)


def test_an_episode_of_several_record_batches(data_format):
    random, steps = np.random.default_rng(0), 2 * 32_768
    observations, actions = (random.uniform(1, 2, (n, 2)).astype(np.float32) for n in (steps + 1, steps))
    flags = np.zeros(steps, bool)
    episode = EpisodeBuffer(0, None, None, observations, actions, np.ones(steps), flags, flags)
    stats = rlstats.fit(create("long", [episode], data_format, *[spaces.Box(1, 2, (2,))] * 2))
    np.testing.assert_allclose(stats["observations"].mean, observations.mean(0, dtype=np.float64), rtol=1e-12)
    np.testing.assert_array_equal(stats["actions"].min, actions.min(0))
    assert (stats["rewards"].rows, stats["rewards"].min) == (steps, 1)


def test_minari_loads_the_normalized_copy(data_format, tmp_path):
    episodes = [nested_episode(number, steps) for number, steps in enumerate([5, 2, 9])]
    folder = create("tables", episodes, data_format, OBSERVATIONS, ACTIONS).parent
    stats = rlstats.fit(folder)
    rlstats.apply(folder, stats, tmp_path / "copy-v0", format="hdf5")
    speed = stats["observations/arm/speed"]
    for copied, episode in zip(minari.load_dataset("copy-v0"), episodes, strict=True):
        due = (episode.observations["arm"]["speed"] - speed.mean) / speed.std
        np.testing.assert_allclose(copied.observations["arm"]["speed"], due)
        np.testing.assert_array_equal(copied.actions[0], episode.actions[0])
        assert copied.observations["mission"] == episode.observations["mission"]
        assert copied.observations["camera"].shape == episode.observations["camera"].shape
