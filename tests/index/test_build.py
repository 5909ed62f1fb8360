"""Each scheme against its formula, written out naively."""

import os
import shutil

import h5py
import numpy as np
import pytest
import zarr
from scipy.stats import rankdata

from index.support import contents, normalized, write_d4rl, write_episodes
from rlstats.errors import RlstatsError, UsageError
from rlstats.index.build import build_index
from rlstats.index.priority_index import PriorityIndex

GENERATOR = np.random.default_rng(0)
LENGTHS = GENERATOR.integers(1, 9, 30)
ROWS, STARTS = LENGTHS.sum(), np.cumsum(LENGTHS) - LENGTHS
EPISODE = np.repeat(np.arange(30), LENGTHS)
STEP = np.arange(ROWS) - STARTS[EPISODE]
REWARDS = GENERATOR.normal(-1, 2, ROWS).astype(np.float32)
SCORES = GENERATOR.integers(0, 20, ROWS)
OBSERVATIONS = GENERATOR.normal(size=(ROWS, 3))
RETURNS = np.array([sum(map(float, REWARDS[e == EPISODE])) for e in range(30)])


def unit(values):
    values = np.asarray(values, float)
    return (values - values.min()) / (values.max() - values.min())


def advantages():
    design = np.c_[np.ones(30), OBSERVATIONS[STARTS]]
    return RETURNS - design @ np.linalg.solve(design.T @ design, design.T @ RETURNS)


FORMULAS = [
    ("uniform", {}, np.ones(ROWS), 0.4),
    ("field:score", {}, SCORES**0.6, 0.4),
    ("field:score", {"alpha": 0}, SCORES > 0, 0.4),
    ("field:score", {"alpha": 2, "epsilon": 0.5}, (SCORES + 0.5) ** 2, 0.4),
    ("file:scores.npy", {}, SCORES**0.6, 0.4),
    ("rank:score", {}, rankdata(-SCORES) ** -0.6, 0.4),
    ("rank:rewards", {"alpha": 1}, 1 / rankdata(-REWARDS.astype(float)), 0.4),
    ("rank:file:scores.npy", {}, rankdata(-SCORES) ** -0.6, 0.4),
    ("reward", {}, (unit(REWARDS) + 0.01) ** 0.6, 0.4),
    ("reward:score", {"epsilon": 0}, unit(SCORES) ** 0.6, 0.4),
    ("return", {}, unit(RETURNS)[EPISODE], 0),
    ("return", {"epsilon": 0.2}, unit(RETURNS)[EPISODE] + 0.2, 0),
    ("rw", {}, np.exp(unit(RETURNS) / 0.1)[EPISODE], 0),
    ("rw", {"temperature": 1e-6}, (RETURNS.max() == RETURNS)[EPISODE], 0),
    ("aw", {"temperature": 0.2}, np.exp(unit(advantages()) / 0.2)[EPISODE], 0),
    ("top", {}, (rankdata(-RETURNS) <= 3)[EPISODE], 0),
    ("top", {"epsilon": 0.5}, (rankdata(-RETURNS) <= 3)[EPISODE] + 0.5, 0),
    ("top", {"top": 0.001}, (rankdata(-RETURNS) <= 1)[EPISODE], 0),
]


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("scores.npy", SCORES.astype(">i2")[:, None])
    fields = {"rewards": REWARDS, "score": SCORES, "observations": OBSERVATIONS}
    write_d4rl("flat.h5", LENGTHS, terminal=[2, 3, 11], **fields)
    return fields


def built(by, datasets="flat.h5", **options):
    return build_index(datasets, "index", by, force=True, **options)


def assert_follows(index, expected):
    np.testing.assert_allclose(index.probabilities(), normalized(expected), rtol=1e-10, atol=0)


@pytest.mark.parametrize(("by", "options", "expected", "beta"), FORMULAS)
def test_schemes(by, options, expected, beta):
    index = built(by, **options)
    assert_follows(index, expected)
    assert index.beta == beta


