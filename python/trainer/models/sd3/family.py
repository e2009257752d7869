"""A tuned SD3 beside its reference: their rectified flow, and loading, sampling and export."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers.loaders.lora_pipeline import SD3LoraLoaderMixin
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.compute.placement import Place, for_inference
from trainer.compute.world import World
from trainer.config.settings import InferenceSettings, PeftSettings
from trainer.errors import UserError
from trainer.io.files import atomically, write_json
from trainer.io.media import tile
from trainer.io.terminal import log, progress_bar
from trainer.models.family import Batch, Description, Model, SampleRequest
from trainer.models.library import LibraryNetwork
from trainer.models.lora import library as peft_lora
from trainer.models.sd3.folder import (
    CLIP_POSITIONS,
    Autoencoder,
    PromptEncoder,
    SD3Folder,
    transformer_blueprint,
)
from trainer.runs.checkpoint_format import Checkpoint, overlaid

# What verl-omni's data is prepared with.
_NEGATIVE_PROMPT = " "


@dataclass(frozen=True)
class Prompts:
    """Embeddings [branches, B, L, D] and [branches, B, Dp]. A second branch is the negative."""

    tokens: Tensor
    pooled: Tensor

    def for_each_of(self, copies: int, device: torch.device) -> "Prompts":
        parts = (self.tokens, self.pooled)
        return Prompts(*(part.to(device).float().repeat_interleave(copies, 1) for part in parts))


# From noisy latents, timesteps and prompts to velocities.
Predictor = Callable[[Tensor, Tensor, Prompts], Tensor]


def training_levels(scheduler: Any, normal: Tensor) -> tuple[Tensor, Tensor]:
    """Return sigmas and timesteps from the scheduler's table, at logit-normal positions."""
    length = len(scheduler.timesteps)
    positions = (length * normal.sigmoid()).long().clamp(max=length - 1)
    return scheduler.sigmas[positions], scheduler.timesteps[positions]


def add_noise(clean: Tensor, noise: Tensor, sigmas: Tensor) -> Tensor:
    sigmas = sigmas.view(-1, 1, 1, 1)
    return (1 - sigmas) * clean + sigmas * noise


