"""Each check on a statistics file, with a value that just passes it and one that just fails."""

import base64
import json
import zlib
from dataclasses import replace

import numpy as np
import pytest

import rlstats
from rlstats import RlstatsError, Stats
from rlstats.formats.jsonfile import dumps, pack, unpack
from rlstats.stats.moments import Moments
from stats.fitted import fitted
from support import ROOT


def loaded(entry, state=None, **top):
    document = {"format": "rlstats-stats", "version": 1, "fields": {"x": entry}}
    return Stats.from_json(json.dumps(document | {"state": {"fields": {"x": state or {}}}} | top))


def moving(**changes):
    ewma = {"beta": 1, "batch": 1, "per_element": False, "weight": 0.5, "mean": 0, "var": 0}
    return {"mean": 0, "ewma": ewma | changes}


@pytest.mark.parametrize(
    ("sound", "change", "message"),
    [
        ({"mean": 0}, {"mean": []}, "no columns"),
        ({"mean": 0}, {"mean": True}, "mean is not a rectangular"),
        ({"mean": [0, 0.5, None], "count": [1, 1, 0]}, {"count": [1, 1, 1]}, "a value is missing"),
        ({"quantiles": {"0": 0, "1": 0}}, {"quantiles": {"0": 0, "1.01": 0}}, "level outside"),
        ({"quantiles": {"0": 0}}, {"quantiles": {"-0.01": 0}}, "level outside"),
        ({"quantiles": {"0": 0}}, {"quantiles": {"0": None}}, "a value is missing"),
        ({"quantiles": {"0": 0}}, {"quantiles": {}}, "no statistic"),
        ({"count": [0, 2**62]}, {"count": [0, 2**63]}, "count is not a whole"),
        ({"count": 0}, {"count": -1}, "count is not a whole"),
        ({"count": 2.0}, {"count": 2.5}, "count is not a whole"),
        ({"var": [0, 1]}, {"var": [-1e-9, 1]}, "variance is negative"),
        ({"std": 0}, {"std": -1}, "variance is negative"),
        ({"min": [1, 1], "max": [1, 2]}, {"max": [0.5, 2]}, "minimum is above"),
        ({"min": 1}, {"max": 0}, "minimum is above"),
        ({"max": 1e308}, {"max": float("inf")}, "max is infinite"),
        ({"mean": [0], "per_step": True}, {"mean": 0}, "no axis of steps"),
        ({"mean": [[0], [0]], "per_step": True, "names": ["a"]}, {"per_step": False}, "names are not one"),
        ({"mean": [0, 0], "column_groups": {"g": [1]}}, {"column_groups": {"g": [0, 2]}}, "reaches beyond"),
        ({"mean": 0, "rows": 2**63 - 1}, {"rows": 2**63}, "rows is"),
        ({"mean": 0, "rows": 0}, {"rows": 1.0}, "rows is 1.0, not a whole number"),
        ({"mean": 0, "quantile_rank_error": 0}, {"quantile_rank_error": "0"}, "from 0 to 1"),
        (moving(), moving(var=-1), "moving statistics are"),
        (moving(weight=0), moving(weight=-1), "moving statistics are"),
        (moving(weight=0, mean=None, var=None), moving(mean=None), "moving statistics are"),
        (moving(), moving(weight=1e200, var=1e200), "too large"),
        (moving(), moving(mean=[0]), "differ in shape"),
        ({"mean": 0, "per": "field"}, {"per": "Element"}, "per is 'Element'"),
    ],
)
def test_a_field_loads_up_to_each_limit_and_is_damaged_beyond(sound, change, message):
    assert list(loaded(sound)) == ["x"]
    with pytest.raises(RlstatsError, match=f"damaged \\(fields: 'x': .*{message}"):
        loaded(sound | change)


def test_the_variance_and_the_std_give_each_other():
    assert (loaded({"std": 3})["x"].var, loaded({"var": 9})["x"].std) == (9, 3)


@pytest.mark.parametrize(("residual", "kept"), [(2**-52, [2**-52, 0]), (-(2**-51), None)])
def test_the_residual_of_a_mean_that_was_edited_is_dropped(residual, kept):
    found = loaded({"mean": [-1, 1]}, {"mean_residual": [residual, None]})["x"].mean_residual
    assert (found if found is None else found.tolist()) == kept
    assert loaded({"std": 1}, {"mean_residual": residual})["x"].std == 1
    with pytest.raises(RlstatsError, match="differ in shape"):
        loaded({"mean": [1, 1]}, {"mean_residual": residual})


