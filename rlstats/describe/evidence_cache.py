"""Keeps evidence that took a pass over large arrays, so that the next command on the same files is quick."""

from __future__ import annotations

import contextlib
import hashlib
import io
from collections.abc import Callable, Sequence

import numpy as np

import rlstats
from rlstats.aliases import Floats
from rlstats.errors import RlstatsError
from rlstats.files.fingerprints import stamp
from rlstats.files.places import cache_folder
from rlstats.storage.base import Array, Store
from rlstats.storage.guard import GuardedOutput
from rlstats.tuning import TUNING


def remembered(store: Store, arrays: Sequence[Array], question: str, find: Callable[[], Floats]) -> Floats:
    """Return what `find` gives for these arrays. It is kept until one of the store's files changes."""
    if sum(array.spec.nbytes for array in arrays) < TUNING.evidence_cached_from_bytes:
        return find()
    files = [*store.files(), *sorted(store.linked_files, key=str)]
    return remembered_as([(array.path, array.spec.shape) for array in arrays], question, stamp(files), find)


def remembered_as(subject: object, question: str, identity: object, find: Callable[[], Floats]) -> Floats:
    key = ascii((rlstats.__version__, subject, question, identity))
    path = cache_folder("evidence") / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.npy"
    with contextlib.suppress(OSError, ValueError, EOFError):
        return np.asarray(np.load(path))
    found, content = find(), io.BytesIO()
    np.save(content, found)
    with contextlib.suppress(OSError, RlstatsError):  # Without a cache, the next command reads again.
        path.parent.mkdir(parents=True, exist_ok=True)
        GuardedOutput(path, [], True, lambda _: True).write(content.getvalue())
    return found
