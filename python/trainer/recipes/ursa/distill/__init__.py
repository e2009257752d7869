"""One-step DiMO distillation of an URSA teacher. docs/distillation-method.md explains it."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer.config.files import read_mapping
from trainer.config.load import PACKAGE
from trainer.models.ursa.settings import SamplingRecord
from trainer.recipes.declaration import Declaration
from trainer.recipes.ursa.distill.settings import TARGET_RECORD, DistillSettings
from trainer.runs.folder import RunFolder, is_run_config

if TYPE_CHECKING:
    from trainer.runs.saved import SavedRun


def _defaults(settings: DistillSettings) -> dict[str, Any]:
    is_begun = (settings.experiment.folder / TARGET_RECORD).exists()
    return settings.defaults_from_model(SamplingRecord.as_settings, is_begun)


def _predates(settings: DistillSettings) -> bool:
    """Return whether the run to resume is of the same student, by the earlier method."""
    stored, now = RunFolder(settings.experiment.folder).config, vars(settings.distill)
    is_resumed = settings.experiment.resume and is_run_config(stored)
    then = is_resumed and read_mapping(stored).get("distill")
    if not (isinstance(then, dict) and then.get("target_samples")):
        return False
    was_new, is_new = (bool(s.get("pool_steps") or s.get("target_kl_share")) for s in (then, now))
    return is_new and not was_new and then.get("student_steps") == now["student_steps"]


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
    predates=_predates,
    demo="video_demo",
    report=_report_on_a_demo,
    galleries="trainer.recipes.ursa.galleries:of_distillation",
)