def distribution(values=(1, 1, 0), below=(0, 0, 0), at_most=(1, 2, 1), **changes):
    """Two columns, with two points and one."""
    packed = {"values": pack(np.array(values), "f8"), "below_steps": pack(np.diff(below, prepend=0), "i8")}
    packed["at_most_minus_below"] = pack(np.subtract(at_most, below), "i8")
    return {"distribution": {"points": [2, 1], "dtype": "float64"} | packed | changes}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"values": (2, 1, 0)}, "out of order"),
        ({"values": (1, np.inf, 0)}, "out of order"),
        ({"below": (-1, 0, 0)}, "out of order"),
        ({"at_most": (0, 2, 1)}, "out of order"),
        ({"at_most": (2, 1, 1)}, "out of order"),
        ({"points": [3]}, "does not match its shape"),
        ({"dtype": "int64"}, "does not match its shape"),
        ({"points": [2, 2]}, "wrong length"),
        ({"points": [1, 1]}, "wrong length"),
        ({"points": [2, 2**60]}, "impossible size"),
        ({"below_steps": "!" + pack(np.zeros(3), "i8")}, "base64"),
        ({"below_steps": "AAAA"}, "does not inflate"),
        ({"below_steps": base64.b64encode(zlib.compress(bytes(24))[:-4]).decode()}, "wrong length"),
    ],
)
def test_a_damaged_distribution_is_refused(change, message):
    assert [own.count for own in loaded({"mean": [0, 0]}, distribution())["x"].distribution.columns] == [2, 1]
    with pytest.raises(RlstatsError, match=message):
        loaded({"mean": [0, 0]}, distribution(**change))


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ({"version": 0}, "its version is 0"),
        ({"version": True}, "its version is True"),
        ({"sources": [{"path": "a\0", "size": 1, "fingerprint": ""}]}, "sources: a path holds a null"),
        ({"sources": [{}]}, "sources: 'path' is missing"),
        ({"selection": {"gamma": float("nan")}}, "selection or origin"),
        ({"origin": {"tasks": {"0": 1}}}, "an entry of tasks is 1"),
        ({"groups": {"g": {"fields": {"y": {}}}}}, "group 'g': fields: 'y'"),
    ],
)
def test_damage_outside_the_fields_is_named(top, message):
    with pytest.raises(RlstatsError, match=message):
        loaded({"mean": 0}, **top)


def test_json_that_is_no_object_is_no_statistics_file():
    with pytest.raises(RlstatsError, match="is not an rlstats-stats file"):
        Stats.from_json("[]")


def test_json_has_a_line_for_each_key_and_record_and_null_for_nan():
    document = {
        "a": {"b": np.array([1, np.nan])},
        "c": [{"d": np.int8(1)}, {}],
        "e": np.array(["f"]),
        "h": [1, 2],
        "g": {},
    }
    lines = ["{", ' "a": {', '  "b": [1.0, null]', " },", ' "c": [', '  {"d": 1},', "  {}", " ],"]
    assert dumps(document).splitlines() == [*lines, ' "e": ["f"],', ' "h": [1, 2],', ' "g": {}', "}"]
    with pytest.raises(TypeError, match="set cannot be written"):
        dumps({1})
    with pytest.raises(RlstatsError, match="overflows float64"):
        Stats({"x": replace(fitted([1.0]), values={"mean": np.array(np.inf)})}).to_json()


def test_packed_arrays_are_laid_out_as_documented():
    text = pack(np.array([0x0102, 0x0304]), ">i2")
    assert zlib.decompress(base64.b64decode(text)) == bytes([2, 4, 1, 3])
    assert unpack(text, "i2", (2, 1)).tolist() == [[0x0102], [0x0304]]


@pytest.fixture(scope="module")
def shards():
    return [Stats.load(ROOT / f"tests/golden/shard-v1-{i}.json") for i in range(2)]


def with_shard(stats, **changes):
    return replace(stats, shard=replace(stats.shard, **changes))


