"""The rules of a mirror, with a case on each side of each."""

import json
import re
import shutil

import h5py
import numpy as np
import pytest
import zarr

import rlstats
from builders import make_episodes, write_hdf5, write_minari, write_zarr
from pipelines.apply.copies import assert_same, noise, normalize, read_all, zscored
from rlstats import RlstatsError
from rlstats.storage.hdf5 import writer
from rlstats.tuning import TUNING
from storage.tables.builders import edit_json

ROWS = noise(7, 2)
STEPS = {
    "observations": ROWS[:-1],
    "next_observations": ROWS[1:],
    "actions": noise(6, 2, seed=1),
    "rewards": np.float32([1, 2, 3, 4, 5, 6]),
    "terminals": np.arange(6) % 3 == 2,
}
HALVED = {"keys": "rewards", "preset": "affine", "multiply": 0.5}


def edit_record(path, edit):
    with h5py.File(path, "a") as file:
        edit(record := json.loads(file.attrs["rlstats"]))
        file.attrs["rlstats"] = json.dumps(record)


@pytest.mark.parametrize(
    ("arrays", "options", "named"),
    [
        ({}, {}, "--stats is needed"),
        ({}, {"returns_to_go": 1, "dtype": "float64"}, "--stats is needed"),
        ({}, {"returns_to_go": 1, "keys": "rewards"}, "--stats is needed"),
        ({}, {"returns_to_go": 1, "preset": "minmax"}, "--stats"),
        ({}, {"returns_to_go": 1, "group": "a"}, "--group picks from --stats"),
        ({"rewards": noise(6, 3)}, {"returns_to_go": 1, "layout": "flat"}, "one reward field.* is none"),
        ({"bonus": noise(6)}, {"returns_to_go": 1, "roles": {"bonus": "reward"}}, "several: bonus.* rewards"),
        ({"rewards": np.float32([1, 2, 3, 4, np.inf, 6])}, {"returns_to_go": 1}, "row 4 is NaN or infinite"),
        ({"rewards": np.full(6, 3e38, "f4")}, {"returns_to_go": 1}, "overflow float32"),
    ],
)
def test_without_statistics_only_sound_returns_can_be_added(tmp_path, arrays, options, named):
    source = write_hdf5(tmp_path / "in.h5", STEPS | arrays)
    with pytest.raises(RlstatsError, match=named):
        rlstats.apply(source, None, tmp_path / "out.h5", **options)
    assert list(tmp_path.iterdir()) == [source]


def test_a_mirror_with_an_axis_of_episodes_takes_no_returns(tmp_path):
    source = write_hdf5(tmp_path / "in.h5", {"observations": noise(2, 5, 3), "rewards": noise(2, 5)})
    with pytest.raises(RlstatsError, match=r"episode-axis layout.*Loader"):
        rlstats.apply(source, None, tmp_path / "out.h5", returns_to_go=1, layout="episode-axis")


def test_returns_follow_their_rewards_only_by_one_recorded_discount(tmp_path):
    (tmp_path / "both").mkdir()
    source = write_hdf5(tmp_path / "in.h5", STEPS)
    for gamma in (1, 0.5):
        rlstats.apply(source, None, tmp_path / f"both/{gamma}.h5", returns_to_go=gamma)
    edit_record(tmp_path / "both/1.h5", lambda record: record["added"]["returns_to_go"].pop("gamma"))
    for name in ("both", "both/1.h5"):
        with pytest.raises(RlstatsError, match="--returns-to-go GAMMA"):
            rlstats.apply(tmp_path / name, None, tmp_path / "out", **HALVED)


