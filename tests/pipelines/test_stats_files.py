"""What `export` and `import` say and refuse, whichever trainer they are for."""

from dataclasses import replace

import pytest

import rlstats
from rlstats import RlstatsError, Stats
from rlstats.pipelines.stats_files import _is_export
from stats.fitted import fitted, stats_of

ROWS = [[1.0, 2], [3, 6]]
STATS = stats_of({"state": ROWS, "action": ROWS}, {"state": "observation", "action": "action"})


@pytest.mark.parametrize(
    ("to", "actions", "is_refused"),
    [("lerobot", None, True), ("lerobot", "delta", False), ("groot", "absolute", True)],
)
def test_deltas_are_exported_only_for_a_trainer_that_is_said_to_take_them(tmp_path, to, actions, is_refused):
    deltas, output = replace(STATS, selection={"delta_from": "state"}), tmp_path / "stats.json"
    if is_refused:
        with pytest.raises(RlstatsError, match="deltas from 'state'"):
            rlstats.export_stats(deltas, output, to=to, actions=actions)
    else:
        rlstats.export_stats(deltas, output, to=to, actions=actions)
    assert output.exists() != is_refused


def test_an_export_says_what_is_approximate_or_left_out(tmp_path, caplog):
    rlstats.export_stats(STATS, tmp_path / "exact.csv", to="csv")
    assert not caplog.text
    fields = {**STATS, "action": fitted(ROWS, role="action", quantile_rank_error=0.001)}
    groups = {"arm": Stats(fields | {"grip": fitted(ROWS)})}
    rlstats.export_stats(
        Stats(fields, groups=groups), tmp_path / "s.json", to="openvla", columns="0", name="all"
    )
    assert "are approximate" in caplog.text and "grip: only in the groups" in caplog.text
    caplog.clear()
    rlstats.export_stats(Stats(fields, groups=groups), tmp_path / "each.json", to="openvla", columns="0")
    assert "only in the groups" not in caplog.text


def test_state_keys_are_refused_by_a_format_that_has_none(tmp_path):
    with pytest.raises(RlstatsError, match="--state-key means nothing to the format csv"):
        rlstats.export_stats(STATS, tmp_path / "s.csv", to="csv", state_keys="hand")


def test_an_earlier_export_is_known_by_its_content_even_if_it_holds_several_datasets(tmp_path):
    several, one, notes = (tmp_path / f"{name}.json" for name in ("several", "one", "notes"))
    rlstats.export_stats(replace(STATS, groups={"a": STATS, "b": STATS}), several, to="openvla", columns="0")
    rlstats.export_stats(STATS, one, to="openvla", columns="0")
    notes.write_text('{"notes": "mine"}')
    assert [_is_export("openvla", path) for path in (several, one, notes)] == [True, True, False]


def test_a_statistics_file_needs_no_import(tmp_path):
    STATS.save(tmp_path / "s.json")
    with pytest.raises(RlstatsError, match="use `rlstats export`"):
        rlstats.import_stats(tmp_path / "s.json", trainer="openpi")
