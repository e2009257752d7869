"""The folder that a run starts from, whatever the family of its model."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from tokenizers import Tokenizer

from trainer.data.memo import remembered
from trainer.errors import UserError
from trainer.io.files import change_stamp, digest, read_json
from trainer.io.locations import locate_model
from trainer.io.weights import TRANSFORMERS_FILE, StoredWeights


class PretrainedFolder(ABC):
    """A folder or Hugging Face id. Its small files are fetched at once, its weights when used."""

    small_files: ClassVar[tuple[str, ...]] = ("*.json", "*.txt", "*.jinja", "*.model")
    # In the top folder only: many repositories hold other formats of the model below it.
    weight_files: ClassVar[tuple[str, ...]] = ("model*.safetensors",)
    # The network's weights, which its config.json lies beside.
    weights_path: ClassVar[Path] = Path(TRANSFORMERS_FILE)
    tokenizer: Any
    # Whether a run starts from random weights, so that the stored ones do not matter.
    _from_scratch = False

    def __init__(self, name: str | Path) -> None:
        self.name, self.folder = name, locate_model(name, self.small_files)
        self.config_path = self.folder / self.weights_path.with_name("config.json")

    @cached_property
    def stored_config(self) -> dict[str, Any]:
        config = read_json(self.config_path)
        if config.get("quantization_config"):
            raise UserError(f"{self.name} is quantised already. Give the unquantised model.")
        return config

    @cached_property
    def weights(self) -> StoredWeights:
        path = locate_model(self.name, self.small_files + self.weight_files) / self.weights_path
        return StoredWeights(path.parent, path.name)

    @abstractmethod
    def fingerprint(self) -> str:
        """Return a digest that ignores location. Checkpoints store it, so it must never change.

        It reads only some of the weights; `content_digest` reads them all.
        """

    def content_digest(self) -> str | None:
        return None if self._from_scratch else content_digest(self.weights)

    def part_fingerprints(self) -> dict[str, str]:
        """Return digests of the other parts that training uses. Checkpoints store these too."""
        return {"tokenizer": self.tokenizer.fingerprint()}

    def inputs(self, setting: str) -> dict[str, str]:
        """Return the digests for a recipe's `inputs`, under the setting that names this folder."""
        parts = {f"{setting}'s {part}": value for part, value in self.part_fingerprints().items()}
        if content := self.content_digest():
            parts[f"{setting}'s network"] = content
        return {setting: self.fingerprint(), **parts}


def config_in(folder: Path) -> dict[str, Any]:
    """Return a folder's config.json, or an empty dict if it has none."""
    return read_json(path) if (path := folder / "config.json").is_file() else {}


def content_digest(weights: StoredWeights) -> str:
    """Return a digest of every weight, however they are split among files.

    The files are read once, and again only after the file system says that one was written to.
    """
    files = set(weights.files.values())
    key = {str(path.resolve()): [path.stat().st_ino, *change_stamp(path)] for path in files}
    return remembered(["weights", key], lambda: digest(weights.tensor_digests()))


def tokenizer_digest(tokenizer: Tokenizer, *added_ids: object) -> str:
    """Digest what decides a tokenizer's ids, ignoring file layout and options that are off."""

    def options_in_use(part: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in part.items() if value or type(value) is int}

    stored = json.loads(tokenizer.to_str(), object_hook=options_in_use)
    steps = ("added_tokens", "normalizer", "pre_tokenizer", "model")
    return digest([[stored.get(step) for step in steps], added_ids])


@contextmanager
def refusing(problem: str) -> Iterator[None]:
    """Turn any error of a library's loader into a UserError. Each checks files in its own way."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise UserError(f"{problem}: {' '.join(str(error).split())[:200]}") from None
