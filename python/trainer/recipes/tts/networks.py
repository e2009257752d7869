"""The model of a run: as it starts, as of a checkpoint, and as OmniVoice stores it."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from trainer.compute.placement import COMPUTE_DTYPES, for_inference, overlaid
from trainer.compute.world import World
from trainer.config import schema
from trainer.engine.recipe import SavedRun
from trainer.errors import UserError
from trainer.io.files import write_json
from trainer.io.terminal import log
from trainer.models.document_attention import Kernel, fastest_kernel
from trainer.models.library import LibraryNetwork, Reader
from trainer.models.lora import library as peft_lora
from trainer.models.omnivoice.checkpoint import Origin, copy_codec, is_checkpoint
from trainer.models.omnivoice.settings import AudioConfig
from trainer.recipes.tts.omnivoice_json import training_config
from trainer.recipes.tts.provenance import TRAIN_CONFIG_FILE, Provenance
from trainer.recipes.tts.settings import ModelSettings, TTSSettings
from trainer.runs.checkpoint_format import Checkpoint
from trainer.runs.folder import RunFolder

LEARNER = "model"
MODEL_SETTING = "model.init_from_checkpoint or llm_name_or_path"


def open_origin(model: ModelSettings, split_special_tokens: bool = True) -> Origin:
    asked = {field.name: getattr(model, field.name) for field in dataclasses.fields(AudioConfig)}
    if not model.init_from_checkpoint:
        return Origin(model.llm_name_or_path, AudioConfig(**asked), split_special_tokens)
    _refuse_run(Path(model.init_from_checkpoint).expanduser())
    origin = Origin(model.init_from_checkpoint, None, split_special_tokens)
    for name, value in asked.items():
        if value not in (own := getattr(origin.audio, name), getattr(AudioConfig(), name)):
            log.warning(f"{name}={value} has no effect: the checkpoint's own, {own}, applies.")
    return origin


def _refuse_run(path: Path) -> None:
    run = RunFolder(path.parent.parent if path.name.startswith("step-") else path)
    if run.config.is_file() and not is_checkpoint(path):
        raise UserError(
            f"init_from_checkpoint: {path} holds a run's state, not a model. Give {run.final}, "
            f"or the folder that `python -m trainer export {run.path}` writes."
        )


def saved_origin(run: SavedRun[TTSSettings], split_special_tokens: bool = True) -> Origin:
    origin = open_origin(run.settings.model, split_special_tokens)
    run.check_inputs(origin.inputs(MODEL_SETTING))
    return origin


def saved_provenance(run: SavedRun[TTSSettings]) -> Provenance:
    return Provenance.saved_in(run.checkpoint.within("recipe"))


def add_adapter(network: LibraryNetwork, model: ModelSettings) -> None:
    """LoRA on the backbone. The two audio matrices train whole, since they may be new."""
    config = peft_lora.lora_config(model.rank, model.alpha, model.lora_targets or "all-linear")
    peft_lora.add_lora(network, config)
    network.model.audio_embeddings.requires_grad_(True)
    network.model.audio_heads.requires_grad_(True)


def place_network(
    place: Callable[[LibraryNetwork, Reader], Any],
    origin: Origin,
    settings: TTSSettings,
    trained: Checkpoint | None = None,
) -> LibraryNetwork:
    network, seed = origin.outline(), settings.training.seed
    initial = origin.reader(network, seed)
    if settings.model.lora_rank:
        add_adapter(network, settings.model)
        initial = peft_lora.with_fresh_adapter(network, initial, seed)
    place(network, overlaid(initial, trained))
    return network


def load_network(
    origin: Origin, settings: TTSSettings, device: torch.device, trained: Checkpoint | None = None
) -> LibraryNetwork:
    """Whole on one device, in the precision of training."""
    placement = for_inference(World(device=device), settings.training)
    return place_network(placement.place, origin, settings, trained)


def attention_kernel(
    settings: TTSSettings, network: LibraryNetwork, device: torch.device
) -> Kernel:
    asked, dtype = settings.tts.attention, COMPUTE_DTYPES[settings.training.mixed_precision]
    if asked == "sdpa" or asked == "eager":
        return asked
    if asked == "auto" and settings.batching.mode == "grouped":
        return "sdpa"
    fastest = fastest_kernel(device, dtype, network.model.head_width)
    if asked == "flex_attention" and fastest == "sdpa":
        raise UserError(f"tts.attention={asked} cannot train on this {device.type}. Use auto.")
    return fastest


def write_checkpoint(run: SavedRun[TTSSettings], folder: Path) -> None:
    """In fp32, with any adapter merged in."""
    origin, settings = saved_origin(run), run.settings
    exact = schema.changed(settings, {"training.mixed_precision": "no"})
    network = load_network(origin, exact, torch.device("cpu"), run.weights(LEARNER))
    origin.write(folder, network.model.llm.config, peft_lora.merged_state(network))
    write_json(folder / TRAIN_CONFIG_FILE, training_config(settings))
    provenance = saved_provenance(run)
    provenance.languages.write(folder)
    if codec := provenance.codec_folder(settings.model.codec, origin):
        copy_codec(codec, folder)
