"""What a merge pools, keeps apart and refuses, on statistics that are made without a dataset."""

from dataclasses import replace

import numpy as np
import pytest

import rlstats
from rlstats import RlstatsError, Stats
from rlstats.formats.stats import Extent, SourceRecord
from rlstats.scan.identity import begin_alike
from rlstats.stats.field import MovingStats, reordered
from rlstats.stats.naming import numbered_alike, order_of, pooled_names
from stats.fitted import fitted


def field(values=(1.0, 2.0), **details):
    return fitted(values, levels=(), **details)


def counted(path="/a", mark="f", values=(1.0, 2.0), *, episodes="", extent=None, fields=None, **more):
    """Statistics of one source, whose fingerprint is `mark`."""
    source = SourceRecord(path, 1, mark, episodes=episodes, extent=extent)
    return Stats(fields or {"x": field(values)}, **{"sources": (source,)} | more)


def opening(digests, witness="x", episodes=4):
    return Extent(episodes, witness, digests)


BEGUN, LONGER, OTHER = opening("a b c"), opening("a b c d", episodes=9), opening("a b z")
FIVE = replace(counted(), episodes={"length": field([3] * 5)})
WIDE, LOWER, HIGHER = (0.0, 9.0), (0.0, 1.5), (1.5, 3.0)


def edited(**details):
    """Two fits of one path that begin differently, and agree in one field."""
    fields = {"x": field(**{"role": "action"} | details)}
    return counted(extent=BEGUN, fields=fields), counted(mark="g", extent=OTHER, fields=dict(fields))


OVERLAPS = {
    "a copy": (True, counted(), counted("/b")),
    "two files": (False, counted(), counted("/b", "g")),
    "adjacent episodes": (False, counted(episodes="0:3"), counted(episodes="3:5")),
    "one episode in both": (True, counted(episodes="0:1,4"), counted(episodes="2:5")),
    "one path without first rows": (True, counted(), counted(mark="g")),
    "one path, and first rows in one": (True, counted(extent=BEGUN), counted(mark="g")),
    "one path, and first rows in the other": (True, counted(), counted(mark="g", extent=BEGUN)),
    "one path, and first rows of two fields": (
        True,
        counted(extent=BEGUN),
        counted(mark="g", extent=opening("z z z", "y")),
    ),
    "one path, and no first rows in one": (
        True,
        counted(extent=BEGUN),
        counted(mark="g", extent=opening("")),
    ),
    "one path that grew": (True, counted(extent=BEGUN), counted(mark="g", values=LOWER, extent=LONGER)),
    "only what was added": (False, counted(extent=BEGUN), counted(mark="g", episodes="4:9", extent=LONGER)),
    "one more than was added": (
        True,
        counted(extent=BEGUN),
        counted(mark="g", episodes="3:9", extent=LONGER),
    ),
    "one path used again": (False, counted(extent=BEGUN), counted(mark="g", values=WIDE, extent=OTHER)),
    "moved and grown": (True, counted(extent=BEGUN), counted("/b", "g", WIDE, extent=LONGER)),
    "moved, with the same range": (True, counted(extent=BEGUN), counted("/b", "g", extent=LONGER)),
    "a run that goes lower": (False, counted(extent=BEGUN), counted("/b", "g", LOWER, extent=LONGER)),
    "a run that goes higher": (False, counted(extent=BEGUN), counted("/b", "g", HIGHER, extent=LONGER)),
    "a part, whose range shows nothing": (
        True,
        counted(extent=BEGUN),
        counted("/b", "g", LOWER, episodes="0:2", extent=LONGER),
    ),
    "a group, whose range shows nothing": (
        True,
        counted(extent=BEGUN),
        counted("/b", "g", LOWER, extent=LONGER, selection={"group": "1"}),
    ),
    "two rows are too few to tell": (
        False,
        counted(extent=opening("a b")),
        counted("/b", "g", extent=opening("a b")),
    ),
    "equal rows tell nothing": (
        False,
        counted(extent=opening("=a =b =c")),
        counted("/b", "g", extent=opening("=a =b =c")),
    ),
    "alike at first, and then not": (
        False,
        counted(extent=opening("a b c d")),
        counted("/b", "g", extent=opening("a b c z")),
    ),
    "alike in another field": (
        False,
        counted(extent=BEGUN),
        counted("/b", "g", extent=opening("a b c", "y")),
    ),
    "after five episodes of an older file": (False, FIVE, counted(mark="g", episodes="5:9")),
    "within five episodes of an older file": (True, FIVE, counted(mark="g", episodes="4:9")),
    "after a group of an older file": (
        True,
        replace(FIVE, selection={"group": "1"}),
        counted(mark="g", episodes="5:9"),
    ),
    "after an older file of unknown length": (True, counted(), counted(mark="g", episodes="5:9")),
    "after an older file without a count": (
        True,
        replace(FIVE, episodes={"length": field(rows=None)}),
        counted(mark="g", episodes="5:9"),
    ),
    "after an older file among others": (
        True,
        replace(FIVE, sources=(*FIVE.sources, *counted("/c", "h").sources)),
        counted(mark="g", episodes="5:9"),
    ),
    "episodes of two layouts": (
        True,
        counted(episodes="0:1", origin={"layout": "d4rl"}),
        counted(episodes="1:2"),
    ),
    "an edit that spared an action": (True, *edited()),
    "an edit that spared an observation": (True, *edited(role="observation")),
    "equal rewards": (False, *edited(role="reward")),
    "equal integers": (False, *edited(values=[1, 2])),
    "equal constants": (False, *edited(values=[1.0, 1.0])),
    "one constant column of two": (True, *edited(values=[[1.0, 1.0], [1.0, 2.0]])),
    "one object without sources": (True, *[Stats({"x": field()})] * 2),
    "one file without sources": (True, *(Stats({"x": field()}, label="s.json") for _ in range(2))),
    "two objects without sources": (False, Stats({"x": field()}), Stats({"x": field()})),
}


