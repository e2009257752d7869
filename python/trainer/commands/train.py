from collections.abc import Sequence
from typing import Any

from trainer.commands.advice import advising
from trainer.config import schema
from trainer.config.load import PACKAGE, Request, request_from_arguments
from trainer.engine.loop import train
from trainer.engine.recipe import SavedRun
from trainer.recipes import load_recipe
from trainer.terminal import log


def train_or_demo(arguments: Sequence[str]) -> None:
    is_demo = not any(argument.startswith("config=") for argument in arguments)
    other_recipe = any(a.startswith("recipe=") and a != "recipe=distill" for a in arguments)
    request = request_from_arguments(arguments, default=None if other_recipe else "demo")
    if is_demo:
        log.info("Running the demo. For a run of your own, give config=FILE; see --help.")
    run = train_as_requested(request)
    if run and is_demo:
        from trainer.demo.digit_report import report_on_digits

        report_on_digits(run)
    elif run and _distils_the_shapes(run):
        from trainer.demo.video_report import report_on_shapes

        report_on_shapes(run)


def _distils_the_shapes(run: SavedRun[Any]) -> bool:
    teacher = schema.flatten(run.settings).get("distill.teacher_ckpt")
    return teacher == str(PACKAGE / "demo/video_teacher")


def train_as_requested(request: Request) -> SavedRun[Any] | None:
    recipe, settings = load_recipe(request)
    with advising(settings):
        return train(recipe, settings)
