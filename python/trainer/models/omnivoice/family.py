"""OmniVoice as the commands use it: loaded, speaking prompts, and exported."""

import shutil
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

import tokenstream
from trainer.compute.placement import Place, for_inference
from trainer.compute.world import World
from trainer.config.load import model_settings
from trainer.config.schema import Location
from trainer.config.settings import InferenceSettings
from trainer.errors import UserError
from trainer.io.files import atomically, write_json, write_text
from trainer.io.terminal import log, progress_bar
from trainer.models.family import Description, Model, SampleRequest, tuning_method
from trainer.models.library import LibraryNetwork
from trainer.models.lora import library as peft_lora
from trainer.models.omnivoice.checkpoint import TRAIN_CONFIG_FILE, Origin, Provenance, is_checkpoint
from trainer.models.omnivoice.codec import CODEC_FOLDER, Codec, can_run_codec, write_wav
from trainer.models.omnivoice.inputs import Codes
from trainer.models.omnivoice.sampler import Prompt, Reference, Sampler, estimate_frames
from trainer.models.omnivoice.settings import (
    AudioConfig,
    ModelSettings,
    SamplerSettings,
    SpeechSettings,
)
from trainer.runs.checkpoint_format import Checkpoint, overlaid
from trainer.runs.folder import RunFolder

_USUAL_FRAME_RATE = 25


@dataclass(frozen=True, kw_only=True)
class _Codec:
    codec: Location | None = None


@dataclass(frozen=True, kw_only=True)
class _Standalone:
    speech: SpeechSettings
    sampler: SamplerSettings
    model: _Codec
    training: InferenceSettings


@dataclass
class OmniVoiceModel(Model):
    options = ("steps", "guidance", "frames")
    makes = "speech"

    settings: ModelSettings
    sampler: SamplerSettings
    speech: SpeechSettings
    kernels: InferenceSettings
    seed: int = 0
    split_special_tokens: bool = True
    trained: Checkpoint | None = None
    # What an export says of its training, in OmniVoice's keys.
    train_config: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        self.origin = _open_origin(self.settings, self.split_special_tokens)
        self.provenance = Provenance.of_origin(self.origin)

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        return is_checkpoint(folder)

    @classmethod
    def open(cls, name: str, overrides: dict[str, str], weights: str | None) -> Self:
        given = model_settings(_Standalone, Path(name), {}, overrides)
        settings = ModelSettings(init_from_checkpoint=name, codec=given.model.codec)
        return cls(settings, given.sampler, given.speech, given.training)

    def add_adapter(self, network: LibraryNetwork) -> None:
        """Add any LoRA to the backbone. The audio matrices train whole, since they may be new."""
        if self.settings.rank:
            peft_lora.add_lora(network, peft_lora.lora_config(self.settings, "all-linear"))
            network.model.audio_embeddings.requires_grad_(True)
            network.model.audio_heads.requires_grad_(True)

    def place(self, place: Place) -> LibraryNetwork:
        network = self.origin.outline()
        initial = self.origin.reader(network, self.seed)
        self.add_adapter(network)
        initial = peft_lora.with_fresh_adapter(network, initial, self.seed)
        place(network, overlaid(initial, self.trained, "model."))
        return network

    def load(self, device: torch.device) -> LibraryNetwork:
        """Load the network whole on one device, in the precision of training."""
        return self.place(for_inference(World(device=device), self.kernels).place)

    def codec_folder(self) -> Path | None:
        return self.provenance.codec_folder(self.settings.codec, self.origin)

    def open_codec(self, device: torch.device) -> Codec | None:
        if (folder := self.codec_folder()) is None:
            return None
        if not self.settings.codec and not can_run_codec():
            log.warning(
                f"No WAV is written, since {folder} needs torchaudio: pip install torchaudio"
            )
            return None
        codec = Codec(folder, device)
        codec.check_fits(self.origin.audio)
        return codec

    def sample(self, request: SampleRequest) -> None:
        """Write each sample's codes and text, and a WAV if there is a codec."""
        device, options = request.world.device, self.sampler
        if request.steps:
            options = replace(options, num_step=request.steps)
        if request.guidance:  # The option counts from 1, and OmniVoice's scale from 0.
            options = replace(options, guidance_scale=request.guidance - 1)
        self.provenance.languages.check(self.speech.language)
        codec, batches = self.open_codec(device), request.batches()
        prompts = _prompts(request, self.speech, self.origin.audio, codec)
        sampler = Sampler(self.load(device), self.origin.tokenizer, options)
        with progress_bar("sampling", sum(map(len, batches))) as advance:
            for batch in batches:
                spoken = sampler([prompts[n] for n in batch.places], batch.seed, batch.places[0])
                for sample, codes in zip(batch, spoken, strict=True):
                    stem = request.file(sample, digits=5)
                    write_speech(stem, prompts[sample.place].text, codes, codec)
                    advance()
        request.world.gather(None)
        log.info(f"Wrote {request.count:,} samples to {request.output}")
        if not codec:
            log.info(
                "They are codes without sound. For WAV files, give the codec as model.codec=..."
            )

    def describe(self) -> Description:
        method = tuning_method("to fill in masked codes of speech", self.settings.rank)
        return Description(
            title="A speech model in OmniVoice's layout",
            method=method if self.trained else None,
            base=self.origin.name,
            base_folder=self.origin.folder,
            task="text-to-speech",
        )

    def export(self, folder: Path) -> None:
        """Write OmniVoice's layout, in fp32 and with any adapter merged in."""
        network = self.place(for_inference(World(), InferenceSettings()).place)
        self.origin.write(folder, network.model.llm.config, peft_lora.merged_state(network))
        if self.train_config:
            write_json(folder / TRAIN_CONFIG_FILE, self.train_config)
        self.provenance.languages.write(folder)
        if codec := self.codec_folder():
            copy, hidden = folder / CODEC_FOLDER, shutil.ignore_patterns(".*")
            shutil.copytree(codec, copy, ignore=hidden, copy_function=shutil.copyfile)


