"""Any causal language model as the commands use it: loaded, continuing prompts, and exported."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from peft import LoraConfig
from torch import Tensor, nn
from transformers import (
    GenerationConfig,
    LogitsProcessor,
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopPLogitsWarper,
)
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.pytorch_utils import Conv1D

from trainer.compute.placement import Place, for_inference
from trainer.compute.world import World
from trainer.config.load import model_settings
from trainer.config.settings import InferenceSettings
from trainer.errors import UserError
from trainer.io.weights import write_safetensors
from trainer.models.causal_lm.origin import Origin, TextTokenizer
from trainer.models.causal_lm.quantized import (
    QuantizedLinear,
    linear_layers,
    load_quantized,
    quantize,
)
from trainer.models.causal_lm.settings import ModelSettings, SamplerSettings
from trainer.models.completions import write_completions
from trainer.models.family import (
    Batch,
    Description,
    Model,
    SampleRequest,
    derived_seed,
    tuning_method,
)
from trainer.models.library import LibraryNetwork
from trainer.models.lora import library as peft_lora
from trainer.models.pretrained import config_in
from trainer.runs.checkpoint_format import Checkpoint, overlaid


@dataclass(frozen=True, kw_only=True)
class _Standalone:
    sampler: SamplerSettings
    training: InferenceSettings


class CausalNetwork(LibraryNetwork):
    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.quantized: dict[str, QuantizedLinear] = {}

    def adapt(self, model: ModelSettings) -> None:
        """Add any LoRA and quantisation, while still on the meta device."""
        if model.rank:
            peft_lora.add_lora(self, _lora_config(self.model, model))
            if not isinstance(self.model.get_output_embeddings(), nn.Linear):
                raise UserError("model.lora_targets cannot include the output layer.")
        if model.quantization:
            self.quantized = quantize(self, model.quantization)


@dataclass
class CausalLM(Model):
    settings: ModelSettings
    sampler: SamplerSettings
    kernels: InferenceSettings
    seed: int = 0
    trained: Checkpoint | None = None

    def __post_init__(self) -> None:
        self.origin = Origin(self.settings.name_or_path, self.settings.from_scratch)

    @classmethod
    def recognises(cls, folder: Path) -> bool:
        names = config_in(folder).get("architectures")
        known = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
        return isinstance(names, list) and any(name in known for name in names)

    @classmethod
    def open(cls, name: str, overrides: dict[str, str], weights: str | None) -> Self:
        given = model_settings(_Standalone, Path(name), {}, overrides)
        return cls(ModelSettings(name_or_path=name), given.sampler, given.training)

    def place(
        self, place: Place, device: torch.device, network: CausalNetwork | None = None
    ) -> Any:
        """Build the network and load its weights. Any extra heads start at zero."""
        network = network or CausalNetwork(self.origin.outline())
        initial = self.origin.reader(network, self.seed)
        network.adapt(self.settings)
        initial = peft_lora.with_fresh_adapter(network, initial, self.seed)

        def starting(name: str, rows: slice) -> Tensor:
            # From zero, a head sends no noise into the model before it has learnt something.
            return initial(name, rows) if name.startswith("model.") else torch.zeros(())

        read = overlaid(starting, self.trained)
        place(network, read)
        load_quantized(network.quantized, read, device)
        return network

    def sample(self, request: SampleRequest) -> None:
        if request.samples_per_prompt > 1 and not self.sampler.temperature:
            raise UserError(
                "At sampler.temperature=0, all of a prompt's samples would be the same."
            )
        device, tokenizer = request.world.device, self.origin.tokenizer
        network = self.place(for_inference(World(device=device), self.kernels).place, device)
        prompts = [tokenizer.prompt(text) for text in request.prompts]

        def texts(batch: Batch) -> list[str]:
            ids = [prompts[place] for place in batch.places]
            # Negative, or the second prompt would get the noise of the first's second sample.
            seeds = [derived_seed(batch.seed, -place) for place in batch.places]
            return network(continuations, tokenizer, ids, self.sampler, device, seeds)

        write_completions(request, texts)

    def describe(self) -> Description:
        start = "from random weights " * self.settings.from_scratch
        method = tuning_method(f"{start}to predict the next token", self.settings.rank)
        return Description(
            title="A causal language model",
            method=method if self.trained else None,
            base=self.origin.name,
            base_folder=self.origin.folder,
            library="transformers",
            task="text-generation",
            usage="from transformers import AutoModelForCausalLM, AutoTokenizer\n\n"
            'model = AutoModelForCausalLM.from_pretrained("MODEL")\n'
            'tokenizer = AutoTokenizer.from_pretrained("MODEL")',
        )

    def export(self, folder: Path) -> None:
        """Write transformers' layout in fp32, with any adapter merged into unquantised weights."""
        settings = replace(self.settings, quantization=None, lora_rank=self.settings.rank)
        exact = CausalLM(settings, self.sampler, InferenceSettings(), self.seed, self.trained)
        network = exact.place(for_inference(World(), exact.kernels).place, torch.device("cpu"))
        self.origin.write(folder, peft_lora.merged_state(network))
        if self.trained and settings.rank:
            _write_adapter(folder / "adapter", self.origin, settings, self.trained)


