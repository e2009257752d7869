import contextlib

import pytest

from tests.second_device import child
from tests.second_device.outputs import assert_same_outputs
from tests.training.conftest import command, private_cache_and_one_thread  # noqa: F401
from tests.tts.conftest import codec  # noqa: F401


@pytest.fixture
def on_both(tmp_path, command):  # noqa: F811
    """Runs a command on the CPU and on the device, each in its own folder, and compares the two.

    It returns the device's folder.
    """
    ours, reference = tmp_path / "device", tmp_path / "cpu"
    ours.mkdir()
    reference.mkdir()

    def run(*arguments, computes=True, within=contextlib.nullcontext):
        there = child.command_on_the_device if computes else child.command
        with contextlib.chdir(ours):
            child.call(there, *arguments, within=within)
        with contextlib.chdir(reference), within():
            command(*arguments)
        assert_same_outputs(ours, reference)
        return ours

    return run
