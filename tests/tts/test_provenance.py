"""The codec and the languages that a model is tied to."""

import json
import shutil

from tests.training.support import DATA, run
from tests.training.test_pretrained import spoil
from tests.tts.support import CHECKPOINT, SMALL, golden_samples
from tests.tts.test_commands import write_sound
from trainer.engine.recipe import Recipe
from trainer.models.omnivoice.checkpoint import DataCodec, Languages
from trainer.recipes.tts.recipe import TTS


def test_another_codec_is_not_taken_for_the_datas(tmp_path, command, codec):
    own = shutil.copytree(codec, tmp_path / "codec")
    write_sound(tmp_path / "a.wav", 0.4)
    (table := tmp_path / "clips.csv").write_text("audio_path,text\na.wav,One.\n")
    command("data", "tts", table, "--output", tmp_path / "data", "--codec", own)
    model = shutil.copytree(CHECKPOINT, tmp_path / "model")
    spoil(shutil.copytree(codec, model / "audio_tokenizer"), value=0.5)
    changes = {"data_config": tmp_path / "data/data_config.json", "init_from_checkpoint": model}
    run(tmp_path / "run", changes | {"steps": 1}, SMALL)

    shutil.rmtree(tmp_path / "data")
    command("export", tmp_path / "run", "--output", tmp_path / "export")
    exported = tmp_path / "export/audio_tokenizer/model.safetensors"
    assert exported.read_bytes() == (codec / "model.safetensors").read_bytes()
    spoil(own, value=0.5)
    refusal = command("sample", tmp_path / "run", "--prompt=Hi.", status=2)
    assert "has changed since it encoded the data" in refusal


def test_a_language_that_no_label_had_is_refused(tmp_path, command, baseline):
    labelled = {label.get("language_id") for label, _ in golden_samples().values()} - {None}
    final = baseline / "checkpoints/final"
    record = json.loads((final / "languages.json").read_text())
    assert record == {
        "format_version": 1,
        "known": sorted(labelled),
        "are_all": False,
        "has_unknown_labels": False,
    }

    options = ("--prompt=Hi.", "--steps=1", "--output", tmp_path)
    for model in (CHECKPOINT, baseline, final):
        assert "no label had" in command(
            "sample", model, *options, "speech.language=English", status=2
        )
    assert "no label had" not in command("sample", final, *options, "speech.language=en")
    assert "started from may know it" in command("sample", final, *options, "speech.language=sw")


def test_a_run_that_kept_no_languages_takes_any_spelling(tmp_path, command, monkeypatch):
    """As a run of the first release, whose labels may have said `en-US`."""
    folder, options = tmp_path / "run", ("--prompt=Hi.", "--steps=1", "speech.language=en-US")
    with monkeypatch.context() as earlier:
        earlier.setattr(TTS, "state", Recipe.state)
        earlier.setattr(Languages, "write", lambda *_: None)
        run(folder, {"steps": 1}, SMALL)
    result = shutil.copytree(folder / "checkpoints/final", tmp_path / "result")
    run(folder, {"steps": 2}, SMALL)
    for model in ([result], [folder, "--step=1"], [folder], [folder / "checkpoints/final"]):
        said = command("sample", *model, *options, "--output", tmp_path / "samples")
        assert "does not list all its labels" in said


def test_a_fresh_model_knows_only_its_labels(tmp_path, command):
    command("data", "tts-tiny", "--output", task := tmp_path / "task")
    fresh = {"config": "tts_tiny", "training.max_train_steps": 1, "evaluation.samples": 0}
    fresh |= {"tts.data_config": task / "data_config.json", "experiment.sample_every": 0}
    run(tmp_path / "run", base=fresh | {"model.llm_name_or_path": task / "backbone"})
    refusal = command("sample", tmp_path / "run", "--prompt=ab", "speech.language=en", status=2)
    assert "The labels had: none" in refusal


def test_the_first_records_open_and_so_does_one_without_languages(tmp_path):
    stored = DATA / "tts-records"
    assert DataCodec.beside(str(stored / "data.json")) == DataCodec(
        name="owner/codec", digest="0123"
    )
    assert Languages.of_checkpoint(stored) == Languages(known=["en", "sw"], are_all=True)
    Languages(are_all=True).write(tmp_path)
    assert Languages.of_checkpoint(tmp_path) == Languages(known=[], are_all=True)
