"""What a mixture makes of sources that differ in types, shapes, names and scales."""

import numpy as np
import pytest

import rlstats
from index.support import make_index, write_d4rl
from rlstats import Goals, Loader, PrioritizedReplayBuffer, PriorityIndex, RlstatsError, mix
from rlstats.errors import UsageError


def buffer_of(**item):
    buffer = PrioritizedReplayBuffer(2, alpha=1, epsilon=0, seed=0)
    buffer.push(item)
    return buffer


@pytest.fixture
def loader():
    return Loader(write_d4rl("data.h5", [5, 5]))


@pytest.fixture
def stats():
    """Observations count the rows, up and down, so minmax maps 9 and -9 to 1 and -1."""
    return rlstats.fit(write_d4rl("data.h5", [10], rewards=np.arange(10, dtype="f4"), terminal=[0]))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        (np.float16(1), np.float32(1e6 + 0.5), "f4"),
        (np.float16(1), np.float16(2), "f2"),
        (np.float16(1), np.int8(2), "f4"),
        (np.float32(1), np.float64(0.5), "f4"),
        (np.float64(0.1), np.float32(1), "f8"),
        (np.int64(2**24), np.float32(0.5), "f4"),
        (np.int64(2**40), np.float32(0.5), "f4"),
        (np.int64(2**24 + 1), np.float64(0.5), "f8"),
        (np.int32(1), np.int64(2**62 + 1), "i8"),
        (np.uint8([1, 2]), np.float32([3, 4]), "f4"),
        (np.uint8([[1, 2]]), np.int16([[3, 4]]), "i2"),
        (np.int16([[1, 2]]), np.float32([[3, 4]]), "f4"),
        (np.array(None), np.int64(2**62 + 1), "O"),
        (np.uint8([[1, 2]]), np.float32([[3, 4]]), "bytes in one source and floats in another"),
        (np.int64(2**24 + 1), np.float32(0.5), "float32 .* round 16777217 of source 0"),
        (np.float32(0.5), np.int32(-(2**24) - 1), "float32 .* round -16777217 of source 1"),
        (np.int64(2**63 - 1), np.float64(0.5), f"float64 .* round {2**63 - 1} "),
        (np.uint64(2**53 + 1), np.int64(1), f"float64 .* round {2**53 + 1} "),
        (np.ones(2), np.ones(3), r"differ in shape: \{0: \(2,\), 1: \(3,\)\}"),
        (np.ones(1), np.ones(3), "differ in shape"),
    ],
)
def test_a_mixture_of_types_keeps_every_value_or_stops(first, second, expected):
    buffers = [PrioritizedReplayBuffer(1) for _ in range(2)]
    for buffer, value in zip(buffers, (first, second), strict=True):
        buffer.extend({"x": np.asarray(value)[None]})
    if len(expected) > 2:
        with pytest.raises(RlstatsError, match=expected):
            mix(buffers, None, 2).sample()
    else:
        found = mix(buffers, None, 2).sample()["x"]
        assert found.dtype == expected and found.tolist() == [first.tolist(), second.tolist()]


def test_bad_arguments_are_refused(loader, stats):
    live = buffer_of(observations=[1.0, 2.0])
    for sources, options, cause in [
        *((odd, {}, "a list of loaders") for odd in ([], loader, [loader, "data.h5"], [mix([loader])])),
        ([loader, live], {"weights": [1]}, "each of the 2 sources"),
        ([loader, live], {"weights": [0, 0]}, "not all zero"),
        ([loader], {"stats": stats}, "for replay buffers"),
        ([live], {"stats": stats, "normalized": True}, "only one"),
        ([live], {"preset": "affine", "normalized": True}, "only one"),
        ([live], {"stats": stats, "clp": 1}, "no option 'clp'"),
        ([live], {"nonfinite": "allow"}, "not 'allow'"),
        ([live], {"rename": "x"}, "rename maps names"),
        ([live], {"rename": {"x": 1}}, "rename maps names"),
        ([live], {"rename": {"x": "rows"}}, "rows, weights and source"),
        ([live], {"rename": {"source": "x"}}, "rows, weights and source"),
        ([live, loader], {"rename": [{"x": "y"}, {"z": "y"}]}, "no array 'z'"),
    ]:
        with pytest.raises(UsageError, match=cause):
            mix(sources, **options)
    objects = PrioritizedReplayBuffer(1)
    objects.push((1, 2))
    for sources, options, cause in [
        ([objects], {}, "must be dicts"),
        ([loader, buffer_of(x=1)], {}, "no field in common.*observations.*x"),
        ([buffer_of(x=1.0)], {"stats": stats}, "covers no observation"),
    ]:
        with pytest.raises(RlstatsError, match=cause):
            mix(sources, **options).sample()
    for state in (None, mix([loader]).state_dict() | {"seeds": [-1]}):
        with pytest.raises(RlstatsError, match="cannot load this state"):
            mix([loader]).load_state_dict(state)