@pytest.mark.parametrize("layout", ["minari", "replay buffer"])
def test_other_layouts_give_the_same(layout, data):
    if layout == "minari":
        write_episodes("other", LENGTHS, **data)
    else:
        root = zarr.open_group("other", mode="w", zarr_format=2)
        for name, values in data.items():
            root.create_array(f"data/{name}", data=values, chunks=(16, *values.shape[1:]))
        root.create_array("meta/episode_ends", data=np.cumsum(LENGTHS))
    for by, options, expected, _ in (FORMULAS[1], FORMULAS[10], FORMULAS[14]):
        assert_follows(built(by, "other", **options, keys="observations" if by == "aw" else None), expected)


@pytest.mark.parametrize("alpha", [0, 1])
def test_selection_and_window_bar_rows_without_renumbering(alpha, caplog):
    index = built("field:score", alpha=alpha, epsilon=1, episodes="3:10,20", window=4)
    admitted = np.isin(EPISODE, [*range(3, 10), 20]) & (LENGTHS[EPISODE] >= STEP + 4)
    assert_follows(index, admitted * (SCORES + 1.0) ** alpha)
    assert "shorter than the window" in caplog.text


def test_returns_are_scaled_within_the_selection():
    assert_follows(built("return", episodes=range(10)), np.append(unit(RETURNS[:10]), np.zeros(20))[EPISODE])


def test_a_split():
    with h5py.File("mimic.h5", "w") as file:
        for number in range(12):
            file[f"data/demo_{number}/actions"] = np.zeros((2, 1))
        file["mask/train"] = [b"demo_10", b"demo_2"]
    assert np.flatnonzero(built("uniform", "mimic.h5", split="train").probabilities()).tolist() == [
        4,
        5,
        20,
        21,
    ]


@pytest.mark.parametrize("by", ["return", "rw", "aw", "top", "reward"])
def test_equal_returns_give_a_uniform_index_and_a_notice(by, caplog):
    rewards = np.full(9, -1.0) if by == "reward" else np.array([0.1, 0.2, 0.3, 0.3, 0.2, 0.1, 0.6, 0, 0])
    assert_follows(built(by, write_d4rl("equal.h5", [3, 3, 3], rewards=rewards)), np.ones(9))
    assert "uniform" in caplog.text


def test_aw_with_too_few_episodes_does_not_weight_by_rounding_noise(caplog):
    assert_follows(built("aw", episodes="0:3"), EPISODE < 3)
    assert "no advantage" in caplog.text


def test_the_top_fraction_is_not_lost_to_rounding():
    index = built("top", write_d4rl("hundred.h5", [1] * 100, rewards=np.arange(100.0)), top=0.29)
    assert_follows(index, np.arange(100) >= 71)


def test_d4rl_numbering(monkeypatch):
    """`qlearning_dataset` walks over every row but the last, and skips those with a timeout."""
    with h5py.File("flat.h5", "r+") as file:
        file["timeouts"][-1], file["timeout"] = False, 1000
        monkeypatch.setattr("rlstats.index.priorities._LEAST_BLOCK", 64)
        kept = [row for row in range(ROWS - 1) if not file["timeouts"][row]]
    assert_follows(built("return", numbering="d4rl"), unit(RETURNS)[EPISODE][kept])
    index = built("field:score", numbering="d4rl", alpha=1)
    assert_follows(index, SCORES[kept])
    assert np.array_equal(index.locate(np.arange(len(kept))), [EPISODE[kept], STEP[kept]])
    batch = index.reader()[np.arange(len(kept))]
    assert np.array_equal(batch["observations"], OBSERVATIONS[kept])
    assert np.array_equal(batch["next_observations"], OBSERVATIONS[np.add(kept, 1)])
    with pytest.raises(RlstatsError, match="--numbering file"):
        built("file:scores.npy", numbering="d4rl")
    with pytest.raises(RlstatsError, match=rf"row {LENGTHS[0] - 1}\b.* timeout inside an episode"):
        built("uniform", numbering="d4rl", episode_ends="terminals")


