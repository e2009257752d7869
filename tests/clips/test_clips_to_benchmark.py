"""The whole way on two ranks: MP4s, their codes, a teacher, its student, and a VBench folder."""

import json

import av
import numpy as np
import pytest

from tests.clips.support import CPU, VIDEO_TEACHER, demo_grid, write_video
from tests.training.ranks import Ranks
from tests.training.support import REAL_PROMPTS, arguments, metrics, student
from trainer.demo import shapes
from trainer.models.ursa import URSA
from trainer.models.ursa.decoders import DecoderFolder

OWN_PROMPTS = "a red ring, moving up\nA kite over a harbour.\na blue ring\nnot among the first\n"
QUIET = {"experiment.sample_every": 0, "experiment.tensorboard": False, "experiment.log_every": 1}


def on_two_ranks(*command):
    return Ranks(command, 2).succeed()


def write_clips(folder):
    """Upside down and backwards, so that the teacher has something to learn."""
    decoder, rows = DecoderFolder(VIDEO_TEACHER / "vae").load(CPU), []
    for number in range(0, len(shapes.SUBJECTS), 4):
        write_video(folder / f"{number}.mp4", list(decoder.clip(demo_grid(number).flip(0, 1))))
        rows.append({"path": f"{number}.mp4", "caption": "a red ring moving up"})
    (folder / "metadata.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


def frames(path):
    with av.open(str(path)) as video:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in video.decode(video=0)])


@pytest.mark.slow
def test_from_mp4s_to_a_vbench_folder(tmp_path):
    clips, codes, tuned, distilled, videos = (
        tmp_path / name for name in ("clips", "codes", "tuned", "distilled", "videos")
    )
    if not (listed := REAL_PROMPTS / "vbench_all_dimension.txt").exists():
        (listed := tmp_path / "prompts.txt").write_text(OWN_PROMPTS)

    write_clips(clips)
    on_two_ranks(
        "data", "encode", clips, "--model", VIDEO_TEACHER, "--output", codes, "--frame-stride", 1
    )

    fine_tuning = {
        "config": "ursa_1.7b_video_finetune",
        "denoise.model": VIDEO_TEACHER,
        "denoise.data": codes,
        "denoise.max_prompt_length": 5,
        "training.mixed_precision": "no",
        "training.gradient_accumulation_steps": 1,
        "training.max_train_steps": 6,
        "optimizer.params.lr": 3e-4,
        "lr_scheduler.params.warmup_steps": 0,
        "evaluation.holdout": 3,
        "evaluation.every": 1,
    }
    on_two_ranks(*arguments(tuned, QUIET, fine_tuning))
    assert metrics(tuned)[-1]["val/loss"] < metrics(tuned)[0]["val/loss"]

    distillation = {
        "config": "video_demo",
        "distill.teacher_ckpt": tuned / "checkpoints/final",
        "distill.batch_size_per_gpu": 1,
        "distill.target_samples": 0,
        "distill.pairing_steps": 0,
        "training.max_train_steps": 2,
        "evaluation.every": 0,
        "evaluation.data": "null",
    }
    on_two_ranks(*arguments(distilled, QUIET, distillation))
    name = "model.embed_tokens.weight"
    from_tuned, from_shipped = (
        (student(distilled)[name] - URSA.from_pretrained(model).state_dict()[name]).norm()
        for model in (tuned / "checkpoints/final", VIDEO_TEACHER)
    )
    assert 0 < from_tuned < from_shipped

    layout = ("--layout", "vbench", "--prompts", listed, "--limit", 3, "--output", videos)
    on_two_ranks("sample", distilled, *layout)
    prompts = listed.read_text().splitlines()[:3]
    wanted = {f"{prompt}-{number}.mp4" for prompt in prompts for number in range(5)}
    assert {path.name for path in videos.iterdir()} == wanted
    made = [frames(path) for path in videos.iterdir()]
    assert {clip.shape for clip in made} == {frames(clips / "0.mp4").shape}
    assert len({clip.tobytes() for clip in made}) == 15
