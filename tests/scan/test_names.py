"""Columns are matched by name and tasks by text. Where that cannot be done, nothing is pooled or applied."""

import itertools
import json
from dataclasses import replace

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rlstats
from builders import joined
from rlstats import RlstatsError, Stats
from rlstats.datasets.names import read_tasks
from rlstats.describe.opening import open_dataset
from rlstats.scan import groups, plan
from robots import arm_episodes, assert_describes, write_robot

NAMES, ORDER = ["shoulder", "elbow", "gripper"], [2, 0, 1]
SHUFFLED = [NAMES[column] for column in ORDER]
OFFSETS = np.float32([100, 0, -50])


def episodes_of(seed):
    return [
        one | {key: one[key] + OFFSETS for key in ("observations", "actions")}
        for one in arm_episodes(3, 3, seed=seed)
    ]


@pytest.fixture(scope="module")
def arms(tmp_path_factory):
    """Two datasets of one robot. The second stores its columns in `ORDER`."""
    tmp_path = tmp_path_factory.mktemp("arms")
    shuffled = [e | {key: e[key][:, ORDER] for key in ("observations", "actions")} for e in episodes_of(1)]
    return (
        write_robot(tmp_path / "a", episodes_of(0), state=NAMES, action=NAMES),
        write_robot(tmp_path / "b", shuffled, state=SHUFFLED, action=SHUFFLED),
    )


def fitted_together(paths, **options):
    return rlstats.fit(paths, **options)


def merged(paths, **options):
    return rlstats.merge(Stats.from_json(rlstats.fit(path, **options).to_json()) for path in paths)


def updated(paths, **options):
    return rlstats.fit(paths, update=rlstats.fit(paths[0], **options))


def in_shards(paths, **options):
    return rlstats.merge(rlstats.fit(paths, shard=(i, 2), **options) for i in range(2))


each_way = pytest.mark.parametrize("pool", [fitted_together, merged, updated, in_shards])


@each_way
def test_columns_in_another_order_are_pooled_by_name(arms, pool):
    episodes = episodes_of(0) + episodes_of(1)
    stats = pool(arms, quantiles=[0.3], group_by="task_index")
    assert list(stats["action"].names) == NAMES
    assert_describes(stats["action"], joined(episodes, "actions"))
    assert_describes(stats.group(1)["action"], joined([episodes[i] for i in (1, 3, 6, 8)], "actions"))


def test_any_block_is_read_in_the_order_of_the_first_dataset(arms, tmp_path, monkeypatch):
    monkeypatch.setattr(plan, "PIECE_BYTES", 4 * 12)
    paths = [*arms, write_robot(tmp_path / "c", episodes_of(2)[:1], state=NAMES, action=NAMES)]
    expected = joined(episodes_of(0) + episodes_of(1) + episodes_of(2)[:1], "actions")
    with open_dataset(paths) as dataset:
        stream = plan.stream_by_names(dataset, dataset.field("action"), None)
        for start, stop in itertools.combinations([0, 30, 35, 66, 75], 2):
            rows = {at + i: row for (at, _), own in stream.tiles(start, stop) for i, row in enumerate(own)}
            assert np.array_equal([rows[at] for at in range(start, stop)], expected[start:stop])


@pytest.mark.parametrize("options", [{}, {"horizon": 2}, {"group_by": "episode"}], ids=str)
def test_a_bad_value_is_named_by_the_column_that_stores_it(arms, tmp_path, options):
    (episode,) = arm_episodes(3, 3, [4])
    episode["actions"][2, 1:] = np.inf, np.nan
    damaged = write_robot(tmp_path / "c", [episode], state=SHUFFLED, action=SHUFFLED)
    with pytest.raises(RlstatsError, match=r"/c: action: .*row 2, column 1 is inf"):
        rlstats.fit([arms[0], damaged], keys="action", **options)


