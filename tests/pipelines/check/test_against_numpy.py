"""Findings about outliers, held against their definitions, over many blocks, workers and ranks."""

import json

import h5py
import numpy as np
import pytest

import rlstats
from builders import write_hdf5
from rlstats.diagnosis import passes
from rlstats.tuning import TUNING
from support import rlstats_command


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(TUNING, "least_block_bytes", 1024)


def awkward(random, rows):
    """Columns that are one value but for about 1% on either side, and others with heavy tails or holes."""
    table = np.full((rows, 8), 0.5)
    for column in range(5):
        # Half of the time the others fall on the very rows that take part in the majority vote.
        pool = np.arange(0, rows, random.choice([1, 8]))
        below, above = np.maximum(0, int(0.01 * (rows - 1)) + random.integers(-2, 3, 2))
        spots = random.permutation(pool)[: below + above]
        table[spots, column] += np.where(np.arange(len(spots)) < below, -1, 1) * random.uniform(
            1, 9, len(spots)
        )
    table[:, 5:] = random.standard_t(1.5, (rows, 3))
    table[random.integers(rows, size=random.choice([0, 30])), random.integers(8)] = np.nan
    return table.astype(np.float32)


def expect(report, kind, marked, owners):
    found = [
        finding for finding in report.findings if (finding.kind, finding.field) == (kind, "observations")
    ]
    assert len(found) == marked.any(), kind
    for finding in found:
        assert finding.count == marked.sum()
        assert list(finding.columns) == np.flatnonzero(marked.any(axis=0)).tolist()
        holders = set(owners[marked.any(axis=1)].tolist())
        assert set(finding.episodes) <= holders and len(finding.episodes) == min(20, len(holders))
        assert len(holders) < 7 or f" and {len(holders) - 6} more" in finding.message
        assert all(marked[p.row, p.column] and owners[p.row] == p.episode for p in finding.places)
    return found


@pytest.mark.parametrize("seed", range(6))
def test_outliers_match_their_definitions(tmp_path, small_blocks, monkeypatch, seed):
    random = np.random.default_rng(seed)
    rows = int(random.choice([101, 401, random.integers(150, 1500)]))
    table, ends = awkward(random, rows), np.append(random.random(rows - 1) < 0.04, True)
    path = write_hdf5(tmp_path / "d.h5", {"terminals": ends})
    with h5py.File(path, "a") as file:
        storage = {"chunks": (37 * (seed % 3), 2 * (seed % 3) - 1), "compression": 1} if seed % 3 else {}
        file.create_dataset("observations", data=table, **storage)
        if seed % 5 < 2:
            file["next_observations"] = np.nan_to_num(np.roll(table, -1, axis=0), nan=0.5)
    if seed % 4 == 0:
        monkeypatch.setattr(passes, "_EXTREMES", 0)
    preset = ["zscore", "openpi-quantile"][seed % 2]
    report = rlstats.check(path, preset=preset, max_value=6, workers=3)
    assert seed > 1 or report == rlstats.check(path, preset=preset, max_value=6, workers=1)

    values, owners = table.astype(np.float64), np.cumsum(ends) - ends
    low, high = np.nanquantile(values, [0.01, 0.99], axis=0)
    std = np.nanstd(values, axis=0)
    scaled = (values - np.nanmean(values, axis=0)) / np.where(std > 0, std, 1)
    scaled = 2 * (values - low) / (high - low + 1e-6) - 1 if seed % 2 else scaled
    expect(report, "nonfinite", np.isnan(values), owners)
    expect(report, "equal-quantiles", (low == high) & (abs(values - low) > 0), owners)
    for finding in expect(report, "huge", abs(scaled) > 6, owners):
        assert abs(scaled[finding.places[0].row, finding.places[0].column]) == np.nanmax(abs(scaled))


def test_next_observations_across_the_seams_of_blocks(tmp_path, small_blocks):
    random = np.random.default_rng(0)
    walk, ends = random.normal(size=(301, 4)), np.append(random.random(299) < 0.1, True)
    changed = random.random((300, 4)) < 0.2
    arrays = {"observations": walk[:-1], "next_observations": walk[1:] + changed, "timeouts": ends}
    report = rlstats.check(write_hdf5(tmp_path / "d.h5", arrays), workers=2)
    broken = changed.any(axis=1) & ~ends
    assert f"{broken.sum()} of {(~ends).sum()} rows" in report.findings[0].message
    arrays = {name: values.reshape(300, -1) for name, values in arrays.items()}
    report = rlstats.check(write_hdf5(tmp_path / "e.h5", arrays, chunks=(8, 1), compression=1), workers=2)
    assert f"{broken.sum()} of {(~ends).sum()} rows" in report.findings[0].message


def test_a_clip_decides_what_is_huge(tmp_path):
    values = np.random.default_rng(0).normal(size=(2000, 2))
    values[7, 1] = 1e4
    path = write_hdf5(tmp_path / "d.h5", {"x": values})
    assert "becomes 20." in rlstats.check(path, clip=20).findings[0].message
    for options in ({"preset": "sb3"}, {"preset": "minmax"}, {"columns": "0"}, {"max_value": 50}):
        assert rlstats.check(path, **options).findings == ()


def test_ranks_find_what_one_process_finds(tmp_path):
    random, folder = np.random.default_rng(1), tmp_path / "data"
    folder.mkdir()
    for number in range(2):
        table, ends = awkward(random, 70_001), np.arange(70_000) % 500 == 499
        table[random.integers(70_000), 6] = np.inf
        following = table[1:] + (random.random((70_000, 1)) < 1e-4)
        arrays = {"observations": table[:-1], "next_observations": following, "timeouts": ends}
        write_hdf5(folder / f"{number}.h5", arrays)
    # Only the last rank meets this one.
    (folder / "2.h5").write_bytes((folder / "0.h5").read_bytes()[:9000])
    alone = rlstats.check(folder, preset="quantile", workers=1)
    assert {"unreadable-file", "nonfinite", "huge", "next-observation"} <= {f.kind for f in alone.findings}
    together = rlstats_command("check", folder, "--preset", "quantile", "--json", ranks=2, status=3)
    assert json.loads(together.stdout) == json.loads(json.dumps(alone.to_dict()))
