"""The same episodes, written in every arrangement under random names, must read the same."""

import string

import numpy as np
import pytest

import rlstats
from builders import write_hdf5

USUAL = [("obs", "actions", "rewards"), ("states", "action", "reward"), ("robot_obs", "acts", "rews")]


def word(random):
    return "q" + "".join(random.choice(list(string.ascii_lowercase), 5))


def episodes_for(random, names, lengths, final):
    def walk(steps, width):
        return (random.normal(0, 5, width) + random.normal(0, 0.1, (steps, width)).cumsum(0)).astype("f4")

    return [
        dict(zip(names, (walk(n + final, 5), walk(n, 3), walk(n, 1)[:, 0]), strict=True)) for n in lengths
    ]


def flat(episodes):
    return {name: np.concatenate([episode[name] for episode in episodes]) for name in episodes[0]}


def by_paths(template):
    def arrange(episodes, lengths, random):
        words, first = {"a": word(random), "b": word(random)}, random.integers(0, 9)
        return {
            template.format(field=name, n=first + number, **words): values
            for number, episode in enumerate(episodes)
            for name, values in episode.items()
        }

    return arrange


def marked(marks):
    return lambda episodes, lengths, random: (
        flat(episodes) | {word(random): marks(lengths, np.cumsum(lengths))}
    )


def rows(lengths):
    return np.arange(lengths.sum())


IN_ONE_STORE = {
    "groups": by_paths("{a}{n}/{field}"),
    "nested groups": by_paths("{a}/{b}_{n:03}/{field}"),
    "bare numbers": by_paths("{n}/{field}"),
    "dated groups": by_paths("{a}_2024-05-{n:02}_{b}/{field}"),
    "suffixes": by_paths("{field}_{n}"),
    "worded suffixes": by_paths("{a}/{field}_{b}{n}"),
    "prefixes": by_paths("{a}{n}_{field}"),
    "a group a field": by_paths("{field}/{n}"),
    "named in a group a field": by_paths("{field}/{a}_{n}"),
    "end flags": marked(lambda lengths, ends: np.isin(rows(lengths), ends - 1)),
    "start flags": marked(lambda lengths, ends: np.isin(rows(lengths), ends - lengths).astype("u1")),
    "ids": marked(lambda lengths, ends: np.repeat(np.arange(len(ends)), lengths)),
    "counters": marked(lambda lengths, ends: rows(lengths) - np.repeat(ends - lengths, lengths)),
    "offsets": marked(lambda lengths, ends: ends - lengths),
    "offsets and the total": marked(lambda lengths, ends: np.append(0, ends)),
    "ends": marked(lambda lengths, ends: ends),
    "last rows": marked(lambda lengths, ends: ends - 1),
    "lengths": marked(lambda lengths, ends: lengths),
}


def write(path, arrays, kind):
    if kind == "npz":
        np.savez(path.with_suffix(".npz"), **arrays)
        return path.with_suffix(".npz")
    return write_hdf5(path, arrays)


def assert_reads_as(path, episodes, lengths):
    with rlstats.open(path) as dataset:
        assert [episode.steps for episode in dataset] == list(lengths)
        for name, values in episodes[1].items():
            np.testing.assert_array_equal(dataset[1][name], values)


def assert_serves_every_command(path, episodes, lengths, tmp_path):
    assert_reads_as(path, episodes, lengths)
    stats, expected = rlstats.fit(path), flat(episodes)
    for name, values in expected.items():
        assert stats[name].rows == len(values)
        np.testing.assert_allclose(
            [stats[name].mean, stats[name].std], [values.mean(0, float), values.std(0, float)], 1e-9
        )
    key = next(iter(expected))
    second = rlstats.fit(path, episodes=1)[key]
    np.testing.assert_allclose(second.mean, episodes[1][key].mean(0, float), 1e-9)
    assert rlstats.check(path).faults == 0
    named = {} if rlstats.inspect(path).fields[key].apply else {"keys": key}
    rlstats.apply(path, stats, tmp_path / "copy", format="hdf5", **named)
    copy = rlstats.fit(tmp_path / "copy")
    np.testing.assert_allclose([copy[key].mean, copy[key].std - 1], 0, atol=1e-5)
    assert all(np.array_equal(copy[name].mean, stats[name].mean) for name in expected if name != key)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("arrangement", IN_ONE_STORE)
