"""LeRobot's own writer, loader and tools, for a test in another environment to call.

It reads pickled calls from its input and answers on its output, so that LeRobot is imported only once.
"""

import importlib
import os
import pickle
import platform
import sys
import traceback
from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

NAME, OLD = "local/robot", version("lerobot") < "0.4"
# LeRobot's default is named, so that it cannot fall back unseen. No build of it for Arm suits this torch.
DECODER = "pyav" if platform.machine() == "aarch64" else "torchcodec"


def record(root, features, episodes, fps, encoder=None):
    options = {}
    if encoder:
        from lerobot.configs import RGBEncoderConfig

        options["rgb_encoder"] = RGBEncoderConfig(**encoder)
    dataset = LeRobotDataset.create(NAME, fps, features, root, robot_type="arm", **options)
    for episode in episodes:
        for step, task in enumerate(episode["task"]):
            frame = {name: episode[name][step] for name in features}
            if OLD:
                dataset.add_frame(frame, str(task))
            else:
                dataset.add_frame(frame | {"task": str(task)})
        dataset.save_episode(**({} if OLD else {"parallel_encoding": False}))
    if not OLD:
        dataset.finalize()


def load(root, chunk):
    """Return every item, stacked, with `chunk` actions in each, and what the loader knows of the dataset."""
    fps = LeRobotDataset(NAME, root).fps
    offsets = {"action": [step / fps for step in range(chunk)]}
    dataset = LeRobotDataset(NAME, root, delta_timestamps=offsets, video_backend=DECODER)
    items = [dataset[index] for index in range(len(dataset))]
    columns = {name: np.stack([np.asarray(item[name]) for item in items]) for name in items[0]}
    for name in dataset.meta.camera_keys:
        columns[name] = np.rint(columns[name].transpose(0, 2, 3, 1) * 255).astype(np.uint8)
    meta = dataset.meta
    return {
        "columns": columns,
        "fps": fps,
        "features": meta.features,
        "robot_type": meta.robot_type,
        "stats": meta.stats,
        "totals": (meta.total_episodes, meta.total_frames, meta.total_tasks),
    }


def command(script, *arguments):
    """Run one of LeRobot's commands, such as `lerobot_edit_dataset`."""
    sys.argv = [script, *map(str, arguments)]
    importlib.import_module(f"lerobot.scripts.{script}").main()


def upgrade(root):
    from lerobot.scripts.convert_dataset_v21_to_v30 import convert_dataset

    convert_dataset(NAME, root=root, push_to_hub=False)


def trained(folder):
    """Return the tensors of the last checkpoint: the policy's weights, and its normalizer's statistics."""
    from safetensors.numpy import load_file

    files = Path(folder, "checkpoints/last/pretrained_model").glob("*.safetensors")
    return {name: values for path in files for name, values in load_file(path).items()}


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # Whatever LeRobot prints stays out of the answers.
    torch.set_num_threads(1)
    while sys.stdin.buffer.peek():
        name, arguments = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump((globals()[name](*arguments), None), answers)
        except (Exception, SystemExit):
            pickle.dump((None, traceback.format_exc()), answers)
        answers.flush()


if __name__ == "__main__":
    serve()