@pytest.mark.parametrize(("is_refused", "one", "other"), OVERLAPS.values(), ids=OVERLAPS)
def test_no_episode_counts_twice_in_either_order(is_refused, one, other):
    for parts in ([one, other], [other, one]):
        if is_refused:
            with pytest.raises(RlstatsError, match="would count twice"):
                rlstats.merge(parts)
        else:
            assert rlstats.merge(parts)["x"].rows == 4


@pytest.mark.parametrize(
    ("other", "said", "unsaid"),
    [
        (counted("/b"), r"^/b .* in input 2 and in input 1 \(as /a\)\. .*--update", "grown"),
        (counted(mark="g"), r"^/a .* in input 2 and in input 1, and has grown.*--episodes", "(as"),
    ],
)
def test_a_refusal_names_both_inputs_and_the_remedy(other, said, unsaid):
    with pytest.raises(RlstatsError, match=said) as refusal:
        rlstats.merge([counted(), other])
    assert unsaid not in str(refusal.value)


def test_other_files_that_begin_alike_and_share_a_field_merge_in_silence(caplog):
    one, other = (
        counted(path, path, extent=opening(digests), fields={"x": field(role="action")})
        for path, digests in (("/a", "a b c d"), ("/b", "a b c z"))
    )
    merged = rlstats.merge([one, other])
    assert (merged["x"].rows, merged.selection, caplog.text) == (4, {}, "")


@pytest.mark.parametrize(("path", "extent"), [("/b", BEGUN), ("/a", OTHER)], ids=["copied", "edited"])
def test_a_source_is_known_again_with_its_columns_in_another_order(path, extent):
    one = counted(extent=BEGUN, fields={"x": field(PAIRS, names=("p", "q"), role="action")})
    turned = {"x": field(PAIRS[:, ::-1], names=("q", "p"), role="action")}
    with pytest.raises(RlstatsError, match="would count twice"):
        rlstats.merge([one, counted(path, "g", extent=extent, fields=turned)])


