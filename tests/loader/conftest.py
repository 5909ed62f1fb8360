import pytest


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch, cache_home):
    monkeypatch.chdir(tmp_path)
