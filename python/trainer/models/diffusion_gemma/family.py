"""DiffusionGemma as the commands use it: loaded, answering prompts, and exported."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from trainer.compute.draws import Draws
from trainer.compute.placement import Place, for_inference
from trainer.compute.world import World
from trainer.config import schema
from trainer.config.load import model_settings
from trainer.config.settings import AdapterSettings, InferenceSettings
from trainer.errors import UserError
from trainer.io.terminal import log
from trainer.models.completions import write_completions
from trainer.models.diffusion_gemma.checkpoint import MODEL_TYPE, Pretrained
from trainer.models.diffusion_gemma.sampler import Sampler
from trainer.models.diffusion_gemma.settings import Lengths, SamplerSettings, refuse_compiling
from trainer.models.diffusion_gemma.text import Encoder
from trainer.models.family import Batch, Description, Model, SampleRequest, tuning_method
from trainer.models.library import LibraryNetwork, Reader
from trainer.models.lora import Merger, WholeReader, merger
from trainer.models.lora import library as peft_lora
from trainer.models.pretrained import config_in
from trainer.runs import migrations
from trainer.runs.checkpoint_format import Checkpoint, overlaid

# How an export was trained to be asked, which transformers' files have no place for.
RECORD = "sampling.json"
_TARGETS = r".*\.((q|k|v|o|gate|up|down)_proj|router\.proj)"
# The Gemma example holds each of these pairs as one matrix, so the first has the second's A.
_SHARED_A = {"up_proj": "gate_proj", "v_proj": "k_proj"}
_A, _B = "lora_A.default.weight", "lora_B.default.weight"


@dataclass(frozen=True, kw_only=True)
class _Prompting(Lengths):
    instructions: str | None = None


@dataclass(frozen=True, kw_only=True)
class _Standalone:
    text_diffusion: _Prompting
    training: InferenceSettings
    sampler: SamplerSettings

    def __post_init__(self) -> None:
        refuse_compiling(self.training)


@dataclass
class DiffusionGemmaModel(Model):
    options = ("steps", "prompt_length")

    base: Pretrained
    lengths: Lengths
    instructions: str | None
    sampler: SamplerSettings
    kernels: InferenceSettings
    lora: AdapterSettings = field(default_factory=AdapterSettings)
    seed: int = 0
    trained: Checkpoint | None = None

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        return config_in(folder).get("model_type") == MODEL_TYPE

    @classmethod
    def open(cls, name: str, overrides: dict[str, str], weights: str | None) -> Self:
        """Open a model. Overrides come first, then an export's record, then the model's config."""
        base = Pretrained(name)
        path = base.folder / RECORD
        recorded = {
            "text_diffusion.canvas_length": base.canvas_length,
            "training.mixed_precision": "bf16" if base.is_bfloat16 else "no",
            **(migrations.TEXT_SAMPLING.read(path) if path.exists() else {}),
        }
        given = model_settings(_Standalone, path, recorded, overrides)
        prompting = given.text_diffusion
        return cls(base, prompting, prompting.instructions, given.sampler, given.training)

    def place(self, place: Place, trains: bool = False) -> LibraryNetwork:
        network = self.base.outline()
        read = self.base.reader(network)
        if self.lora.rank:
            add_adapter(network, self.lora)
            read = with_fresh_adapter(network, read, self.seed)
        if not trains:
            network.requires_grad_(False)
        place(network, overlaid(read, self.trained, "model."))
        return network

    def sample(self, request: SampleRequest) -> None:
        if request.steps == 1:
            raise UserError(
                "--steps counts the times from noise to text, so it must be at least 2."
            )
        tokenizer = self.base.tokenizer
        longest = request.prompt_length or self.lengths.prompt_length
        lengths = replace(self.lengths, prompt_length=longest)
        examples = list(map(Encoder(tokenizer, lengths, self.instructions), request.prompts))
        if cut := [number for number, example in enumerate(examples, 1) if example.cuts]:
            log.warning(
                f"{len(cut):,} of the prompts, first number {cut[0]}, lose their end beyond "
                f"{longest} tokens. Raise --prompt-length."
            )
        network = self.place(for_inference(World(device=request.world.device), self.kernels).place)
        options = replace(self.sampler, steps=request.steps or self.sampler.steps)
        sampler = Sampler(network, options, lengths, tokenizer.stop_ids)
        unfinished: set[int] = set()

        def texts(batch: Batch) -> Iterator[str]:
            prompts = [examples[place].prompt for place in batch.places]
            generations = sampler(prompts, batch.seed, batch.places[0])
            for place, generation in zip(batch.places, generations, strict=True):
                if not generation.has_stopped:
                    unfinished.add(place)
                yield tokenizer.decode(generation.ids)

        write_completions(request, texts)
        for place in sorted(set().union(*request.world.gather(unfinished))):
            log.warning(
                f"The response to prompt {place + 1} is cut off at {lengths.response_length} "
                "tokens. Raise text_diffusion.canvases."
            )

    def describe(self) -> Description:
        method = tuning_method("to denoise the responses to prompts", self.lora.rank)
        return Description(
            title="A DiffusionGemma model",
            method=method if self.trained else None,
            base=self.base.name,
            base_folder=self.base.folder,
            library="transformers",
            task="text-generation",
            usage="from transformers import DiffusionGemmaForBlockDiffusion\n\n"
            'model = DiffusionGemmaForBlockDiffusion.from_pretrained("MODEL")',
        )

    def export(self, folder: Path) -> None:
        """Write transformers' layout with any adapter merged in, one tensor at a time."""
        assert self.trained is not None
        tune = _merger(self.trained.read, self.trained.names(), self.lora.lora_scale)
        self.base.write(folder, tune, canvas_length=self.lengths.canvas_length)
        record = {
            "text_diffusion.instructions": self.instructions,
            **{f"text_diffusion.{f.name}": getattr(self.lengths, f.name) for f in fields(Lengths)},
            "training.mixed_precision": self.kernels.mixed_precision,
            **{f"sampler.{key}": value for key, value in schema.flatten(self.sampler).items()},
        }
        migrations.TEXT_SAMPLING.write(folder / RECORD, record)