def write_speech(stem: Path, text: str, codes: Codes, codec: Codec | None) -> None:
    with atomically(stem.with_suffix(".npy")) as temporary, temporary.open("wb") as file:
        np.save(file, codes.astype(np.int16 if codes.max() < 2**15 else np.int32))
    write_text(stem.with_suffix(".txt"), f"{text}\n")
    if codec:
        write_wav(stem.with_suffix(".wav"), codec.decode(codes), codec.sample_rate)


def _open_origin(model: ModelSettings, split_special_tokens: bool) -> Origin:
    asked = {field.name: getattr(model, field.name) for field in fields(AudioConfig)}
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


def _prompts(
    request: SampleRequest, speech: SpeechSettings, audio: AudioConfig, codec: Codec | None
) -> list[Prompt]:
    if not all(text.strip() for text in request.prompts):
        raise UserError("A prompt is empty, so there is nothing to say.")
    frames, reference = request.frames, None
    if speech.seconds:
        if frames:
            raise UserError("--frames and speech.seconds both set the length. Give one of them.")
        frames = max(1, int(speech.seconds * (codec.frame_rate if codec else _USUAL_FRAME_RATE)))
    if speech.reference_audio and speech.reference_text:
        codes = _reference_codes(tokenstream.fetch(speech.reference_audio), audio, codec)
        reference = Reference(speech.reference_text, codes)
    style = (speech.language, speech.instruct)
    return [
        Prompt(text, frames or estimate_frames(text, reference), *style, reference)
        for text in request.prompts
    ]


def _reference_codes(path: Path, audio: AudioConfig, codec: Codec | None) -> Codes:
    if path.suffix.lower() != ".npy":
        if codec is None:
            raise UserError(f"Encoding {path} needs a codec. Give one as model.codec=...")
        return codec.encode_file(path)[0]
    try:
        with path.open("rb") as file:
            codes = np.lib.format.read_array(file, allow_pickle=False)
    except (OSError, ValueError, EOFError) as error:
        raise UserError(f"{path} cannot be read as an array: {error}.") from None
    is_grid = codes.ndim == 2 and len(codes) == audio.num_audio_codebook and codes.size
    if not (
        is_grid
        and codes.dtype.kind in "iu"
        and 0 <= codes.min() <= codes.max() < audio.audio_mask_id
    ):
        raise UserError(
            f"{path} must hold [{audio.num_audio_codebook}, frames] whole numbers from 0 to "
            f"{audio.audio_mask_id - 1}. It is {codes.dtype} of shape {list(codes.shape)}."
        )
    return codes.astype(np.int64)