def test_an_inverse_restores_just_what_is_asked_for_and_recorded(tmp_path):
    source, copy, back = write_hdf5(tmp_path / "in.h5", STEPS), tmp_path / "out.h5", tmp_path / "back.h5"
    stats = rlstats.fit(source)
    rlstats.apply(source, stats, copy, exclude="next_observations")
    for given, options, named in [
        (None, {"exclude": "observations"}, "no field is left to restore.*observations"),
        (None, {"keys": "actions"}, "actions is not normalized"),
        (None, {"preset": "minmax"}, "Leave out the preset"),
        (rlstats.fit(source, keys="actions"), {}, "observations was normalized with other statistics"),
        (rlstats.fit(source, keys="actions"), {"preset": "zscore"}, "other statistics"),
    ]:
        with pytest.raises(RlstatsError, match=named):
            rlstats.apply(copy, given, back, inverse=True, **options)
    assert list(rlstats.apply(copy, stats, back, inverse=True, preset="zscore").fields) == ["observations"]
    np.testing.assert_allclose(read_all(back)["observations"], ROWS[:-1], 1e-6)
    (tmp_path / "both").mkdir()
    rlstats.apply(source, stats, tmp_path / "both/a.h5")
    rlstats.apply(source, stats, tmp_path / "both/b.h5", preset="minmax")
    with pytest.raises(RlstatsError, match=r"a\.h5: .* as in the other files"):
        rlstats.apply(tmp_path / "both", None, tmp_path / "folder", inverse=True)
    with h5py.File(copy, "a") as file:
        del file["observations"], file["next_observations"]
        file["observations"] = noise(6, 1)
    with pytest.raises(RlstatsError, match=r"observations: the record .* is damaged"):
        rlstats.apply(copy, None, back, inverse=True, force=True)


@pytest.mark.parametrize(
    ("options", "warned"),
    [
        ({}, ["obs_extra: copied unchanged"]),
        ({"keys": "observations"}, []),
        ({"exclude": "next_observations"}, ["observations and next_observations"]),
    ],
)
def test_an_observation_that_stays_unchanged_unasked_is_told_of(tmp_path, caplog, options, warned):
    stats = rlstats.fit(write_hdf5(tmp_path / "fit.h5", STEPS))
    source = write_hdf5(tmp_path / "in.h5", STEPS | {"obs_extra": noise(6)})
    rlstats.apply(source, stats, tmp_path / "out.h5", roles={"obs_extra": "observation"}, **options)
    assert re.findall(r"\w+: copied unchanged|\w+ and next_\w+", caplog.text) == warned


@pytest.mark.parametrize("kernel_from", [0, 1 << 40])
def test_a_value_on_a_bound_is_not_clipped_but_may_have_been(tmp_path, monkeypatch, kernel_from):
    monkeypatch.setattr(TUNING, "kernel_from_bytes", kernel_from)
    source = write_hdf5(tmp_path / "in.h5", {"x": np.float32([-6, -4, 0, 4, 6, 8])})
    result = rlstats.apply(source, None, tmp_path / "out.h5", **HALVED | {"keys": "x", "clip": 2})
    assert read_all(tmp_path / "out.h5")["x"].tolist() == [-2, -2, 0, 2, 2, 2]
    back = rlstats.apply(tmp_path / "out.h5", None, tmp_path / "back.h5", inverse=True)
    assert (result.fields["x"].clipped, back.fields["x"].clipped) == (3, 5)


def test_an_inverse_cannot_let_nan_into_integers(tmp_path):
    normalize(write_hdf5(tmp_path / "in.h5", {"x": np.int8([1, 3])}), tmp_path / "out.h5", "x")
    with h5py.File(tmp_path / "out.h5", "a") as file:
        file["x"][1] = np.nan
    with pytest.raises(RlstatsError, match="row 1: the value is NaN"):
        rlstats.apply(tmp_path / "out.h5", None, tmp_path / "back.h5", inverse=True)


def minari_metadata(folder):
    return json.loads((folder / "data/metadata.json").read_text())


