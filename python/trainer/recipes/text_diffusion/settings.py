"""The text_diffusion recipe's settings. docs/text-diffusion.md explains each one."""

from dataclasses import dataclass
from typing import Annotated, Literal

from trainer.config.schema import (
    Count,
    DataSource,
    Fixed,
    Fraction,
    Location,
    Mark,
    NonNegative,
    Positive,
    Text,
    Whole,
)
from trainer.config.settings import LoaderSettings, OptimizerSettings, ScheduleSettings, Settings
from trainer.errors import SettingError, UserError
from trainer.models.diffusion_gemma.sampler import SamplerSettings
from trainer.models.diffusion_gemma.text import Lengths
from trainer.recipes.text_diffusion.pubmedqa import INSTRUCTIONS


@dataclass(frozen=True, kw_only=True)
class ObjectiveSettings(Lengths):
    model: Location
    data: DataSource
    test_data: Annotated[Text | list[Text], Mark.PATH] | None = None
    holdout: Fixed[Whole] = 0
    answers: Fixed[Literal["plain", "long", "short"]] = "plain"
    # Null takes the ones that go with `answers`, and empty text means none.
    instructions: str | None = None
    # Over all ranks and rounds of accumulation.
    batch_size: Count = 2
    self_conditioning: Fraction = 0.5
    decoder_loss_weight: NonNegative = 1.0
    encoder_loss_weight: NonNegative = 1.0
    stop_gradient_from_denoiser_to_encoder: bool = False
    # Zero trains every weight of the text model.
    lora_rank: Fixed[Whole] = 4
    # Null means the rank.
    lora_alpha: Fixed[Positive | None] = None
    grad_clip: NonNegative = 1.0

    def __post_init__(self) -> None:
        if self.lora_alpha and not self.lora_rank:
            raise SettingError("lora_alpha", "applies only with text_diffusion.lora_rank above 0.")
        if not (self.decoder_loss_weight or self.encoder_loss_weight):
            raise SettingError("decoder_loss_weight", "and encoder_loss_weight cannot both be 0.")
        if self.holdout and isinstance(self.data, dict):
            raise SettingError("holdout", "cannot be used with a mixture. Set it to 0.")

    @property
    def system_text(self) -> str | None:
        return INSTRUCTIONS.get(self.answers) if self.instructions is None else self.instructions

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.lora_rank if self.lora_alpha else 1.0


@dataclass(frozen=True, kw_only=True)
class EvaluationSettings:
    batch_size: Count = 2
    # Of each split. Null is all.
    batches: Count | None = None
    when_finished: bool = True


@dataclass(frozen=True, kw_only=True)
class RecordLoaderSettings(LoaderSettings):
    caption_field: Text = "prompt"
    response_field: Fixed[Text] = "response"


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
        if self.training.compile:
            raise SettingError(
                "training.compile",
                "does not apply: each layer is called in more ways than torch.compile keeps.",
            )

    def micro_batch(self, ranks: int) -> int:
        total, rounds = self.text_diffusion.batch_size, self.training.gradient_accumulation_steps
        if total % (parts := ranks * rounds):
            raise UserError(
                f"text_diffusion.batch_size={total} is the global batch, and does not divide among "
                f"{ranks} rank(s) × training.gradient_accumulation_steps={rounds}. Make it a "
                f"multiple of {parts}, such as text_diffusion.batch_size={total + -total % parts}."
            )
        return total // parts
