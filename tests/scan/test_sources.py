"""What a fit records of each file, so that a later merge or update knows it again."""

import hashlib

import h5py
import numpy as np
import pytest

import rlstats
from builders import make_episodes, write_d4rl, write_hdf5
from rlstats.scan import identity
from rlstats.tuning import TUNING

WIDE, NARROW = np.arange(12.0).reshape(4, 3), np.arange(4.0)


def test_first_rows_have_the_digests_that_older_files_hold(tmp_path):
    values = np.array([7, 7, 1, 2, 3, 4], "i2")
    digests = [hashlib.sha256(values[:n].astype("<f8").tobytes()).hexdigest()[:8] for n in (1, 2, 3, 4, 6)]
    (source,) = rlstats.fit(write_hdf5(tmp_path / "x.h5", {"x": values})).sources
    assert source.extent[:3] == (1, "x", "={} ={} {} {} {}".format(*digests))


@pytest.mark.parametrize(
    ("arrays", "options", "limits", "witness"),
    [
        ({"actions": WIDE, "observations": NARROW.astype("i1")}, {}, {}, "observations"),
        ({"a": WIDE.astype("i8"), "b": NARROW}, {}, {}, "b"),
        ({"a": NARROW, "b": WIDE}, {}, {}, "b"),
        ({"a": NARROW, "b": WIDE}, {"exclude": "b"}, {}, "a"),
        ({"a": NARROW, "b": WIDE[:0]}, {"keys": "*"}, {}, "a"),
        (
            {"actions": NARROW, "observations": NARROW, "next_observations": WIDE},
            {"keys": "act*"},
            {},
            "actions",
        ),
        ({"actions": NARROW, "metadata/b": WIDE[:3], "terminals": [0, 1, 0, 1]}, {}, {}, "actions"),
        ({"a": NARROW, "b": WIDE}, {}, {"_SAMPLE_BYTES": 8}, "a"),
        ({"a": NARROW, "b": WIDE}, {}, {"_CHEAP_CHUNK_BYTES": 8}, "a"),
        ({"a": np.arange(16.0)}, {}, {"_CHEAP_CHUNK_BYTES": 0}, "a"),
        ({"a": np.arange(15.0)}, {}, {"_CHEAP_CHUNK_BYTES": 0}, ""),
    ],
)
def test_the_witness_is_the_most_telling_fitted_field_that_is_cheap_to_read(
    tmp_path, monkeypatch, arrays, options, limits, witness
):
    for name, limit in limits.items():
        monkeypatch.setattr(identity, name, limit)
    assert rlstats.fit(write_hdf5(tmp_path / "x.h5", arrays), **options).sources[0].extent.witness == witness


@pytest.mark.parametrize(("height", "witness"), [(2, "b"), (3, "a")])
def test_a_witness_has_chunks_of_at_most_a_sixteenth_of_it(tmp_path, monkeypatch, height, witness):
    monkeypatch.setattr(identity, "_CHEAP_CHUNK_BYTES", 0)
    with h5py.File(tmp_path / "x.h5", "w") as file:
        file["a"] = np.arange(32.0)
        file.create_dataset("b", data=np.arange(64.0).reshape(32, 2), chunks=(height, 2))
    assert rlstats.fit(tmp_path / "x.h5").sources[0].extent.witness == witness


def test_each_file_records_its_own_episodes_and_only_the_first_few_their_rows(tmp_path):
    for number in range(5):
        write_d4rl(tmp_path / f"{number}.h5", make_episodes([2, 2], number))
    sources = rlstats.fit(tmp_path, episodes="0:2,3,6", keys="actions").sources
    assert [source.episodes for source in sources] == ["", "1", "0:0", "0", "0:0"]
    assert [bool(source.extent.opening) for source in sources] == [True] * 4 + [False]


def test_a_shard_covers_every_byte_up_to_a_limit(tmp_path, monkeypatch):
    path = write_hdf5(tmp_path / "x.h5", {"x": np.zeros(140_000)})
    for spare, kind in ((0, "bytes"), (-1, "dates")):
        monkeypatch.setattr(TUNING, "checksum_up_to_bytes", path.stat().st_size + spare)
        assert rlstats.fit(path, shard="0/9").shard.content.split()[0] == kind


def test_what_the_user_stated_about_the_reading_is_recorded(tmp_path):
    path = write_hdf5(tmp_path / "x.h5", {"x": NARROW})
    assert "stated" not in rlstats.fit(path).origin
    assert "every:2" in str(rlstats.fit(path, episode_ends="every:2").origin["stated"])
