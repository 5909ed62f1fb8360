"""Batches as a plain loop over episodes makes them, and ways to compare."""

import numpy as np


def window(rows, at, offsets, pad):
    real = np.array([0 <= at + offset < len(rows) for offset in offsets])
    values = np.array([rows[min(max(at + offset, 0), len(rows) - 1)] for offset in offsets])
    if pad == "zero":
        values[~real] = 0
    return values, real


def examples(episodes, terminated, has_final, n_step=None, gamma=0.99, steps=None, pad="edge"):
    """A dict for each step that can be drawn. Each episode has T+1 `observations`, whether stored or not."""
    row, steps = -1, steps or {}
    for episode, ended in zip(episodes, terminated, strict=True):
        length = len(episode["actions"])
        reach = length if has_final or ended or not n_step else length - 1
        for t in range(length):
            row += 1
            example = {"rows": row}

            def put(name, like, rows, at, example=example):
                if like in steps:
                    example[name], example[f"{name}_mask"] = window(rows, at, steps[like], pad)
                else:
                    example[name] = rows[min(at, len(rows) - 1)]

            for name in episode:
                put(name, name, episode[name][:length], t)
            if t >= reach or (pad == "drop" and not all(example[f"{name}_mask"].all() for name in steps)):
                continue
            if n_step:
                m = min(n_step, reach - t)
                put("next_observations", "observations", episode["observations"][: length + has_final], t + m)
                example["terminals"] = ended and t + m == length
                example["discounts"] = np.float32(0 if example["terminals"] else gamma**m)
                example["rewards"] = np.float32(
                    sum(gamma**i * float(episode["rewards"][t + i]) for i in range(m))
                )
            yield example


def stacked(dicts, join=np.array):
    dicts = list(dicts)
    return {name: join([one[name] for one in dicts]) for name in dicts[0]}


def epoch(loader):
    """All of its batches as one, by row."""
    whole = stacked(loader, np.concatenate)
    return {name: values[np.argsort(whole["rows"])] for name, values in whole.items()}


def rows_of(batches):
    return [np.asarray(batch["rows"]).tolist() for batch in batches]