def test_an_epoch_expects_each_row_of_every_loader_once(loader):
    live = buffer_of(observations=[1.0, 2.0])
    assert [len(mix([loader, live], shares, 3)) for shares in ([1, 0], [1, 1], [1, 3], [0, 1])] == [
        4,
        7,
        14,
        1,
    ]
    assert repr(mix([loader, live], [1, 3])) == f"mix(25% {loader!r}, 75% {live!r})"
    mixture = mix([loader], batch_size=5)
    assert len({tuple(batch["rows"]) for _ in range(2) for batch in mixture}) == 4
    assert mixture.state_dict()["ranks"] == mix([live]).state_dict()["ranks"] == 1
    assert "weights" not in mixture.sample()
    assert mix([live, Loader("data.h5", seed=7)]).state_dict()["seeds"] == [0, 7]


def test_priorities_reach_only_their_own_source(tmp_path):
    index, live = PriorityIndex.open(make_index(tmp_path, [1, 1]), writable=True), buffer_of(rewards=1.0)
    live.push({"rewards": 2.0})
    mixture = mix([Loader("data.h5"), Loader(index), live], None, 12)
    mixture.update([0, 0, 1], [5, 0, 0], [0, 1, 2])
    batch = mixture.sample()
    assert batch["rows"][1::3].tolist() == [1] * 4 and batch["rows"][2::3].tolist() == [0] * 4
    assert batch["weights"].tolist() == [1] * 12
    for source in ([0], [0, 3], [-1, 0]):
        with pytest.raises(RlstatsError, match="number of its source"):
            mixture.update([0, 1], [1, 1], source)


def test_a_buffer_may_hold_nan_if_a_loader_may():
    sources = [Loader(write_d4rl("data.h5", [4]), nonfinite="skip"), buffer_of(rewards=np.nan, note="text")]
    assert np.isnan(mix(sources, None, 2).sample()["rewards"]).tolist() == [False, True]
    with pytest.raises(RlstatsError, match="NaN"):
        mix(sources, nonfinite="error").sample()


@pytest.mark.parametrize(
    ("options", "changed"),
    [
        ({}, {"observations": [4.5 / 8.25**0.5, -4.5 / 8.25**0.5], "next_observations": [0, 0]}),
        ({"clip": 1}, {"observations": [1, -1], "next_observations": [0, 0]}),
        (
            {"preset": {"observations": "minmax", "actions": "minmax"}},
            {"observations": [1, -1], "next_observations": [0, 0], "actions": 1},
        ),
        ({"preset": "iql"}, {"rewards": None}),
    ],
)
def test_a_buffer_alone_is_normalized_by_the_preset(options, changed):
    rewards = np.arange(10, dtype="f4")
    stats = rlstats.fit(write_d4rl("data.h5", [5, 5], rewards=rewards))
    item = {"observations": [9.0, -9.0], "next_observations": [4.5, -4.5], "actions": 9.0, "rewards": 5.0}
    item |= {"observations_mask": False, "terminals": 1.0, "other": 3.0}
    if "rewards" in changed:  # IQL scales by 1000 over the range of the returns, which are 10 and 35.
        changed = {"rewards": 5 * 1000 / 25}
    batch = mix([buffer_of(**item)], stats=stats, **options).sample(2)
    assert batch.keys() == {*item, "rows", "weights", "source"} and batch["terminals"].dtype == float
    for name, values in (item | changed).items():
        np.testing.assert_allclose(batch[name][0], values, atol=1e-6, err_msg=name)


def test_a_buffer_s_integers_are_normalized_only_if_named(stats):
    live = buffer_of(observations=[9, -9], next_observations=[9.0, -9.0])
    for preset, expected in (("minmax", [9, -9]), ({"observations": "minmax"}, [1, -1])):
        assert mix([live], stats=stats, preset=preset).sample(1)["observations"].tolist() == [expected]