def test_moving_statistics_and_chunks_follow_the_names(arms, tmp_path):
    alike = arms[0], write_robot(tmp_path / "c", episodes_of(1), state=NAMES, action=NAMES)
    for pool in (fitted_together, merged):
        found, due = (pool(paths, ewma=0.9)["action"].ewma for paths in (arms, alike))
        np.testing.assert_allclose([found.mean, found.var], [due.mean, due.var])
        found, due = (
            pool(paths, horizon=3, per_step=True, quantiles=[0.5])["action"] for paths in (arms, alike)
        )
        np.testing.assert_allclose([found.mean, found.quantile(0.5)], [due.mean, due.quantile(0.5)])
        np.testing.assert_allclose(found.stored.mean, due.stored.mean)
        with pytest.raises(RlstatsError, match=r"one at a time|Fit each dataset alone"):
            pool(arms, delta_from="observation.state", delta_columns="0:2")


@each_way
def test_columns_with_other_names_are_not_pooled(arms, tmp_path, pool):
    other = write_robot(tmp_path / "c", episodes_of(2), action=["grip_mm", "shoulder", "elbow"])
    command = f"`rlstats inspect {other} --column-names action=gripper,shoulder,elbow --save`"
    with pytest.raises(RlstatsError) as refusal:
        pool([arms[0], other])
    assert command in str(refusal.value)


def test_datasets_as_groups_keep_their_own_columns(arms):
    stats = rlstats.fit(arms, group_by="dataset")
    assert "action" not in stats and list(stats.group("b")["action"].names) == SHUFFLED
    assert_describes(stats.group("b")["action"], joined(episodes_of(1), "actions")[:, ORDER])


def test_statistics_are_applied_to_each_column_by_its_name(arms, tmp_path):
    stats, key = rlstats.fit(arms[0]), "observation.state"
    fitted, given = (joined(episodes_of(seed), "observations", slice(-1)) for seed in range(2))
    due = ((given - fitted.mean(0, "f8")) / fitted.std(0, "f8"))[:, ORDER]
    rlstats.apply(arms[1], stats, tmp_path / "out.h5", format="hdf5")
    with h5py.File(tmp_path / "out.h5") as file:
        np.testing.assert_allclose(file[key], due, atol=1e-5)
    rlstats.apply(tmp_path / "out.h5", stats, tmp_path / "back.h5", inverse=True)
    batch = next(iter(rlstats.Loader(arms[1], batch_size=len(due), stats=stats, shuffle=False)))
    np.testing.assert_allclose(batch[key], due, atol=1e-5)
    with rlstats.build_index(arms[1], tmp_path / "index", "uniform") as index:
        np.testing.assert_allclose(index.reader(stats=stats)[np.arange(len(due))][key], due, atol=1e-5)
    with pytest.raises(RlstatsError, match="one at a time"):
        rlstats.Loader(arms, batch_size=4)


def test_statistics_are_not_applied_to_columns_with_other_names(arms, tmp_path):
    stats, other = rlstats.fit(arms[0]), write_robot(tmp_path / "c", episodes_of(0), state=["x", "y", "z"])
    with pytest.raises(RlstatsError, match=r"--column-names observation\.state=shoulder,elbow,gripper"):
        rlstats.apply(other, stats, tmp_path / "out.h5", format="hdf5")
    with pytest.raises(RlstatsError, match="--column-names"):
        rlstats.Loader(other, batch_size=4, stats=stats)
    findings = rlstats.check(other, stats=stats).findings
    assert ("fault", "column-order") in [(finding.severity, finding.kind) for finding in findings]


def test_check_compares_columns_by_name(arms, tmp_path):
    same = write_robot(tmp_path / "c", episodes_of(1), state=NAMES, action=NAMES)
    keys = ["action", "observation.state"]
    assert rlstats.check(arms[1], keys=keys, stats=rlstats.fit(same)).faults == 0


def with_tasks(root, seed, texts, version="v2.1"):
    """Even episodes are of the first task, and odd ones of the second."""
    write_robot(root, arm_episodes(seed=seed), version)
    if version == "v2.1":
        lines = (json.dumps({"task_index": number, "task": text}) for number, text in enumerate(texts))
        (root / "meta/tasks.jsonl").write_text("\n".join(lines))
    else:
        table = pa.table({"task_index": range(len(texts)), "__index_level_0__": texts})
        pq.write_table(table, root / "meta/tasks.parquet")
    return root


