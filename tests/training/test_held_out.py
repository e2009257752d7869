"""One rule for `evaluation.data`, `evaluation.holdout` and the loader's filter, in every recipe."""

import json
import shutil

import pyarrow.parquet as pq
import pytest

from tests.gpu import recipes
from tests.training.support import metrics, run
from trainer.config import schema

SOURCES = {
    "distill": "distill.prompt_source",
    "denoise": "denoise.data",
    "preference": "preference.data",
    "dpo": "dpo.data",
    "text_diffusion": "text_diffusion.data",
    "science_lm": "science_lm.train_files",
}
QUICK = {
    "distill": {"evaluation.teacher_steps": 2},
    "text_diffusion": {"sampler.steps": 2},
    "science_lm": {"device": "cpu"},
}


def counted(scores):
    """The number of rows that the scores are of."""
    scores = scores.get("test", scores)
    names = ("prompts", "rows", "pairs", "examples", "documents")
    return next(scores[name] for name in names if name in scores)


def trained(name, folder, changes):
    base = getattr(recipes, name)(folder) | QUICK.get(name, {}) | {"training.max_train_steps": 2}
    source = base.get(SOURCES[name]) or base["train_files"]
    return run(folder / "run", changes(source), base)


@pytest.mark.parametrize("name", SOURCES)
def test_rows_that_are_withheld_are_scored_beside_the_named_files(name, tmp_path, command):
    both = trained(name, tmp_path, lambda data: {"evaluation.data": data, "evaluation.holdout": 1})
    scores = json.loads(both.folder.evaluation.read_text())
    assert counted(scores["holdout"]) == 1 < counted(scores)

    source = schema.flatten(both.settings)[SOURCES[name]]
    other = shutil.copy(source, tmp_path / f"other.{source.rpartition('.')[2]}")
    command("eval", both.folder.path, f"evaluation.data={other}")
    [alone] = (json.loads(path.read_text()) for path in both.folder.evaluations.glob("step-*-*"))
    assert counted(alone) == counted(scores) and "holdout" not in alone


@pytest.mark.parametrize("name", ["denoise", "preference", "dpo"])
def test_the_filter_spares_the_named_files(name, tmp_path):
    def changes(source):
        rows = pq.read_table(source)
        pq.write_table(
            rows.append_column("keep", [[1] * len(rows)]), kept := tmp_path / "a.parquet"
        )
        return {SOURCES[name]: kept, "dataloader.filter": "keep = 1", "evaluation.data": source}

    finished = trained(name, tmp_path, changes)
    scored = pq.read_metadata(finished.settings.evaluation.data).num_rows
    assert counted(json.loads(finished.folder.evaluation.read_text())) == scored


@pytest.mark.parametrize("name", ["denoise", "preference", "dpo"])
def test_a_holdout_of_changed_data_is_refused(name, tmp_path, command):
    finished = trained(name, tmp_path, lambda _: {"evaluation.holdout": 1})
    rows = pq.read_table(schema.flatten(finished.settings)[SOURCES[name]])
    pq.write_table(rows[1:], fewer := tmp_path / "fewer.parquet")
    said = command("eval", finished.folder.path, f"{SOURCES[name]}={fewer}", status=2)
    assert "that the run held out cannot be found" in said


def test_a_resume_gives_an_earlier_releases_metrics_todays_prefix(tmp_path):
    scored = {"evaluation.holdout": 1, "evaluation.every": 1}
    log = trained("denoise", tmp_path, lambda _: scored).folder.metrics
    log.write_text(log.read_text().replace('"eval/', '"val/'))
    run(log.parent, {"training.max_train_steps": 3}, {"config": log.with_name("config.yaml")})
    assert ["eval/loss" in line for line in metrics(log.parent)] == [True] * 3
