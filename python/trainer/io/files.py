"""Read small files with clear errors, hash values, and write files atomically."""

import gzip
import hashlib
import json
import os
import shutil
import stat
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from trainer.errors import UserError, explaining_os_errors
from trainer.io.locks import lock_new


def read_text(path: Path) -> str:
    """Read UTF-8, UTF-16 or UTF-32, with or without a byte order mark. Unzip a `.gz`."""
    try:
        with (gzip.open if path.suffix.lower() == ".gz" else open)(path, "rb") as file:
            content = file.read()
        return content.decode(json.detect_encoding(content))
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise UserError(f"{path} is damaged ({error}). Was its download complete?") from None
    except OSError as error:
        missing = path if isinstance(error, FileNotFoundError) else None
        raise UserError(f"{path} cannot be read: {error.strerror}.", path=missing) from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        advice = "Save the file as UTF-8. If it is gzipped, end its name in .gz."
        raise UserError(f"{path}, line {line}: not UTF-8. {advice}") from None


def read_json(path: Path) -> dict[str, Any]:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        last = dict(pairs)
        for key, value in pairs:
            if value is not last[key] and value != last[key]:
                raise UserError(
                    f"{path} has the key {key!r} twice, as {value!r:.40} and {last[key]!r:.40}. "
                    "Remove one of them."
                )
        return last

    try:
        content = json.loads(read_text(path), object_pairs_hook=without_repeats)
    except RecursionError:
        raise UserError(f"{path} is nested too deeply to be read.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"{path}, line {error.lineno}: not valid JSON: {error.msg}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def write_json(path: Path, content: object) -> None:
    write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with atomically(path) as draft:
        draft.write_text(text, encoding="utf-8")


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or folder, which replaces `path` once it is on disk.

    Writers of one path take turns, and none replaces a folder that appeared while it waited.
    """
    draft = draft_of(path)
    # The lock's name is a checksum, since that of `path` may be at the length limit already.
    turn = draft_of(path.with_name(f"{zlib.crc32(os.fsencode(path.name)):08x}"))
    with explaining_os_errors(f"{path} cannot be written"), ExitStack() as held:
        path.parent.mkdir(parents=True, exist_ok=True)
        was_used = _is_used(path)
        lock_new(turn, held)
        usual_mode = turn.stat().st_mode
        if path.is_dir() and not was_used:
            require_unused(path)
        held.callback(remove, draft)
        remove(draft)
        yield draft
        for part in [*draft.rglob("*"), draft]:
            set_permissions(part, usual_mode)
            flush(part)
        publish(draft, path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, which replaces `path` once it is on disk."""
    with atomically(path) as draft:
        draft.mkdir()
        yield draft


def _is_used(path: Path) -> bool:
    return path.exists() and (not path.is_dir() or any(path.iterdir()))


def require_unused(folder: Path) -> None:
    if _is_used(folder):
        raise UserError(f"{folder} exists and is not empty. Choose another --output.")


def digest(content: object) -> str:
    """Return the SHA-256 of a JSON value. Runs store these, so the encoding must not change."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def repr_digest(value: object) -> str:
    """Return a short digest of a value's `ascii`. Encoded folders store these."""
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:32]


def change_stamp(path: Path) -> tuple[int, int, int]:
    """Return a file's size, mtime and ctime. A writer can restore the mtime, but not the ctime."""
    status = path.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def set_permissions(path: Path, mode: int) -> None:
    """Give a file the read and write bits of `mode`. safetensors, for one, ignores the umask."""
    with suppress(OSError):  # Some file systems have no permissions to set.
        if stat.S_ISREG(path.lstat().st_mode):
            path.chmod(mode & 0o666)


def draft_of(path: Path) -> Path:
    """Return the hidden temporary name under which `path` is written."""
    return path.with_name(f".{path.name}.partial")


def publish(draft: Path, path: Path) -> None:
    """Rename a finished temporary file or folder to `path`, durably."""
    if draft.is_dir():
        discard(path)
    draft.replace(path)
    flush(path.parent)


def discard(path: Path) -> None:
    """Remove a folder so that a kill cannot leave half of it under its name."""
    if path.exists():
        doomed = draft_of(path.with_name(f"{path.name}.old"))
        remove(doomed)
        remove(path.rename(doomed))


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        path.unlink()


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
