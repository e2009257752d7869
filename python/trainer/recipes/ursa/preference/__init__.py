"""Diffusion-DPO on codes: move an URSA model towards the winners of stored pairs."""

from typing import TYPE_CHECKING

from trainer.config.load import PACKAGE
from trainer.recipes.declaration import Declaration
from trainer.recipes.ursa.preference.settings import PreferenceSettings

if TYPE_CHECKING:
    from trainer.runs.saved import SavedRun


def _report_on_the_demo(run: "SavedRun[PreferenceSettings]") -> None:
    if run.settings.preference.data == str(PACKAGE / "demo/shade_pairs.parquet"):
        from trainer.recipes.ursa.preference.shade_report import report_on_shades

        report_on_shades(run)


RECIPE = Declaration(
    recipe="trainer.recipes.ursa.preference.recipe:Preference",
    settings=PreferenceSettings,
    defaults=PreferenceSettings.prompt_defaults,
    made_by={"data/my_pairs": "encode"},
    report=_report_on_the_demo,
)
