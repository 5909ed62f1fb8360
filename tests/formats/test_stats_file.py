import json
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rlstats
from builders import make_episodes, write_d4rl
from properties import seeded
from rlstats import RlstatsError, Stats
from robots import assert_describes, write_robot
from support import ROOT

GOLDEN = ROOT / "tests/golden"
# `make fuzz` raises this, and then lets the examples differ from run to run.
EXAMPLES = int(os.environ.get("RLSTATS_FUZZ_EXAMPLES", 0))
fuzzed = settings(seeded(EXAMPLES or 40), derandomize=not EXAMPLES)
JUNK = st.sampled_from(
    [
        None,
        True,
        -1,
        0,
        1,
        2,
        63,
        2**40,
        2**70,
        0.5,
        1e308,
        "",
        "x",
        [],
        {},
        [[]],
        [1, [2]],
        [1.0] * 9,
        {"a": 1},
    ]
)


def test_version_1_files_open_whole():
    """The golden files hold x = 0, 1, ..., 9 beside its double, in episodes of 4 and 6 steps of reward 1."""
    for stats in (
        Stats.load(GOLDEN / "stats-v1.json"),
        rlstats.merge(sorted(GOLDEN.glob("shard-v1-*.json"))),
    ):
        field = stats["observations"]
        assert (field.rows, field.mean.tolist(), field.var.tolist()) == (10, [4.5, 9], [8.25, 33])
        assert field.quantiles[0.5].tolist() == field.distribution.quantile(0.5).tolist() == [4.5, 9]
        assert field.ewma.mean[0] == pytest.approx(np.average(range(10), weights=2 ** np.arange(10)))
        assert (stats.episodes["return"].min, stats.episodes["return"].max) == (4, 6)
    assert json.loads(Stats.load(GOLDEN / "stats-v1.json").to_json()) == json.loads(
        (GOLDEN / "stats-v1.json").read_text()
    )


def write_arm(root, lengths):
    """Write the dataset of `stats-v2.json`: at step t of all, the state is (t, -t) and the action (2t, t)."""
    episodes, t = make_episodes(lengths, width=2), 0
    for episode, length in zip(episodes, lengths, strict=True):
        steps = np.arange(t, t + length + 1, dtype="f4")[:, None]
        episode.update(observations=steps * np.float32([1, -1]), actions=steps[:-1] * np.float32([2, 1]))
        t += length
    return write_robot(root, episodes, state=["lift", "grip"], action=["lift", "grip"])


def assert_is_the_arm(stats, lengths):
    """`stats-v2.json` is grouped by episode, with whole chunks of two deltas and their median, per step."""
    starts = np.cumsum([0, *lengths])
    steps = {str(i): np.arange(starts[i], starts[i + 1] - 1) for i in range(len(lengths))}
    assert list(stats.groups) == list(steps)
    for group, t in (steps | {None: np.concatenate(list(steps.values()))}).items():
        field, chunks = (
            stats.group(group)["action"],
            np.array([[t, 2 * t], [t + 2, 2 * t + 1]]).transpose(2, 0, 1),
        )
        assert_describes(field, chunks)
        assert (field.names, field.per_step, list(field.quantiles)) == (("lift", "grip"), True, [0.5])
    assert_describes(stats["action"].stored, np.arange(starts[-1])[:, None] * [2, 1])
    assert stats["action"].derivation["deltas"] == [[0, 0], [1, 1]]


def test_a_version_2_file_opens_whole():
    stats = Stats.load(GOLDEN / "stats-v2.json")
    assert_is_the_arm(stats, [4, 6])
    assert json.loads(stats.to_json()) == json.loads((GOLDEN / "stats-v2.json").read_text())


def test_a_dataset_is_not_imported_as_statistics():
    with pytest.raises(RlstatsError, match="is a dataset or a folder"):
        rlstats.import_stats(ROOT / "sample_data/pendulum.hdf5", trainer="openpi")


def test_a_version_2_file_is_updated_with_its_own_options(tmp_path):
    document = json.loads((GOLDEN / "stats-v2.json").read_text())
    document["sources"][0]["path"] = str(write_arm(tmp_path / "arm", [4, 6, 3]))
    (tmp_path / "s.json").write_text(json.dumps(document))
    assert_is_the_arm(rlstats.fit(tmp_path / "arm", update=tmp_path / "s.json"), [4, 6, 3])


