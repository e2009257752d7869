"""The text_diffusion recipe's settings."""

from dataclasses import dataclass
from typing import Literal

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Fraction,
    Location,
    NonNegative,
    Text,
    Whole,
)
from trainer.config.settings import (
    AdapterSettings,
    HeldOutSettings,
    LoaderSettings,
    OptimizerSettings,
    ScheduleSettings,
    Settings,
)
from trainer.errors import SettingError, UserError
from trainer.models.diffusion_gemma.settings import Lengths, SamplerSettings, refuse_compiling
from trainer.recipes.text_diffusion.pubmedqa import INSTRUCTIONS


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(AdapterSettings, Lengths):
    model: Location
    """A folder or Hugging Face id."""
    data: DataSource
    """A file, folder, glob, URL, list or mixture."""
    answers: Fixed[Literal["plain", "long", "short"]] = "plain"
    """What the model learns to write: `plain`, `long` or `short`."""
    instructions: str | None = None
    """The system turn. Null takes the one that goes with `answers`, and empty text leaves it
    out."""
    global_batch_size: Count | None = None
    """Records per step, which must divide among all ranks and micro-batches. Null is 2."""
    batch_size_per_gpu: Count | None = None
    """Records per micro-batch, as an alternative to `global_batch_size`."""
    self_conditioning: Fraction = 0.5
    """The chance that the decoder is trained with its own earlier prediction as an input."""
    decoder_loss_weight: NonNegative = 1.0
    """The weight of the cross-entropy over one corrupted canvas per record."""
    encoder_loss_weight: NonNegative = 1.0
    """The weight of the next-token cross-entropy over prompt and response."""
    stop_gradient_from_denoiser_to_encoder: bool = False
    """Detach the encoder's keys and values, so that the decoder's loss does not pass through."""
    lora_rank: Fixed[Whole] = 4
    grad_clip: NonNegative = 1.0
    """Limit on the gradient norm; 0 is none."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if not (self.global_batch_size or self.batch_size_per_gpu):
            object.__setattr__(self, "global_batch_size", 2)
        elif self.global_batch_size and self.batch_size_per_gpu:
            raise SettingError("batch_size_per_gpu", "needs text_diffusion.global_batch_size=null.")
        if not (self.decoder_loss_weight or self.encoder_loss_weight):
            raise SettingError("decoder_loss_weight", "and encoder_loss_weight cannot both be 0.")

    @property
    def system_text(self) -> str | None:
        return INSTRUCTIONS.get(self.answers) if self.instructions is None else self.instructions


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings(HeldOutSettings):
    batch_size: Count = 2
    """Records that a GPU samples at once."""
    batches: Count | None = None
    """Batches to evaluate from each split, over all ranks. Null is all."""
    at_end: bool = True
    """False leaves the last evaluation to `eval`."""


@dataclass(frozen=True, kw_only=True)
class RecordLoaderSettings(LoaderSettings):
    caption_field: Text = "prompt"
    """The prompts' column."""
    response_field: Fixed[Text] = "response"
    """The responses' column."""


@dataclass(frozen=True, kw_only=True)
class TextDiffusionSettings(Settings):
    text_diffusion: ObjectiveSettings
    sampler: SamplerSettings
    evaluation: EvaluationSettings
    optimizer: OptimizerSettings
    lr_scheduler: ScheduleSettings
    dataloader: RecordLoaderSettings

    def __post_init__(self) -> None:
        if self.dataloader.response_field == self.dataloader.caption_field:
            raise SettingError("dataloader.response_field", "must differ from caption_field.")
        self.evaluation.check_source(self.text_diffusion.data)
        refuse_compiling(self.training)

    @property
    def states_global_batch(self) -> bool:
        return bool(self.text_diffusion.global_batch_size)

    def global_batch(self, ranks: int) -> int:
        own, rounds = self.text_diffusion, self.training.gradient_accumulation_steps
        return own.global_batch_size or (own.batch_size_per_gpu or 0) * ranks * rounds

    def micro_batch(self, ranks: int) -> int:
        total, rounds = self.global_batch(ranks), self.training.gradient_accumulation_steps
        if total % (parts := ranks * rounds):
            key = "text_diffusion.global_batch_size"
            raise UserError(
                f"{key}={total} is the global batch, and does not divide among {ranks} rank(s) × "
                f"training.gradient_accumulation_steps={rounds}. Make it a multiple of {parts}, "
                f"such as {key}={total + -total % parts}."
            )
        return total // parts
