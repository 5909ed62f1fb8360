"""Fill a new index folder block by block, in any order and from any thread or rank, in little memory."""

from __future__ import annotations

import zlib
from pathlib import Path
from typing import Any

import numpy as np

from rlstats.aliases import Floats, Ints
from rlstats.index import arrays
from rlstats.index.header import NAME, Header
from rlstats.kernels.trees import FAN
from rlstats.sampling.tree import BARRED, level_starts, padded, parents_of

# A block writes this many levels above its own leaves. What is left for the end is 1/512 of the rows.
_OWN_LEVELS = 3
BLOCK_MULTIPLE = FAN ** (_OWN_LEVELS + 1)


class IndexWriter:
    def __init__(self, folder: Path, episode_ends: Ints) -> None:
        self.folder, self.rows, self._ends = folder, int(episode_ends[-1]), episode_ends
        self.leaves, self._sums, self._minima = arrays.tree_files(folder, self.rows)
        self._episodes = arrays.ArrayFile(folder / arrays.EPISODES, arrays.WHOLE, len(episode_ends))
        self._files = self.leaves, self._sums, self._minima, self._episodes
        self._starts: list[int] = level_starts(self.rows).tolist()
        self._own_levels = min(_OWN_LEVELS, len(self._starts) - 1)

    @property
    def nbytes(self) -> int:
        return sum(file.nbytes for file in self._files)

    def create(self) -> None:
        self.folder.mkdir()
        for file in self._files:
            file.create()
        self._episodes.write(0, self._ends)

    def write_block(self, start: int, leaves: Floats) -> None:
        """Blocks meet at multiples of BLOCK_MULTIPLE."""
        if len(leaves) % FAN:
            leaves = np.append(leaves, [BARRED] * (padded(len(leaves)) - len(leaves)))
        self.leaves.write(start, leaves)
        nodes = leaves, leaves
        for level in range(self._own_levels):
            nodes, start = parents_of(*nodes), start // FAN
            self._write_nodes(self._starts[level] + start, nodes)

    def finish(self, **settings: Any) -> Header:
        """Complete the trees once every block is written, and describe them in index.json."""
        first, last = self._starts[self._own_levels - 1 : self._own_levels + 1]
        nodes = self._sums.read(first, last), self._minima.read(first, last)
        for start in self._starts[self._own_levels : -1]:
            nodes = parents_of(*nodes)
            self._write_nodes(start, nodes)
        header = Header(
            rows=self.rows,
            episodes=len(self._ends),
            episodes_crc32=zlib.crc32(np.ascontiguousarray(self._ends, arrays.WHOLE).data),
            total=float(nodes[0][0]),
            smallest=float(nodes[1][0]),
            **settings,
        )
        (self.folder / NAME).write_bytes(header.to_bytes())
        return header

    def _write_nodes(self, start: int, nodes: tuple[Floats, Floats]) -> None:
        self._sums.write(start, nodes[0])
        self._minima.write(start, nodes[1])
