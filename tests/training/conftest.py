import logging
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.training.support import GOLDEN, TEACHER, run
from trainer import cli
from trainer.io.terminal import log


@pytest.fixture(scope="package", autouse=True)
def private_cache_and_one_thread(tmp_path_factory):
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENSTREAM_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setattr(torch.cuda, "is_available", lambda: False)
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield
    torch.set_num_threads(threads)


@pytest.fixture
def said(caplog):
    """The trainer's log so far."""
    caplog.set_level(logging.INFO, "trainer")
    return lambda: caplog.text


@pytest.fixture
def command(monkeypatch, capsys):
    """`python -m trainer ...` in this process. Returns what it printed."""
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(log, name, getattr(log, name))

    def call(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["trainer", *map(str, arguments)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        output = "".join(capsys.readouterr())
        assert stopped.value.code == status, output
        return output

    return call


@pytest.fixture(scope="package")
def expected():
    return load_file(GOLDEN / "expected.safetensors")


@pytest.fixture(scope="package")
def baseline(tmp_path_factory, private_cache_and_one_thread):
    """A finished run of the small settings. Tests that change it work on a copy."""
    folder = tmp_path_factory.mktemp("baseline")
    run(folder, {"experiment.save_every": 1})
    return folder


@pytest.fixture(scope="package")
def video_teacher(tmp_path_factory):
    """The golden transformer with the golden video decoder."""
    folder = tmp_path_factory.mktemp("video") / "teacher"
    shutil.copytree(TEACHER, folder, ignore=shutil.ignore_patterns("vae"))
    shutil.copytree(GOLDEN / "cosmos_vae", folder / "vae")
    return folder
