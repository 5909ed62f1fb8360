import json
import os
import random
import shutil

import numpy as np
import pytest

import builders
import rlstats
from builders import make_episodes, write_hdf5
from rlstats import RlstatsError, Stats
from rlstats.tuning import TUNING
from support import rlstats_here


def numbers(stats):
    document = json.loads(stats.to_json())
    return json.dumps([document["fields"], document["episodes"]])


def fit_values(path, values, **options):
    return rlstats.fit(write_hdf5(path, {"x": values}), **options)


@pytest.fixture
def large(tmp_path, monkeypatch):
    """In a dozen blocks."""
    monkeypatch.setattr(TUNING, "least_block_bytes", 32 << 10)
    monkeypatch.setattr(TUNING, "ewma_block_values", 8000)
    episodes = make_episodes([700, 7, 1950, 460] * 2, width=9)
    return builders.write_d4rl(tmp_path / "x.h5", episodes, chunks=True)


def test_the_bits_do_not_depend_on_workers_or_memory(large):
    settings = [(1, None), (2, None), (5, None), (3, "1MB")]
    assert (
        len(
            {
                numbers(rlstats.fit(large, workers=w, memory=m, quantiles=True, ewma=0.999))
                for w, m in settings
            }
        )
        == 1
    )


@pytest.mark.parametrize("total", [3, 11])
def test_shards_in_any_order_give_the_same_bits(large, total):
    shards = [
        Stats.from_json(rlstats.fit(large, shard=(i, total), ewma=0.999).to_json()) for i in range(total)
    ]
    random.Random(total).shuffle(shards)
    assert rlstats.merge(shards).to_json() == rlstats.fit(large, ewma=0.999).to_json()


def test_shards_without_rows_can_be_saved(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"x": [1.0, 2, 6]})
    shards = [Stats.from_json(rlstats.fit(path, shard=(i, 3), quantiles=[0.5]).to_json()) for i in range(3)]
    merged = rlstats.merge(shards)
    assert (merged["x"].quantiles, merged.label) == ({0.5: 2}, "input 1, input 2 and 1 more")


