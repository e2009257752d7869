"""Add advice, in terms of settings, to errors from the layers that know nothing of them."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import tokenstream
from trainer.config import schema
from trainer.config.settings import Settings
from trainer.data.flag_advice import cause_of
from trainer.errors import UserError
from trainer.recipes import declaration_of

_LESS_MEMORY_IN_TRAINING = (
    "A lower training.memory_budget_gib keeps fewer activations. `python -m trainer plan`, given "
    "the same settings, --gpus and --gpu, lists the other changes that make the run fit."
)


@contextmanager
def advising(settings: Settings, less_memory: str = _LESS_MEMORY_IN_TRAINING) -> Iterator[None]:
    """Name the setting to change in errors about a path, a stream's option or memory."""
    try:
        with advising_on_machine(less_memory):
            yield
    except (UserError, tokenstream.Error) as error:
        advice = _about_path(Path(error.path), settings) if error.path else None
        if isinstance(error, tokenstream.Error) and error.option:
            advice = _about_option(error.option, settings)
        cause = cause_of(error)
        if advice or cause != str(error):
            raise UserError(f"{cause}\n{advice}" if advice else cause) from None
        raise


@contextmanager
def advising_on_machine(less_memory: str) -> Iterator[None]:
    """Explain running out of memory, with the remedy `less_memory`, or a missing compiler."""
    from trainer.compute.torch_private import is_compiler_failure, is_out_of_memory

    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause = str(error).strip().partition("\n\n")[0]
        if is_out_of_memory(error):
            raise UserError(
                f"Out of memory: {cause.partition(' GPU ')[0]}\n{less_memory}"
            ) from None
        if is_compiler_failure(error):
            raise UserError(
                f"torch.compile failed: {cause}\nIt needs gcc, g++ and Python's headers, and room "
                f"in {tempfile.gettempdir()}. training.compile=false does without it."
            ) from None
        raise


def _about_path(missing: Path, settings: Settings) -> str | None:
    made_by = declaration_of(settings.recipe).made_by
    maker = next((made_by[made] for made in made_by if missing.is_relative_to(made)), None)
    make = f"Make it with `python -m trainer data {maker}`, or set" if maker else "Set"
    for key, value in schema.flatten(settings).items():
        if missing in _paths_in(value):
            return f"{make} {key} to where it is."
    return None


def _paths_in(value: object) -> Iterator[Path]:
    if isinstance(value, str):
        yield from (Path(part.strip()) for part in (value, *value.split(",")))
    elif isinstance(value, list | dict):
        for part in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _paths_in(part)


def _about_option(option: str, settings: Settings) -> str | None:
    """Name the setting behind a tokenstream option, in whichever group the recipe keeps it."""
    keys = schema.flatten(settings).keys()
    name = "caption_field" if option == "column" else option
    loaders = (key.removesuffix("cache_dir") for key in keys if key.endswith(".cache_dir"))
    key = next((loader + name for loader in loaders if loader + name in keys), None)
    return key and f"Here, {option} is the setting {key}."
