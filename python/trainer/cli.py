"""`python -m trainer`. Whatever needs torch is imported when a command runs, so help is quick."""

import enum
import errno
import shutil
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from typer import Argument, Option

import tokenstream
from trainer.commands.configs import show_configs
from trainer.commands.launch import (
    launched_ranks,
    let_the_first_rank_speak,
    prefer_expandable_segments,
    start_ranks,
    take_gpus,
)
from trainer.commands.request import check_for_run, request_to_plan
from trainer.commands.train import print_settings, train_as_asked
from trainer.compute.gpus import GPUS, gpu_called
from trainer.config.load import shipped_configs
from trainer.data.tokenstream_private import PrintableUsage
from trainer.errors import UserError
from trainer.io.terminal import console, shown, start_logging
from trainer.models.family import SampleRequest
from trainer.recipes import declarations, load_recipe
from trainer.recipes.declaration import Device

_HELP = """Post-train generative models.

\b
{usages}

FILE may be the name of a shipped config; `configs` lists those of every recipe. The same command
again continues a stopped run.
"""
_USAGES = [
    ("[a.b=value ...]", "run the built-in demo"),
    ("config=FILE [a.b=value ...]", "train"),
    ("--gpus N ...", "train, sample, eval or encode on N GPUs of this machine"),
    ("config=FILE --help", "list its settings, with their meanings"),
]
_HELP_OPTIONS = ("-h", "--help")

Model = Annotated[str, Argument(help="A run, or a model's folder or hub id.")]
Weights = Annotated[str | None, Option(help="Weights, such as a student.pt, to put in the model.")]
Overrides = Annotated[list[str] | None, Argument(help="Settings to change, as a.b=value.")]
Step = Annotated[int | None, Option(min=1, help="Use this step's checkpoint, not the newest.")]
Best = Annotated[bool, Option("--best", help="Use the step that scored best in training.")]
Ema = Annotated[bool, Option("--ema", help="Use the moving average of the weights.")]


class Format(enum.StrEnum):
    mp4 = "mp4"
    gif = "gif"
    png = "png"


class Layout(enum.StrEnum):
    vbench = "vbench"
    vbench2 = "vbench2"
    geneval = "geneval"


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(version("tokenstream-trainer"))
        raise typer.Exit


