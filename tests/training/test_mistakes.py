"""What newcomers get wrong most often. Each message must say what to do."""

import shlex

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import typer

from tests.training.support import arguments
from trainer import cli
from trainer.commands.train import show_configs
from trainer.config.load import PACKAGE
from trainer.engine.learner import Learner

MISTAKES = {
    "--config demo": "config=VALUE",
    "config=video_demo --training.seed=3": "no dashes and no spaces: training.seed=3",
    "config = demo": "no spaces around the =",
    "video_demo": "Did you mean config=video_demo?",
    "plan video_demo": "Did you mean config=video_demo?",
    "trian config=video_demo": "Did you mean 'train'?",
    "config=video_demo.yaml": "Did you mean video_demo?",
    "config=ursa_1.7B_video": "Did you mean ursa_1.7b_video?",
    "config=RUN": "Did you mean config=RUN/config.yaml?",
    "config=tabs.yaml": "Indent with spaces, not tabs",
    "recipe=dpo": "Name the settings with config=FILE",
    "config=video_demo recipe=dimo": "one of distill, denoise",
    "config=video_demo seed=3": "Did you mean training.seed?",
    "config=video_demo training.max_steps=5": "training.max_train_steps",
    "config=video_demo training.mixed_precision=bfloat16": "one of no, fp32, bf16, fp16",
    "config=video_demo training.device=cuda": "give training.device=cpu",
    "config=video_demo distill.prompt_source=absent.csv": "distill.prompt_source to where it is",
    "config=video_demo distill.prompt_source=text.csv": "prompt_dataloader.caption_field",
    "config=video_demo distill.prompt_source=text.dat": "prompt_dataloader.format",
    "config=video_demo distill.teacher_ckpt=text.csv": "given as its folder",
    "config=video_demo distill.prompt_source=[text.csv,absent.csv]": "Set distill.prompt_source to",
    "config=video_demo distill.prompt_source=s3://me:secret@b/a.csv": "=s3://b/a.csv: distill.",
    "config=video_demo 'evaluation.data=[\"https://127.0.0.1/a?key=secret\"]'": "~/.netrc",
    "config=video_demo distill.prompts=https://me:secret@127.0.0.1/a.csv": "is not a setting",
    "config=video_demo https://me:secret@127.0.0.1/a.csv": "neither a command nor a setting",
    "config=video_demo_teacher": "with `python -m trainer data garments FASHION_MNIST_FOLDER`",
    "config=tts_tiny": "Make it with `python -m trainer data tts-tiny`",
    "config=text_diffusion_tiny": "Make it with `python -m trainer data qa-tiny`",
    "config=omnivoice_train": "data_config=FILE",
    "config=omnivoice_train recipe=tts stepz=1": "Did you mean steps?",
    "config=vortex": "pass model_name_or_path=",
    "sample RUN 'a red kite'": "give --prompt TEXT",
    "sample . --prompt kite": "Give the experiment.output_dir of a run",
    "eval config=video_demo": "Give the run's experiment.output_dir",
    "export RUN student": "--output student",
}


@pytest.mark.parametrize("typed", MISTAKES)
def test_a_mistake_is_answered_with_its_remedy(typed, command, baseline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "RUN").symlink_to(baseline)
    (tmp_path / "tabs.yaml").write_text("recipe: distill\ntraining:\n\tseed: 1\n")
    for name in ("text.csv", "text.dat"):
        (tmp_path / name).write_text("text,score\na kite,1\n")
    output = command(*shlex.split(typed), status=2)
    assert MISTAKES[typed] in output and "secret" not in output
    assert not (tmp_path / "experiments").exists()


def test_running_out_of_memory_points_to_plan(command, tmp_path, monkeypatch):
    def overflow(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 8.50 GiB. GPU 0 has")

    monkeypatch.setattr(Learner, "backward", overflow)
    output = command(*arguments(tmp_path), status=2)
    assert "allocate 8.50 GiB.\n  A lower training.memory_budget_gib" in output


def test_ranks_started_by_hand_are_told_of_torchrun(command, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "torchrun" in command(*arguments(tmp_path), status=2)


def test_help_explains_every_command_and_option():
    def walk(node):
        yield node
        for child in getattr(node, "commands", {}).values():
            yield from walk(child)

    nodes = list(walk(typer.main.get_command(cli.application())))
    shown = [option for node in nodes for option in node.params if not option.hidden]
    assert len(nodes) > 12
    assert [part.name for part in nodes + shown if not part.help] == []


def test_every_shipped_file_is_listed_and_printed_by_name(capsys):
    show_configs(None)
    listed = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    files = [path for path in (PACKAGE / "configs").rglob("*") if path.is_file()]
    assert sorted(listed) == sorted(path.stem for path in files)
    for path in files:
        show_configs(path.stem)
        assert capsys.readouterr().out == path.read_text()


def test_sample_does_not_suggest_an_option_that_it_lacks(command, tmp_path):
    pq.write_table(pa.table({"caption": [{"text": "a kite"}]}), tmp_path / "prompts.parquet")
    said = command("sample", tmp_path, "--prompts", tmp_path / "prompts.parquet", status=2)
    assert "prompts.parquet" in said and "objects=" not in said