@each_way
def test_tasks_are_matched_by_their_texts(tmp_path, pool):
    paths = [
        with_tasks(tmp_path / "a", 0, ["open", "pour"]),
        with_tasks(tmp_path / "b", 1, ["pour", "wipe"], "v3.0"),
    ]
    stats, first, second = pool(paths, group_by="task_index"), arm_episodes(seed=0), arm_episodes(seed=1)
    due = {"open": first[::2], "pour": first[1::2] + second[::2], "wipe": second[1::2]}
    assert list(stats.groups) == list(due)
    for text, episodes in due.items():
        assert_describes(stats.group(text)["action"], joined(episodes, "actions"))


@each_way
def test_tasks_that_are_numbered_alike_keep_their_numbers(tmp_path, pool):
    paths = [with_tasks(tmp_path / f"{seed}", seed, ["open", "pour"]) for seed in range(2)]
    stats = pool(paths, group_by="task_index")
    assert list(stats.groups) == ["0", "1"]
    assert stats.group("pour")["action"].rows == stats.group(1)["action"].rows == 2 * (4 + 1)


def test_any_block_of_labels_is_read_by_the_tasks_of_its_own_dataset(tmp_path):
    texts = [["open", "pour"], ["pour", "open"], ["wipe", "pour"]]
    paths = [with_tasks(tmp_path / f"{seed}", seed, own) for seed, own in enumerate(texts)]
    expected = np.concatenate([np.repeat(np.resize(own, 5), [9, 4, 12, 1, 7]) for own in texts])
    with open_dataset(paths) as dataset:
        tables = [read_tasks(source.location) for source in dataset.sources]
        labels = groups._TaskLabels(dataset, dataset.field("task_index"), None, tables)
        for start, stop in itertools.combinations([0, 10, 33, 44, 75, 99], 2):
            assert np.array_equal(np.take(labels.texts, labels.read(start, stop)), expected[start:stop])


def test_an_older_shard_may_name_the_columns_of_each_group(arms):
    part = rlstats.fit(arms[0], keys="action", group_by="task_index", shard="0/1", quantiles=[0.5])
    part.shard.shares[0].recipe["group_names"] = {"1": SHUFFLED}
    assert [list(own["action"].names) for own in rlstats.merge(part).groups.values()] == [NAMES, SHUFFLED]


def test_tasks_without_texts_are_not_matched_with_others(tmp_path):
    paths = [
        with_tasks(tmp_path / "a", 0, ["open", "pour"]),
        write_robot(tmp_path / "b", arm_episodes(seed=1)),
    ]
    with pytest.raises(RlstatsError, match="does not list its tasks"):
        rlstats.fit(paths, group_by="task_index")
    older = [
        replace(rlstats.fit(path, group_by="task_index"), origin={"layout": "lerobot"}) for path in paths
    ]
    with pytest.raises(RlstatsError, match="does not record the texts of its tasks"):
        rlstats.merge(older)


def test_a_task_is_not_chosen_by_a_number_that_means_another(tmp_path):
    stats = rlstats.fit(with_tasks(tmp_path / "a", 0, ["open", "pour"]), group_by="task_index")
    other = with_tasks(tmp_path / "b", 1, ["pour", "wipe"])
    with pytest.raises(RlstatsError, match=r"task 0 is 'pour' in .*b, but 'open' in"):
        rlstats.apply(other, stats, tmp_path / "out.h5", format="hdf5", group="0")
    rlstats.apply(other, stats, tmp_path / "out.h5", format="hdf5", group="pour")


def test_a_task_that_its_dataset_does_not_list_is_named(tmp_path):
    paths = [with_tasks(tmp_path / "a", 0, ["open", "pour"]), with_tasks(tmp_path / "b", 1, ["pour"])]
    with pytest.raises(RlstatsError, match="b has steps of the tasks 1, which meta/ does not list"):
        rlstats.fit(paths, group_by="task_index")