def test_minari_s_nested_and_discrete_spaces_follow_their_values(tmp_path):
    members = {
        "observations/arm/_index_0": noise(4, 1),
        "observations/arm/_index_1": noise(4, 1),
        "actions": np.array([2, 3, 5]),
        "rewards": noise(3),
    }
    (source := tmp_path / "in").joinpath("data").mkdir(parents=True)
    write_hdf5(source / "data/main_data.hdf5", {f"episode_0/{name}": own for name, own in members.items()})
    box = {"type": "Box", "dtype": "float32", "shape": [1], "low": [0.0], "high": [99.0]}

    def nested(second):
        return {"type": "Dict", "subspaces": {"arm": {"type": "Tuple", "subspaces": [box, second]}}}

    old = {"observation_space": nested(box), "action_space": {"type": "Discrete", "start": 2, "n": 4}}
    old = {name: json.dumps(space) for name, space in old.items()}
    (source / "data/metadata.json").write_text(json.dumps(old))
    formula = {"keys": ["observations/arm/_index_1", "actions"], "preset": "affine", "multiply": -2}
    rlstats.apply(source, None, tmp_path / "out", **formula)
    new = {name: json.loads(text) for name, text in minari_metadata(tmp_path / "out").items()}
    assert new["observation_space"] == nested(box | {"low": [-198], "high": [0]})
    assert new["action_space"] == box | {"shape": [], "low": -10, "high": -4}
    rlstats.apply(tmp_path / "out", None, tmp_path / "back", inverse=True)
    assert minari_metadata(tmp_path / "back") == old
    rlstats.apply(tmp_path / "out", None, tmp_path / "wide", inverse=True, dtype="float64")
    due = {"type": "Box", "dtype": "float64", "shape": [], "low": 2, "high": 5}
    assert json.loads(minari_metadata(tmp_path / "wide")["action_space"]) == due
    edit_json(source / "data/metadata.json", observation_space=json.dumps(box))
    with pytest.raises(RlstatsError, match=r"does not fit arm/_index_1.*metadata\.json"):
        rlstats.apply(source, None, tmp_path / "never", **formula)


@pytest.mark.parametrize(
    ("formula", "score"),
    [
        ({"preset": "affine", "multiply": 2}, 16),
        ({"preset": "affine", "multiply": -2}, None),
        ({"preset": "affine", "multiply": 2, "clip": 1}, None),
        ({"preset": "zscore"}, None),
    ],
)
def test_minari_s_scores_survive_only_a_scaling_and_a_missing_space_is_declared(tmp_path, formula, score):
    source = write_minari(tmp_path / "in", make_episodes((3,)))
    edit_json(
        source / "data/metadata.json", ref_max_score=8, ref_min_score=None, env_spec="{}", dataset_id="in"
    )
    normalize(source, tmp_path / "arm-v2", ["rewards", "actions"], **formula)
    found = minari_metadata(tmp_path / "arm-v2")
    assert (found.get("ref_max_score"), found["ref_min_score"], found["dataset_id"]) == (
        score,
        None,
        "arm-v2",
    )
    assert json.loads(found["action_space"])["high"] == [formula.get("clip", np.inf)] * 2
    assert "observation_space" not in found


def test_minari_s_metadata_is_named_if_a_copy_of_the_bare_file_leaves_it_behind(tmp_path):
    source = write_minari(tmp_path / "in", make_episodes((3,))) / "data/main_data.hdf5"
    (note,) = rlstats.apply(source, None, tmp_path / "out.h5", **HALVED).notes
    assert "metadata.json is not copied" in note and not (tmp_path / "metadata.json").exists()
    assert not rlstats.apply(source, None, tmp_path / "new/main_data.hdf5", **HALVED).notes
    assert (tmp_path / "new/metadata.json").exists()


