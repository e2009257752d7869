"""The model of a run with its two heads: as it starts, as of a checkpoint, and exported."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from trainer.compute.placement import COMPUTE_DTYPES, for_inference, overlaid, release_gathered
from trainer.compute.world import World
from trainer.config import schema
from trainer.engine.recipe import SavedRun
from trainer.errors import UserError
from trainer.io.files import write_json
from trainer.io.terminal import log
from trainer.io.weights import write_safetensors
from trainer.models.causal_lm.generate import position_limit
from trainer.models.causal_lm.origin import Origin
from trainer.models.causal_lm.probe import Behaviour, probe
from trainer.models.library import LibraryNetwork, Reader
from trainer.models.lora import library as peft_lora
from trainer.models.quantized import QuantizedLinear, linear_layers, load_quantized, quantize
from trainer.recipes.science_lm.objective import Heads
from trainer.recipes.science_lm.settings import ModelSettings, ScienceSettings
from trainer.runs.checkpoint_format import Checkpoint

LEARNER = "model"
MODEL_SETTING = "model.name_or_path"
_USUAL_LENGTH = 2048


class ScienceNetwork(LibraryNetwork):
    """The heads lie beside the model, which therefore stays an ordinary causal LM."""

    def __init__(self, model: Any, settings: ScienceSettings) -> None:
        super().__init__(model)
        width, weights = model.get_output_embeddings().in_features, settings.loss_weights
        self.heads = Heads(width, len(settings.science_lm.domains))
        self.heads.domain.requires_grad_(weights.domain_loss > 0)
        self.heads.citation.requires_grad_(weights.citation_loss > 0)
        self.quantized: dict[str, QuantizedLinear] = {}

    def adapt(self, model: ModelSettings) -> None:
        """Add any LoRA and quantisation, while still on the meta device."""
        if model.rank:
            peft_lora.add_lora(self, _lora_config(self.model, model))
            if not isinstance(self.model.get_output_embeddings(), nn.Linear):
                raise UserError("model.lora_targets cannot include the output layer.")
        if model.quantization:
            self.quantized = quantize(self, model.quantization)

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.named_parameters() if p.requires_grad}


def open_origin(model: ModelSettings) -> Origin:
    return Origin(model.name_or_path, model.from_scratch)


def saved_origin(run: SavedRun[ScienceSettings]) -> Origin:
    origin = open_origin(run.settings.model)
    run.check_inputs(origin.inputs(MODEL_SETTING))
    return origin


def sequence_length(settings: ScienceSettings, model: Any) -> int:
    asked, limit = settings.science_lm.sequence_length, position_limit(model)
    if not asked:
        return min(_USUAL_LENGTH, limit or _USUAL_LENGTH)
    if limit and asked > limit:
        problem = f"sequence_length={asked} is beyond the model's {limit:,} positions"
        if not getattr(model.config.get_text_config(), "rope_parameters", None):
            raise UserError(f"{problem}.")
        log.warning(f"{problem}, so its rotary embedding extrapolates.")
    return asked


def place_network(
    place: Callable[[LibraryNetwork, Reader], Any],
    origin: Origin,
    settings: ScienceSettings,
    device: torch.device,
    trained: Checkpoint | None = None,
) -> ScienceNetwork:
    network, seed = ScienceNetwork(origin.outline(), settings), settings.training.seed
    initial = origin.reader(network, seed)
    network.adapt(settings.model)
    if settings.model.rank:
        initial = peft_lora.with_fresh_adapter(network, initial, seed)

    def starting(name: str, rows: slice) -> Tensor:
        # From zero, a head sends no noise into the model before it has learnt something.
        return torch.zeros(()) if name.startswith("heads.") else initial(name, rows)

    read = overlaid(starting, trained, prefix="")
    place(network, read)
    load_quantized(network.quantized, read, device)
    return network


def load_network(
    origin: Origin, settings: ScienceSettings, world: World, trained: Checkpoint | None = None
) -> ScienceNetwork:
    """For use without training: in the precision of training, and sharded over the world."""
    placement = for_inference(world, settings.training)
    return place_network(placement.place, origin, settings, world.device, trained)


def behaviour_of(network: ScienceNetwork, settings: ScienceSettings, world: World) -> Behaviour:
    in_fp32 = COMPUTE_DTYPES[settings.training.mixed_precision] == torch.float32
    exact = in_fp32 and not (settings.model.quantization or settings.training.allow_tf32)
    found = probe(network, world.device, exact, settings.model.name_or_path)
    # Or the network's parameters would be the gathered copies, which no learner may hold.
    release_gathered(network)
    # Ranks must plan the same batches, even if their devices round differently.
    return dataclasses.replace(found, packs=all(world.gather(found.packs)))


def export(run: SavedRun[ScienceSettings], folder: Path) -> None:
    """In fp32, with any adapter merged into the unquantised weights. Extras go in subfolders."""
    origin, settings, trained = saved_origin(run), run.settings, run.weights(LEARNER)
    exact = {"training.mixed_precision": "no", "model.quantization": None}
    unquantised = schema.changed(settings, exact | {"model.lora_rank": settings.model.rank})
    network = load_network(origin, unquantised, World(), trained)
    origin.write(folder, peft_lora.merged_state(network))
    write_json(folder / "heads/config.json", {"version": 1, "domains": settings.science_lm.domains})
    write_safetensors(folder / "heads/heads.safetensors", network.heads.state_dict())
    if settings.model.rank:
        _write_adapter(folder / "adapter", origin, settings.model, trained)


def _write_adapter(folder: Path, origin: Origin, model: ModelSettings, trained: Checkpoint) -> None:
    """As peft stores one, for use on a quantised backbone."""
    config = _lora_config(origin.outline(), model)
    config.task_type, config.base_model_name_or_path = "CAUSAL_LM", model.name_or_path
    config.save_pretrained(str(folder))
    names = [name for name in trained.names() if name.startswith("model.")]
    state = peft_lora.adapter_state(names, trained.read)
    weights = {f"base_model.{name}": weight for name, weight in state.items()}
    write_safetensors(folder / "adapter_model.safetensors", weights)


def _lora_config(outline: Any, model: ModelSettings) -> LoraConfig:
    """By default on the linear layers of the blocks."""
    linear = linear_layers(LibraryNetwork(outline))
    targets = model.lora_targets or [name.removeprefix("model.") for name in linear]
    config = peft_lora.lora_config(model.rank, model.alpha, targets)
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in linear.values())
    return config