def test_shard_refusals_name_the_culprit(large, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i in range(3):
        rlstats.fit(large, shard=f"{i}/3", output=f"{i}.json")
    rlstats.fit(large, shard="2/3", keys="actions", output="alien.json")
    shutil.copy("1.json", "again.json")
    for files, message in {
        "0 2": "1 of 3 shards is missing: 1/3",
        "0 1 again 2": "shard 1/3 is repeated: 1.json, again.json",
        "0 1 alien": "alien.json is a shard of another plan than 0.json (--keys ['actions'] against unset)",
    }.items():
        assert (
            message
            in rlstats_here("merge", *(f"{n}.json" for n in files.split()), "-o", "s.json", status=1).stderr
        )
    assert not os.path.exists("s.json")
    with pytest.raises(RlstatsError, match="only shard 0/3"):
        Stats.load("0.json").normalizer("observations")
    assert (
        "only shard 0/3" in rlstats_here("apply", large, "--stats", "0.json", "-o", "out.h5", status=1).stderr
    )


def test_shards_with_the_same_options_are_said_to_be_of_other_data(tmp_path):
    shards = [fit_values(tmp_path / f"{i}.h5", [i], shard=(i, 2)) for i in range(2)]
    with pytest.raises(RlstatsError, match=r"another plan than .* \(other data\)"):
        rlstats.merge(shards)


def test_merging_goes_by_true_counts_in_any_order(tmp_path):
    parts = [fit_values(tmp_path / "a.h5", [0, 0, 0]), fit_values(tmp_path / "b.h5", [10])]
    field = rlstats.merge(parts)["x"]
    assert (field.count, field.mean, field.var) == (4, 2.5, 18.75)
    parts += [fit_values(tmp_path / f"{i}.h5", np.random.default_rng(i).normal(size=9)) for i in range(4)]
    assert numbers(rlstats.merge(parts)) == numbers(rlstats.merge(parts[::-1]))


def test_merging_saved_timestamps_keeps_their_tiny_spread(tmp_path):
    values = 1.7e9 + np.arange(3000) * 1e-6
    parts = [
        Stats.from_json(fit_values(tmp_path / f"{i}.h5", x).to_json())
        for i, x in enumerate(np.split(values, 3))
    ]
    assert rlstats.merge(parts)["x"].std == pytest.approx((values - 1.7e9).std(), rel=1e-12)


def test_counts_beyond_32_bits():
    def saved(mean):
        entry = {"rows": 4 * 10**9, "count": 4 * 10**9, "mean": mean, "var": 1, "std": 1, "min": -9, "max": 9}
        return Stats.from_json(
            json.dumps({"format": "rlstats-stats", "version": 1, "fields": {"x": entry}}), f"{mean}"
        )

    field = rlstats.merge([saved(0), saved(2)])["x"]
    assert (field.rows, field.count, field.mean, field.var) == (8 * 10**9, 8 * 10**9, 1, 2)


def test_what_cannot_be_merged(tmp_path):
    first = fit_values(tmp_path / "a.h5", np.ones((3, 2)))
    others = {
        r"copy\.h5 would count twice": rlstats.fit(shutil.copy(tmp_path / "a.h5", tmp_path / "copy.h5")),
        r"shape of x: \(3,\) per element against \(2,\)": fit_values(tmp_path / "b.h5", np.ones((3, 3))),
        "--per field against unset": fit_values(tmp_path / "c.h5", np.ones((4, 2)), per="field"),
        "--quantiles": fit_values(tmp_path / "d.h5", np.ones((5, 2)), quantiles=True),
        "only one has x, y": rlstats.fit(write_hdf5(tmp_path / "e.h5", {"y": [1]})),
    }
    for message, other in others.items():
        with pytest.raises(RlstatsError, match=message):
            rlstats.merge([first, other])


def test_disjoint_episodes_of_one_file_may_merge(tmp_path):
    path = builders.write_d4rl(tmp_path / "x.h5", make_episodes())
    assert rlstats.merge([rlstats.fit(path, episodes=e) for e in ("0:5", "5:")])["actions"].rows == 57
    with pytest.raises(RlstatsError, match="count twice"):
        rlstats.merge([rlstats.fit(path, episodes=e) for e in ("0:6", "5:")])


def test_update_counts_each_file_once_wherever_it_moves(tmp_path):
    folder, saved = tmp_path / "data", tmp_path / "s.json"
    folder.mkdir()
    write_hdf5(folder / "a.h5", {"x": [1, 2, 3]})
    rlstats.fit(folder, output=saved, quantiles=[0.5])
    for value in (4, 5, None):
        if value:
            write_hdf5(folder / f"{value}.h5", {"x": [value]})
        folder = shutil.copytree(folder, tmp_path / f"copy-{value}", copy_function=shutil.copyfile)
        rlstats_here("fit", folder, "--update", saved, "-o", saved, "--force")
    field = Stats.load(saved)["x"]
    assert (field.count, field.mean, field.var, field.quantiles) == (5, 3, 2, {0.5: 3})


def test_update_reads_only_what_is_new(tmp_path, large):
    new, totals = builders.write_d4rl(tmp_path / "new.h5", make_episodes(width=9)), []
    stats = rlstats.fit(
        [large, new], update=rlstats.fit(large), progress=lambda _, done, total: totals.append(total)
    )
    assert max(totals) < 10_000
    np.testing.assert_allclose(
        stats["observations"].var, rlstats.fit([large, new])["observations"].var, rtol=1e-14
    )


def test_update_refuses_other_options(tmp_path):
    earlier = fit_values(tmp_path / "a.h5", np.ones((3, 2)))
    with pytest.raises(RlstatsError, match="--per field against unset"):
        fit_values(tmp_path / "b.h5", np.ones((4, 2)), update=earlier, per="field")


def test_update_counts_a_copy_as_a_fresh_fit_does(tmp_path, caplog):
    earlier = fit_values(tmp_path / "b.h5", [1.0, 3.0])
    shutil.copy(tmp_path / "b.h5", tmp_path / "a.h5")
    assert rlstats.fit(tmp_path, update=earlier)["x"].count == 4
    assert "a.h5 looks like a copy" in caplog.text


def test_subsets_cut_by_different_rules_would_count_twice(tmp_path):
    path = builders.write_d4rl(tmp_path / "x.h5", make_episodes())
    parts = [rlstats.fit(path, episodes="0:2", episode_ends="every:20"), rlstats.fit(path, episodes="2:")]
    with pytest.raises(RlstatsError, match="count twice"):
        rlstats.merge(parts)


def test_update_names_a_file_that_is_counted_in_part(tmp_path, caplog):
    a, b = (builders.write_d4rl(tmp_path / f"{seed}.h5", make_episodes(seed=seed)) for seed in range(2))
    merged = rlstats.merge([rlstats.fit(a, episodes="0:2"), rlstats.fit(b)])
    assert rlstats.fit(tmp_path, update=merged)["actions"].rows == 8 + 57
    assert f"episodes 0:2 of {a}" in caplog.text
    builders.write_d4rl(b, make_episodes([5], seed=3))
    assert rlstats.fit(tmp_path, update=merged)["actions"].rows == 8 + 5
