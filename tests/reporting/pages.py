"""Take a report apart without a browser, and make datasets with awkward names."""

import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
from PIL import Image

import rlstats
from builders import write_hdf5

MARKUP = """<img src=x onerror="document.title='run'"><!--"""
AWKWARD_FOLDER = """-it's a "run" $(touch run); `touch run` & #1"""


class Page(HTMLParser):
    """`data` is what the scripts get, and `details` the curves and films by row of the table."""

    def __init__(self, path):
        super().__init__()
        self.html, self.tags, self._scripts, self.text = path.read_text(), [], {}, ""
        self.feed(self.html)
        self.data = json.loads(self._scripts.pop("page"))
        self.details = {
            int(k[7:]): json.loads(v) for k, v in self._scripts.items() if k.startswith("detail-")
        }

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        tag, attributes = self.tags[-1] if self.tags else ("", {})
        if tag == "script":
            self._scripts.setdefault(attributes.get("id", ""), data)
        elif tag != "style":
            self.text += data

    def curves(self, row, name):
        return self.details[row]["curves"][[signal["name"] for signal in self.data["signals"]].index(name)]

    def histograms(self, title):
        return next(group["columns"] for group in self.data["distributions"] if group["title"] == title)


def report_on(dataset, folder, **options):
    rlstats.report(dataset, folder / "report.html", force=True, **options)
    return Page(folder / "report.html")


def unpack(curve):
    low, high, text = curve
    levels = np.frombuffer(base64.b64decode(text), "<u2")
    return np.where(levels == 65535, np.nan, low + levels / 65534 * (high - low))


def frames_of(film):
    strip = np.asarray(Image.open(io.BytesIO(base64.b64decode(film["strip"]))))
    return strip.reshape(film["frames"], -1, *strip.shape[1:])


def demonstrations(count=12, width=3):
    """Smooth episodes of different lengths, with T+1 observations."""
    random, episodes = np.random.default_rng(0), []
    for number in range(count):
        steps = 60 + 7 * number % 23
        phases = np.linspace(0, 3, steps + 1)[:, None] + np.arange(width) + random.normal(0, 0.1, width)
        states = np.sin(phases).astype("f4")
        episodes.append(
            {"observations": states, "actions": states[1:, :2].copy(), "rewards": states[1:, 0] ** 2}
        )
    return episodes


def write_awkward(parent):
    """Return a folder, and its description, in which every name is markup or shell."""
    folder = parent / AWKWARD_FOLDER
    folder.mkdir()
    for number, episode in enumerate(demonstrations(6)):
        episode["actions"][7, 0] = np.nan if number == 2 else episode["actions"][7, 0]
        arrays = {f"observations/{MARKUP}": episode["observations"][:-1], "action": episode["actions"]}
        write_hdf5(folder / f"{MARKUP}, #\n{number}.hdf5", arrays)
    description = {"format": "rlstats-description", "version": 1}
    description["fields"] = {
        "action": {"columns": ["</script><script>document.title='run'</script>", MARKUP]}
    }
    (parent / f"{AWKWARD_FOLDER}.rlstats.json").write_text(json.dumps(description))
    return folder