def guide(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    return negative + scale * (positive - negative)


def predict(
    network: LibraryNetwork, scale: float, noisy: Tensor, timesteps: Tensor, prompts: Prompts
) -> Tensor:
    """Predict guided fp32 velocities. Both branches share a pass, so weights are gathered once."""
    branches = len(prompts.tokens)
    velocities = network(
        lambda transformer: transformer(
            hidden_states=noisy.repeat(branches, 1, 1, 1),
            timestep=timesteps.repeat(branches),
            encoder_hidden_states=prompts.tokens.flatten(0, 1),
            pooled_projections=prompts.pooled.flatten(0, 1),
        ).sample.to(torch.float32, copy=True)  # FSDP's hook would be lost on a view.
    )
    if branches == 1:
        return velocities
    positive, negative = velocities.chunk(2)
    return guide(positive, negative, scale)


@torch.no_grad()
def denoise(
    predictor: Predictor, scheduler: Any, steps: int, noise: Tensor, prompts: Prompts
) -> Tensor:
    scheduler.set_timesteps(steps, noise.device)
    latents = noise
    for timestep in scheduler.timesteps:
        velocities = predictor(latents, timestep.expand(len(latents)), prompts)
        latents = scheduler.step(velocities, timestep, latents).prev_sample
    return latents


@dataclass(frozen=True)
class Networks:
    """The policy and its reference: one network with an adapter, or two networks."""

    trained: LibraryNetwork
    frozen_copy: LibraryNetwork | None
    guidance_scale: float

    def policy(self, noisy: Tensor, timesteps: Tensor, prompts: Prompts) -> Tensor:
        return predict(self.trained, self.guidance_scale, noisy, timesteps, prompts)

    def reference(self, noisy: Tensor, timesteps: Tensor, prompts: Prompts) -> Tensor:
        network = self.frozen_copy or self.trained
        with peft_lora.without_adapter(network):
            return predict(network, self.guidance_scale, noisy, timesteps, prompts)

    def before_and_after(
        self, base: SD3Folder, steps: int, noise: Tensor, prompts: Prompts
    ) -> Tensor:
        """Sample the reference and the policy, and return latents [B, 2, C, h, w]."""
        prompts, sides = prompts.for_each_of(1, noise.device), (self.reference, self.policy)
        return torch.stack([denoise(p, base.scheduler(), steps, noise, prompts) for p in sides], 1)


@dataclass(kw_only=True)
class SD3Model(Model):
    options = (
        "steps",
        "guidance",
        "negative_prompt",
        "height",
        "width",
        "prompt_length",
        "frames",
        "format",
    )
    makes = "SD3's pictures"

    base: SD3Folder
    lora: PeftSettings
    guidance_scale: float
    steps: int
    kernels: InferenceSettings
    seed: int
    trained: Checkpoint | None = None
    # The latent `height` and `width`, and the `text_tokens`, that it was trained on.
    sizes: Mapping[str, int] = field(default_factory=dict)

    def place(self, place: Place) -> Networks:
        base, copy = self.base, None
        policy = transformer_blueprint(base.config)
        read = policy.reader(base.weights)
        if self.lora.rank:
            peft_lora.add_lora(policy, peft_lora.lora_config(self.lora))
            read = peft_lora.with_fresh_adapter(policy, read, self.seed)
        else:
            copy = transformer_blueprint(base.config)
            _round_alike(policy, copy)
            place(copy, copy.reader(base.weights))
        place(policy, overlaid(read, self.trained, "model."))
        return Networks(policy, copy, self.guidance_scale)

    def load(self, device: torch.device) -> Networks:
        """Load the networks whole on one device, in the precision of training."""
        return self.place(for_inference(World(device=device), self.kernels).place)

    def sample(self, request: SampleRequest) -> None:
        """Write one picture per sample, with the reference's beside the policy's."""
        if request.frames not in (None, 1) or request.format not in (None, "png"):
            raise UserError("SD3 makes still pictures: --frames and --format do not apply.")
        base, device, batches = self.base, request.world.device, request.batches()
        autoencoder = Autoencoder(base, device)
        sides = [
            latent_side(name, pixels, autoencoder, base) if pixels else self.sizes[name]
            for name, pixels in (("height", request.height), ("width", request.width))
        ]
        steps, scale = request.steps or self.steps, request.guidance or self.guidance_scale
        negative = request.negative_prompt
        if scale <= 1 and negative is not None:
            log.warning("--negative-prompt has no effect at guidance 1.")
        negative = None if scale <= 1 else _NEGATIVE_PROMPT if negative is None else negative
        t5_positions = request.prompt_length or max(1, self.sizes["text_tokens"] - CLIP_POSITIONS)
        # The text encoders are the largest part, and are gone before the transformer loads.
        encoded = _encode(
            PromptEncoder(base, device, t5_positions), request.prompts, batches, negative
        )
        networks = replace(self.load(device), guidance_scale=scale)

        details = {
            "seed": request.seed,
            "steps": steps,
            "guidance": scale,
            "negative_prompt": negative,
        }
        with progress_bar("before | after", sum(map(len, batches))) as advance:
            for batch in batches:
                draws = Draws(batch.seed, 0, batch.places)
                noise = draws.normal("sample", base.config.in_channels, *sides).to(device)
                rows = networks.before_and_after(base, steps, noise, encoded[batch.places])
                for sample, row in zip(batch, rows, strict=True):
                    write_sheet(path := request.file(sample, ".png"), autoencoder, [row])
                    made = {"prompt": request.prompts[sample.place], "index": sample.place}
                    write_json(
                        path.with_suffix(".json"), made | {"sample": sample.number} | details
                    )
                    advance(str(path))

    def describe(self) -> Description:
        if rank := self.lora.rank:
            usage = (
                "from diffusers import StableDiffusion3Pipeline\n\n"
                'pipe = StableDiffusion3Pipeline.from_pretrained("BASE_MODEL")\n'
                'pipe.load_lora_weights("MODEL")'
            )
        else:
            usage = (
                "from diffusers import SD3Transformer2DModel, StableDiffusion3Pipeline\n\n"
                'tuned = SD3Transformer2DModel.from_pretrained("MODEL", subfolder="transformer")\n'
                'pipe = StableDiffusion3Pipeline.from_pretrained("BASE_MODEL", transformer=tuned)'
            )
        return Description(
            title=f"A LoRA of rank {rank} for SD3" if rank else "A transformer for SD3",
            method="It was trained by Diffusion-DPO, towards the winners of pairs of pictures.",
            base=self.base.name,
            base_folder=self.base.folder,
            library="diffusers",
            task="text-to-image",
            usage=usage,
            can_sample=False,
        )

    def export(self, folder: Path) -> None:
        """Write a LoRA for `load_lora_weights`, or else the transformer and scheduler."""
        saved = self.trained
        assert saved is not None
        if not self.lora.rank:
            self.base.write_transformer({name: saved.read(name) for name in saved.names()}, folder)
            return
        SD3LoraLoaderMixin.save_lora_weights(
            folder,
            transformer_lora_layers=dict(peft_lora.adapter_state(saved.names(), saved.read)),
            # Without it, diffusers would take alpha to be the rank.
            transformer_lora_adapter_metadata=peft_lora.lora_config(self.lora).to_dict(),
        )


def write_sheet(path: Path, autoencoder: Autoencoder, rows: Sequence[Tensor]) -> None:
    grid = np.array([[autoencoder.decode(latent) for latent in row] for row in rows])
    with atomically(path) as temporary:
        tile(grid).save(temporary, "PNG")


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


def _round_alike(policy: LibraryNetwork, copy: LibraryNetwork) -> None:
    """Freeze the copy, but keep its outputs the policy's bit for bit: beta magnifies any gap."""
    # Autocast rounds matrices the same whatever type they are kept in, but not the norms' weights.
    # Marked as trained, those stay in fp32 like the policy's. They never get a gradient.
    for parameter in copy.parameters():
        parameter.requires_grad_(parameter.ndim == 1)
    # For a strided input, torch picks one kernel if the weight trains and another if not.
    for module in (*policy.modules(), *copy.modules()):
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
