"""Every recipe's stream keeps its place in data that was mended, and only when it is told to."""

import json
import shutil
from dataclasses import replace

import pytest

import tokenstream
from tests.training.support import PROMPTS, load, run
from tests.training.test_pretrained import science_lm, speech, text_diffusion
from tests.tts.support import golden_samples, write_data
from trainer.compute.world import World
from trainer.errors import UserError


def stream_of(base):
    recipe, settings = load("unused", {"training.max_train_steps": 9}, base)
    return recipe(settings, World()).stream


def speech_with_own_data(model):
    members = {name: codes.astype("<i2") for name, (_, codes) in golden_samples().items()}
    return speech(model) | {"data_config": write_data(model.parent, members)}


def mend(path, line, field, change):
    rows = [json.loads(row) for row in path.read_text().splitlines()]
    rows[line][field] = change(rows[line].get(field))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (science_lm, "corpus.jsonl"),
        (speech_with_own_data, "shard.jsonl"),
        (text_diffusion, "train.jsonl"),
    ],
)
def test_the_place_is_kept(make, name, tmp_path):
    base = make(tmp_path / "model")
    with stream_of(base) as stream:
        next(stream)
        saved = json.loads(json.dumps(stream.state_dict()))
    mend(tmp_path / name, -1, "note", lambda _: "checked by hand")
    with stream_of(base) as unbroken, stream_of(base) as resumed:
        with pytest.raises(tokenstream.DataChangedError) as refusal:
            resumed.load_state_dict(saved)
        assert refusal.value.option == "allow_changed_data"
        resumed.load_state_dict(saved, allow_changed_data=True)
        next(unbroken)
        for _ in range(3):
            assert resumed.state_dict() == unbroken.state_dict()
            next(resumed), next(unbroken)


def test_a_document_may_be_cut_short_while_it_is_being_read(tmp_path):
    base = science_lm(tmp_path / "model") | {"evaluation.holdout": 0}
    (corpus := tmp_path / "corpus.jsonl").write_text(json.dumps({"text": "long " * 400}))
    with stream_of(base) as stream:
        next(stream)
        saved = stream.state_dict()
    mend(corpus, 0, "text", lambda _: "short")
    with stream_of(base) as stream:
        stream.load_state_dict(saved, allow_changed_data=True)
        assert set(next(stream).inputs[0].lengths) == {len("short") + 1}


def test_a_trained_record_is_not_held_out_afterwards(tmp_path):
    base = text_diffusion(tmp_path / "model")
    finished = run(tmp_path / "run", {"training.max_train_steps": 1}, base)
    saved = finished.checkpoint.within("stream").values
    path = tmp_path / "train.jsonl"
    path.write_text(path.read_text().split("\n", 1)[1])
    with stream_of(base) as stream, pytest.raises(tokenstream.DataChangedError) as refusal:
        stream.load_state_dict(saved, allow_changed_data=True)
    assert "other prompts would be held out" in str(refusal.value)
    assert refusal.value.option is None
    with pytest.raises(UserError, match="no longer begins with the 3 prompts"):
        load("unused", None, base)[0].evaluate(finished, World())


def test_a_student_is_evaluated_after_its_prompts_were_mended(tmp_path):
    prompts = shutil.copyfile(PROMPTS, tmp_path / "prompts.txt")
    changes = {"distill.prompt_source": prompts, "evaluation.holdout": 2}
    changes |= {"distill.teacher_steps": 2, "training.max_train_steps": 1}
    finished = run(tmp_path / "run", changes)
    prompts.write_text(prompts.read_text().rstrip() + " again\n")
    recipe, allowed = load(tmp_path / "run", changes | {"experiment.allow_changed_data": True})
    with pytest.raises(UserError, match=r"add experiment\.allow_changed_data=true"):
        recipe.evaluate(finished, World())
    assert recipe.evaluate(replace(finished, settings=allowed), World())["held_out"]