def test_floats_read_back_bit_for_bit(tmp_path):
    stats = rlstats.fit(
        write_d4rl(tmp_path / "x.h5", make_episodes()), quantiles=True, output=tmp_path / "s.json"
    )
    loaded = Stats.load(tmp_path / "s.json")
    assert all(
        loaded[name].values[key].tobytes() == values.tobytes()
        for name in stats
        for key, values in stats[name].values.items()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor(tmp_path, encoding):
    (tmp_path / "s.json").write_text((GOLDEN / "stats-v1.json").read_text(), encoding, newline="\r\n")
    assert Stats.load(tmp_path / "s.json").to_json() == Stats.load(GOLDEN / "stats-v1.json").to_json()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 3', "version 3, and this rlstats reads up to version 2. Upgrade"),
        ('"rlstats-stats"', '"other"', "is not an rlstats-stats file"),
        ("[4.5, 9.0]", "[NaN, 9.0]", "a value is missing"),
        ("[4.5, 9.0]", '["4.5", 9.0]', "not a rectangular array of numbers"),
        ("[4.5, 9.0]", "[4.5]", "differ in shape"),
        ("[8.25, 33.0]", "[8.25, 3.0]", "std is not the square root of var"),
        ('"rows": 10', '"rows": -10', "rows is -10"),
        ('"dtype": "float', '"names": ["x", 2], "dtype": "float', "names is 2"),
        ('"dtype": "float', '"names": ["x"], "dtype": "float', "names"),
        ('"dtype": "float', '"column_groups": {"x": [2]}, "dtype": "float', "group of columns"),
        ('"beta": 0.5', '"beta": 1.5', "beta is 1.5"),
        ('"batch": 1', '"batch": 0', "ewma batch is 0"),
        ('"rewards"', '"observations"', "appears twice"),
        ('"fields": {', '"fields": ' + "[" * 100_000, "not valid JSON"),
    ],
    ids=lambda text: text[:24],
)
def test_damage_is_named(tmp_path, old, new, message):
    (tmp_path / "s.json").write_text((GOLDEN / "stats-v1.json").read_text().replace(old, new, 1))
    with pytest.raises(RlstatsError, match=message):
        Stats.load(tmp_path / "s.json")


def use(text, name):
    """Everything that is done with a file must work, or raise the one error type."""
    try:
        stats = Stats.from_json(text)
        if name.startswith("shard"):
            stats = rlstats.merge([stats, GOLDEN / "shard-v1-1.json"])
        stats.to_json()
        other = Stats.load(GOLDEN / "stats-v1.json")
        rlstats.merge([stats, Stats(other.fields, other.episodes, other.selection)]).to_json()
        stats.normalizer("observations", "quantile")(np.ones((3, 2)))
    except RlstatsError as error:
        assert str(error)


NAMES = st.sampled_from(["stats-v1.json", "shard-v1-0.json"])


@fuzzed
@given(NAMES, st.randoms(use_true_random=True), JUNK, st.booleans())
def test_any_value_replaced_or_removed(name, chance, junk, remove):
    document = json.loads((GOLDEN / name).read_text())
    places, pending = [], [document]
    for holder in pending:
        keys = list(holder) if isinstance(holder, dict) else range(len(holder))
        places += [(holder, key) for key in keys]
        pending += [holder[key] for key in keys if isinstance(holder[key], dict | list)]
    holder, key = chance.choice(places)
    holder.pop(key) if remove else holder.__setitem__(key, junk)
    use(json.dumps(document), name)


@fuzzed
@given(NAMES, st.randoms(use_true_random=True))
def test_any_byte_changed(name, chance):
    content = bytearray((GOLDEN / name).read_bytes())
    content[chance.randrange(len(content))] = chance.choice(b'0123456789-eA+/"[]{},\xff')
    use(bytes(content), name)


@pytest.mark.parametrize(("values", "skipped"), [([1, 2.0], None), ([1, np.nan, np.inf], 2)])
def test_the_file_counts_the_values_that_were_left_out_if_there_are_any(values, skipped):
    text = rlstats.fit([{"actions": values}], nonfinite="skip").to_json()
    assert json.loads(text)["fields"]["actions"].get("skipped") == skipped