def test_dataset_weights_are_shares_of_the_draws():
    os.mkdir("folder")
    write_d4rl("folder/2.h5", [2], score=[1, 2]), write_d4rl("folder/10.h5", [1], score=[5])
    write_d4rl("none.h5", [2], score=[1, 1])
    options = {"alpha": 1, "epsilon": 0, "dataset_weights": [3, 0, 1]}
    index = built("field:score", ["flat.h5", "none.h5", "folder"], **options)
    expected = np.r_[0.75 * normalized(SCORES), 0, 0, 0.25 * normalized([1, 2, 5])]
    assert_follows(index, expected)
    assert index.beta == 0 and [d["share"] for d in index.summary()["datasets"]] == pytest.approx(
        [0.75, 0, 0.25]
    )
    with PriorityIndex.open("index", writable=True) as writer:
        writer.update([1, ROWS + 4], [SCORES[1], 5])
        assert_follows(writer, expected)
        with pytest.raises(RlstatsError, match=f"row {ROWS} .* outside"):
            writer.update([ROWS], [1])
    with pytest.raises(RlstatsError, match=r"no row of zero\.h5"):
        built("field:score", ["flat.h5", write_d4rl("zero.h5", [1], score=[0])], dataset_weights=[1, 1])


@pytest.mark.parametrize("by", ["field:score", "rank:score", "return"])
def test_many_blocks_give_the_same_bytes_with_any_workers(by, monkeypatch):
    monkeypatch.setattr("rlstats.index.priorities._LEAST_BLOCK", 2048)
    monkeypatch.setattr("rlstats.index.build._NODES_BLOCK", 512)
    lengths, scores = [1001, 5, 4300, 3, 200], np.random.default_rng(1).random(5509)
    write_d4rl("large.h5", lengths, score=scores, rewards=scores, observations=None)
    options = {"alpha": 1, "window": 5, "episodes": "1:"}
    index = built(by, "large.h5", workers=1, **options)
    admitted = np.concatenate([np.arange(n) + 5 <= n * (e > 0) for e, n in enumerate(lengths)])
    expected = scores.copy()
    if by == "return":
        returns = [part.sum() for part in np.split(scores, np.cumsum(lengths)[:-1])]
        expected = np.repeat([0, *unit(returns[1:])], lengths)
    elif by == "rank:score":
        expected[admitted] = 1 / rankdata(-scores[admitted])
    assert_follows(index, expected * admitted)
    alone = contents("index")
    built(by, "large.h5", workers=3, **options)
    assert contents("index") == alone


def test_a_file_of_no_known_layout():
    with h5py.File("plain.h5", "w") as file:
        file["td"], file["a"], file["b"] = [1, 0, 3], np.zeros(7), np.zeros(7)
    index = built("field:td", "plain.h5", alpha=1)
    assert_follows(index, [1, 0, 3])
    assert {name: values.tolist() for name, values in index.reader()[[2, 0]].items()} == {"td": [3, 1]}
    for by, options in (("return:td", {}), ("field:td", {"window": 2})):
        with pytest.raises(RlstatsError, match="--episode-ends"):
            built(by, "plain.h5", **options)
    assert_follows(built("uniform", "plain.h5"), np.ones(7))


@pytest.mark.parametrize(("bad", "way_out"), [(-0.5, "absolute"), (np.nan, "Replace"), (np.inf, "Replace")])
def test_a_bad_score_names_its_row_and_the_way_out(bad, way_out):
    scores = np.array([1, 1, 1, 1, bad, 1])
    write_d4rl("bad.h5", [3, 3], score=scores, rewards=scores)
    np.save("bad.npy", scores)
    for by in ["field:score", "file:bad.npy"] + ([] if bad < 0 else ["reward", "return", "rank:score"]):
        with pytest.raises(RlstatsError, match=rf"bad\..*row 4 .*{way_out}"):
            built(by, "bad.h5")
        assert not any("index" in name for name in os.listdir())
    assert_follows(built("field:score", "bad.h5", episodes=[0]), [1, 1, 1, 0, 0, 0])