def test_first_rows_that_were_not_recorded_show_nothing():
    assert begin_alike(BEGUN, opening("")) is begin_alike(opening(""), BEGUN) is None


def grouped(by, path, *names, **origin):
    groups = {name: Stats({"x": field()}) for name in names}
    return counted(path, path, groups=groups, selection={"group_by": by}, origin=origin)


@pytest.mark.parametrize(
    ("by", "first", "second", "expected"),
    [
        ("task", ["1", "2"], ["2", "3"], {"1": 2, "2": 4, "3": 2}),
        ("task", ["0"], ["False"], "store task in different types"),
        ("task", ["open", "2.0"], ["2"], r"input 1 has the group 2\.0 and input 2 has 2,"),
        ("task", ["1", "1.0"], ["1.0"], {"1": 2, "1.0": 4}),
        ("task", ["1"], ["1", "1.0"], {"1": 4, "1.0": 2}),
        ("task", [f"{2**60}"], [f"{2**60 + 1}"], {f"{2**60}": 2, f"{2**60 + 1}": 2}),
        ("dataset", ["1"], ["1.0"], {"1": 2, "1.0": 2}),
        ("dataset", ["a"], ["a"], {"a": 4}),
        ("episode", ["0"], ["1"], {"0": 2, "1": 2}),
        ("episode", ["0", "1"], ["1"], r"^input 1 \(group 1\) and input 2 \(group 1\) are different"),
    ],
)
def test_groups_are_pooled_by_name(by, first, second, expected):
    parts = [grouped(by, "/a", *first), grouped(by, "/b", *second)]
    if isinstance(expected, str):
        with pytest.raises(RlstatsError, match=expected):
            rlstats.merge(parts)
    else:
        assert {name: own["x"].rows for name, own in rlstats.merge(parts).groups.items()} == expected


def test_an_episode_of_three_inputs_is_named_in_the_first_two():
    with pytest.raises(RlstatsError, match=r"^input 1 \(group 0\) and input 2 \(group 0\) are"):
        rlstats.merge([grouped("episode", path, "0") for path in "abc"])


def test_datasets_of_one_name_must_have_the_same_fields():
    other = replace(grouped("dataset", "/b"), groups={"a": Stats({"x": field(), "y": field()})})
    with pytest.raises(RlstatsError, match="only one has y"):
        rlstats.merge([grouped("dataset", "/a", "a"), other])


@pytest.mark.parametrize(
    ("first", "second", "lacking"),
    [
        ({}, {}, None),
        ({"layout": "lerobot", "tasks": {}}, {"layout": "lerobot", "tasks": {}}, None),
        ({"tasks": {"0": "open"}}, {}, "input 2"),
        ({"layout": "lerobot"}, {"tasks": {"0": "open"}}, "input 1"),
        ({"layout": "lerobot"}, {}, "input 1"),
    ],
)
def test_numbers_of_tasks_are_trusted_only_where_there_are_no_texts(first, second, lacking):
    one, other = grouped("/task_index", "/a", "0", **first), grouped("/task_index", "/b", "0", **second)
    if lacking:
        with pytest.raises(RlstatsError, match=f"^{lacking} does not record the texts"):
            rlstats.merge([one, other])
        one = replace(one, sources=counted(episodes="0:1").sources, origin=first | {"layout": "lerobot"})
        other = replace(other, sources=counted(episodes="1:2").sources, origin={"layout": "lerobot"})
    assert rlstats.merge([one, other]).group(0)["x"].rows == 4


PAIRS = np.array([[1.0, 10.0], [3.0, 30.0]])
MOVING = MovingStats(0.5, 1, False, np.array(0.75), np.array(1.0), np.array(1.0))


