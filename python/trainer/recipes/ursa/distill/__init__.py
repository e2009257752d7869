"""One-step DiMO distillation of an URSA teacher. docs/distillation-method.md explains it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.load import PACKAGE
from trainer.models.ursa.settings import SamplingRecord
from trainer.recipes.declaration import Declaration
from trainer.recipes.ursa.distill.settings import TARGET_RECORD, DistillSettings

if TYPE_CHECKING:
    from trainer.runs.saved import SavedRun


def _defaults(settings: DistillSettings) -> dict[str, Any]:
    is_begun = (settings.experiment.folder / TARGET_RECORD).exists()
    return settings.defaults_from_model(SamplingRecord.as_settings, is_begun)


def _report_on_a_demo(run: "SavedRun[DistillSettings]") -> None:
    if (
        run.settings.evaluates
        and Path(run.settings.distill.teacher_ckpt).parent == PACKAGE / "demo"
    ):
        from trainer.recipes.ursa.distill.demo_picture import draw_comparison

        draw_comparison(run)


RECIPE = Declaration(
    recipe="trainer.recipes.ursa.distill.recipe:Distill",
    settings=DistillSettings,
    defaults=_defaults,
    demo="video_demo",
    report=_report_on_a_demo,
    galleries="trainer.recipes.ursa.galleries:of_distillation",
)
