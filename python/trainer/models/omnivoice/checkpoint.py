"""Where a model starts from, and OmniVoice's checkpoint layout."""

import dataclasses
import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel

from trainer.compute.draws import normal_rows
from trainer.errors import UserError
from trainer.io.files import digest, write_json
from trainer.io.weights import TRANSFORMERS_FILE, write_safetensors
from trainer.models import document_attention
from trainer.models.config_file import read_config
from trainer.models.library import LibraryNetwork, Reader, blueprint
from trainer.models.omnivoice.codec import CODEC_FOLDER
from trainer.models.omnivoice.model import OmniVoice
from trainer.models.omnivoice.settings import AudioConfig
from trainer.models.omnivoice.text import TextTokenizer
from trainer.models.pretrained import PretrainedFolder, config_in, refusing

MODEL_TYPE = "omnivoice"
_FRESH_DEVIATION = 0.02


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
        """The network on the meta device, which takes no weights to make."""
        llm = self._backbone()
        rows, needed = llm.get_input_embeddings().num_embeddings, len(self.tokenizer)
        if self.is_fresh:
            _resize_embedding(llm, needed)
        elif rows < needed:
            raise UserError(f"{self.name}: its tokenizer has {needed} ids, but its model {rows}.")
        return LibraryNetwork(OmniVoice(llm, self.audio))

    def reader(self, network: LibraryNetwork, seed: int) -> Reader:
        """The starting weights of an `outline`."""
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
        """A checkpoint that OmniVoice loads."""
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


def copy_codec(codec: Path, checkpoint: Path) -> None:
    hidden = shutil.ignore_patterns(".*")
    shutil.copytree(codec, checkpoint / CODEC_FOLDER, ignore=hidden, copy_function=shutil.copyfile)


def _resize_embedding(llm: PreTrainedModel, rows: int) -> None:
    # In place, since some models scale their embeddings in a subclass.
    embedding: Any = llm.get_input_embeddings()
    embedding.weight = nn.Parameter(torch.empty(rows, embedding.embedding_dim, device="meta"))
    embedding.num_embeddings = llm.config.vocab_size = rows
