"""`make gpu-check` can fail, and says what it did not prove."""

import sys

import pytest
import torch

from tests.gpu import check
from tests.gpu.agreement import assert_agree
from tests.gpu.test_training import BF16_TOLERANCE
from tests.training.support import run
from trainer.engine.learner import Learner


@pytest.mark.parametrize(("factor", "sign"), [(0, "student_grad_norm"), (-1, "student weights")])
def test_a_wrong_gradient_of_the_student_is_seen(
    factor, sign, base, on_the_cpu, tmp_path, monkeypatch
):
    backward = Learner.backward

    def sabotaged(learner, loss, **options):
        backward(learner, loss * factor if learner._spec.name == "student" else loss, **options)

    monkeypatch.setattr(Learner, "backward", sabotaged)
    run(tmp_path, base=base)
    with pytest.raises(AssertionError, match=sign):
        assert_agree(tmp_path, on_the_cpu, BF16_TOLERANCE)


@pytest.mark.parametrize(
    ("script", "seconds", "expected"),
    [
        ("print('fine')", 60, "passed"),
        ("raise SystemExit(1)", 60, "failed"),
        ("import warnings; warnings.warn('fusedloss is using slower matmuls')", 60, "failed"),
        ("import time; time.sleep(60)", 0.2, "ran out of time"),
    ],
)
def test_each_outcome(script, seconds, expected):
    assert check.run(["-c", script], seconds).status == expected


def test_the_report_gathers_parts_and_names_what_is_unproven(tmp_path, monkeypatch):
    (tmp_path / "test_it.py").write_text("import pytest\ndef test_it(): pytest.skip('no zebra')")
    parts = {
        "good": ["-c", "print('all is well')"],
        "skipping": ["-m", "pytest", str(tmp_path / "test_it.py")],
        "bad": ["-c", "import absent_bundle"],
    }
    monkeypatch.setattr(check, "parts", lambda *_: parts)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")

    def report_after(part, status):
        monkeypatch.setattr(sys, "argv", ["check", part, "--rehearse", f"--output={tmp_path}"])
        assert check.main() == status
        return (tmp_path / "report.md").read_text(encoding="utf-8")

    assert "**INCOMPLETE**\n\n- skipping was not run\n- bad was not" in report_after("good", 0)
    assert "- skipping skipped: no zebra" in report_after("skipping", 0)
    report = report_after("bad", 1)
    assert "**FAILED**\n\n- bad failed" in report
    assert "all is well" in report


def test_the_parts_run_files_that_exist(tmp_path):
    for arguments in check.parts(tmp_path, "cuda").values():
        file, _, test = next(word for word in arguments if "/" in word).partition("::")
        assert (check.ROOT / file).exists()
        assert not test or f"def {test}(" in (check.ROOT / file).read_text(encoding="utf-8")


def test_it_refuses_to_pass_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(sys, "argv", ["check"])
    with pytest.raises(SystemExit, match="2"):
        check.main()
    assert "sees no GPU.\nerror: This process needs GPU 0" in capsys.readouterr().err
