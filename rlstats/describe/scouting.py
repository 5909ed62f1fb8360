"""Before the episodes of a distant store are listed: fetch it whole, or only what describes them."""

from __future__ import annotations

from collections.abc import Sequence

from rlstats.datasets.layout import Layout, Part
from rlstats.describe.roles import is_image
from rlstats.selectors import matches
from rlstats.storage.base import Array, Store

_SAMPLE = 8
# Up to this size an episode costs more in requests than in bytes.
_SMALL_EPISODE_BYTES = 1 << 20
_HEADER_BYTES, _LEAST_SHARE = 2 << 10, 0.85


def fetch_whole_if_wanted(store: Store, layout: Layout, parts: Sequence[Part], keys: Sequence[str]) -> None:
    """Download a file of many small episodes whole, if the fields of `keys` take up nearly all of it."""
    state = store.location.stat()
    if len(parts) <= 2 * _SAMPLE or not state or state.size > len(parts) * _SMALL_EPISODE_BYTES:
        return

    def is_wanted(name: str, array: Array) -> bool:
        if keys:
            return any(matches(name, pattern) for pattern in keys)
        return array.spec.numeric and not is_image(name, array.spec)

    sample = parts[:: len(parts) // _SAMPLE]
    store.scout([path for part in sample for path in part.paths])
    listed = [(part, array) for part in sample for path in part.paths for array in store.arrays(path)]
    wanted = sum(a.spec.nbytes for part, a in listed if is_wanted(layout.field_name(part.name, a.path), a))
    # The arrays' sizes leave out ragged rows, and the file's size is after compression.
    due = max(sum(array.spec.nbytes for _, array in listed), state.size * len(sample) / len(parts))
    if wanted + _HEADER_BYTES * len(listed) >= _LEAST_SHARE * due:
        store.location.open().prefetch_whole()
