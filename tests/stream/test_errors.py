"""What errors carry besides their message."""

import pickle

import pytest

from tokenstream import FileError

from .support import texts


def test_a_missing_source_is_carried_as_written_even_between_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileError) as raised:
        texts("./data/absent.csv")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.path, copy.option) == ("./data/absent.csv", None)
    assert str(copy) == "./data/absent.csv: no such file or folder"
    assert isinstance(copy, FileNotFoundError)
