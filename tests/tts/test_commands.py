"""`data`, `sample`, `export`, `eval` and `plan`, with a tiny codec of the real class."""

import json
import shutil
import wave

import numpy as np
import pytest
import torch
from transformers import HiggsAudioV2TokenizerModel

from tests.training.support import arguments
from tests.tts.support import CHECKPOINT, RECORD, SMALL, golden_samples
from tokenstream import CodeStream
from trainer.io.terminal import console
from trainer.models.omnivoice.codec import read_audio


def write_sound(path, seconds, rate=24000, channels=1):
    time = np.arange(int(seconds * rate)) / rate
    sound = (8000 * np.sin(2 * np.pi * 300 * time * (1 + time))).astype("<i2")
    with wave.open(str(path), "wb") as file:
        file.setparams((channels, 2, rate, 0, "NONE", ""))
        file.writeframes(sound.repeat(channels).tobytes())
    return sound


def test_any_rate_and_channels_give_the_same_sound(tmp_path):
    wanted = write_sound(tmp_path / "plain.wav", 1) / 32768
    write_sound(tmp_path / "stereo.wav", 1, rate=44100, channels=2)
    np.testing.assert_array_equal(read_audio(tmp_path / "plain.wav", 24000), wanted)
    resampled = read_audio(tmp_path / "stereo.wav", 24000)
    np.testing.assert_allclose(resampled[50:-50], wanted[50:-50], atol=1e-3)