def add_adapter(network: LibraryNetwork, settings: AdapterSettings) -> None:
    """Add the Gemma example's LoRA: on linear layers and routers, but on no expert."""
    peft_lora.add_lora(network, peft_lora.lora_config(settings, _TARGETS))
    for name, module in list(network.named_modules()):
        if (owner := _owner_of_a(name)) != name:
            module.lora_A = network.get_submodule(owner).lora_A


def with_fresh_adapter(network: LibraryNetwork, stored: Reader, seed: int) -> Reader:
    """Add a new adapter's weights: A is uniform within ±√(6 / inputs), and B is zero."""
    otherwise = peft_lora.with_fresh_adapter(network, stored, seed)
    inputs = {name: parameter.shape[-1] for name, parameter in network.named_parameters()}

    def read(name: str, rows: slice) -> Tensor:
        if not name.endswith(_A):
            return otherwise(name, rows)
        uniform = Draws(seed, 0, range(rows.start, rows.stop)).uniform(name, inputs[name])
        return torch.from_numpy(2 * uniform - 1).float() * math.sqrt(6 / inputs[name])

    return read


def _merger(saved: WholeReader, names: Iterable[str], scale: float) -> Merger:
    """Return a merger of the saved adapter. A shared A was saved once, under its owner's name."""
    sources = {name: name for name in names}
    for layer in [name.removesuffix(f".{_B}") for name in sources if name.endswith(_B)]:
        sources[f"{layer}.{_A}"] = f"{_owner_of_a(layer)}.{_A}"
    return merger(lambda name: saved(sources[name]), sources, scale)


def _owner_of_a(module: str) -> str:
    parent, dot, name = module.rpartition(".")
    return parent + dot + _SHARED_A.get(name, name)
