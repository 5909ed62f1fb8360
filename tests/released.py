"""Objects that the first release pickled. Their paths were stored as names within `golden/`."""

import pickle

from support import ROOT

GOLDEN = ROOT / "tests" / "golden"


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name):
        return GOLDEN / name


def unpickled(name):
    with (GOLDEN / "pickles" / f"{name}.pickle").open("rb") as file:
        return _Unpickler(file).load()
