import os

import pytest

from index.support import fsync


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch, cache_home):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", fsync)
