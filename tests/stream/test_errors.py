"""What errors carry besides their message."""

import pickle

import pytest

from tokenstream import Error, FileError

from .support import command, save, texts


def test_a_missing_source_is_carried_as_written_even_between_processes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(FileError) as raised:
        texts("./data/absent.csv")
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.path, copy.option) == ("./data/absent.csv", None)
    assert str(copy) == "./data/absent.csv: no such file or folder"
    assert isinstance(copy, FileNotFoundError)


@pytest.mark.parametrize(
    ("name", "content", "option"),
    [
        ("a.csv", b"id,text\n1,a cat\n", "column"),
        ("a.jsonl", b'{"text": "a cat"}\n', "column"),
        ("a.list", b"a cat\n", "format"),
        ("a.csv", b"id,caption\n1,caf\xe9 noir\n", "encoding"),
        ("a.csv", b'id,caption\n1,"a \\"red\\" kite"\n', "escape"),
    ],
)
def test_the_option_that_would_mend_a_file_is_carried_and_is_a_flag(
    tmp_path, name, content, option
):
    path = save(tmp_path / name, content)
    with pytest.raises(Error) as raised:
        texts(path)
    assert pickle.loads(pickle.dumps(raised.value)).option == option
    assert f"--{option}" in command("index", path).err