def _write_adapter(folder: Path, origin: Origin, model: ModelSettings, trained: Checkpoint) -> None:
    """Write the adapter as peft stores one, for use on a quantised backbone."""
    config = _lora_config(origin.outline(), model)
    config.task_type, config.base_model_name_or_path = "CAUSAL_LM", model.name_or_path
    config.save_pretrained(str(folder))
    names = [name for name in trained.names() if name.startswith("model.")]
    state = peft_lora.adapter_state(names, trained.read)
    weights = {f"base_model.{name}": weight for name, weight in state.items()}
    write_safetensors(folder / "adapter_model.safetensors", weights)


def _lora_config(outline: Any, model: ModelSettings) -> LoraConfig:
    """Build peft's config. By default, the targets are the blocks' linear layers."""
    linear = linear_layers(LibraryNetwork(outline))
    config = peft_lora.lora_config(model, [name.removeprefix("model.") for name in linear])
    config.fan_in_fan_out = any(isinstance(module, Conv1D) for module in linear.values())
    return config


def position_limit(model: Any) -> int | None:
    return getattr(model.config.get_text_config(), "max_position_embeddings", None)


class _Draw(LogitsProcessor):
    """Samples a token and masks the rest, for greedy search. Each row has its own generator."""

    def __init__(self, seeds: Sequence[int], device: torch.device) -> None:
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        rows = zip(scores.softmax(-1), self._generators, strict=True)
        drawn = torch.stack([torch.multinomial(row, 1, generator=own) for row, own in rows])
        return torch.full_like(scores, -torch.inf).scatter(1, drawn, 0.0)


@torch.no_grad()
def continuations(
    model: Any,
    tokenizer: TextTokenizer,
    prompts: Sequence[list[int]],
    sampler: SamplerSettings,
    device: torch.device,
    seeds: Sequence[int] | None = None,
) -> list[str]:
    """Continue the prompts, inside a LibraryNetwork. Ranks that share its weights must all call it.

    With `seeds`, one per prompt, this rank has the whole network, and works on its own.
    """
    longest, limit = max(map(len, prompts)), position_limit(model)
    if limit and longest + sampler.max_new_tokens > limit:
        raise UserError(
            f"A prompt of {longest:,} tokens and sampler.max_new_tokens={sampler.max_new_tokens} "
            f"exceed the model's {limit:,} positions."
        )
    ids = [[tokenizer.end] * (longest - len(prompt)) + prompt for prompt in prompts]
    mask = [[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts]
    chance = LogitsProcessorList()
    if sampler.temperature:
        chance.append(TemperatureLogitsWarper(float(sampler.temperature)))
        if sampler.top_p < 1:
            chance.append(TopPLogitsWarper(sampler.top_p))
        chance.append(_Draw(seeds or range(len(prompts)), device))
    # In place of the model's own, whose penalties and cut-offs would fill in what this leaves out.
    model.generation_config = GenerationConfig(
        max_new_tokens=sampler.max_new_tokens,
        eos_token_id=tokenizer.end,
        pad_token_id=tokenizer.end,
        do_sample=False,
    )
    made = model.generate(
        input_ids=torch.tensor(ids, device=device),
        attention_mask=torch.tensor(mask, device=device),
        logits_processor=chance,
        synced_gpus=seeds is None and dist.is_initialized() and dist.get_world_size() > 1,
    )
    # Decoded with the prompt, since some tokenizers drop the space at the start of a text.
    return [
        tokenizer.decode(prompt + new).removeprefix(tokenizer.decode(prompt))
        for prompt, new in zip(prompts, made[:, longest:].tolist(), strict=True)
    ]
