import pytest

from tests.report.browser import CHROMIUM, Browser
from tests.report.support import HOSTILE, VIDEO_TEACHER
from tests.training.conftest import command, private_cache_and_one_thread  # noqa: F401
from tests.training.support import run


@pytest.fixture(scope="package")
def video_run(tmp_path_factory, private_cache_and_one_thread):  # noqa: F811
    """A finished run with a pool, scored on hostile prompts. Tests that change it copy it."""
    folder = tmp_path_factory.mktemp("video")
    (folder / "held_out.txt").write_text("\n".join(HOSTILE))
    own = {
        "teacher_ckpt": VIDEO_TEACHER,
        "prompt_source": VIDEO_TEACHER.with_name("shapes_training.txt"),
        "num_frames": 3,
        "height": 32,
        "width": 32,
        "max_prompt_length": 32,
        "teacher_steps": 2,
        "target_samples": 4,
        "target_steps": 1,
        "negative_prompt": HOSTILE[0],
    }
    changes = {f"distill.{name}": value for name, value in own.items()} | {
        "training.max_train_steps": 2,
        "training.ema_decay": 0.5,
        "experiment.sample_every": 2,
        "experiment.save_every": 1,
        "evaluation.every": 1,
        "evaluation.samples_per_prompt": 2,
        "evaluation.data": folder / "held_out.txt",
    }
    run(folder / "run", changes)
    return folder / "run"


@pytest.fixture(scope="package")
def browser(tmp_path_factory):
    if not CHROMIUM:
        pytest.skip("needs Chromium")
    opened = Browser(tmp_path_factory.mktemp("profile"))
    yield opened
    opened.close()
