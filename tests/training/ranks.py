"""Real ranks over gloo, forked from a server that has imported torch already."""

import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path

import torch

from tests.training.support import metrics
from trainer import cli

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        __name__,
        "trainer.commands.train",
        "trainer.recipes.ursa.distill.recipe",
        "trainer.recipes.dpo.recipe",
        "trainer.recipes.ursa.preference.recipe",
        "trainer.recipes.tts.recipe",
        "trainer.recipes.science_lm.recipe",
        "trainer.recipes.text_diffusion.recipe",
        "torch._dynamo",
        "tests.training.frozen_heap",
    ]
)
_PATIENCE = 180


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks):
    """The start of a command that runs the trainer on so many ranks of this machine."""
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    return [*launcher, f"--master-port={free_port()}", "-m", "trainer"]


def _be_a_rank(arguments, environment, log, prepare):
    os.environ.update(environment)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    if prepare:
        prepare()
    sys.argv = ["trainer", *arguments]
    cli.main()


class Ranks:
    """`python -m trainer ARGUMENTS` on `size` ranks. Each first calls `prepare`."""

    def __init__(self, arguments, size=1, prepare=None, per_node=None):
        self._scratch = tempfile.TemporaryDirectory()
        self._log = Path(self._scratch.name) / "log"
        self._log.touch()
        shared = {
            "WORLD_SIZE": size,
            "LOCAL_WORLD_SIZE": per_node or size,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": free_port(),
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.processes = []
        for rank in range(size):
            environment = {**os.environ, **shared, "RANK": rank, "LOCAL_RANK": rank}
            environment = {name: str(value) for name, value in environment.items()}
            task = (list(map(str, arguments)), environment, self._log, prepare)
            self.processes.append(_CONTEXT.Process(target=_be_a_rank, args=task, daemon=True))
            self.processes[-1].start()

    @property
    def output(self):
        return self._log.read_text()

    def wait(self):
        for process in self.processes:
            process.join(_PATIENCE)
        hung = any(process.is_alive() for process in self.processes)
        self.kill()
        assert not hung, self.output
        return [process.exitcode for process in self.processes]

    def succeed(self):
        assert set(self.wait()) == {0}, self.output
        return self.output

    def refuse(self):
        assert set(self.wait()) == {2}, self.output
        assert "Traceback" not in self.output
        return self.output

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    def wait_until(self, condition):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert time.monotonic() < deadline and self.processes[0].is_alive(), self.output
            time.sleep(0.002)

    def wait_for_step(self, folder, step):
        def reached():
            try:
                return len(metrics(folder)) >= step
            except (OSError, ValueError):
                return False

        self.wait_until(reached)
