"""Decide once for files that are alike in everything that the decision looks at.

A file is described through a `_Witness`, which notes each question that is put to the store, with its answer.
A later file gets the same description if its arrays have the same names, shapes and types, and it answers
each of those questions in the same way. So no evidence is passed over, whatever the rules are.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, cast

from numpy.typing import NDArray

from rlstats.datasets.dataset import Part
from rlstats.datasets.description import Guess
from rlstats.errors import RlstatsError
from rlstats.storage.base import Array, Run, Store

if TYPE_CHECKING:
    from rlstats.describe.parts import ListedPart

T = TypeVar("T")
_Probe = Callable[[Store, Mapping[str, Array]], object]
"""Puts a question to a store, given its arrays by path."""


class Decision(NamedTuple):
    """How a store is read."""

    guess: Guess
    strays: tuple[str, ...]
    parts: Sequence[ListedPart]
    postponed: list[Part]


Models = dict[Hashable, list[tuple[list[tuple[_Probe, object]], Decision]]]
"""By names, shapes and types: the questions and answers of earlier files, each with its decision."""

# These tell nothing beyond the key of a model. Of its location, a decision may use only what `context` has.
_IN_THE_KEY = ("arrays", "format", "is_remote", "location")
# Files of one shape differ in a few ways, such as the flag that ends them. Long reads are never alike.
_MOST_MODELS, _MOST_KEYS, _MOST_BYTES = 3, 1 << 13, 64 << 10


class _Witness:
    """Stands in for a store. Any use that it cannot note makes the decision one for this file alone."""

    def __init__(self, store: Store) -> None:
        self.store, self.is_complete = store, True
        self.answers: dict[Hashable, tuple[_Probe, object]] = {}

    def __getattr__(self, name: str) -> Any:
        self.is_complete &= name in _IN_THE_KEY
        return getattr(self.store, name)

    def members(self, group: str = "") -> list[str]:
        names = self.store.members(group)
        self.answers[group] = (lambda store, arrays: [] if group in arrays else store.members(group)), names
        return names

    def read(self, array: Array, start: int, stop: int) -> NDArray[Any]:
        return self.noted((array, start, stop), _digest)

    def noted(self, run: Run, summary: Callable[[NDArray[Any]], object]) -> NDArray[Any]:
        (path, spec, _), start, stop = run
        was_complete, self.is_complete = self.is_complete, False  # It stays so if the read fails.
        values = self.store.read(*run)
        if was_complete and spec.numeric and values.nbytes <= _MOST_BYTES:
            self.is_complete = True
            self.answers[path, start, stop, summary] = (
                lambda store, arrays: summary(store.read(arrays[path], start, stop)),
                summary(values),
            )
        return values


def _digest(values: NDArray[Any]) -> bytes:
    return hashlib.sha256(values.tobytes()).digest()


def judged(store: Store, run: Run, test: Callable[[NDArray[Any]], T]) -> T:
    """Return what a test says of some rows. Files are then alike if it says the same, whatever the values."""
    return test(store.noted(run, test) if isinstance(store, _Witness) else store.read(*run))


def decided(models: Models, store: Store, context: Hashable, decide: Callable[[Store], Decision]) -> Decision:
    """Return what `decide` gives for a store, whose answer depends on nothing else but the `context`."""
    # Only a store that is one part becomes a model, so a file of many groups is not listed here.
    arrays = tuple(store.arrays()) if models else ()
    by_path = {array.path: array for array in arrays}
    for answers, model in models.get(_key(context, arrays), ()):
        with contextlib.suppress(RlstatsError):  # `decide` knows what to do about damage.
            if all(probe(store, by_path) == answer for probe, answer in answers):
                part = model.parts[0]  # If the addresses are equal too, sharing it saves memory.
                return (
                    model if part.arrays == arrays else model._replace(parts=[part._replace(arrays=arrays)])
                )
    decision = decide(cast("Store", witness := _Witness(store)))
    parts = decision.parts
    if witness.is_complete and len(parts) == 1 and not parts[0].name and len(models) < _MOST_KEYS:
        arrays = arrays or tuple(store.arrays())
        if parts[0].arrays == arrays:
            own = models.setdefault(_key(context, arrays), [])
            own[_MOST_MODELS - 1 :] = [(list(witness.answers.values()), decision)]
    return decision


def _key(context: Hashable, arrays: Sequence[Array]) -> Hashable:
    return context, *[array[:2] for array in arrays]