def test_a_buffer_follows_the_loader_with_its_statistics(stats):
    live, others = buffer_of(observations=[9.0, -9.0]), rlstats.fit(write_d4rl("other.h5", [4]))
    own, other = Loader("data.h5", stats=stats, preset="minmax"), Loader("other.h5", stats=others, clip=0.5)
    for loaders, preset, expected in (([other, own], None, 1), ([other], None, 0.5), ([other], "minmax", 1)):
        batch = mix([live, *loaders], None, 6, stats=stats, preset=preset).sample()
        assert batch["observations"][0].tolist() == [expected, -expected]


def test_a_field_that_only_one_source_would_normalize_is_refused(stats):
    both = {"observations": "zscore", "actions": "zscore"}
    live = buffer_of(observations=[9.0, -9.0], actions=[1.0])
    for own, preset in ((both, "zscore"), ("zscore", both)):
        with pytest.raises(RlstatsError, match="normalize actions in different ways"):
            mix([Loader("data.h5", stats=stats, preset=own), live], stats=stats, preset=preset).sample()


@pytest.mark.parametrize("pad", ["edge", "zero"])
def test_a_buffer_s_padding_is_that_of_the_loader(pad, stats):
    presets = dict.fromkeys(["observations", "actions"], "minmax")
    offline = Loader("data.h5", stats=stats, preset=presets, steps={"observations": [-1, 0]}, pad=pad)
    live = buffer_of(observations=[[9.0, -9.0]] * 2, observations_mask=[0, 1], actions=1.0)
    first = [0, 0] if pad == "zero" else [1, -1]
    assert mix([live, offline], stats=stats).sample(4)["observations"][0].tolist() == [first, [1, -1]]


@pytest.mark.parametrize("part", ["clip", "add"])
def test_a_buffer_s_single_rewards_may_be_clipped_or_shifted_but_not_their_sums(part, stats):
    options = {"preset": {"rewards": "affine"}, "multiply": 2, part: 3}
    offline = Loader("data.h5", keys="rewards", stats=stats, n_step=2, **options)
    found = mix([buffer_of(rewards=2.0), offline], stats=stats).sample(2)["rewards"]
    assert found[0] == {"clip": 3, "add": 7}[part]
    with pytest.raises(RlstatsError, match="works out its rewards"):
        mix([buffer_of(rewards=2.0, discounts=0.5), offline], stats=stats).sample()


def test_a_buffer_cannot_follow_deltas():
    stats = rlstats.fit(write_d4rl("data.h5", [6], actions=np.ones((6, 2))), delta_from="observations")
    offline = Loader("data.h5", stats=stats, preset={"actions": "zscore"})
    with pytest.raises(RlstatsError, match="works out its actions"):
        mix([offline, buffer_of(actions=[1.0, 2.0])], stats=stats).sample()


def test_a_new_name_reaches_goals_but_no_other_group():
    fields = dict.fromkeys(["obs/a", "obs/b", "infos/obs/a"], np.ones((4, 2)))
    write_d4rl("data.h5", [4], observations=None, **fields)
    loader = Loader("data.h5", keys=list(fields), goals={"goal": Goals(current=1)})
    assert set(mix([loader], rename={"obs/a": "x"}).sample()) == {
        *("x", "obs/b", "infos/obs/a", "goal/x", "goal/obs/b", "goal_rows", "rows", "source")
    }


@pytest.mark.parametrize(("old", "new"), [("obs", "observations"), ("observations", "obs")])
def test_a_renamed_buffer_alone_takes_the_statistics_of_either_name(old, new, stats):
    mixture = mix([buffer_of(**{old: [[9.0, -9.0]] * 3})], stats=stats, preset="minmax", rename={old: new})
    assert mixture.sample(1)[new].tolist() == [[[1, -1]] * 3]


def test_a_buffer_alone_takes_a_preset_that_needs_no_statistics():
    mixture = mix([buffer_of(rewards=2.0)], preset={"rewards": "affine"}, multiply=3)
    assert mixture.sample(1)["rewards"].tolist() == [6]


def test_a_buffer_s_returns_pass_if_rewards_do_and_cannot_follow_shifted_rewards(stats):
    live, keys = buffer_of(observations=[9.0, -9.0], returns_to_go=5.0), ["observations", "returns_to_go"]
    plain, shifted = (
        Loader("data.h5", keys=keys, stats=stats, preset=p) for p in ("zscore", {"rewards": "zscore"})
    )
    assert mix([live, plain], stats=stats).sample(2)["returns_to_go"][0] == 5
    with pytest.raises(RlstatsError, match="works out its returns_to_go"):
        mix([live, shifted], stats=stats).sample()
