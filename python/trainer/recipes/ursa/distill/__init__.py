"""One-step DiMO distillation of an URSA teacher. docs/distillation-method.md explains it."""

from typing import TYPE_CHECKING, Any

from trainer.config.load import PACKAGE
from trainer.recipes.declaration import Declaration
from trainer.recipes.ursa.distill.settings import DistillSettings

if TYPE_CHECKING:
    from trainer.engine.recipe import SavedRun


def _defaults(settings: DistillSettings) -> dict[str, Any]:
    from trainer.recipes.ursa.distill.teacher_defaults import teacher_defaults

    return teacher_defaults(settings)


def _report_on_a_demo(run: "SavedRun[DistillSettings]", is_demo: bool) -> None:
    if is_demo:
        from trainer.recipes.ursa.distill.digit_report import report_on_digits

        report_on_digits(run)
    elif run.settings.distill.teacher_ckpt == str(PACKAGE / "demo/video_teacher"):
        from trainer.recipes.ursa.distill.video_report import report_on_shapes

        report_on_shapes(run)


RECIPE = Declaration(
    recipe="trainer.recipes.ursa.distill.recipe:Distill",
    settings=DistillSettings,
    defaults=_defaults,
    demo="demo",
    report=_report_on_a_demo,
)
