"""A diffusers pipeline's folder. Each component is fetched and read only once it is needed."""

import shutil
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from diffusers import FlowMatchEulerDiscreteScheduler, SD3Transformer2DModel
from torch import Tensor

from trainer.errors import UserError
from trainer.io.files import digest, read_json
from trainer.io.locations import locate_model
from trainer.io.weights import WEIGHTS_FILE, write_safetensors
from trainer.models.library import LibraryNetwork
from trainer.models.pretrained import PretrainedFolder, refusing

_TRANSFORMER_CONFIG = "transformer/config.json"
_SCHEDULER_CONFIG = "scheduler/scheduler_config.json"
# Configs, tokenizer files and main weights, but none of their variants.
_COMPONENT_FILES = ("*.json", "*.txt", "*.model", "*model.safetensors", "*model-*.safetensors")


def transformer_blueprint(config: dict[str, Any]) -> LibraryNetwork:
    """Buffers are on the meta device too: the position table is stored, and slow to compute."""
    with torch.device("meta"):
        return LibraryNetwork(SD3Transformer2DModel.from_config(config))


class SD3Folder(PretrainedFolder):
    small_files = ("model_index.json", _TRANSFORMER_CONFIG, _SCHEDULER_CONFIG)
    weight_files = tuple(f"transformer/{pattern}" for pattern in _COMPONENT_FILES)
    weights_path = Path("transformer", WEIGHTS_FILE)

    def component(self, name: str) -> Path:
        path = locate_model(self.name, [f"{name}/{pattern}" for pattern in _COMPONENT_FILES]) / name
        if not path.is_dir():
            raise UserError(f"{self.name} has no {name}/, as an SD3 pipeline's folder does.")
        return path

    @cached_property
    def config(self) -> Any:
        """The transformer's, with diffusers' defaults filled in."""
        config = self._read(_TRANSFORMER_CONFIG, SD3Transformer2DModel)
        with refusing(str(self.config_path)):
            return transformer_blueprint(config).model.config

    def fingerprint(self) -> str:
        return self.weights.fingerprint()

    def part_fingerprints(self) -> dict[str, str]:
        """Of the two configs that training reads, but not of notes such as `_name_or_path`."""
        configs = [self.stored_config, read_json(self.folder / _SCHEDULER_CONFIG)]
        values = [{k: v for k, v in config.items() if not k.startswith("_")} for config in configs]
        return {"folder": digest(values)}

    def scheduler(self) -> Any:
        """A new one, since sampling overwrites the table that training reads."""
        config = self._read(_SCHEDULER_CONFIG, FlowMatchEulerDiscreteScheduler)
        if config.get("use_dynamic_shifting"):
            raise UserError(f"{self.name}: the scheduler's use_dynamic_shifting is not supported.")
        return FlowMatchEulerDiscreteScheduler.from_config(config)

    def write_transformer(self, trained: dict[str, Tensor], destination: Path) -> None:
        """Write the two components that training needs, with these weights in place of ours."""
        for config in (_TRANSFORMER_CONFIG, _SCHEDULER_CONFIG):
            (destination / config).parent.mkdir()
            shutil.copyfile(self.folder / config, destination / config)
        rest = {
            name: self.weights.read(name).float() for name in self.weights.shapes.keys() - trained
        }
        write_safetensors(destination / "transformer" / WEIGHTS_FILE, trained | rest)

    def _read(self, name: str, kind: type) -> dict[str, Any]:
        config = read_json(path := self.folder / name)
        if (found := config.get("_class_name", kind.__name__)) != kind.__name__:
            raise UserError(f"{path} describes a {found}, not a {kind.__name__}.")
        return config
