"""A place with no local path, as an object store is."""

import errno
import io
from dataclasses import dataclass, field

import numpy as np

from rlstats.files.location import Blob, Entry, FileState, Location


def in_memory(path):
    """A copy of a file or a folder, with the files beside it."""
    found = [file for file in path.parent.rglob("*") if file.is_file()]
    return MemoryLocation(
        path.name, {str(file.relative_to(path.parent)): file.read_bytes() for file in found}
    )


@dataclass(frozen=True)
class MemoryLocation(Location):
    key: str
    files: dict = field(compare=False, repr=False)

    def __str__(self):
        return f"memory://{self.key}"

    @property
    def parent(self):
        return MemoryLocation(self.key.rpartition("/")[0], self.files)

    def child(self, name):
        return MemoryLocation(f"{self.key}/{name}".strip("/"), self.files)

    def is_folder(self):
        return any(self.entries())

    def entries(self):
        prefix = f"{self.key}/".lstrip("/")
        below = [key.removeprefix(prefix) for key in self.files if key.startswith(prefix)]
        return iter({Entry(key.partition("/")[0], "/" in key) for key in below})

    def stat(self):
        content = self.files.get(self.key)
        return None if content is None else FileState(len(content), 0, self.key)

    def open(self):
        if self.key not in self.files:
            raise FileNotFoundError(errno.ENOENT, "No such file or directory")
        return MemoryBlob(self.files[self.key])


class MemoryBlob(Blob):
    def __init__(self, content):
        self.content = content

    @property
    def size(self):
        return len(self.content)

    def read_into(self, offset, out):
        if offset + out.nbytes > self.size:
            raise EOFError("the file ends early")
        out.reshape(-1).view(np.uint8)[:] = np.frombuffer(self.content, np.uint8, out.nbytes, offset)

    def as_file(self):
        return io.BytesIO(self.content)
