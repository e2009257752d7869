from collections.abc import Sequence

from trainer.config.load import request_from_arguments
from trainer.engine.loop import train
from trainer.recipes import load_recipe


def train_or_demo(arguments: Sequence[str]) -> None:
    request = request_from_arguments(arguments, default="demo")
    run = train(*load_recipe(request))
    if run and not any(argument.startswith("config=") for argument in arguments):
        from trainer.demo.report import report

        report(run)
