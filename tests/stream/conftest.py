import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty cache folder for each test, outside its `tmp_path`."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TOKENSTREAM_CACHE", str(folder))
    return folder
