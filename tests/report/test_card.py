"""The model card of an export, and every recipe's export and report."""

import getpass
import json
import re
import shutil

import pytest
from huggingface_hub import ModelCard

from tests.gpu import recipes
from tests.report.support import SCORES, Page
from tests.training.support import ROOT, TEACHER, metrics, run
from trainer.models.card import public_name

TEACHERS_CARD = """---
license: other
license_name: fox-1.0
---
# The teacher
Its own boasts.
## License
Only for foxes.
### Exceptions
Owls.
## Citation
Cite the teacher.
"""


@pytest.fixture
def card(command, tmp_path):
    def export(*arguments):
        shutil.rmtree(tmp_path / "export", ignore_errors=True)
        command("export", *arguments, "--output", tmp_path / "export")
        return ModelCard.load(tmp_path / "export/README.md")

    return export


def test_the_scores_are_those_of_the_exported_weights(video_run, card, tmp_path):
    folder = shutil.copytree(video_run, tmp_path / "run")
    (folder / "evaluations/step-000002.json").write_text(json.dumps(SCORES))
    text = card(folder, "--step", 2).text
    assert "| `distance` | 0.01 ± 0.02 | 0.9 | 0.25 ± 0.03 |" in text
    assert SCORES["headline"] in text and "someone" not in text
    assert "| Teacher | `video_teacher` |" in text and "by DiMO" in text
    theirs, ours = (metrics(folder)[0][f"eval/{side}variance"] for side in ("teacher_", ""))
    assert f"| `variance` | {theirs:.4g} | {ours:.4g} |" in card(folder, "--step", 1).text
    for other in ("--ema", "evaluation.samples_per_prompt=3"):
        assert "No scores were recorded" in card(folder, "--step", 2, other).text


def test_the_teachers_licence_outlives_its_card(card, tmp_path):
    teacher = shutil.copytree(TEACHER, tmp_path / "models--foxes--big-1.7B/snapshots/abc123")
    (teacher / "README.md").write_text(TEACHERS_CARD)
    (teacher / "LICENSE").write_text("terms")
    made = card(teacher, "--weights", teacher / "transformer")
    assert (made.data.license, made.data.license_name) == ("other", "fox-1.0")
    assert made.data.base_model == "foxes/big-1.7B"
    assert "Only for foxes.\n### Exceptions\nOwls." in made.text
    assert "boasts" not in made.text and "Cite" not in made.text
    assert (tmp_path / "export/LICENSE").read_text() == "terms"
    # A copy of an export keeps its card.
    assert card((tmp_path / "export").rename(tmp_path / "first")).content == made.content

    (teacher / "README.md").write_text("---\nlicense: [\n---\nOnly for foxes.")
    card(teacher)
    assert "foxes" in (tmp_path / "export/README-of-base-model.md").read_text()


@pytest.mark.parametrize(
    ("location", "name"),
    [
        ("BAAI/URSA-1.7B-FSQ320", "BAAI/URSA-1.7B-FSQ320"),
        ("/home/me/models/teacher/", "teacher"),
        ("tests/data", "data"),
        ("s3://key:secret@host/me/data.json?token=a/b", "data.json"),
    ],
)
def test_public_names(location, name, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert public_name(location) == name


@pytest.mark.parametrize("recipe", [r for r in recipes.RECIPES if "distill" not in r.__name__])
def test_every_recipe_has_a_card_and_a_report(recipe, card, command, tmp_path):
    (inputs := tmp_path / "inputs").mkdir()
    changes = {"training.max_train_steps": 1, "training.device": "cpu"}
    changes |= {"model.lora_rank": 2} if recipe is recipes.science_lm else {}
    settings = run(tmp_path / "run", changes, recipe(inputs)).settings
    made = card(tmp_path / "run")
    assert made.data.tags == ["tokenstream-trainer", settings.recipe]
    assert "| Base model | `" in made.text and "| Weights | Step 1 of 1 |" in made.text
    private = re.compile(f"{tmp_path.parent}|{ROOT}|/{getpass.getuser()}/".encode())
    files = [path for path in (tmp_path / "export").rglob("*") if path.is_file()]
    assert not [path for path in files if private.search(path.read_bytes())]
    if about := re.search(r"```python\n(from transformers.*?)```", made.text, re.DOTALL):
        exec(about[1].replace("MODEL", str(tmp_path / "export")))

    command("report", tmp_path / "run", "--output", tmp_path / "report")
    page = Page(tmp_path / "report")
    assert page.rows[1][:3] == ["run", settings.recipe, "Finished"] and "loss" in page.charts