def test_one_store(tmp_path, arrangement, seed):
    random = np.random.default_rng([seed, len(arrangement)])
    lengths = random.integers(4, 20, random.integers(3, 13))
    names = USUAL[seed] if seed < 3 else [word(random) for _ in range(3)]
    episodes = episodes_for(random, names, lengths, final=(seed + len(arrangement)) % 2)
    arrays = IN_ONE_STORE[arrangement](episodes, lengths, random)
    if seed == list(IN_ONE_STORE).index(arrangement) % 4:
        path = write(tmp_path / "data", arrays, ["hdf5", "npz"][seed == 1])
        assert_serves_every_command(path, episodes, lengths, tmp_path)
    else:
        assert_reads_as(arrays, episodes, lengths)


@pytest.mark.parametrize("padding", [None, "lengths", "mask", "dones"])
@pytest.mark.parametrize("final", [0, 1])
def test_an_axis_of_episodes(tmp_path, padding, final):
    random = np.random.default_rng(final)
    lengths = np.array([12, 5, 9, 12, 3] if padding else [12] * 5)
    episodes = episodes_for(random, USUAL[final], lengths, final)
    arrays = {
        name: np.stack(
            [
                np.insert(e[name], [len(e[name])] * (12 - n), 0, 0)
                for e, n in zip(episodes, lengths, strict=True)
            ]
        )
        for name in episodes[0]
    }
    steps = np.arange(12)
    marks = {"lengths": lengths, "mask": steps < lengths[:, None], "dones": steps == lengths[:, None] - 1}
    arrays |= {padding: marks[padding]} if padding else {"goal": np.ones((5, 2))}
    path = write_hdf5(tmp_path / "data", arrays, chunks=True)
    assert_serves_every_command(path, episodes, lengths, tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_a_file_an_episode(tmp_path, seed):
    random = np.random.default_rng(seed)
    names, stem = USUAL[seed] if seed < 3 else [word(random) for _ in range(3)], word(random)
    lengths = random.permutation(np.arange(4, 15))
    episodes = episodes_for(random, names, lengths, final=seed % 2)
    (tmp_path / "data").mkdir()
    for number, episode in enumerate(episodes):
        np.savez(tmp_path / "data" / f"{stem}{number}.npz", **episode)
    assert_reads_as(tmp_path / "data", episodes, lengths)
    if seed == 3:
        assert_serves_every_command(tmp_path / "data", episodes, lengths, tmp_path)


@pytest.mark.parametrize("seed", range(4))
def test_a_file_a_step(tmp_path, seed):
    random = np.random.default_rng(seed)
    names, lengths = USUAL[seed] if seed < 3 else [word(random) for _ in range(3)], [4, 6, 3]
    episodes = episodes_for(random, names, lengths, final=0)
    (tmp_path / "data").mkdir()
    for number, episode in enumerate(episodes):
        for step in range(lengths[number]):
            np.savez(
                tmp_path / "data" / f"f{100 * number + step:07}.npz",
                **{k: v[step] for k, v in episode.items()},
            )
    assert_reads_as(tmp_path / "data", episodes, lengths)
    if seed in (0, 3):
        assert_serves_every_command(tmp_path / "data", episodes, lengths, tmp_path)


@pytest.mark.parametrize("joints", [2, 7, 14])
@pytest.mark.parametrize(("kind", "beside"), [("f4", []), ("f4", ["rewards"]), ("i8", ["rewards"])])
def test_one_keypoint_more_than_joints_is_no_final_observation(tmp_path, joints, kind, beside):
    random, lengths = np.random.default_rng(joints), [50, 40, 70]
    for number, steps in enumerate(lengths):
        points = random.normal(0, 5, (joints + 1, 3)) + random.normal(0, 0.1, (steps, joints + 1, 3)).cumsum(
            0
        )
        others = {name: random.normal(size=steps) for name in beside}
        actions = random.normal(0, 9, (steps, joints)).astype(kind)
        np.savez(tmp_path / f"episode_{number}.npz", observations=points, actions=actions, **others)
    stats = rlstats.fit(tmp_path)
    assert (stats["actions"].rows, stats["observations"].mean.shape) == (sum(lengths), (joints + 1, 3))