def of_dataset(name, whole=None, apart=None, **selection):
    fields = {"x": field()} | (whole or {})
    groups = {name: Stats(fields | (apart or {}))}
    return counted(name, name, fields=fields, groups=groups, selection={"group_by": "dataset"} | selection)


@pytest.mark.parametrize(
    ("other", "rows"),
    [
        (of_dataset("b"), 2),
        (of_dataset("b", {"y": field(PAIRS)}), 4),
        (of_dataset("b", {"y": field(PAIRS, names=("p", "q"))}, keys=["x", "y"]), 4),
        (of_dataset("b", {"y": field(PAIRS, names=("q", "p"))}), None),
        (of_dataset("b", {"y": field(np.ones((2, 3)))}), None),
        (of_dataset("b", {"y": field(PAIRS, row_shape=(5, 2))}), None),
        (of_dataset("b", apart={"y": field(PAIRS)}), None),
        (of_dataset("b", keys=["x"]), None),
        (of_dataset("b", exclude=["y"]), None),
    ],
)
def test_the_whole_has_a_field_only_if_it_covers_every_dataset_that_may_have_it(other, rows, caplog):
    caplog.set_level("INFO", "rlstats")
    merged = rlstats.merge([of_dataset("a", {"y": field(PAIRS, names=("p", "q"))}), other])
    assert (merged["y"].rows if "y" in merged else None, merged["x"].rows) == (rows, 4)
    assert merged.group("a")["y"].rows == 2
    assert [message.split(":")[0] for message in caplog.messages] == ["y"] * (rows is None)


@pytest.mark.parametrize(("own", "moved"), [({"hand": [0, 1]}, {"hand": [2, 0]}), (None, None)])
def test_groups_of_columns_move_with_their_columns(own, moved):
    stored = field(np.eye(3), names=("grip", "lift", "pan"), column_groups=own)
    assert reordered(stored, ("lift", "pan", "grip")).column_groups == moved


def test_a_text_of_several_tasks_offers_their_numbers():
    stats = grouped("task_index", "/a", "0", "1", "2", tasks={"0": "open", "1": "pour", "2": "open"})
    with pytest.raises(RlstatsError, match=r"no group 'open' .*: 0, 2\.$"):
        stats.group("open")


def test_inputs_of_one_label_are_still_matched_by_the_names_of_their_columns():
    one = counted(fields={"x": field(PAIRS, names=("p", "q"))}, label="s.json")
    other = counted("/b", "g", fields={"x": field(PAIRS[:, ::-1], names=("q", "p"))}, label="s.json")
    merged = rlstats.merge([one, other])["x"]
    assert (merged.names, merged.mean.tolist()) == (("p", "q"), [2, 20])
    with pytest.raises(RlstatsError, match=r"input 1\), but .*input 2\).* /b --column-names x=p,q --save"):
        rlstats.merge([one, replace(other, fields={"x": field(PAIRS, names=("p", "r"))})])


@pytest.mark.parametrize(
    ("other", "weights", "message"),
    [
        (replace(field(), values={"mean": np.array(1.0)}), None, "input . has no count, var, std, min, max"),
        (fitted([1.0, 2.0]), None, "input . has quantiles of x but no distribution"),
        (field(ewma=MOVING), None, "differ in the quantiles or moving statistics of x"),
        (field(ewma=MOVING), [1, 1], "input . has moving statistics"),
        (field(per="field"), None, r"\(\) per field"),
        (field([1e200, 1e200]), None, "x has values beyond about 1e150"),
    ],
)
def test_a_field_that_cannot_be_pooled_is_named_in_either_place(other, weights, message):
    parts = [counted(), counted("/b", "g", fields={"x": other})]
    for order in (parts, parts[::-1]):
        with pytest.raises(RlstatsError, match=message):
            rlstats.merge(order, weights=weights)


