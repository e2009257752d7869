"""OmniVoice's checkpoint folder: its weights, and its records of the codec and the languages."""

import dataclasses
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel

from trainer.compute.draws import normal_rows
from trainer.errors import UserError
from trainer.io.files import digest, write_json
from trainer.io.locations import is_url
from trainer.io.terminal import log
from trainer.io.weights import TRANSFORMERS_FILE, StoredWeights, write_safetensors
from trainer.models import document_attention
from trainer.models.config_file import build_config, read_config
from trainer.models.library import LibraryNetwork, Reader, blueprint
from trainer.models.omnivoice.codec import CODEC_FOLDER, locate_codec
from trainer.models.omnivoice.inputs import TextTokenizer
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.settings import AudioConfig
from trainer.models.pretrained import PretrainedFolder, config_in, content_digest, refusing
from trainer.runs import migrations

MODEL_TYPE = "omnivoice"
_FRESH_DEVIATION = 0.02
CODEC_FILE, LANGUAGES_FILE = "codec.json", "languages.json"
# Our trainer and OmniVoice's both leave this in what they save.
TRAIN_CONFIG_FILE = "train_config.json"
# OmniVoice's own language ids are those of ISO 639.
_LANGUAGE_CODE = re.compile("[a-z]{2,3}")
_LANGUAGES_SHOWN = 20


def is_checkpoint(folder: Path) -> bool:
    return config_in(folder).get("model_type") == MODEL_TYPE


class Origin(PretrainedFolder):
    """An OmniVoice checkpoint; or, given the `audio` to add to it, a language model."""

    # With the codec's.
    weight_files = ("*.safetensors",)

    def __init__(
        self, name: str | Path, audio: AudioConfig | None = None, split_special_tokens: bool = True
    ) -> None:
        super().__init__(name)
        self.is_fresh, self._splits = audio is not None, split_special_tokens
        content = self.stored_config
        if is_checkpoint(self.folder) == self.is_fresh:
            raise UserError(
                f"{name} is an OmniVoice checkpoint: give it as init_from_checkpoint."
                if self.is_fresh
                else f"{name} is not an OmniVoice checkpoint. A backbone is llm_name_or_path."
            )
        self.audio = audio or read_config(AudioConfig, self.config_path)
        self._llm_config = content if self.is_fresh else content.get("llm_config")

    @cached_property
    def tokenizer(self) -> TextTokenizer:
        return TextTokenizer(self.folder, self._splits)

    @property
    def codec(self) -> Path | None:
        folder = self.weights.folder / CODEC_FOLDER
        return folder if folder.is_dir() else None

    def fingerprint(self) -> str:
        vocabulary = self.tokenizer.library.get_vocab()
        return digest([self.weights.fingerprint(), self._llm_config, vocabulary])

    def outline(self) -> LibraryNetwork:
        """Build the network on the meta device, without reading weights."""
        llm = self._backbone()
        rows, needed = llm.get_input_embeddings().num_embeddings, len(self.tokenizer)
        if self.is_fresh:
            _resize_embedding(llm, needed)
        elif rows < needed:
            raise UserError(f"{self.name}: its tokenizer has {needed} ids, but its model {rows}.")
        return LibraryNetwork(OmniVoice(llm, self.audio))

    def reader(self, network: LibraryNetwork, seed: int) -> Reader:
        """Return a reader of the starting weights for an `outline`."""
        if not self.is_fresh:
            return network.reader(self.weights)
        original = self._backbone()
        stored = LibraryNetwork(original).reader(self.weights, leftovers=["lm_head"])
        known_ids = original.get_input_embeddings().num_embeddings
        embedding = network.model.llm.get_input_embeddings().weight
        embedding_name = next(name for name, p in network.named_parameters() if p is embedding)
        shapes = {name: parameter.shape for name, parameter in network.named_parameters()}

        def read(name: str, rows: slice) -> Tensor:
            def fresh(rows: slice) -> Tensor:
                return _FRESH_DEVIATION * normal_rows(seed, name, shapes[name], rows)

            source = name.replace("model.llm.", "model.", 1)
            if source == name:
                return fresh(rows)
            if name != embedding_name or rows.stop <= known_ids:
                return stored(source, rows)
            # New ids start near the mean, as in transformers, but apart: LoRA leaves them frozen.
            table = stored(source, slice(0, known_ids)).float()
            added = table.mean(0) + fresh(slice(known_ids, rows.stop))
            return torch.cat([table, added])[rows]

        return read

    def write(self, folder: Path, llm: PreTrainedConfig, weights: dict[str, Tensor]) -> None:
        """Write a checkpoint that OmniVoice loads."""
        tokenizer = self.tokenizer.library
        roles = ("pad_token_id", "bos_token_id", "eos_token_id")
        config = {
            "model_type": MODEL_TYPE,
            "architectures": ["OmniVoice"],
            "dtype": "float32",
            "transformers_version": transformers.__version__,
            **dataclasses.asdict(self.audio),
            **{role: getattr(tokenizer, role) for role in roles},
            "llm_config": llm.to_dict() | {"_name_or_path": "", "dtype": "float32"},
        }
        write_json(folder / "config.json", config)
        write_safetensors(folder / TRANSFORMERS_FILE, weights)
        tokenizer.save_pretrained(folder)

    def _backbone(self) -> Any:
        path = self.config_path
        if not isinstance(self._llm_config, dict):
            raise UserError(f"{path} has no llm_config.")
        with refusing(f"{path} describes no model that transformers has"):
            config = AutoConfig.for_model(**self._llm_config)
            llm = blueprint(
                lambda: AutoModel.from_config(
                    config,
                    dtype=torch.float32,
                    attn_implementation=document_attention.IMPLEMENTATION,
                    trust_remote_code=False,
                )
            )
        document_attention.check_backbone(llm, self.name)
        return llm


def _resize_embedding(llm: PreTrainedModel, rows: int) -> None:
    # In place, since some models scale their embeddings in a subclass.
    embedding: Any = llm.get_input_embeddings()
    embedding.weight = nn.Parameter(torch.empty(rows, embedding.embedding_dim, device="meta"))
    embedding.num_embeddings = llm.config.vocab_size = rows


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