def test_two_files_that_a_conversion_would_name_alike_are_refused(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("a.h5", "a.hdf5"):
        write_hdf5(tmp_path / "in" / name, STEPS)
    with pytest.raises(RlstatsError, match=r"both become out/a\.zarr"):
        rlstats.apply(tmp_path / "in", None, tmp_path / "out", format="zarr", **HALVED)


def test_an_empty_file_is_no_loss(tmp_path):
    (source := tmp_path / "in").mkdir()
    write_hdf5(source / "a.h5", STEPS)
    texts = {"empty": "", "long.txt": "x" * 1025, "short.txt": "x"}
    for name, text in texts.items():
        (source / name).write_text(text)
    with pytest.raises(RlstatsError, match="--allow-loss") as refusal:
        rlstats.apply(source, None, tmp_path / "out.zarr", **HALVED)
    assert re.findall("|".join(texts), str(refusal.value).rpartition("/in:")[2]) == ["long.txt", "short.txt"]


@pytest.mark.parametrize(
    ("name", "content", "is_replaced"),
    [
        ("README", b"older", True),
        ("notes.txt", b"mine", False),
        ("broken.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), False),
        ("other.h5", None, True),
    ],
)
def test_force_replaces_a_folder_of_earlier_copies_and_files_that_come_again(
    tmp_path, name, content, is_replaced
):
    (source := tmp_path / "in").mkdir()
    write_hdf5(source / "a.h5", STEPS)
    (source / "README").write_text("newer")
    rlstats.apply(source, None, out := tmp_path / "out", **HALVED)
    (out / name).write_bytes(content or (out / "a.h5").read_bytes())
    if is_replaced:
        rlstats.apply(source, None, out, force=True, **HALVED)
        assert sorted(path.name for path in out.iterdir()) == ["README", "a.h5"]
        (out / "a.h5").unlink()
    with pytest.raises(RlstatsError, match="--force does not delete"):
        rlstats.apply(source, None, out, force=True, **HALVED)


@pytest.mark.parametrize("count", [10, 11])
def test_ten_notes_are_shown_and_the_others_counted(tmp_path, caplog, count):
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", STEPS), "a") as file:
        for number in range(count):
            file[f"twins/{number}"] = h5py.SoftLink("/rewards")
    assert len(rlstats.apply(source, None, tmp_path / "out.h5", **HALVED).notes) == count
    assert caplog.text.count("was a link") == 10
    assert re.findall(r"(\d+) more such", caplog.text) == ["1"] * (count - 10)


def test_a_rebuilt_file_takes_in_records_and_enums_from_elsewhere_and_keeps_odd_attributes(tmp_path):
    records, phase = np.array([(1, 2.5)], "i4,f4"), h5py.enum_dtype({"reach": 0, "grasp": 1}, "u1")
    far = write_hdf5(tmp_path / "far.h5", {"phase": np.array([1, 0], phase)})
    records.tofile(tmp_path / "raw")
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", {"obs": noise(3)}), "a") as file:
        file.create_dataset("records", (1,), records.dtype, external=[(str(tmp_path / "raw"), 0, 8)])
        layout = h5py.VirtualLayout((2,), phase)
        layout[:] = h5py.VirtualSource(str(far), "phase", (2,))
        file.create_virtual_dataset("phase", layout)
        file["no_references"] = h5py.Empty(h5py.ref_dtype)
        file.attrs["unnamed"] = (unnamed := file.create_group(None)).ref
        file.create_dataset("pointers", data=[unnamed.ref], dtype=h5py.ref_dtype)
        h5py.h5a.create(file.id, b"time", h5py.h5t.UNIX_D32LE, h5py.h5s.create(h5py.h5s.SCALAR))
    with pytest.raises(RlstatsError, match=r"(?s)--allow-loss.*attribute unnamed.*reference in pointers"):
        normalize(source, tmp_path / "out.h5", "obs")
    normalize(source, tmp_path / "out.h5", "obs", allow_loss=True)
    far.unlink(), (tmp_path / "raw").unlink()
    with h5py.File(tmp_path / "out.h5") as file:
        assert (file["records"][:].tolist(), file["phase"][:].tolist()) == ([(1, 2.5)], [1, 0])
        assert h5py.check_enum_dtype(file["phase"].dtype) == {"reach": 0, "grasp": 1}
        assert sorted(file.attrs) == ["rlstats", "time"] and file["no_references"].shape is None


@pytest.mark.parametrize("storage", [{}, {"chunks": (7, 2)}, {"chunks": (7, 2), "compression": "gzip"}])
@pytest.mark.parametrize("dtype", [None, "float64"], ids=["cloned", "rebuilt"])
def test_a_file_that_is_written_in_steps_equals_one_that_is_written_in_one_go(
    tmp_path, monkeypatch, storage, dtype
):
    monkeypatch.setattr(TUNING, "least_write_bytes", 200)
    monkeypatch.setattr(writer, "_LEAST_SKIP_BYTES", 100)
    arrays = {"a": noise(40, 3), "b": noise(40, 3, seed=1), "c": noise(8, 3), "d": noise(40, 3, seed=2)}
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", arrays, **storage), "a") as file:
        file["ballast"] = arrays["ballast"] = np.arange(20_000)
    stats, _ = normalize(source, tmp_path / "out.h5", ["a", "c", "d"], dtype=dtype)
    due = arrays | {name: zscored(arrays[name], stats[name], dtype) for name in "acd"}
    assert_same(read_all(tmp_path / "out.h5"), due)


def test_a_zarr_becomes_hdf5_with_its_empty_groups_and_arrays_and_without_its_dates(tmp_path):
    arrays = {"obs": noise(3), "none": np.zeros((0, 2)), "one": np.int8(4), "dates": np.zeros(2, "M8[s]")}
    zarr.open_group(source := write_zarr(tmp_path / "in", arrays)).create_group("a/b/c/d/e")
    stats, result = normalize(source, tmp_path / "out.h5", "obs", allow_loss=True, compression="lzf")
    assert [note.rpartition("/in: ")[2].split()[0] for note in result.notes] == ["dates"]
    del arrays["dates"]
    assert_same(read_all(tmp_path / "out.h5"), arrays | {"obs": zscored(arrays["obs"], stats["obs"])})
    with h5py.File(tmp_path / "out.h5") as file:
        assert "a/b/c/d/e" in file and file["obs"].compression == "lzf"


def test_each_consolidated_group_lists_just_its_own_members(tmp_path):
    source = write_zarr(tmp_path / "in", {"obs/x": np.arange(4), "y": noise(2)})
    for path in ("obs", ""):
        zarr.consolidate_metadata(source / path)
    normalize(source, tmp_path / "out", "obs/x")
    inner, outer = (json.loads((tmp_path / f"out/{path}.zmetadata").read_text()) for path in ("obs/", ""))
    assert {key for key in inner["metadata"] if "zattrs" not in key} == {".zgroup", "x/.zarray"}
    due = {".zgroup", "obs/.zgroup", "obs/x/.zarray", "y/.zarray"}
    assert {key for key in outer["metadata"] if "zattrs" not in key} == due
    assert inner["metadata"]["x/.zarray"]["dtype"] == "<f4" and inner["zarr_consolidated_format"] == 1


def test_single_numbers_of_step_files_are_only_copied(tmp_path):
    steps = {f"step_{n}/{name}": values[n] for n in range(6) for name, values in STEPS.items()}
    source = write_hdf5(tmp_path / "in.h5", steps)
    with pytest.raises(RlstatsError, match="rewards is stored as single numbers"):
        rlstats.apply(source, None, tmp_path / "out.h5", layout="step-files", **HALVED)


def test_a_folder_keeps_its_zipped_and_unzipped_stores_and_names_its_broken_links(tmp_path):
    (source := tmp_path / "in").mkdir()
    shutil.make_archive(str(source / "b.zarr"), "zip", write_zarr(source / "a.zarr", {"rewards": noise(3)}))
    (source / "gone").symlink_to("nowhere")
    (note,) = rlstats.apply(source, None, tmp_path / "out", **HALVED).notes
    assert "gone is not copied" in note
    found = {path.name: path.is_dir() for path in (tmp_path / "out").iterdir()}
    assert found == {"a.zarr": True, "b.zarr.zip": False}


def test_a_spool_that_was_cut_short_is_not_published(tmp_path, monkeypatch):
    source, take_in = write_hdf5(tmp_path / "in.h5", STEPS, compression=1), writer.Hdf5Writer._take_in_spools

    def after_a_loss(self, *arguments):
        (spool := self.scratch / "0").write_bytes(spool.read_bytes()[:-1])
        take_in(self, *arguments)

    monkeypatch.setattr(writer.Hdf5Writer, "_take_in_spools", after_a_loss)
    with pytest.raises(RlstatsError, match=r"damaged\. Run again without --resume"):
        rlstats.apply(source, None, tmp_path / "out.h5", **HALVED)


def test_a_virtual_array_whose_file_is_gone_is_not_copied_as_zeros(tmp_path):
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", STEPS), "a") as file:
        layout = h5py.VirtualLayout((2,), "f4")
        layout[:] = h5py.VirtualSource(str(tmp_path / "gone.h5"), "x", (2,))
        file.create_virtual_dataset("metadata/far", layout)
    with pytest.raises(RlstatsError, match=r"metadata/far.*gone\.h5"):
        rlstats.apply(source, None, tmp_path / "out.h5", **HALVED)


@pytest.mark.parametrize("name", ["alias", "twin"])
@pytest.mark.parametrize("target", ["/rewards", "/more"])
def test_only_the_soft_link_is_said_to_have_been_one_wherever_it_sorts(tmp_path, name, target):
    with h5py.File(source := write_hdf5(tmp_path / "in.h5", STEPS), "a") as file:
        file["more/x"], file[name] = np.ones(6), h5py.SoftLink(target)
    options = HALVED | {"keys": target.strip("/")}
    (note,) = rlstats.apply(source, None, tmp_path / "out.h5", **options).notes
    assert f": {name} was a link" in note