@pytest.mark.parametrize(
    ("by", "options", "error", "cause"),
    [
        ("retrun", {}, UsageError, "Did you mean return"),
        ("field", {}, UsageError, "field:KEY"),
        ("rank:file:", {}, UsageError, "file:scores.npy"),
        ("uniform:x", {}, UsageError, "takes no field"),
        ("return", {"temperature": 1}, UsageError, "rw and aw"),
        ("rw", {"temperature": 0}, UsageError, "above 0"),
        ("rw", {"top": 0.5}, UsageError, "scheme top"),
        ("top", {"top": 10}, UsageError, "a share above 0"),
        ("uniform", {"alpha": float("nan")}, UsageError, "--alpha"),
        ("uniform", {"window": 0}, UsageError, "`window` takes"),
        ("uniform", {"keys": "score"}, UsageError, "after a colon"),
        ("uniform", {"numbering": "iql"}, UsageError, "d4rl"),
        ("uniform", {"dataset_weights": [1, 2]}, UsageError, "each of the 1 datasets"),
        ("uniform", {"dataset_weights": [0]}, UsageError, "not all zero"),
        ("uniform:", {}, UsageError, "takes no field"),
        ("return:", {}, UsageError, "return:KEY"),
        ("field:file:scores.npy", {}, RlstatsError, "file:scores.npy"),
        ("aw", {"exclude": "observations"}, RlstatsError, "no observations for aw"),
        ("uniform", {"exclude": "score"}, UsageError, "after a colon"),
        ("uniform", {"window": 9}, RlstatsError, "longest selected has 8"),
        ("field:scor", {}, RlstatsError, "Did you mean score"),
        ("field:observations", {}, RlstatsError, "not one number a step"),
        ("field:score", {"alpha": 500}, RlstatsError, "too large"),
        ("file:flat.h5", {}, RlstatsError, "not a .npy file"),
        ("file:absent.npy", {}, RlstatsError, "No such file"),
    ],
)
def test_refusals(by, options, error, cause):
    with pytest.raises(error, match=cause):
        built(by, **options)
    assert sorted(os.listdir()) == ["flat.h5", "scores.npy"]


def test_nothing_is_written_into_a_store():
    zarr.create_array("scores.zarr", data=np.ones(3))
    before = sorted(os.listdir("scores.zarr"))
    with pytest.raises(RlstatsError, match="inside the input"):
        build_index("scores.zarr", "scores.zarr/index", "field:data")
    assert sorted(os.listdir("scores.zarr")) == before


def test_files_of_scores_that_cannot_be_used():
    np.save("pickled.npy", np.array([{}] * ROWS))
    np.save("short.npy", np.ones(3))
    os.truncate(shutil.copy("scores.npy", "cut.npy"), 140)
    np.save("pairs.npy", np.ones((ROWS, 2)))
    np.save("wide.npy", np.ones((ROWS, 1, 2))), np.save("complex.npy", np.ones(ROWS, complex))
    for name, cause in [
        ("pickled", "file of numbers"),
        ("short", "holds 3 scores.*--numbering d4rl"),
        ("cut", "truncated"),
        ("wide", rf"float64 of shape \({ROWS}, 1, 2\)"),
        ("pairs", rf"float64 of shape \({ROWS}, 2\)"),
        ("complex", "holds complex128"),
    ]:
        with pytest.raises(RlstatsError, match=cause):
            built(f"file:{name}.npy")


def test_a_field_without_a_row_for_each_step_is_refused():
    with pytest.raises(RlstatsError, match="episode 1 has 1 rows for 2 steps"):
        built("field:score", write_d4rl("short.h5", [2, 2], score=[1, 1, 1]))


