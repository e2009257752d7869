"""The process that has the second device. It starts at the first call, and serves all later ones.

    output = run_trainer("config=video_demo", "experiment.output_dir=run")

For a process of its own, to signal or kill: `Ranks(arguments, prepare=device.install)`.
"""

import contextlib
import functools
import gc
import io
import multiprocessing
import os
import sys
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from unittest.mock import patch

import torch

import tests.training.ranks  # noqa: F401 - It tells the fork server what to import.
from tests.second_device import device
from trainer import cli


def run_trainer(*arguments):
    """Run `python -m trainer ARGUMENTS` on the device, and return what it printed.

    It fails if the command does, or if the command computes nothing there.
    """
    return call(command_on_the_device, *arguments)


def call(function, *arguments, within=contextlib.nullcontext):
    """Call a module's function in the child, in this process's folder and environment.

    This process's patches do not reach the child. `within` makes a context there, for its own.
    """
    task = (Path.cwd(), dict(os.environ), within, function, arguments)
    try:
        return _child().submit(_call, *task).result()
    except BrokenExecutor:
        _child.cache_clear()
        raise


def command_on_the_device(*arguments):
    before = device.operators_run
    output = command(*arguments)
    assert device.operators_run > before, f"Nothing ran on the device:\n{output}"
    return output


def command(*arguments):
    with (
        patch.object(sys, "argv", ["trainer", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.redirect_stderr(output),
    ):
        try:
            cli.main()
        except SystemExit as stopped:
            status = stopped.code
    assert status == 0, output.getvalue()
    return output.getvalue()


@functools.cache
def _child():
    return ProcessPoolExecutor(1, multiprocessing.get_context("forkserver"), _start)


def _start():
    torch.set_num_threads(1)
    device.install()


def _call(folder, environment, within, function, arguments):
    gc.freeze()  # Every run ends with a collection, which would go through all that was imported.
    with contextlib.chdir(folder), patch.dict(os.environ, environment, clear=True), within():
        return function(*arguments)
