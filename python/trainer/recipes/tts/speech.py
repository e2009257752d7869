"""Speaking prompts: their codes, and a WAV if there is a codec."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

import tokenstream
from trainer.compute.world import World
from trainer.config.load import request_for_sampling
from trainer.errors import UserError
from trainer.io.files import atomically, write_text
from trainer.io.terminal import log, progress_bar
from trainer.models.family import SampleRequest
from trainer.models.omnivoice.checkpoint import Origin
from trainer.models.omnivoice.codec import Codec, can_run_codec, write_wav
from trainer.models.omnivoice.duration import estimate_frames
from trainer.models.omnivoice.inputs import Codes
from trainer.models.omnivoice.sampler import Prompt, Reference, Sampler
from trainer.models.omnivoice.settings import AudioConfig
from trainer.recipes.tts import networks
from trainer.recipes.tts.provenance import Provenance
from trainer.recipes.tts.settings import SpeechSettings, TTSSettings
from trainer.runs.checkpoint_format import Checkpoint

_USUAL_FRAME_RATE = 25
_FOR_CHECKPOINTS = ("speech.", "sampler.", "model.codec", "training.mixed_precision")


def speak_from_checkpoint(name: str, arguments: Sequence[str], request: SampleRequest) -> None:
    model = {"model.init_from_checkpoint": name}
    asked = request_for_sampling(Path(name), model, arguments, _FOR_CHECKPOINTS, request.compiled)
    settings = asked.settings(TTSSettings, recipe="tts")
    origin = networks.open_origin(settings.model)
    speak(origin, Provenance.of_origin(origin), settings, request)


def speak(
    origin: Origin,
    provenance: Provenance,
    settings: TTSSettings,
    request: SampleRequest,
    trained: Checkpoint | None = None,
) -> None:
    request.refuse_all_but("steps", "guidance", "frames", "samples_per_prompt", making="speech")
    device, options = World.from_environment(request.device).device, settings.sampler
    if request.steps:
        options = dataclasses.replace(options, num_step=request.steps)
    if request.guidance:  # The option counts from 1, and OmniVoice's scale from 0.
        options = dataclasses.replace(options, guidance_scale=request.guidance - 1)
    provenance.languages.check(settings.speech.language)
    codec = open_codec(provenance, settings, origin, device)
    prompts = _prompts(request, settings.speech, origin.audio, codec)
    network = networks.load_network(origin, settings, device, trained)
    sampler = Sampler(network, origin.tokenizer, options)
    stems, batches = request.stems(digits=5), request.batches()
    with progress_bar("sampling", sum(map(len, batches))) as advance:
        for batch in batches:
            spoken = sampler(
                [prompts[place] for place in batch.places], batch.seed, batch.places[0]
            )
            for sample, codes in zip(batch, spoken, strict=True):
                write_speech(stems[sample], prompts[sample.place].text, codes, codec)
                advance()
    written = sum(request.ranks.gather(sum(map(len, batches))))
    log.info(f"Wrote {written:,} samples to {request.output}")
    if not codec:
        log.info("They are codes without sound. For WAV files, give the codec as model.codec=...")


def open_codec(
    provenance: Provenance, settings: TTSSettings, origin: Origin, device: torch.device
) -> Codec | None:
    folder = provenance.codec_folder(settings.model.codec, origin)
    if folder is None:
        return None
    if not settings.model.codec and not can_run_codec():
        log.warning(f"No WAV is written, since {folder} needs torchaudio: pip install torchaudio")
        return None
    codec = Codec(folder, device)
    codec.check_fits(origin.audio)
    return codec


def write_speech(stem: Path, text: str, codes: Codes, codec: Codec | None) -> None:
    with atomically(stem.with_suffix(".npy")) as draft, draft.open("wb") as file:
        np.save(file, codes.astype(np.int16 if codes.max() < 2**15 else np.int32))
    write_text(stem.with_suffix(".txt"), f"{text}\n")
    if codec:
        write_wav(stem.with_suffix(".wav"), codec.decode(codes), codec.sample_rate)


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
