"""Find the videos and pictures below a folder, and the caption in the text file beside each."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from trainer.errors import UserError, explaining_os_errors
from trainer.io.files import read_text
from trainer.io.footage import is_footage
from trainer.io.terminal import log

# Such a file is listed even without a caption. Its content, not its name, says how it is read.
USUAL_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".webp", ".avif", ".bmp", ".tif", ".tiff", ".heic", ".gif"),
    *(".mp4", ".mkv", ".webm", ".mov", ".m4v", ".3gp", ".avi"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".flv", ".ogv", ".wmv"),
)
_NAMED = 10


def captioned_files(folder: Path, encoding: str | None) -> dict[str, str | None]:
    """Return each file's caption or None, by its path within the folder, in order."""
    found: dict[Path, Path | None] = {}
    unused: list[Path] = []
    for files in _listings(folder, ()):
        pairs = _paired(files)
        found |= pairs
        unused += sorted(set(filter(_is_text, files)) - set(pairs.values()))
    if unused:
        log.warning(f"Text files beside no video or picture are left out: {_listed(unused)}.")
    texts = {path: _caption(path, encoding) for path in set(found.values()) if path}
    if garbled := sorted(path for path, text in texts.items() if text is None):
        raise UserError(
            f"These captions are not {encoding or 'UTF-8'}: {_listed(garbled)}. "
            "Save them as UTF-8, or name theirs, as in --encoding cp1252."
        )
    captions = {
        file.relative_to(folder).as_posix(): (texts[text] or None) if text else None
        for file, text in found.items()
    }
    return dict(sorted(captions.items()))


def _listings(folder: Path, ancestors: tuple[Path, ...]) -> Iterator[list[Path]]:
    """Yield the files of each folder, following links except those that form a cycle."""
    if (real := folder.resolve()) in ancestors:
        return
    with explaining_os_errors(f"{folder} cannot be read"), os.scandir(folder) as listing:
        entries = [entry for entry in listing if not entry.name.startswith(".")]
    yield [Path(entry) for entry in entries if not entry.is_dir()]
    for entry in filter(os.DirEntry.is_dir, entries):
        yield from _listings(Path(entry), (*ancestors, real))


def _paired(files: list[Path]) -> dict[Path, Path | None]:
    """Map one folder's media to their caption files: kite.mp4 to kite.txt or kite.mp4.txt."""
    texts = {file.stem: file for file in sorted(filter(_is_text, files))}
    sharing: dict[Path | None, list[Path]] = defaultdict(list)
    for file in files:
        if not _is_text(file):
            sharing[texts.get(file.stem) or texts.get(file.name)].append(file)
    pairs: dict[Path, Path | None] = {}
    for text, group in sharing.items():
        media = [
            file
            for file in group
            if file.suffix.lower() in USUAL_SUFFIXES or (text and is_footage(file))
        ]
        # If none is recognised, list them all, so that each is skipped with its cause.
        pairs |= dict.fromkeys(media or (group if text else ()), text)
    return pairs


def _is_text(file: Path) -> bool:
    return file.suffix.lower() == ".txt"


def _caption(path: Path, encoding: str | None) -> str | None:
    """Read a caption as Unicode, or else in `encoding`. Return None if both fail."""
    try:
        return read_text(path).strip()
    except UserError as error:
        if not isinstance(error.__context__, UnicodeDecodeError):
            raise
    try:
        return path.read_bytes().decode(encoding).strip() if encoding else None
    except UnicodeDecodeError:
        return None
    except LookupError:
        raise UserError(f"--encoding {encoding} is unknown. Try one such as cp1252.") from None


def _listed(paths: list[Path]) -> str:
    more = f" and {len(paths) - _NAMED:,} more" if len(paths) > _NAMED else ""
    return ", ".join(map(str, paths[:_NAMED])) + more
