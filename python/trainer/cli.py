"""`python -m trainer`. Whatever needs torch is imported when a command runs, so help is quick."""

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
from trainer.commands.evaluate import evaluate
from trainer.commands.export import export
from trainer.commands.launch import (
    launched_ranks,
    let_the_first_rank_speak,
    prefer_expandable_segments,
    start_ranks,
    take_gpus,
)
from trainer.commands.open_model import Overrides
from trainer.commands.report import report
from trainer.commands.sample import sample
from trainer.commands.score import score
from trainer.commands.train import print_settings, request_to_plan, show_configs, train_as_asked
from trainer.compute.gpus import GPUS, gpu_called
from trainer.config.load import shipped_configs
from trainer.data.tokenstream_private import PrintableUsage
from trainer.errors import GotWorse, UserError
from trainer.io.terminal import console, shown, start_logging
from trainer.recipes import declarations, load_recipe

_HELP = """Post-train generative models.

\b
{usages}

FILE may be the name of a shipped config; `configs` lists those of every recipe. The same command
again continues a stopped run.
"""
_USAGES = [
    ("[a.b=value ...]", "run the built-in demo"),
    ("config=FILE [a.b=value ...]", "train"),
    ("--gpus N ...", "train, sample, score, eval or encode on N GPUs of this machine"),
    ("config=FILE --help", "list its settings, with their meanings"),
]
# Exit statuses.
_MISTAKE, _GOT_WORSE = 2, 3
_HELP_OPTIONS = ("-h", "--help")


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
    app.command()(score)
    app.command("eval")(evaluate)
    app.command()(export)
    app.command()(report)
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
    shared = ["train", "sample", "score", "eval"]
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
        _fail(str(error), _GOT_WORSE if isinstance(error, GotWorse) else _MISTAKE)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _fail(f"{_full_folder(error)} cannot be written: {error.strerror}. Make room there.")


def _full_folder(error: OSError) -> Path:
    """Return the folder that is full, or a guess if the write error names no file."""
    if error.filename:
        return Path(error.filename).absolute().parent
    return min(Path.cwd(), Path(tempfile.gettempdir()), key=lambda p: shutil.disk_usage(p).free)


def _fail(message: str, status: int = _MISTAKE) -> NoReturn:
    let_the_first_rank_speak()
    print(f"error: {shown(message)}", file=sys.stderr)
    sys.exit(status)
