"""The `sample` command."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from datetime import timedelta
from inspect import Parameter
from typing import Annotated, Any, Literal, cast

from typer import Option

from trainer.commands.advice import advising_on_machine
from trainer.commands.open_model import (
    Best,
    Choice,
    Ema,
    ModelName,
    OtherWeights,
    Overrides,
    Step,
    find_run,
    open_model,
    run_settings,
)
from trainer.commands.prompts import PromptSources
from trainer.errors import UserError
from trainer.io.locks import reserved_numbers
from trainer.models.family import SampleOptions, SampleRequest

# Ranks work alone, and wait only at the end, for as long as the slowest takes.
_PATIENCE = timedelta(days=7)
_LESS_MEMORY = "Lower --batch-size, or ask for smaller samples."


def _with_sample_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer a parameter for each other field of `SampleOptions`, in place of `**given`."""
    own = dict(inspect.signature(command).parameters)
    del own["given"]
    for name, kind, flag in SampleOptions.flags():
        annotation = cast(Any, Annotated)[kind, Option(help=flag.help)]
        default = getattr(SampleOptions, name)
        own.setdefault(
            name, Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
        )
    command.__signature__ = inspect.Signature(list(own.values()))  # type: ignore[attr-defined]
    return command


@_with_sample_options
def sample(
    model: ModelName,
    overrides: Overrides = None,
    prompt: Annotated[list[str] | None, Option(help="A prompt. May be repeated.")] = None,
    prompts: Annotated[str | None, Option(help="A text, CSV or parquet file of prompts.")] = None,
    column: Annotated[str, Option(help="The column of --prompts to read.")] = "caption",
    limit: Annotated[int | None, Option(min=1, help="Take only this many from --prompts.")] = None,
    samples_per_prompt: Annotated[
        int | None, Option(min=1, help="Default: 1, or the --layout's.")
    ] = None,
    layout: Annotated[
        Literal["vbench", "vbench2", "geneval"] | None,
        Option(help="Write what this benchmark reads."),
    ] = None,
    rewritten: Annotated[
        str | None, Option(help="With --layout, texts to sample in the prompts' place.")
    ] = None,
    rewritten_column: Annotated[str, Option(help="The column of --rewritten to read.")] = "caption",
    step: Step = None,
    best: Best = None,
    ema: Ema = False,
    weights: OtherWeights = None,
    **given: Any,
) -> None:
    """Turn prompts into videos, pictures, speech or text.

    Of a run that scored its steps, the best is taken. With --gpus N, the GPUs share the work.
    Steps, guidance, prompt options and size default to what was recorded with the weights.
    Some models take settings too; `train --help recipe=NAME` lists those of a recipe.
    """
    choice = Choice(step, best, ema, weights, overrides or [])
    if stray := [word for word in choice.overrides if "=" not in word]:
        raise UserError(f"{stray[0]!r} is not a setting. For a prompt, give --prompt TEXT.")
    if run := find_run(model):
        run_settings(run, choice.overrides)
    options = SampleOptions(**given)
    if layout and options.format:
        raise UserError(f"--format does not apply to --layout {layout}, which sets it.")
    sources = PromptSources(prompt or [], prompts, column, limit, rewritten, rewritten_column)
    texts, benchmark, samples = sources.read(layout, samples_per_prompt)

    from trainer.compute.placement import attention_of
    from trainer.compute.world import World

    world = World.from_environment(options.device)
    request = SampleRequest(
        **given, samples_per_prompt=samples, prompts=texts, layout=benchmark, world=world
    )
    with ExitStack() as held, world.connected(_PATIENCE):
        opened = open_model(model, choice, held, world).model
        opened.check(request)
        if not benchmark:
            numbers = reserved_numbers(request.output, request.count)
            first = world.on_leader(lambda: held.enter_context(numbers))
            request = replace(request, first_number=first)
        with advising_on_machine(_LESS_MEMORY), attention_of(opened.kernels, world.device):
            opened.sample(request)