def test_published_returns_of_a_minari_dataset(public_data):
    folder = public_data / "datasets" / "minari-door-human-v2"
    with h5py.File(folder / "data" / "main_data.hdf5") as file:
        episodes = [file[f"episode_{number}"] for number in range(25)]
        returns = [episode.attrs["rewards_sum"] for episode in episodes]
        lengths, last = [len(episode["rewards"]) for episode in episodes], episodes[10]["observations"][-1]
    index = built("return", folder)
    np.testing.assert_allclose(
        index.probabilities(), normalized(np.repeat(unit(returns), lengths)), rtol=1e-6
    )
    assert np.array_equal(index.reader()[index.rows_at(10, lengths[10] - 1)]["next_observations"], [last])


def test_a_dataset_of_weight_zero_is_never_drawn_however_its_path_is_spelled(tmp_path, monkeypatch):
    for name in ("sim", "real"):
        (tmp_path / name).mkdir()
        write_d4rl(tmp_path / name / "data.h5", [2, 2])
    monkeypatch.chdir(tmp_path / "sim")
    index = build_index([".", "../real"], tmp_path / "index", "uniform", dataset_weights=[1, 0])
    assert index.probabilities().tolist() == [0.25] * 4 + [0] * 4


@pytest.mark.parametrize(
    ("by", "expected"),
    [
        ("field:rewards", [0, 1, 0, 3, 2]),
        ("reward", [0, 0, 0, 2, 1]),
        ("rank:rewards", [0, 2, 0, 6, 3]),
        ("return", [0, 0, 1, 1, 1]),
    ],
)
def test_scores_that_are_not_finite_can_be_skipped(by, expected, tmp_path):
    data = write_d4rl(tmp_path / "data.h5", [2, 3], rewards=np.array([np.nan, 1, np.nan, 3, 2]))
    with pytest.raises(RlstatsError, match="--nonfinite skip"):
        build_index(data, tmp_path / "index", by)
    index = build_index(data, tmp_path / "index", by, alpha=1, epsilon=0, nonfinite="skip")
    np.testing.assert_allclose(index.probabilities(), np.divide(expected, sum(expected)))


@pytest.mark.parametrize(
    ("by", "options", "fields", "cause"),
    [
        ("field:rewards", {}, {}, "could be drawn: all .* priority 0"),
        (
            "field:rewards",
            {"alpha": 1},
            {"rewards": [1e290, 0, 1.1e290, 0]},
            r"row 2 .* 1\.1e\+290, is too large",
        ),
        ("field:rewards", {}, {"rewards": [0.0, 0, -1, 0]}, "row 2 .* is -1"),
        ("return", {}, {"rewards": [1, 1, 1e300, 0]}, "return of episode 1.* overflows"),
        ("aw", {}, {"observations": [0, np.nan, np.inf, 0]}, "observations.*row 2 .*is not finite"),
        ("uniform", {"numbering": "d4rl"}, {"timeouts": None, "terminal": [0, 1]}, "one field of timeouts"),
        ("uniform", {"numbering": "d4rl", "layout": "plain"}, {}, "needs the d4rl layout"),
    ],
)
def test_data_that_gives_no_priorities_is_refused(by, options, fields, cause):
    with pytest.raises(RlstatsError, match=cause):
        built(by, write_d4rl("odd.h5", [2, 2], **fields), **options)


def test_the_largest_priority_and_the_longest_window_are_allowed(caplog):
    write_d4rl("odd.h5", [2, 2], rewards=[1e290, 0, 1e290, 0])
    assert_follows(built("field:rewards", "odd.h5", alpha=1, window=2), [1, 0, 1, 0])
    assert_follows(built("top", "odd.h5", top=1), [1] * 4)
    assert "shorter" not in caplog.text


