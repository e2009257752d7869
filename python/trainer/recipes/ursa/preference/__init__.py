"""Diffusion-DPO on codes: move an URSA model towards the winners of stored pairs."""

from typing import TYPE_CHECKING, Any

from trainer.config.load import PACKAGE
from trainer.recipes.declaration import Declaration
from trainer.recipes.ursa.preference.settings import PreferenceSettings

if TYPE_CHECKING:
    from trainer.engine.recipe import SavedRun


def _defaults(settings: PreferenceSettings) -> dict[str, Any]:
    from trainer.recipes.ursa.defaults import prompt_defaults

    tuning = settings.preference
    return prompt_defaults(settings, "preference", tuning.model, tuning.weights)


def _report_on_the_demo(run: "SavedRun[PreferenceSettings]", is_demo: bool) -> None:
    if run.settings.preference.data == str(PACKAGE / "demo/shade_pairs.parquet"):
        from trainer.recipes.ursa.preference.shade_report import report_on_shades

        report_on_shades(run)


RECIPE = Declaration(
    recipe="trainer.recipes.ursa.preference.recipe:Preference",
    settings=PreferenceSettings,
    defaults=_defaults,
    made_by={"data/my_pairs": "encode"},
    report=_report_on_the_demo,
)
