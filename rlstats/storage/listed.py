"""What the stores share that know the paths of all their arrays once they are open."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Collection
from typing import Any

from numpy.typing import NDArray

from rlstats.files.location import Location
from rlstats.files.scratch import Scratch
from rlstats.storage.base import Array, Spec, Store


class ListedStore(Store):
    """Its groups follow from the paths, and it has no attributes."""

    def __init__(self, location: Location, paths: Collection[str]) -> None:
        super().__init__(location)
        self._paths = paths
        self._groups: dict[str, set[str]] = {}
        for path in paths:
            while path:
                path, _, last = path.rpartition("/")
                self._groups.setdefault(path, set()).add(last)

    @abstractmethod
    def _describe(self, path: str) -> Spec: ...

    def _below(self, path: str) -> list[str]:
        """Return the paths of the array at `path` and of all arrays below it."""
        inner = [one for name in self.members(path) for one in self._below(f"{path}/{name}".lstrip("/"))]
        return [path, *inner] if path in self._paths else inner

    def members(self, group: str = "") -> list[str]:
        return sorted(self._groups.get(group, ()))

    def arrays(self, path: str = "") -> list[Array]:
        return [Array(one, self._describe(one)) for one in self._below(path)]

    def attributes(self, path: str = "") -> dict[str, Any]:
        return {}

    def read_whole(self, array: Array) -> NDArray[Any]:
        if self._readable(array).shape:
            return super().read_whole(array)
        return self.read_box(array, (), Scratch()).copy()