def test_from_recordings_to_speech(tmp_path, command, codec):
    sound = write_sound(tmp_path / "a.wav", 1)
    write_sound(tmp_path / "b c.wav", 0.6, rate=16000, channels=2)
    rows = ['a.1,a.wav,"One, two.",en', "007,b c.wav,山上有雪。,", ",a.wav,Three.,de"]
    table = tmp_path / "clips.csv"
    table.write_text("\n".join(["id,audio_path,text,language_id", *rows]), encoding="utf-8-sig")
    data = tmp_path / "my data"
    command("data", "tts", table, "--output", data, "--codec", codec, "--dev", 1, "--shard-size", 1)

    [batch] = CodeStream({data / "train.lst": 1, data / "dev.lst": 1}, batch_size=9)
    found = {
        label["id"]: (label["text"], label.get("language_id"), label["num_tokens"])
        for label in batch.labels
    }
    assert found == {
        "a.1": ("One, two.", "en", 25),
        "007": ("山上有雪。", None, 15),
        "000000002": ("Three.", "de", 25),
    }
    model = HiggsAudioV2TokenizerModel.from_pretrained(codec)
    scaled = torch.from_numpy(0.9 * sound / np.abs(sound).max()).float()
    wanted = model.encode(scaled[None, None]).audio_codes[0]
    assert len(wanted.unique()) > 8
    assert batch.codes(batch.ids.index("a.1")).tolist() == wanted.tolist()

    changes = {"data_config": data / "data_config.json", "steps": 1}
    command(*arguments(tmp_path / "run", changes | {"experiment.sample_every": 1}, SMALL))
    assert (tmp_path / "run/samples/step-000001.wav").is_file()
    # The result carries the codec that made the data, for the reference and for the sound.
    reference = (f"speech.reference_audio={tmp_path / 'a.wav'}", "speech.reference_text=One, two.")
    final, out = tmp_path / "run/checkpoints/final", tmp_path / "out"
    command("sample", final, "--prompt", "Hi.", "--output", out, "speech.seconds=0.8", *reference)
    codes = torch.from_numpy(np.load(out / "00000.npy")).long()
    with wave.open(str(out / "00000.wav")) as file:
        assert file.getparams()[:4] == (1, 2, 24000, 20 * 960)
        heard = np.frombuffer(file.readframes(-1), "<i2") / 32767
    decoded = model.decode(codes[None]).audio_values[0, 0].detach().clamp(-1, 1)
    assert decoded.std() > 1e-3
    np.testing.assert_allclose(heard, decoded, atol=1e-4)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"audio_path": "absent.wav"}, "line 2: there is no audio file"),
        ({"audio_path": "clips.jsonl"}, "clips.jsonl cannot be read as audio"),
        ({"audio_path": "short.wav"}, "less than a frame"),
        ({"id": "a"}, "line 2: the id 'a' is also that of"),
        ({"id": "../b"}, "cannot be the name of a file"),
        ({"clean_start_token_idx": 99}, "line 2: clean_start_token_idx must be from 0 to its 5"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_left(tmp_path, command, codec, row, message):
    write_sound(tmp_path / "a.wav", 0.2)
    write_sound(tmp_path / "short.wav", 0.01)
    good = {"id": "a", "audio_path": "a.wav", "text": "Hi."}
    table = tmp_path / "clips.jsonl"
    table.write_text("\n".join(map(json.dumps, [good, good | {"id": "b"} | row])))
    options = ("--output", tmp_path / "data", "--codec", codec)
    assert message in command("data", "tts", table, *options, status=2)
    assert not list(tmp_path.glob("*data*"))


def test_the_command_samples_upstreams_codes_without_a_codec(tmp_path, command, expected):
    case = RECORD["sampler"]
    np.save(tmp_path / "voice.npy", golden_samples()[case["ref_id"]][1])
    said = command(
        *("sample", CHECKPOINT, "--prompt", case["text"], "--output", tmp_path),
        *("--frames", 7, "--steps", 8, "--guidance", 3, "speech.language=en"),
        f"speech.reference_audio={tmp_path / 'voice.npy'}",
        f"speech.reference_text={case['ref_text']}",
        *("sampler.layer_penalty_factor=0.5", "sampler.position_temperature=0"),
    )
    assert np.load(tmp_path / "00000.npy").tolist() == expected["sampler.tokens"].tolist()
    assert "codes without sound" in said and not list(tmp_path.glob("*.wav"))


def test_a_run_and_its_export_say_the_same(tmp_path, command, baseline):
    command("export", baseline, "--step", 2, "--output", tmp_path / "export")
    options = ("--prompt", "One.", "--prompt", "Two more.", "--output", tmp_path, "--steps", 4)
    command("sample", baseline, "--step", 2, *options)
    command("sample", tmp_path / "export", "--batch-size", 2, *options)
    codes = [np.load(path).tolist() for path in sorted(tmp_path.glob("*.npy"))]
    assert codes[:2] == codes[2:] and len(codes[0][0]) < len(codes[1][0])


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--height=4", "--height does not apply to speech"),
        ("batching.window=1", "does not apply to a model without its run"),
        ("speech.reference_text=Hi", "go together"),
        (f"model.codec={CHECKPOINT}", "is not a Higgs Audio v2 tokenizer"),
    ],
    ids=range(4),
)
def test_options_that_cannot_apply_are_refused(command, option, message):
    assert message in command("sample", CHECKPOINT, "--prompt", "Hi.", option, status=2)


def test_eval_scores_an_earlier_step_as_training_did(tmp_path, command, baseline):
    folder = shutil.copytree(baseline, tmp_path / "run")
    command("eval", folder, "--step", 2, "evaluation.samples=3", "sampler.num_step=2")
    (written,) = folder.glob("evaluations/step-000002-*.json")
    scores = json.loads(written.read_text())
    logged = json.loads((folder / "metrics.jsonl").read_text().splitlines()[1])
    assert scores["loss"] == pytest.approx(logged["eval/loss"])
    # The codes are random, so the sampler is right about one time in 32.
    assert 0 < scores["sampler_accuracy"] < 0.1


def test_plan_knows_the_size_of_a_checkpoint(command, monkeypatch, baseline):
    monkeypatch.setattr(console, "stderr", False)
    plan = json.loads(command("plan", "--json", *arguments("unused", {"save_steps": 1}, SMALL)))
    size = sum(path.stat().st_size for path in baseline.glob("checkpoints/step-*/*.safetensors"))
    size += (baseline / "checkpoints/final/model.safetensors").stat().st_size
    assert plan["disk_gb"] * 1e9 == pytest.approx(size, rel=0.03)
