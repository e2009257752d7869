"""Locks between commands, and the digests that stored files hold."""

import errno
import fcntl
from contextlib import ExitStack

import pytest

from trainer.io.files import digest, repr_digest
from trainer.io.locks import lock, lock_or_create


@pytest.fixture
def path(tmp_path):
    (tmp_path / "file").write_text("content")
    return tmp_path / "file"


@pytest.mark.parametrize("first_shares", [False, True])
@pytest.mark.parametrize("second_shares", [False, True])
def test_only_shared_locks_go_together(path, first_shares, second_shares):
    with ExitStack() as second:
        with ExitStack() as first:
            assert lock(path, first, shared=first_shares)
            assert lock(path, second, shared=second_shares) == (first_shares and second_shares)
        assert lock(path, second, shared=second_shares)
    assert path.read_text() == "content"


def test_a_created_lock_is_of_the_same_kind(tmp_path):
    with ExitStack() as held:
        assert lock_or_create(tmp_path / "new", held)
        assert not lock_or_create(tmp_path / "new", held)
        assert not lock(tmp_path / "new", held, shared=True)


@pytest.mark.filterwarnings("ignore:flock not supported")
def test_a_file_system_without_locks(path, tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with ExitStack() as held:
        assert lock(path, held) and lock(path, held) and lock(path, held, shared=True)
        assert lock_or_create(tmp_path / "new", held)
        assert not lock_or_create(tmp_path / "new", held)


def test_stored_digests_do_not_change():
    assert digest({"b": "é", "a": [1]})[:32] == "a2602dc03305d336b5b7f11976c6c833"
    assert repr_digest(("é", [1])) == "7475b9dac82aad866c32c1bdb3dc2085"
