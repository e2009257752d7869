"""OmniVoice's data config: the manifests of each split, and how often each is repeated."""

from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import tokenstream
from trainer.config import schema
from trainer.config.schema import Text, Whole
from trainer.errors import SettingError, UserError
from trainer.io.files import read_json
from trainer.io.locations import folder_of, is_url, url_within

_SPLITS = ("train", "dev")
# By each manifest's path or URL.
Repeats = dict[str | Path, int]


@dataclass(frozen=True, kw_only=True)
class _Entry:
    manifest_path: Text | list[Text]
    repeat: Whole = 1
    # A note for people: each sample's language is in its label.
    language_id: str | None = None


def read_data_config(location: str | Path, cache_dir: str | None = None) -> dict[str, Repeats]:
    """The manifests of `train` and `dev`."""
    content = read_json(tokenstream.fetch(location, cache_dir=cache_dir))
    path, folder = tokenstream.redact(str(location)), folder_of(location)
    if unknown := sorted(content.keys() - set(_SPLITS)):
        raise UserError(f"{path}: {unknown[0]!r} is not a split. There can be train and dev.")
    splits = {split: _manifests(path, folder, split, content.get(split) or []) for split in _SPLITS}
    if not splits["train"]:
        raise UserError(f"{path} lists no manifest under train.")
    return splits


def _manifests(path: str, folder: str | Path, split: str, entries: object) -> Repeats:
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise UserError(f'{path}: {split} must be a list of {{"manifest_path": [...]}} objects.')
    repeats: Counter[str | Path] = Counter()
    for number, content in enumerate(entries, 1):
        place = f"{path}, {split} entry {number}"
        if "manifest_path" not in content:
            raise UserError(f"{place} has no manifest_path.")
        try:
            entry = schema.build(_Entry, content)
        except SettingError as error:
            raise UserError(f"{place}: {error}") from None
        names = entry.manifest_path
        for name in [names] if isinstance(names, str) else names:
            repeats[_find(name, folder, place)] += entry.repeat
    return dict(+repeats)


def _find(name: str, folder: str | Path, place: str) -> str | Path:
    if url := name if is_url(name) else url_within(folder, name):
        return url
    for path in (Path(name).expanduser(), Path(folder, name)):
        if path.is_file():
            return path.absolute()
    if Path(name).is_absolute():
        raise UserError(
            f"{place}: there is no file {name}. If the data has moved, change its paths here and "
            "in the manifests."
        )
    raise UserError(f"{place}: there is no file {name}, neither here nor beside the data config.")
