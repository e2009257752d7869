"""A distillation run from the outside: its files, its prompts and its warnings."""

import importlib.util
import json
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import tokenstream
from tests.training.ranks import Ranks
from tests.training.support import (
    GOLDEN,
    PROMPTS,
    REAL_PROMPTS,
    TEACHER,
    arguments,
    assert_identical,
    load,
    metrics,
    run,
    student,
)
from trainer.compute.placement import Placement
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.recipes.ursa.distill.update import Distiller


def test_the_smoke_run_of_upstreams_file(tmp_path, video_teacher):
    smoke = {
        "config": "distill_dimo",
        "distill.teacher_ckpt": video_teacher,
        "distill.prompt_source": PROMPTS,
        "distill.num_frames": 5,
        "distill.height": 16,
        "distill.width": 16,
        "distill.max_prompt_length": 4,
        "training.max_train_steps": 50,
        "experiment.save_every": 50,
    }
    output = Ranks(arguments(tmp_path, base=smoke)).succeed()
    assert "distill_dimo 20/50" in output
    assert output.count("global shuffle") == 1
    lines = metrics(tmp_path)
    assert [line["step"] for line in lines] == [10, 20, 30, 40, 50]
    for name in ("tokens_per_second", "mfu", "peak_memory_gib", "data_wait_seconds", "loss_aux"):
        assert all(line[name] > 0 for line in lines)
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss_aux")
    assert [event.value for event in board] == pytest.approx([line["loss_aux"] for line in lines])
    # Four prompts down, four frames across, enlarged to 64 pixels, with lines between them.
    assert Image.open(tmp_path / "samples/step-000050.png").size == (4 * 66 - 2, 4 * 66 - 2)

    upstream = load_file(TEACHER / "transformer/diffusion_pytorch_model.safetensors")
    shapes = [{name: w.shape for name, w in d.items()} for d in (student(tmp_path), upstream)]
    assert shapes[0] == shapes[1]
    record = json.loads((tmp_path / "checkpoints/final/sampling.json").read_text())
    assert (record["guidance_scale"], record["num_inference_steps"]) == (7, 1)


@pytest.mark.skipif(not REAL_PROMPTS.is_dir(), reason="third-party prompts are not here")
def test_real_prompts_on_video_geometry(tmp_path, video_teacher):
    changes = {"distill.teacher_ckpt": video_teacher, "distill.num_frames": 9}
    changes |= {"distill.height": 16, "distill.width": 24, "distill.max_prompt_length": 32}
    run(tmp_path, changes | {"distill.prompt_source": REAL_PROMPTS / "vbench_*.txt"})
    assert [line["loss"] > 0 for line in metrics(tmp_path)] == [True] * 3


@pytest.fixture
def prompts_seen(monkeypatch):
    """The last word of each prompt that training gets."""
    words = json.loads((TEACHER / "tokenizer/tokenizer.json").read_text())["model"]["vocab"]
    seen, update = [], Distiller.update

    def recording(self, step, prompt_ids):
        seen.extend(list(words)[last] for last in prompt_ids[:, -1])
        update(self, step, prompt_ids)

    monkeypatch.setattr(Distiller, "update", recording)
    return seen


def test_caption_field_filter_bad_rows_and_cache(tmp_path, prompts_seen):
    table = tmp_path / "table.csv"
    table.write_text("caption,text,score\nlake,fox,5\nlake,boat,1\nlake,red,7,8\nlake,snow,6\n")
    changes = {"distill.prompt_source": table, "prompt_dataloader.caption_field": "text"}
    changes |= {
        "prompt_dataloader.filter": "score > 4",
        "prompt_dataloader.cache_dir": tmp_path / "c",
    }
    with pytest.raises(tokenstream.Error, match=r"table\.csv.*line 4"):
        run(tmp_path / "run", changes)
    run(tmp_path / "run", changes | {"prompt_dataloader.skip_bad_rows": True})
    assert sorted(prompts_seen) == ["fox"] * 6 + ["snow"] * 6
    assert any((tmp_path / "c").iterdir())


def test_a_mixture(tmp_path, prompts_seen):
    for word in ("fox", "boat"):
        (tmp_path / f"{word}.txt").write_text(f"{word}\n")
    mixture = f"{{{tmp_path}/fox.txt: 3, {tmp_path}/boat.txt: 1}}"
    run(tmp_path / "run", {"distill.prompt_source": mixture, "distill.batch_size_per_gpu": 32})
    assert prompts_seen.count("fox") / 96 == pytest.approx(0.75, abs=0.1)


def test_held_out_prompts_are_evaluated_and_never_trained_on(tmp_path, prompts_seen):
    (tmp_path / "words.txt").write_text("fox\nboat\nsnow\nlake\ndawn\nred\n")
    changes = {"distill.prompt_source": tmp_path / "words.txt", "evaluation.holdout": 2}
    run(tmp_path / "run", changes | {"evaluation.teacher_steps": 3})
    with tokenstream.Stream(
        tmp_path / "words.txt", batch_size=9, holdout=2, split="holdout"
    ) as held:
        held_out = set(next(iter(held)).text)
    assert len(set(prompts_seen) - held_out) == len(set(prompts_seen)) == 4
    scores = json.loads((tmp_path / "run/eval.json").read_text())
    assert (scores["prompts"], scores["held_out"], scores["teacher_steps"]) == (2, True, 3)
    other_rows = ["eval", tmp_path / "run", "prompt_dataloader.filter=caption <> 'fox'"]
    assert "held out cannot be found" in Ranks(other_rows).refuse()


