"""LeRobot and Minari datasets, written with pyarrow in the shape that their owners write."""

import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from builders import last_step

BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")


def fixed_lists(values):
    return pa.FixedSizeListArray.from_arrays(values.ravel(), int(np.prod(values.shape[1:])))


def lerobot_columns(episodes):
    """For each episode, its numeric columns as NumPy arrays."""
    columns, first = [], 0
    for number, episode in enumerate(episodes):
        steps = np.arange(len(episode["actions"]))
        columns.append(
            {
                "observation.state": episode["observations"][:-1],
                "observation.pose": np.stack([episode["observations"][1:]] * 2, axis=1).astype(np.float64),
                "action": episode["actions"],
                "next.reward": episode["rewards"],
                "next.done": last_step(episode),
                "timestamp": (steps / 30).astype(np.float32),
                "frame_index": steps,
                "episode_index": np.full(len(steps), number),
                "index": first + steps,
                "task_index": np.full(len(steps), number % 2),
            }
        )
        first += len(steps)
    return columns


def lerobot_table(columns, pictures):
    arrays = {}
    for name, values in columns.items():
        if values.ndim == 3:  # An Array2D, whose lists have no fixed length.
            arrays[name] = pa.array(values.tolist())
        else:
            arrays[name] = fixed_lists(values) if values.ndim == 2 else pa.array(values)
    if pictures:
        frames = [{"bytes": b"\x89PNG" + b"%d" % n * 9, "path": f"{n}.png"} for n in columns["index"]]
        arrays |= {"observation.images.wrist": pa.array(frames), "note": pa.array(["é"] * len(frames))}
    return pa.table(arrays)


def write_lerobot(root, episodes, version, *, per_file=5, row_group=None, pictures=True):
    """Without `row_group`, each episode is one."""
    columns = lerobot_columns(episodes)
    features = {
        name: {"dtype": values.dtype.name, "shape": values.shape[1:] or [1], "names": None}
        for name, values in columns[0].items()
    }
    features["observation.images.top"] = {"dtype": "video", "shape": [48, 64, 3]}
    if pictures:
        features["observation.images.wrist"] = {"dtype": "image", "shape": [48, 64, 3]}
        features["note"] = {"dtype": "string", "shape": [1]}
    listed = [
        {"episode_index": n, "tasks": ["pick"], "length": len(c["index"])} for n, c in enumerate(columns)
    ]
    tables = [lerobot_table(one, pictures) for one in columns]
    if version == "v3.0":
        template = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        for number, entry in enumerate(listed):
            chunk, file = divmod(number // per_file, 2)
            entry |= {"data/chunk_index": chunk, "data/file_index": file}
            first = int(columns[number]["index"][0]) if entry["length"] else 0
            entry |= {"dataset_from_index": first, "dataset_to_index": first + entry["length"]}
        files = {}
        for entry, table in zip(listed, tables, strict=True):
            path = template.format(chunk_index=entry["data/chunk_index"], file_index=entry["data/file_index"])
            files.setdefault(path, []).append(table)
        files["meta/episodes/chunk-000/file-000.parquet"] = [pa.Table.from_pylist(listed)]
    else:
        template = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        files = {template.format(episode_chunk=n // 10, episode_index=n): [t] for n, t in enumerate(tables)}
        write(root / "meta/episodes.jsonl", "".join(json.dumps(entry) + "\n" for entry in listed))
    for path, parts in files.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        with pq.ParquetWriter(root / path, parts[0].schema) as writer:
            for part in [pa.concat_tables(parts)] if row_group else parts:
                writer.write_table(part, row_group)
    totals = {"total_episodes": len(listed), "total_frames": sum(entry["length"] for entry in listed)}
    info = {"codebase_version": version, "fps": 30, "chunks_size": 10, "data_path": template}
    write(root / "meta/info.json", json.dumps(info | totals | {"features": features}))
    write(root / "videos/chunk-000/top.mp4", "version https://git-lfs.github.com/spec/v1\n")
    return root


def write_minari_tables(root, episodes, data_format):
    for number, episode in enumerate(episodes):
        flags = {"terminations": last_step(episode), "truncations": np.zeros_like(last_step(episode))}
        columns = {"observations": fixed_lists(episode["observations"])}
        columns["actions"] = fixed_lists(np.pad(episode["actions"], ((0, 1), (0, 0))))
        columns |= {
            name: np.pad(values, (0, 1)) for name, values in ({"rewards": episode["rewards"]} | flags).items()
        }
        metadata = {"id": number, "total_steps": len(episode["actions"])}
        write(root / f"data/{number}/metadata.json", json.dumps(metadata))
        write_table(root / f"data/{number}/part-0.{data_format}", pa.table(columns))
    spaces = {f"{name}_space": box(episodes[0][f"{name}s"].shape[1:]) for name in ("observation", "action")}
    totals = {"total_episodes": len(episodes), "total_steps": sum(len(e["actions"]) for e in episodes)}
    write(root / "data/metadata.json", json.dumps({"data_format": data_format} | spaces | totals))
    return root


def box(shape):
    bounds = {"low": np.full(shape, -np.inf).tolist(), "high": np.full(shape, np.inf).tolist()}
    return json.dumps({"type": "Box", "dtype": "float32", "shape": shape} | bounds)


def write_table(path, table):
    if path.suffix == ".parquet":
        pq.write_table(table, path)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, max_chunksize=max(4, len(table) // 3))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_column(path, name, change, kind=None):
    """`change` takes the column as a list. Returning None drops the column."""
    table = pq.read_table(path)
    at, values = table.schema.get_field_index(name), change(table[name].to_pylist())
    if values is None:
        pq.write_table(table.remove_column(at), path)
    else:
        pq.write_table(table.set_column(at, name, pa.array(values, kind)), path)


def write_parquet(path, columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table({name: list(values) for name, values in columns.items()}), path)
    return path


def write_shards(folder, columns, name, cuts=(0, 2, 2, 20, None)):
    """One table, cut in the middle of episodes. One shard is empty."""
    whole = pa.table({key: list(values) for key, values in columns.items()})
    folder.mkdir(exist_ok=True)
    for number, (start, stop) in enumerate(itertools.pairwise(cuts)):
        pq.write_table(whole[start:stop], folder / name.format(number))
    return folder
