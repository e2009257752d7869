"""The Higgs Audio v2 codec, and audio files."""

import importlib.util
import wave
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from trainer.errors import UserError
from trainer.io.files import atomically, read_json
from trainer.io.locations import locate_model
from trainer.io.weights import TRANSFORMERS_FILE, StoredWeights
from trainer.models.omnivoice.inputs import Codes
from trainer.models.omnivoice.settings import AudioConfig
from trainer.models.pretrained import refusing

Waveform = NDArray[np.float32]

CODEC_FOLDER = "audio_tokenizer"
_PEAK = 0.9
# A playlist could otherwise make FFmpeg open other files, or addresses.
_THIS_FILE_ONLY = {"protocol_whitelist": "none"}


def locate_codec(name: str | Path) -> Path:
    """Find a codec by its folder or hub id, or by those of a checkpoint that holds one."""
    folder = locate_model(name)
    folder = folder / CODEC_FOLDER if (folder / CODEC_FOLDER).is_dir() else folder
    if read_json(folder / "config.json").get("model_type") != "higgs_audio_v2_tokenizer":
        raise UserError(f"{name} is not a Higgs Audio v2 tokenizer, and has no {CODEC_FOLDER}/.")
    return folder


def can_run_codec() -> bool:
    return importlib.util.find_spec("torchaudio") is not None


class Codec:
    def __init__(self, folder: Path, device: torch.device) -> None:
        if not can_run_codec():
            raise UserError("The audio codec needs torchaudio: pip install torchaudio")
        from transformers import HiggsAudioV2TokenizerModel

        self._folder = folder
        # Some of its convolutions are too wide for MPS.
        self._device = torch.device("cpu") if device.type == "mps" else device
        with refusing(f"{folder}: the codec cannot be loaded"):
            loaded: Any = HiggsAudioV2TokenizerModel.from_pretrained(
                folder,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        StoredWeights(folder, TRANSFORMERS_FILE).check_finite()
        model, report = loaded
        if missing := sorted(report["missing_keys"]):
            raise UserError(f"{folder}: the codec's weights lack {missing[0]}.")
        self._model = model.to(self._device).eval()
        self.sample_rate: int = model.config.sample_rate
        self.frame_rate: float = self.sample_rate / model.config.hop_length

    def check_fits(self, audio: AudioConfig) -> None:
        config = self._model.config
        own = (config.num_quantizers, config.codebook_size)
        if own != (audio.num_audio_codebook, audio.audio_mask_id):
            raise UserError(
                f"{self._folder} has {own[0]} codebooks of {own[1]} codes, but the model has "
                f"{audio.num_audio_codebook} of {audio.audio_mask_id}."
            )

    @torch.no_grad()
    def encode_file(self, path: Path) -> tuple[Codes, float]:
        """Return the codes [C, T] of an audio file scaled to the usual peak, and its seconds."""
        waveform = read_audio(path, self.sample_rate)
        seconds = len(waveform) / self.sample_rate
        if seconds * self.frame_rate < 1:
            raise UserError(f"{path} holds {seconds:.3f} s of audio, which is less than a frame.")
        scaled = torch.from_numpy(waveform * (_PEAK / (np.abs(waveform).max() + 1e-7)))
        codes = self._model.encode(scaled.to(self._device)[None, None]).audio_codes
        return codes[0].cpu().numpy(), seconds

    @torch.no_grad()
    def decode(self, codes: Codes) -> Waveform:
        batch = torch.from_numpy(codes).to(self._device)[None]
        return self._model.decode(batch).audio_values[0, 0].cpu().numpy()


def read_audio(path: Path, sample_rate: int) -> Waveform:
    """Read an audio file as mono, at `sample_rate`."""
    import av  # Training on stored codes does without it.

    resampler = av.AudioResampler("fltp", rate=sample_rate)
    try:
        with path.open("rb") as file, av.open(file, "r", options=_THIS_FILE_ONLY) as media:
            if not media.streams.audio:
                raise UserError(f"{path} has no audio.")
            parts = [part for frame in media.decode(audio=0) for part in resampler.resample(frame)]
            parts += resampler.resample(None)
    except (OSError, ValueError, av.FFmpegError) as error:
        cause = getattr(error, "strerror", None) or error
        raise UserError(f"{path} cannot be read as audio: {cause}.") from None
    channels = [part.to_ndarray().mean(0) for part in parts]
    waveform = np.concatenate([np.empty(0, np.float32), *channels])
    if not np.isfinite(waveform).all():
        raise UserError(f"{path} holds samples that are not numbers.")
    return waveform


def write_wav(path: Path, waveform: Waveform, sample_rate: int) -> None:
    with atomically(path) as temporary, wave.open(str(temporary), "wb") as file:
        file.setparams((1, 2, sample_rate, 0, "NONE", ""))
        file.writeframes((waveform.clip(-1, 1) * 32767).round().astype("<i2").tobytes())