def test_prepared_shards_train_alike_and_their_tokenizer_is_checked(tmp_path):
    def prepare(name, tokenizer):
        command = [
            sys.executable,
            "-m",
            "tokenstream",
            "prepare",
            PROMPTS,
            "--output",
            tmp_path / name,
        ]
        subprocess.run([*command, "--no-shuffle", "--tokenizer", tokenizer], check=True)
        return {"distill.prompt_source": tmp_path / name}

    in_order = {"prompt_dataloader.shuffle_files": False, "prompt_dataloader.shuffle_buffer": 0}
    tokenizer = TEACHER / "tokenizer/tokenizer.json"
    run(tmp_path / "a", in_order)
    run(tmp_path / "b", in_order | prepare("ours", tokenizer))
    assert_identical(student(tmp_path / "a"), student(tmp_path / "b"))

    (tmp_path / "other.json").write_text(tokenizer.read_text().replace('"fox"', '"dog"'))
    with pytest.raises(tokenstream.Error, match="tokenizer"):
        run(tmp_path / "c", prepare("theirs", tmp_path / "other.json"))


def test_num_workers_sets_the_reader_threads(tmp_path, monkeypatch):
    asked, stream = [], tokenstream.Stream
    monkeypatch.setattr(
        tokenstream, "Stream", lambda *a, **k: asked.append(k["threads"]) or stream(*a, **k)
    )
    recipe, settings = load(tmp_path, {"prompt_dataloader.num_workers": 3})
    recipe(settings, World()).stream.close()
    assert set(asked) == {3}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"distill.teacher_ckpt": "./absent"}, "absent: there is no such folder"),
        ({"distill.teacher_ckpt": GOLDEN}, "is not an URSA checkpoint: it has no transformer/"),
        ({"distill.prompt_source": "absent.csv"}, r"absent\.csv"),
        ({"distill.height": 1}, "must be at least 2"),
        ({"experiment.output_dir": PROMPTS / "run"}, "output_dir: .* cannot be written"),
        ({"experiment.resume_iter": 5}, "no checkpoint of step 5"),
        ({"training.device": "mps"}, "no mps device"),
        ({"training.loss_backend": "triton"}, "training.loss_backend"),
        ({"parallel.sharding": "hybrid", "parallel.shard_size": 2}, "must divide"),
    ],
    ids=str,
)
def test_mistakes_are_found_before_a_model_loads(changes, message, tmp_path, monkeypatch):
    if importlib.util.find_spec("triton"):
        monkeypatch.setattr("fusedloss._triton_rows.INTERPRETED", False)
    monkeypatch.setattr("torch.backends.mps.is_available", lambda: False)
    monkeypatch.setattr(Placement, "place", lambda *_: pytest.fail("a model was loaded"))
    with pytest.raises((UserError, tokenstream.Error), match=message):
        run(tmp_path, changes)


@pytest.mark.parametrize(
    ("video", "changes", "warnings"),
    [
        (True, {}, []),
        (True, {"distill.teacher_cfg_scale": 1}, ["at guidance 1"]),
        (True, {"distill.enable_teacher_cfg": False}, ["at guidance 1"]),
        (True, {"distill.height": 480}, ["49×480×512 is not the teacher's usual"]),
        (
            True,
            {"distill.num_frames": 48},
            ["rounded down to 45×320×512", "is not the teacher's usual"],
        ),
        (False, {}, ["is an image model", "is not the teacher's usual"]),
    ],
)
def test_warnings_outside_the_usual_regime(video, changes, warnings, video_teacher, caplog):
    native = {"distill.num_frames": 49, "distill.height": 320, "distill.width": 512}
    teacher = {"distill.teacher_ckpt": video_teacher if video else TEACHER}
    recipe, settings = load("unused", native | teacher | changes)
    recipe(settings, World()).stream.close()
    given = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert all(part in message for part, message in zip(warnings, given, strict=True))


@pytest.mark.parametrize(("fraction", "warnings"), [(0.9, 1), (0.01, 0)])
def test_the_collapse_warning(fraction, warnings, tmp_path, said):
    reckless = {"optimizer_student.params.lr": 0.5, "distill.collapse_warn_frac": fraction}
    run(tmp_path, reckless)
    assert said().count("may be collapsing") == warnings


def test_training_needs_no_decoder_weights(tmp_path, said):
    teacher = shutil.copytree(TEACHER, tmp_path / "teacher")
    (teacher / "vae/diffusion_pytorch_model.safetensors").unlink()
    changes = {"distill.teacher_ckpt": teacher, "training.max_train_steps": 1}
    with pytest.raises(UserError, match="sample_every needs a decoder"):
        run(tmp_path / "run", changes | {"experiment.sample_every": 1})
    run(tmp_path / "run", changes | {"experiment.sample_every": "null"})
    assert "no sample pictures" in said()