@pytest.mark.parametrize(
    ("dtypes", "common"), [(("uint8", "int8"), "int16"), (("int8", None), None), (("int8", "?!"), None)]
)
def test_a_merge_records_only_what_holds_for_all_its_inputs(dtypes, common, caplog):
    one = counted(
        fields={"x": field(dtype=dtypes[0], role="action", skipped=1)},
        selection={"keys": ["x"], "gamma": 0.9, "keep_steps": {"0": "1:"}},
        origin={"layout": "d4rl", "stated": 1, "absent_chunks": {"x": 2}},
    )
    other = counted(
        "/b",
        "g",
        fields={"x": field(dtype=dtypes[1], skipped=2, rows=None)},
        selection={"gamma": 0.9},
        origin={"layout": "d4rl", "absent_chunks": {"x": 3, "y": 1}},
    )
    merged = rlstats.merge([replace(one, episodes={"return": field()}), other])
    assert [getattr(merged["x"], key) for key in ("dtype", "role", "skipped", "rows")] == [
        common,
        None,
        3,
        None,
    ]
    assert merged.selection == {"gamma": 0.9, "keep_steps": {"input 1": {"0": "1:"}, "input 2": None}}
    assert merged.origin == {"layout": "d4rl", "absent_chunks": {"x": 5, "y": 1}}
    assert not merged.episodes and "the episodes' return" in caplog.text
    assert rlstats.merge([one, replace(other, selection=one.selection)]).selection == one.selection


def test_nothing_cannot_be_merged():
    with pytest.raises(RlstatsError, match="nothing to merge"):
        rlstats.merge([])


@pytest.mark.parametrize(
    ("own", "wanted", "order"),
    [
        ("abc", "cab", [2, 0, 1]),
        ("ab", "ab", None),
        ("ab", "ac", None),
        ("aab", "aba", None),
        ("", "a", None),
    ],
)
def test_only_distinct_names_give_an_order(own, wanted, order):
    assert order_of(tuple(own) or None, tuple(wanted)) == order


@pytest.mark.parametrize(
    ("other", "alike"),
    [({"0": "open", "1": "pour"}, True), ({"0": "pour"}, False), ({"1": "open"}, False), ({"x": "x"}, False)],
)
def test_numbers_name_tasks_only_if_each_has_one_text(other, alike):
    assert numbered_alike([{"0": "open"}, other]) == alike


@pytest.mark.parametrize(
    ("other", "weights", "has_returns"),
    [
        (of_dataset("b"), [1, 1], True),
        (of_dataset("b"), [0, 1], False),
        (of_dataset("b", keys=["x"]), None, False),
        (of_dataset("b", {"r": field(role="reward")}), None, False),
    ],
)
def test_returns_are_kept_only_if_no_dataset_with_rewards_lacks_them(other, weights, has_returns):
    lengths = {"length": field()}
    one = replace(of_dataset("a"), episodes=lengths | {"return": field()})
    merged = rlstats.merge([one, replace(other, episodes=lengths)], weights=weights)
    assert list(merged.episodes) == ["length"] + ["return"] * has_returns
    assert not rlstats.merge([one, other]).episodes


def test_without_datasets_as_groups_nothing_shows_that_an_input_has_no_rewards():
    one = replace(FIVE, episodes={"length": field(), "return": field()})
    assert list(rlstats.merge([one, replace(FIVE, sources=counted("/b", "g").sources)]).episodes) == [
        "length"
    ]


def test_a_field_that_only_a_weightless_input_has_is_refused():
    with pytest.raises(RlstatsError, match="y is only in datasets of weight 0"):
        rlstats.merge([of_dataset("a", {"y": field(name="y")}), of_dataset("b")], weights=[0, 1])


def test_a_dataset_without_names_goes_with_any():
    assert pooled_names("x", {"a": None, "b": ("p", "q"), "c": None}) == ("p", "q")
