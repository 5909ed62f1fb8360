"""Which column of the state each column of the action is taken relative to, by the documented rules."""

import numpy as np
import pytest

import rlstats
from rlstats import RlstatsError
from rlstats.datasets.names import ColumnNames
from rlstats.derived.chunks import ActionChunks, ChunkOptions, Columns
from rlstats.derived.poses import POSE_FORMATS


def paired(action, state, cut="", columns=None, poses=None, groups=({}, {})):
    """A field is given by its width, or by one letter for each column's name."""
    fields = {
        name: Columns(name, own, ColumnNames(None, spans))
        if isinstance(own, int)
        else Columns(name, len(own), ColumnNames(tuple(own), spans))
        for name, own, spans in zip("as", (action, state), groups, strict=True)
    }
    options = ChunkOptions.of(delta_from=f"s{cut}", delta_columns=columns, relative_pose=poses)
    return ActionChunks.paired("a", options, fields.get, "data")


@pytest.mark.parametrize(
    ("action", "state", "cut", "columns", "expected"),
    [
        (2, 2, "", None, {0: 0, 1: 1}),
        (2, 3, "", None, "a and s have 2 and 3 columns. Say which pair up with --delta-columns"),
        (3, 2, "", "0:2", {0: 0, 1: 1}),
        (3, 2, "", "2", "within 0:2"),
        (3, 5, "[1:3]", "2", r"a and s\[1:3\] have 3 and 2 columns. Keep --delta-columns within 0:2"),
        (3, 5, "[1:3]", "1", {1: 2}),
        (2, 4, "[1:3]", "0:2@1:3", {0: 1, 1: 2}),
        (2, 4, "[1:3]", "0:2@2:4", "no columns in --delta-from"),
        (2, 4, "", "@2:4", {0: 2, 1: 3}),
        (2, 4, "", "0@3,1@0,0@3", {0: 3, 1: 0}),
        (3, 4, "", "0@0,2@1", {0: 0, 2: 1}),
        (3, 4, "", "0@0,1@2", {0: 0, 1: 2}),
        ("xy", "yx", "", None, {0: 1, 1: 0}),
        ("xy", "yzx", "", "*", {0: 2, 1: 0}),
        ("xy", "yx", "[0:2]", None, {0: 0, 1: 1}),
        ("xy", "yx", "", "0", "By number that is 0@0"),
        ("xy", "xz", "", None, {0: 0, 1: 1}),
        ("xy", "zx", "", None, "only some of them have namesakes"),
        ("xy", "xzw", "", "x,y", {0: 0, 1: 1}),
        ("xy", "pq", "", "y", {1: 1}),
        ("xy", "pqr", "", "y", "By number that is 1@1"),
        ("xy", "pqr", "", "1", {1: 1}),
        ("xy", 3, "", "y", {1: 1}),
        (2, "pqr", "", "1", {1: 1}),
        ("xx", "yx", "", None, {0: 0, 1: 1}),
        ("yx", "xx", "", None, {0: 0, 1: 1}),
        ("xy", "pqrx", "[0:3]", "0", {0: 0}),
    ],
)
def test_the_first_rule_that_applies_decides(action, state, cut, columns, expected):
    if isinstance(expected, str):
        with pytest.raises(RlstatsError, match=expected):
            paired(action, state, cut, columns)
        return
    chunks, states = paired(action, state, cut, columns), np.arange(1.0, 6)
    assert dict(chunks.deltas) == expected and chunks.state_width == max(expected.values()) + 1
    chunks.make_relative(actions := np.zeros(3), states)
    assert actions.tolist() == [-states[expected[i]] if i in expected else 0 for i in range(3)]


def test_groups_pair_up_before_names_and_only_if_they_are_equally_large():
    groups = {"arm": [0], "hand": [1]}, {"arm": [2], "hand": [0, 1]}
    assert dict(paired("xy", "yxz", groups=groups).deltas) == {0: 2, 1: 0}


def test_columns_of_a_pose_are_not_subtracted_too():
    chunks = paired(7, 9, "[1:8]", poses="1:7=xyz-euler")
    assert (chunks.deltas, chunks.state_width) == (((0, 1),), 8)
    assert chunks.poses == (([1, 2, 3, 4, 5, 6], [2, 3, 4, 5, 6, 7], "xyz-euler"),)
    assert paired(7, 9, columns="0:7@2:9", poses="1:7=xyz-euler").deltas == ((0, 2),)
    assert ActionChunks("a", 2).state_width == 0
    with pytest.raises(RlstatsError, match="a column in two poses"):
        paired(11, 11, poses=["0:6=xyz-euler", "5:11=xyz-euler"])


def test_a_half_turn_keeps_the_sign_of_its_quaternion():
    form = POSE_FORMATS["xyz-xyzw"]
    pose, frame = (
        form.decode(np.array([0, 0, 0, 1.0, 0, 0, 0])),
        form.decode(np.array([0, 0, 0, 0, 0, 0, 1.0])),
    )
    assert list(form.relative(pose, frame)) == [0, 0, 0, 1, 0, 0, 0]


STEPS = np.array([1.0, 2, 6])


@pytest.mark.parametrize(
    ("names", "options", "expected"),
    [
        ("actions/l actions/r", {"horizon": 2}, ["actions/l", "actions/r"]),
        ("actions/l actions/r state", {"delta_from": "state"}, "there are 2.* from: actions/l, actions/r"),
        ("pose", {"horizon": 2}, "there are 0"),
        ("pose grip", {"horizon": 2, "keys": "pose"}, ["pose"]),
        ("pose grip", {"horizon": 2, "keys": "*"}, "there are 0"),
        ("pose grip", {"delta_from": "grip", "keys": "*"}, ["pose"]),
    ],
)
def test_chunks_are_made_of_the_actions_or_of_the_one_field_that_is_named(names, options, expected):
    episodes = [dict.fromkeys(names.split(), STEPS)] * 2
    if isinstance(expected, str):
        with pytest.raises(RlstatsError, match=expected):
            rlstats.fit(episodes, **options)
    else:
        assert [name for name, own in rlstats.fit(episodes, **options).items() if own.derivation] == expected
