"""What the URSA recipes take from their rows and their model before they train."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.preference.support import pair
from tests.preference.support import small as pair_settings
from tests.training.support import DATA, TEACHER, load, run
from tests.training.test_denoise import FOX
from tests.training.test_denoise import settings as grid_settings
from trainer.compute.world import World
from trainer.engine.plan import Cluster
from trainer.errors import UserError
from trainer.recipes.ursa.denoise.captions import Caption
from trainer.recipes.ursa.distill.prompts import evaluation_prompts


def settings_for(name, folder, rows):
    """`rows` are changes to one good row."""
    folder.mkdir(exist_ok=True)
    if name == "denoise":
        base = grid_settings(folder, [FOX | row for row in rows])
    else:
        codes = [dict.fromkeys(("codes_win", "codes_lose"), (FOX | row)["codes"]) for row in rows]
        pairs = [pair(0) | row | own for row, own in zip(rows, codes, strict=True)]
        base = pair_settings(folder, pairs) | {"evaluation.holdout": 0}
    return base | {f"{name}.batch_size_per_gpu": 1}


def opened(folder, changes, *base):
    recipe, settings = load(folder / "run", changes, *base)
    return recipe(settings, World()), settings


def with_record(folder, **changes):
    model = shutil.copytree(TEACHER, folder / "model")
    record = json.loads((DATA / "training/sampling-v1.json").read_text())
    record |= {"student_mode": None, "num_inference_steps": 5} | changes
    (model / "sampling.json").write_text(json.dumps(record))
    return model


@pytest.mark.parametrize("name", ["denoise", "preference"])
def test_pictures_that_sort_first_leave_a_video_model(name, tmp_path):
    picture, large = {"shape": [1, 1], "codes": [0]}, {"shape": [5, 5], "codes": [0] * 25}
    base = settings_for(name, tmp_path, [picture] * 9 + [large, {}])
    recipe, settings = opened(tmp_path, None, base)
    record = recipe.state().values
    assert (record["num_frames"], record["height"], record["width"]) == (2, 4, 6)

    only_large = load(tmp_path, None, settings_for(name, tmp_path / "large", [large]))[1]
    mixed, largest = (
        recipe.workload(each, Cluster(gpus=1, memory_gib=80)).flops
        for each in (settings, only_large)
    )
    assert mixed == largest
    with pytest.raises(UserError, match=r"row 10: .*Mixed shapes need batch_size_per_gpu=1"):
        opened(tmp_path, {f"{name}.batch_size_per_gpu": 2}, base)


@pytest.mark.parametrize(
    ("name", "fault", "message"),
    [
        ("denoise", {"shape": [0, 2, 3]}, "`shape` must be"),
        ("preference", {"shape": None}, "`shape` must be"),
        ("denoise", {"flow": -1.0}, "`flow` is -1.0, but a motion score"),
    ],
)
def test_a_late_bad_cell_is_found_at_the_start(name, fault, message, tmp_path):
    base = settings_for(name, tmp_path, [{"flow": 5.0}] * 4999 + [{"flow": 5.0} | fault])
    with pytest.raises(UserError, match=f"row 5,?000: {message}"):
        opened(tmp_path, {"denoise.motion_column": "flow"} if name == "denoise" else None, base)


@pytest.mark.parametrize("cell", ["-1", "inf", "fast"])
def test_distillation_checks_its_motion_column_at_the_start(cell, tmp_path):
    table = tmp_path / "prompts.csv"
    table.write_text("caption,flow\n" + "a fox,5\n" * 99 + f"a boat,{cell}\n")
    with pytest.raises(UserError, match="line 101: `flow` is"):
        opened(tmp_path, {"distill.prompt_source": table, "distill.motion_column": "flow"})


@pytest.mark.parametrize("column", [None, "flow"])
def test_distillation_gives_no_prompt_a_second_prefix(column, tmp_path):
    table = tmp_path / "prompts.parquet"
    pq.write_table(pa.table({"caption": ["motion=5.0, a fox"], "flow": [3.0]}), table)
    changes = {"distill.prompt_source": table, "distill.max_prompt_length": 24}
    plain, _ = opened(tmp_path, changes)
    wanted = next(plain.stream).input_ids.tolist()
    changes |= {"distill.motion_score": 9} | ({"distill.motion_column": column} if column else {})
    recipe, settings = opened(tmp_path, changes)
    assert recipe.next_batch(recipe.stream).tolist() == wanted
    assert evaluation_prompts(settings, recipe._base, 1).ids.tolist() == wanted[:1]


@pytest.mark.parametrize("name", ["denoise", "preference"])
def test_fine_tuning_gives_no_caption_a_second_prefix(name, tmp_path):
    base = settings_for(name, tmp_path, [{"caption": "motion=5.0, a fox"}])
    base |= {f"{name}.max_prompt_length": 24}
    wanted = next(opened(tmp_path, None, base)[0].stream).input_ids.tolist()
    recipe, _ = opened(tmp_path, {f"{name}.motion_score": 9}, base)
    assert recipe.next_batch(recipe.stream)[0].prompt_ids.tolist() == wanted


def test_a_captions_own_prefix_is_its_score():
    caption = Caption("motion=5.0, A fox. It runs.", "fox", motion_score=9)
    assert caption.prompt() == "motion=5.0, A fox. It runs."
    assert caption.prompt(is_short=True) == "motion=5.0, fox"
    assert caption.prompt(has_motion=False) == "A fox. It runs."


@pytest.mark.parametrize("name", ["denoise", "preference"])
def test_prompts_are_written_as_the_model_is_sampled(name, tmp_path):
    model = with_record(tmp_path, motion_score=7, max_prompt_length=11)
    (config := tmp_path / "plain.yaml").write_text(f"recipe: {name}\n")
    base = settings_for(name, tmp_path, [{}]) | {"config": config, f"{name}.model": model}
    base |= {"optimizer.params.lr": 0.01}
    own = getattr(load(tmp_path / "run", None, base)[1], name)
    assert (own.motion_score, own.max_prompt_length) == (7, 11)

    run(tmp_path / "run", {f"{name}.motion_score": "null", "training.max_train_steps": 1}, base)
    assert getattr(load(tmp_path / "run", None, base)[1], name).motion_score is None


def test_a_baked_teacher_is_not_guided_again(tmp_path):
    baked = {"distill.teacher_ckpt": with_record(tmp_path, student_mode="baked", guidance_scale=1)}
    with pytest.raises(UserError, match=r"twice\. Set distill\.teacher_cfg_scale=1"):
        run(tmp_path / "run", baked)
    assert run(tmp_path / "run", baked | {"distill.teacher_cfg_scale": 1})
