"""`ursa_1.7b_video_1step` on the second device, compiled and in bf16 as it is shipped."""

import pytest

from tests.second_device import child
from tests.training.conftest import video_teacher  # noqa: F401
from tests.training.support import arguments
from tests.training.test_main_job import assert_finished, main_job


@pytest.mark.slow
def test_from_prompts_to_an_mp4_and_an_export(tmp_path, video_teacher):  # noqa: F811
    run, export = tmp_path / "run", tmp_path / "export"
    changes = {"training": "{max_train_steps: 4}", "distill.rehearse": True}
    output = child.run_trainer(*arguments(run, changes, main_job(video_teacher)))
    assert "The rehearsal passed." in output
    assert "compile: true" in (run / "config.yaml").read_text()
    child.call(child.command, "export", run, "--output", export)
    child.run_trainer("sample", export, "--prompt", "a fox", "--output", tmp_path)
    assert_finished(run, tmp_path)