def test_a_file_has_version_2_only_if_an_older_reader_would_misread_it(shards):
    plain, grouped = Stats({"x": fitted([[1.0]])}), {"group_by": "task"}
    older = [plain, replace(plain, selection=grouped), shards[0]]
    newer = [replace(shards[0], selection=grouped), Stats({"x": fitted([[1.0]], per_step=True)})]
    newer.append(replace(plain, selection={"stride": 2}))
    assert [json.loads(one.to_json())["version"] for one in older + newer] == [1, 1, 1, 2, 2, 2]
    assert (repr(plain), repr(shards[1])) == ("Stats(x: (1,))", "Stats(shard 1/2)")


NAN = Moments.from_state(np.full((6, 1), np.nan))


@pytest.mark.parametrize(
    ("roots", "message"),
    [
        (lambda root: {(63, 0): root}, "a subtree is impossible"),
        (lambda root: {(0, 0): NAN}, "a subtree is impossible"),
        (lambda root: {(62, 0): root}, "do not add up"),
        (lambda root: {}, "do not add up"),
        (lambda root: {(0, 0): Moments(7)}, "do not add up"),
        (lambda root: {(0, 0): root, (0, 1): root}, "do not add up"),
    ],
)
def test_shards_whose_sums_cannot_be_right_are_refused(shards, roots, message):
    holder, other = shards if shards[0].shard.shares[0].roots else shards[::-1]
    first, *rest = holder.shard.shares
    damaged = with_shard(holder, shares=[replace(first, roots=roots(*first.roots.values())), *rest])
    with pytest.raises(RlstatsError, match=f"damaged.*{message}"):
        rlstats.merge([Stats.from_json(damaged.to_json()), other])


def test_a_sum_that_two_shards_both_hold_is_refused(shards):
    holder, other = shards if shards[0].shard.shares[0].roots else shards[::-1]
    twin = with_shard(other, shares=[holder.shard.shares[0], *other.shard.shares[1:]])
    with pytest.raises(RlstatsError, match="do not add up"):
        rlstats.merge([holder, twin])


def test_a_shard_beyond_its_total_or_with_edited_sums_is_damaged(shards):
    text = shards[1].to_json()
    for old, new, message in [
        ('"index": 1', '"index": 2', "no shard 2 of 2"),
        ('"blocks": 1', '"blocks": 2', "checksum"),
    ]:
        with pytest.raises(RlstatsError, match=message):
            Stats.from_json(text.replace(old, new))


@pytest.mark.parametrize(
    ("contents", "change", "outcome"),
    [
        (("", ""), {}, ""),
        (("", ""), {"identity": "2:b", "path": "/b"}, "older shards of different copies"),
        (("", ""), {"identity": "2:b"}, "refused: saw different versions or copies of /a"),
        (("bytes 1", "bytes 1"), {"identity": "1:b"}, ""),
        (("dates 1", "dates 1"), {"identity": "2:b"}, ""),
        (("dates 1", "dates 1"), {"identity": "1:b"}, "refused: saw different versions of /a"),
        (("bytes 1", "bytes 2"), {"identity": "2:b", "path": "/b"}, "refused: or copies of /b"),
        (("bytes 1", "bytes 1"), {"episodes": "0:1"}, "refused: took different episodes"),
        (("bytes 1", "bytes 1"), None, "refused: read the data in different ways"),
    ],
)
def test_shards_merge_if_their_data_is_proven_equal(shards, caplog, contents, change, outcome):
    source = shards[0].sources[0]._replace(path="/a", identity="1:a")
    first = replace(with_shard(shards[0], content=contents[0]), sources=(source,))
    second = replace(with_shard(shards[1], content=contents[1]), sources=(source._replace(**change or {}),))
    if change is None:
        second = replace(second, origin={"description": {"padding": "other"}})
    if outcome.startswith("refused: "):
        with pytest.raises(RlstatsError, match=outcome.removeprefix("refused: ")):
            rlstats.merge([first, second])
    else:
        assert rlstats.merge([first, second])["observations"].rows == 10
        assert outcome in caplog.text and bool(caplog.text) == bool(outcome)


@pytest.mark.parametrize(
    ("totals", "message"),
    [
        ([9], r"^8 of 9 shards are missing: 1/9, .* 8/9\. Run"),
        ([10], r"^9 of 10 shards are missing: 1/10, .* 8/10, \.\.\.\. Run"),
        ([2, 3], r"\(2 shards against 3\)"),
    ],
)
def test_missing_shards_are_listed(shards, totals, message):
    with pytest.raises(RlstatsError, match=message):
        rlstats.merge([with_shard(shards[0], total=total) for total in totals])
