"""Before and after: the reference and the policy, from the same prompt and noise."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.compute.world import World
from trainer.engine.recipe import SavedRun
from trainer.errors import UserError
from trainer.io.files import atomically, write_json
from trainer.io.media import tile
from trainer.io.previews import can_preview, forgiving
from trainer.io.terminal import log, progress_bar
from trainer.models.family import Batch, SampleRequest
from trainer.models.sd3.encoders import CLIP_POSITIONS, Autoencoder, PromptEncoder
from trainer.models.sd3.flow import Prompts, denoise
from trainer.models.sd3.folder import SD3Folder
from trainer.recipes.dpo.networks import Networks, load_networks, saved_base
from trainer.recipes.dpo.pairs import Pairs
from trainer.recipes.dpo.settings import DPOSettings

# What verl-omni's data is prepared with.
_NEGATIVE_PROMPT = " "


def before_and_after(
    networks: Networks, base: SD3Folder, steps: int, noise: Tensor, prompts: Prompts
) -> Tensor:
    """Latents [B, 2, C, h, w]."""
    prompts = prompts.for_each_of(1, noise.device)
    predictors = (networks.reference, networks.policy)
    return torch.stack([denoise(p, base.scheduler(), steps, noise, prompts) for p in predictors], 1)


def write_sheet(path: Path, autoencoder: Autoencoder, rows: Sequence[Tensor]) -> None:
    grid = np.array([[autoencoder.decode(latent) for latent in row] for row in rows])
    with atomically(path) as draft:
        tile(grid).save(draft, "PNG")


class Previewer:
    """Uses the embeddings of the data's first pairs, so it loads no text encoder."""

    def __init__(self, settings: DPOSettings, base: SD3Folder, world: World, pairs: list[Pairs]):
        self._settings, self._base, self._world, self._pairs = settings, base, world, pairs
        self._enabled = can_preview(settings.experiment.sample_every, lambda: base.component("vae"))

    def write(self, stem: Path, networks: Networks) -> None:
        """Every rank samples, since the network may be sharded; the first one decodes."""
        if not self._enabled:
            return
        seed, steps = self._settings.training.seed, self._settings.dpo.sample_steps
        device, shape = self._world.device, self._pairs[0].latents.shape[1:]
        noises = Draws(seed, 0, range(len(self._pairs))).normal("sample", 1, *shape)
        rows = [
            before_and_after(networks, self._base, steps, noise, pair.prompts)[0]
            for noise, pair in zip(noises.to(device), self._pairs, strict=True)
        ]
        if self._world.is_leader:
            with forgiving(stem):
                write_sheet(stem.with_suffix(".png"), Autoencoder(self._base, device), rows)


def write_samples(run: SavedRun[DPOSettings], request: SampleRequest) -> None:
    """One picture per sample. Sizes default to those of the data's first pair."""
    request.refuse(
        "layout", "image", "video", "video_frames", "condition_noise", making="SD3's pictures"
    )
    if (
        request.motion is not None
        or request.frames not in (None, 1)
        or request.format not in (None, "png")
    ):
        raise UserError("SD3 makes still pictures: --motion, --frames and --format do not apply.")
    dpo, base = run.settings.dpo, saved_base(run)
    device = World.from_environment(request.device).device
    recorded = run.checkpoint.within("recipe").values
    autoencoder = Autoencoder(base, device)
    sides = [
        latent_side(name, pixels, autoencoder, base) if pixels else recorded[name]
        for name, pixels in (("height", request.height), ("width", request.width))
    ]
    steps, scale = request.steps or dpo.sample_steps, request.guidance or dpo.guidance_scale
    negative = request.negative_prompt
    if scale <= 1 and negative is not None:
        log.warning("--negative-prompt has no effect at guidance 1.")
    negative = None if scale <= 1 else _NEGATIVE_PROMPT if negative is None else negative
    t5_positions = request.prompt_length or max(1, recorded["text_tokens"] - CLIP_POSITIONS)
    stems, batches = request.stems(), request.batches()
    # The text encoders are the largest part, and are gone before the transformer loads.
    encoded = _encode(PromptEncoder(base, device, t5_positions), request.prompts, batches, negative)
    networks = dataclasses.replace(load_networks(run, base, device), guidance_scale=scale)

    details = {"seed": request.seed, "steps": steps, "guidance": scale, "negative_prompt": negative}
    with progress_bar("before | after", sum(map(len, batches))) as advance:
        for batch in batches:
            draws = Draws(batch.seed, 0, batch.places)
            noise = draws.normal("sample", base.config.in_channels, *sides).to(device)
            rows = before_and_after(networks, base, steps, noise, encoded[batch.places])
            for sample, row in zip(batch, rows, strict=True):
                path = stems[sample].with_suffix(".png")
                write_sheet(path, autoencoder, [row])
                made = {"prompt": request.prompts[sample.place], "index": sample.place}
                write_json(path.with_suffix(".json"), made | {"sample": sample.number} | details)
                advance(str(path))


def latent_side(name: str, pixels: int, autoencoder: Autoencoder, base: SD3Folder) -> int:
    unit = autoencoder.stride * base.config.patch_size
    most = unit * base.config.pos_embed_max_size
    if pixels % unit or pixels > most:
        raise UserError(f"--{name} must be a multiple of {unit}, up to {most}, not {pixels}.")
    return pixels // autoencoder.stride


def _encode(
    encoder: PromptEncoder, texts: Sequence[str], batches: Sequence[Batch], negative: str | None
) -> dict[range, Prompts]:
    negatives = [] if negative is None else [encoder(negative)]
    prompts = {}
    for places in {batch.places for batch in batches}:
        encoded = [encoder(texts[place]) for place in places] + negatives * len(places)
        parts = (
            torch.stack(part).unflatten(0, (-1, len(places))) for part in zip(*encoded, strict=True)
        )
        prompts[places] = Prompts(*parts)
    return prompts