def test_a_tie_at_the_cut_goes_to_the_earlier_episode_with_a_notice(caplog):
    write_d4rl("odd.h5", [1] * 4, rewards=[2.0, 3, 2, 1])
    for top, expected in ((0.75, [1, 1, 1, 0]), (0.5, [1, 1, 0, 0])):
        assert_follows(built("top", "odd.h5", top=top), expected)
        assert ("the return 2 lie on both sides" in caplog.text) == (top == 0.5)


def test_returns_that_are_all_zero_give_a_uniform_index(caplog):
    assert_follows(built("top", write_d4rl("odd.h5", [1, 2])), [1] * 3)
    assert "every episode has the return 0" in caplog.text


def test_an_episode_without_steps_has_no_return_and_no_row(caplog):
    write_episodes("odd.h5", [1, 0, 1, 1], rewards=np.array([2.0, 3, 4]))
    assert_follows(built("return", "odd.h5"), [0, 1, 2])
    with pytest.raises(RlstatsError, match=r"no rows of .*odd\.h5 are left"):
        built("uniform", "odd.h5", episodes=[1])
    assert "shorter" not in caplog.text
    assert_follows(built("uniform", write_d4rl("odd.h5", [1, 2, 1]), window=2), [0, 1, 0, 0])
    assert "2 of 3 episodes are shorter" in caplog.text


def test_aw_predicts_from_numbers_and_not_from_images(data):
    pixels = GENERATOR.integers(0, 256, (ROWS, 16, 16, 3), np.uint8)
    index = built("aw", write_d4rl("odd.h5", LENGTHS, **data, **{"obs/camera": pixels}), temperature=0.2)
    assert_follows(index, FORMULAS[14][2])


def test_an_index_records_the_options_that_were_used():
    summary = built("field:score", anonymous=True, window=2, episodes="1:3", nonfinite="skip").summary()
    chosen = {"window": 2, "episodes": "1:3", "nonfinite": "skip"}
    assert summary["scheme"] == {"by": "field:score", "epsilon": 0, **chosen}
    assert summary["reading"].keys() == {"layout", "stated", "shown", "numbering"}
    assert built("rw").summary()["scheme"] == {"by": "rw", "epsilon": 0, "temperature": 0.1}


def test_a_window_lies_within_the_kept_steps_that_have_a_row():
    write_d4rl("odd.h5", [4, 5, 4], terminal=[0])
    # D4RL's numbering has no row for a timeout, and none for the last step of what is cut short.
    index = built("uniform", "odd.h5", numbering="d4rl", window=2, keep_steps={1: (1, 4)})
    assert_follows(index, np.concatenate([[1, 1, 1, 0], [0, 1, 0, 0], [1, 1, 0]]))
    with pytest.raises(RlstatsError, match="longest selected has 3"):
        built("uniform", "odd.h5", window=4, keep_steps={1: (2, 5)}, episodes=[1])


def test_aw_is_blind_to_an_offset_in_the_observations(data):
    small = np.round(10 * OBSERVATIONS)
    near, far = (write_d4rl(f"{n}.h5", LENGTHS, **data | {"observations": small + n}) for n in (0, 2**52))
    assert_follows(built("aw", far), built("aw", near).probabilities())


def test_scores_whose_rows_differ_from_file_to_file_are_refused_as_such():
    paths = [write_d4rl(f"{width}.h5", [2], score=np.ones((2, width))) for width in (2, 3)]
    with pytest.raises(RlstatsError, match=r"score.*\(3,\)"):
        built("field:score", paths)


@pytest.mark.parametrize(("by", "scratch_bytes"), [("field:score", 0), ("rank:score", 8 * ROWS)])
def test_the_space_for_the_arrays_and_for_sorting_is_checked_first(by, scratch_bytes, monkeypatch):
    built(by)
    needed = (
        sum(len(content) for name, content in contents("index").items() if ".npy" in name) + scratch_bytes
    )
    usage = shutil.disk_usage(".")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=needed))
    built(by)
    needed -= 1
    with pytest.raises(RlstatsError, match="Free some space"):
        built(by)