def _options(
    _: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def train(
    context: typer.Context,
    overrides: Overrides = None,
    is_help: Annotated[
        bool, Option(*_HELP_OPTIONS, help="Show this, or with config=FILE, its settings.")
    ] = False,
) -> None:
    """Train with config=FILE, or else run the demo. The word `train` is optional."""
    if not is_help:
        train_as_asked(overrides or [])
    elif overrides:
        print_settings(overrides)
    else:
        print(context.get_help())


def sample(
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[list[str] | None, Option(help="A prompt. May be repeated.")] = None,
    prompts: Annotated[str | None, Option(help="A text, CSV or parquet file of prompts.")] = None,
    column: Annotated[str, Option(help="The column of --prompts to read.")] = "caption",
    limit: Annotated[int | None, Option(min=1, help="Take only this many from --prompts.")] = None,
    samples_per_prompt: Annotated[
        int | None, Option(min=1, help="Default: 1, or the --layout's.")
    ] = None,
    layout: Annotated[Layout | None, Option(help="Write what this benchmark reads.")] = None,
    rewritten: Annotated[
        str | None, Option(help="With --layout, texts to sample in the prompts' place.")
    ] = None,
    rewritten_column: Annotated[str, Option(help="The column of --rewritten to read.")] = "caption",
    image: Annotated[Path | None, Option(help="A picture to start each video from.")] = None,
    video: Annotated[Path | None, Option(help="A video to continue.")] = None,
    video_frames: Annotated[
        int | None, Option(min=1, help="How many of its last frames to start from.")
    ] = None,
    condition_noise: Annotated[
        float | None, Option(min=0, max=1, help="Noise to add to --image or --video.")
    ] = None,
    output: Annotated[Path, Option(help="The folder to add the files to.")] = Path("samples"),
    format: Annotated[Format | None, Option(help="Default: mp4 for video, else png.")] = None,
    steps: Annotated[int | None, Option(min=1, help="Sampler steps.")] = None,
    guidance: Annotated[float | None, Option(min=1, help="Guidance scale; 1 is none.")] = None,
    negative_prompt: Annotated[str | None, Option(help="What to guide away from.")] = None,
    motion: Annotated[float | None, Option(min=0, help="A motion score to prefix.")] = None,
    frames: Annotated[int | None, Option(min=1, help="Frames of video or speech.")] = None,
    height: Annotated[int | None, Option(min=1, help="In pixels.")] = None,
    width: Annotated[int | None, Option(min=1, help="In pixels.")] = None,
    prompt_length: Annotated[int | None, Option(min=1, help="Tokens to pad prompts to.")] = None,
    fps: Annotated[int, Option(min=1, help="Frames per second.")] = 12,
    seed: Annotated[int, Option(min=0, max=2**63 - 1, help="Seeds the noise.")] = 0,
    batch_size: Annotated[int, Option(min=1, help="Prompts to sample at once.")] = 1,
    device: Annotated[Device, Option(help="Where to run.")] = Device.auto,
    step: Step = None,
    best: Best = False,
    ema: Ema = False,
    weights: Weights = None,
) -> None:
    """Turn prompts into videos, pictures, speech or text.

    With --gpus N, the GPUs share the work.
    Steps, guidance, prompt options and size default to what was recorded with the weights.
    Some recipes take settings too; `train --help recipe=NAME` lists a recipe's.
    """
    check_for_run(Path(model).expanduser(), overrides or [])
    from trainer.commands.prompts import PromptSources

    sources = PromptSources(prompt or [], prompts, column, limit, rewritten, rewritten_column)
    texts, benchmark, samples_per_prompt = sources.read(layout, samples_per_prompt)
    if benchmark and format:
        raise UserError(f"--format does not apply to --layout {layout}, which sets it.")
    request = SampleRequest(
        prompts=texts,
        samples_per_prompt=samples_per_prompt,
        layout=benchmark,
        image=image,
        video=video,
        video_frames=video_frames,
        condition_noise=condition_noise,
        output=output,
        format=format,
        steps=steps,
        guidance=guidance,
        negative_prompt=negative_prompt,
        motion=motion,
        frames=frames,
        height=height,
        width=width,
        prompt_length=prompt_length,
        fps=fps,
        seed=seed,
        batch_size=batch_size,
        device=device,
    )
    from trainer.commands.runs import Choice
    from trainer.commands.sample import sample_from

    sample_from(model, overrides or [], Choice(step, best, ema, weights), request)


def evaluate(
    model: Model,
    overrides: Overrides = None,
    output: Annotated[Path | None, Option(help="A folder for scores, if there is no run.")] = None,
    step: Step = None,
    best: Best = False,
    ema: Ema = False,
    weights: Weights = None,
) -> None:
    """Score a run or a model. With --gpus N, the GPUs share the work.

    A run's scores go to evaluations/, and a copy to eval.json. Scores with changed settings get a
    file of their own, and never replace the run's.
    """
    check_for_run(Path(model).expanduser(), overrides or [])
    from trainer.commands.evaluate import evaluate_model
    from trainer.commands.runs import Choice

    evaluate_model(model, overrides or [], Choice(step, best, ema, weights), output)


def export(
    model: Model,
    overrides: Overrides = None,
    output: Annotated[Path | None, Option(help="A new folder. Default: RUN/export/STEP.")] = None,
    step: Step = None,
    best: Best = False,
    ema: Ema = False,
    weights: Weights = None,
) -> None:
    """Write a run's weights, or --weights, in the layout that the model's own library loads."""
    check_for_run(Path(model).expanduser(), overrides or [])
    from trainer.commands.export import export_model
    from trainer.commands.runs import Choice

    export_model(model, overrides or [], Choice(step, best, ema, weights), output)


def plan(
    arguments: Annotated[list[str], Argument(help="config=FILE and settings, as for training.")],
    gpus: Annotated[
        int | None, Option(min=1, help="GPUs on all nodes. Default: as in the arguments, or 8.")
    ] = None,
    gpu: Annotated[str, Option(help=f"Their kind: {', '.join(GPUS)}.")] = "H100",
    gpu_memory: Annotated[
        float | None, Option(min=0.001, help="GiB on each GPU. Default: that of --gpu.")
    ] = None,
    price: Annotated[float | None, Option(min=0, help="What a GPU costs per hour.")] = None,
    gpus_per_node: Annotated[int, Option(min=1, help="For hybrid sharding.")] = 8,
    json: Annotated[bool, Option("--json", help="Print the figures as JSON.")] = False,
) -> None:
    """Work out a run's memory, hours, disk and price, stage by stage. It needs no GPU."""
    if not (kind := gpu_called(gpu)):
        raise UserError(f"--gpu {gpu} is not known. Give the nearest of: {', '.join(GPUS)}.")
    console.stderr = json
    request, gpus = request_to_plan(arguments, gpus)
    recipe, settings = load_recipe(request)
    from trainer.commands.plan import Machines, print_plan

    machines = Machines(
        gpus=gpus,
        gpu=kind,
        memory_gib=gpu_memory,
        gpus_per_node=gpus_per_node,
        price_per_gpu_hour=price,
    )
    print_plan(recipe, settings, machines, json)


def configs(name: Annotated[str | None, Argument(help="The config to print.")] = None) -> None:
    """List the shipped configs, or print one."""
    show_configs(name)


def application() -> typer.Typer:
    """The commands that serve every recipe, and those that the recipes declare."""
    declared = declarations().values()
    usages = _USAGES + [each.command_line.usage for each in declared if each.command_line]
    lines = (f"python -m trainer {typed:<30}{effect}" for typed, effect in usages)
    app = typer.Typer(
        cls=PrintableUsage,
        callback=_options,
        help=_HELP.format(usages="\n".join(lines)),
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": list(_HELP_OPTIONS), "terminal_width": 100},
    )
    app.command(add_help_option=False)(train)
    app.command()(sample)
    app.command("eval")(evaluate)
    app.command()(export)
    app.command(context_settings={"ignore_unknown_options": True})(plan)
    app.command()(configs)
    commands: dict[str, Callable[..., None]] = {}
    for each in declared:  # Of two with one name, the built-in one stays.
        commands |= {**each.data_commands, **commands}
    data = typer.Typer(help="Prepare a recipe's data.", no_args_is_help=True)
    for name, command in commands.items():
        data.command(name)(command)
    app.add_typer(data, name="data")
    return app


def _with_command(arguments: list[str]) -> list[str]:
    """Training needs no command. Its parser also has the best advice for near misses."""
    first = arguments[0] if arguments else "="
    if first == "help":
        return _with_command([*arguments[1:], "--help"])
    is_option = first.startswith("-") and first not in (*_HELP_OPTIONS, "--version")
    is_config = first.endswith((".yaml", ".yml", ".json")) or first in shipped_configs()
    is_help_for_config = first in _HELP_OPTIONS and any("=" in word for word in arguments)
    if first == "train":
        arguments = arguments[1:]
    elif not ("=" in first or is_option or is_config or is_help_for_config or first == "config"):
        return arguments
    # After `--`, another program's options reach its reader as they were typed.
    helps = [word for word in arguments if word in _HELP_OPTIONS]
    return ["train", *helps, "--", *(word for word in arguments if word not in helps)]


def _run(arguments: list[str]) -> None:
    """Run a command in this process, or with `--gpus N` in as many."""
    gpus, others = take_gpus(arguments)
    command = _with_command(others)
    if gpus and command[0] == "plan":
        command.append(f"--gpus={gpus}")
    elif gpus and not {*_HELP_OPTIONS} & {*command}:
        _check_ranks_can_start(command)
        start_ranks(others, gpus)
    application()(command, prog_name="python -m trainer")


def _check_ranks_can_start(command: list[str]) -> None:
    shared = ["train", "sample", "eval"]
    shared += [f"data {name}" for d in declarations().values() for name in d.parallel_commands]
    if command[0] not in shared and " ".join(command[:2]) not in shared:
        raise UserError(f"--gpus applies only to these commands: {', '.join(shared)}, plan.")
    if count := launched_ranks():
        raise UserError(
            f"--gpus starts ranks, but a launcher has started {count} already (WORLD_SIZE is "
            "set). Use one or the other."
        )


def main() -> None:
    prefer_expandable_segments()
    start_logging()
    try:
        # A command opens its data several times, and must find the same each time.
        with tokenstream.pinned_versions():
            _run(sys.argv[1:])
    except (UserError, tokenstream.Error) as error:
        _fail(str(error))
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _fail(f"{_full_folder(error)} cannot be written: {error.strerror}. Make room there.")


def _full_folder(error: OSError) -> Path:
    """A failed write names no file, so then it is the fuller of the places that libraries use."""
    if error.filename:
        return Path(error.filename).absolute().parent
    return min(Path.cwd(), Path(tempfile.gettempdir()), key=lambda p: shutil.disk_usage(p).free)


def _fail(message: str) -> NoReturn:
    let_the_first_rank_speak()
    print(f"error: {shown(message)}", file=sys.stderr)
    sys.exit(2)
