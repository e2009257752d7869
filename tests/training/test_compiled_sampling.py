"""Whatever samples a model honours `training.compile` and `training.attention`."""

from collections import Counter

import pytest
import torch
from torch.nn import functional as F

from tests.training.support import PROMPTS, TEACHER, arguments
from tests.training.test_target import STAGED
from trainer.models.ursa.sampler import Sampler
from trainer.pipeline import URSAPipeline

KERNELS = ["training.compile=true", "training.attention=[math]"]
SIZE = ["--frames", 1, "--height", 4, "--width", 4, "--prompt-length", 4, "--steps", 2]


@pytest.fixture
def kernels(monkeypatch):
    """Counts the attention calls of samplers, by whether they are compiled and may use flash."""
    calls, inside = Counter(), set()
    attend = F.scaled_dot_product_attention

    def marking(function, mark):
        def marked(*given):
            inside.add(mark)
            try:
                return function(*given)
            finally:
                inside.discard(mark)

        return marked

    def noted(*given, **options):
        if "sampler" in inside:
            calls["compiled" in inside, torch.backends.cuda.flash_sdp_enabled()] += 1
        return attend(*given, **options)

    monkeypatch.setattr(torch, "compile", lambda block: marking(block, "compiled"))
    monkeypatch.setattr(Sampler, "sample", marking(Sampler.sample, "sampler"))
    monkeypatch.setattr(F, "scaled_dot_product_attention", noted)

    def used():
        found = set(calls)
        calls.clear()
        return found

    return used


def test_every_stage_and_command(kernels, command, tmp_path):
    run, export, chosen, plain = tmp_path / "run", tmp_path / "export", (True, False), (False, True)
    command(*arguments(run, STAGED | {"evaluation.holdout": 1}), *KERNELS)
    assert kernels() == {chosen}
    command("export", run, "--output", export)
    sample = ["--prompt", "a", "--output", tmp_path]
    scoring = [f"distill.teacher_ckpt={TEACHER}", f"evaluation.data={PROMPTS}"]
    scoring += ["evaluation.max_prompts=1", "distill.teacher_steps=2", "--output", tmp_path]
    for typed, wanted in [
        (["sample", run, *sample], chosen),
        (["sample", run, *sample, "training.compile=false", "training.attention=null"], plain),
        (["sample", export, *sample], plain),
        (["sample", export, *sample, *KERNELS], chosen),
        (["sample", TEACHER, *sample, *SIZE, *KERNELS], chosen),
        (["eval", export, *scoring, *KERNELS], chosen),
    ]:
        command(*typed)
        assert kernels() == {wanted}, typed
    URSAPipeline.from_pretrained(export).compile()("a")
    assert kernels() == {(True, True)}


def test_a_mistaken_kernel_is_named(command):
    output = command("sample", TEACHER, "--prompt", "a", "training.attention=[fast]", status=2)
    assert "argument training.attention=[fast]" in output
