"""`sample`, `export` and `eval` on weights that have no checkpoint."""

import json
import shutil

import pytest

from tests.gpu import recipes
from tests.training.support import PROMPTS, TEACHER, assert_identical, run, student
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.pipeline import URSAPipeline

SCORING = [f"evaluation.data={PROMPTS}", "evaluation.teacher_steps=2", "evaluation.max_prompts=3"]
SCORING += ["training.seed=42"]  # The baseline's, which only its run knows.


@pytest.fixture
def pruned(baseline, tmp_path):
    """A run of which only `final` is left."""
    return shutil.copytree(baseline, tmp_path / "pruned", ignore=shutil.ignore_patterns("step-*"))


def test_every_form_of_a_student_samples_and_scores_alike(baseline, pruned, tmp_path, command):
    whole, weights = shutil.copytree(baseline, tmp_path / "whole"), tmp_path / "bare/student.pt"
    shutil.copytree(pruned / "checkpoints/final", weights.parent)
    command("export", pruned)
    command("export", TEACHER, "--weights", weights, "--output", export := tmp_path / "export")
    for folder in (export, pruned / "export/final"):
        assert_identical(dict(URSA.from_pretrained(folder).state_dict()), student(baseline))

    for model in ([whole], [pruned], [export], [TEACHER, "--weights", weights]):
        options = ["--prompt=a fox", "--format=png", "--output", tmp_path / "out"]
        assert "warning" not in command("sample", *model, *options)
    assert len({path.read_bytes() for path in (tmp_path / "out").glob("*.png")}) == 1
    wanted = URSAPipeline.from_pretrained(whole)("a fox").codes
    assert_identical(URSAPipeline.from_pretrained(pruned)("a fox").codes, wanted)
    assert_identical(URSAPipeline.from_pretrained(TEACHER, weights=weights)("a fox").codes, wanted)

    command("eval", whole, *SCORING)
    command("eval", pruned, *SCORING)
    command("eval", TEACHER, "--weights", weights, *SCORING, "--output", tmp_path / "of-bare")
    teacher = f"distill.teacher_ckpt={TEACHER}"
    command("eval", export, teacher, *SCORING, "--output", tmp_path / "of-export")
    first, *others = (
        json.loads((tmp_path / name).read_text())["frechet"]
        for name in (
            "whole/eval.json",
            next(tmp_path.glob("pruned/evaluations/final-*.json")),
            "of-bare/eval.json",
            "of-export/eval.json",
        )
    )
    assert others == [first] * 3


def test_weights_without_their_record_are_never_guessed_at(baseline, tmp_path, command):
    weights = shutil.copy(baseline / "checkpoints/final/student.pt", tmp_path)
    with pytest.raises(UserError, match="--steps and --guidance will do"):
        URSAPipeline.from_pretrained(TEACHER, weights=weights)("a", height=4, width=4)
    bare = [TEACHER, "--weights", weights, "--output", tmp_path / "out"]
    for asked in (
        ["export", *bare],
        ["export", *bare, "distill.student_steps=1", "distill.student_mode=guided"],
        ["eval", *bare, *SCORING],
        ["sample", *bare, "--prompt=a"],
        ["sample", *bare, "--prompt=a", "--steps=2", "--guidance=1"],
    ):
        assert "say how it was trained" in command(*asked, status=2)
    assert not list(tmp_path.glob("out/*"))


def test_described_weights_export_and_sample_as_their_run(baseline, tmp_path, command):
    final = baseline / "checkpoints/final"
    bare = [TEACHER, "--weights", shutil.copy(final / "student.pt", tmp_path)]
    size = "num_frames=2 height=4 width=6 max_prompt_length=8 teacher_cfg_scale=3"
    size = [f"distill.{pair}" for pair in size.split()]
    described = [*size, "distill.student_steps=1", "distill.student_mode=guided"]
    command("export", *bare, *described, "--output", tmp_path / "export")
    assert (tmp_path / "export/sampling.json").read_text() == (final / "sampling.json").read_text()
    for model in ([baseline], [*bare, *described]):
        command("sample", *model, "--prompt=a fox", "--format=png", "--output", tmp_path / "out")
    first, second = (path.read_bytes() for path in tmp_path.glob("out/*.png"))
    assert first == second

    command("export", *bare, *size, "distill.teacher_steps=9", "--output", tmp_path / "tuned")
    record = json.loads((tmp_path / "tuned/sampling.json").read_text())
    assert (record["num_inference_steps"], record["student_mode"]) == (9, None)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sample", "pruned/checkpoints/final/student.pt", "--prompt=a"], "add --weights FILE"),
        (["sample", "pruned", "--prompt=a", "--weights=a.pt"], "is a run, which has its own"),
        (["sample", "pruned", "--prompt=a", "--step=1"], "no checkpoint of step 1"),
        (["export", "pruned", "--ema"], "training.ema_decay was 0"),
        (["export", "pruned", "distill.teacher_cfg_scale=2"], "teacher_cfg_scale=3.0"),
        (["export", TEACHER, "a.b=1", "--output=out"], "a.b=1 does not apply"),
        (["eval", "pruned", "--output=out"], "does not apply to a run"),
        (["eval", TEACHER, "--weights=pruned/checkpoints/final/student.pt", *SCORING], "--output"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_refused(arguments, message, pruned, command, monkeypatch):
    monkeypatch.chdir(pruned.parent)
    assert message in command(*arguments, status=2)


@pytest.mark.parametrize("name", ["tts", "science_lm"])
def test_the_export_of_a_final_that_is_left_alone_has_all_its_files(name, tmp_path, command):
    base = getattr(recipes, name)(tmp_path) | ({"device": "cpu"} if name == "science_lm" else {})
    folder = run(tmp_path / "run", {"training.max_train_steps": 1}, base).folder
    shutil.rmtree(folder.checkpoints / "step-000001")
    command("export", folder.path, "--output", tmp_path / "out")
    final, export = (
        {p.relative_to(top) for p in top.rglob("*")} for top in (folder.final, tmp_path / "out")
    )
    assert final < export
    assert "no step-N checkpoint" in command("eval", folder.path, "evaluation.every=5", status=2)
    again = command("export", tmp_path / "out", "--output", tmp_path / "again", status=2)
    assert "a whole model already" in again
