"""What a model's codes and languages mean: the codec that made its data, and its labels."""

import dataclasses
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from trainer.errors import UserError
from trainer.io.files import write_json
from trainer.io.locations import is_url
from trainer.io.terminal import log
from trainer.io.weights import TRANSFORMERS_FILE, StoredWeights
from trainer.models.config_file import build_config
from trainer.models.omnivoice.checkpoint import Origin
from trainer.models.omnivoice.codec import locate_codec
from trainer.models.pretrained import content_digest
from trainer.runs import migrations

CODEC_FILE, LANGUAGES_FILE = "codec.json", "languages.json"
# Our trainer and OmniVoice's both leave this in what they save.
TRAIN_CONFIG_FILE = "train_config.json"
# OmniVoice's own language ids are those of ISO 639.
_LANGUAGE_CODE = re.compile("[a-z]{2,3}")
_LANGUAGES_SHOWN = 20


@dataclasses.dataclass(frozen=True, kw_only=True)
class DataCodec:
    """The codec that made a folder of shards. It is kept beside their data config."""

    format_version: int = migrations.TTS_RECORD.version
    #: A hub id, or an absolute path.
    name: str
    digest: str

    @classmethod
    def of(cls, name: str) -> Self:
        path = Path(name).expanduser()
        name = str(path.resolve()) if path.is_dir() else name
        return cls(name=name, digest=_digest_of(locate_codec(name)))

    @classmethod
    def beside(cls, data_config: str) -> Self | None:
        path = Path(data_config).expanduser().with_name(CODEC_FILE)
        return None if is_url(data_config) or not path.exists() else _read(cls, path)

    def made(self, codec: Path) -> bool:
        return _digest_of(codec) == self.digest

    def locate(self) -> Path:
        advice = "Give the codec that made the data as model.codec=FOLDER."
        try:
            folder = locate_codec(self.name)
        except UserError as error:
            raise UserError(f"The data's codec is not there: {error} {advice}") from None
        if not self.made(folder):
            raise UserError(f"{self.name} has changed since it encoded the data. {advice}")
        return folder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Languages:
    """The `language_id`s that a model is known to have been trained on."""

    format_version: int = migrations.TTS_RECORD.version
    known: list[str] = dataclasses.field(default_factory=list)
    #: False if some of its training left no record, as that of a published model.
    are_all: bool
    #: True if that training was on a user's labels, which may spell a language in any way.
    has_unknown_labels: bool = False

    @classmethod
    def of_checkpoint(cls, folder: Path) -> Self:
        path, is_tuned = folder / LANGUAGES_FILE, (folder / TRAIN_CONFIG_FILE).exists()
        unrecorded = cls(are_all=False, has_unknown_labels=is_tuned)
        return _read(cls, path) if path.exists() else unrecorded

    def including(self, more: frozenset[str]) -> Self:
        return dataclasses.replace(self, known=sorted(more.union(self.known)))

    def check(self, language: str | None) -> None:
        if language is None or language in self.known:
            return
        is_code = _LANGUAGE_CODE.fullmatch(language)
        if self.has_unknown_labels:
            if not is_code:
                log.warning(
                    f"speech.language is {language!r}, and the model does not list all its labels. "
                    "Unless one was spelt so, give a code such as en."
                )
            return
        shown = ", ".join(self.known[:_LANGUAGES_SHOWN]) or "none"
        shown += ", ..." * (len(self.known) > _LANGUAGES_SHOWN)
        problem = f"speech.language is {language!r}, which no label had. The labels had: {shown}."
        if self.are_all:
            raise UserError(problem)
        if not is_code:
            raise UserError(f"{problem} OmniVoice's own languages are codes such as en.")
        if self.known:
            log.warning(f"{problem} Only the model that the run started from may know it.")

    def write(self, folder: Path) -> None:
        content = {key: value for key, value in vars(self).items() if value != []}
        write_json(folder / LANGUAGES_FILE, content)


@dataclasses.dataclass(frozen=True)
class Provenance:
    """A model's codec and languages. Checkpoints keep them, so that sampling needs no data."""

    codec: DataCodec | None
    languages: Languages

    @classmethod
    def of_origin(cls, origin: Origin, codec: DataCodec | None = None) -> Self:
        if origin.is_fresh:
            return cls(codec, Languages(known=[], are_all=True))
        return cls(codec, Languages.of_checkpoint(origin.folder))

    @classmethod
    def from_stored(cls, values: Mapping[str, Any]) -> Self:
        codec = values["codec"] and DataCodec(**values["codec"])
        return cls(codec, Languages(**values["languages"]))

    def codec_folder(self, given: str | None, origin: Origin) -> Path | None:
        """Return the codec that the user gave, or else the data's, or else the checkpoint's."""
        if given:
            return locate_codec(given)
        if not self.codec or (origin.codec and self.codec.made(origin.codec)):
            return origin.codec
        return self.codec.locate()


def _digest_of(codec: Path) -> str:
    return content_digest(StoredWeights(codec, TRANSFORMERS_FILE))


def _read(kind: type, path: Path) -> Any:
    return build_config(kind, migrations.TTS_RECORD.read(path), path)
