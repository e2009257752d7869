"""plan, eval, export and sample, and the mistakes that they name."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from tests.text_diffusion.support import RECORDS, read_lines, write_lines
from tests.training.support import DATA, arguments, load
from trainer.commands.open_model import Choice, open_model
from trainer.errors import UserError


def test_plan_takes_the_released_model_offline(command, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", None)

    def plan(*more):
        output = command("plan", "config=diffusiongemma_pubmedqa", "--json", *more)
        return json.JSONDecoder().raw_decode(output)[0], output

    figures, output = plan("--gpus", 2)
    assert figures["fits"] and "warning" not in output
    assert 25e9 < figures["memory_gib"]["model weights"] * 2**30 < 26e9
    assert 50 < figures["checkpoint_gb"] < 53
    assert plan("--gpus", 2, "experiment.export_checkpoints=false")[0]["checkpoint_gb"] < 0.1
    figures, output = plan("text_diffusion.lora_rank=0")
    assert figures["checkpoint_gb"] > 300 and "text_diffusion.global_batch_size=8" in output


def test_eval_takes_a_test_set_and_a_number_of_batches(command, baseline, tmp_path):
    run = shutil.copytree(baseline, tmp_path / "run")
    test = f"evaluation.data={write_lines(tmp_path / 'test.jsonl', RECORDS[4:9])}"
    command("eval", run, test, "--step", 2, "evaluation.batch_size=3")
    (first,) = run.glob("samples/eval-test-*.jsonl")
    whole = read_lines(first)
    assert [answer["prompt"] for answer in whole] == [r["prompt"] for r in RECORDS[4:9]]
    command("eval", run, test, "--step", 2, "evaluation.batches=2")
    (second,) = set(run.glob("samples/eval-test-*.jsonl")) - {first}
    assert read_lines(second) == whole[:4]
    (written,) = run.glob(f"evaluations/step-000002-{second.stem[-8:]}.json")
    scores = json.loads(written.read_text())
    assert (scores["step"], scores["test"]["examples"], "holdout" in scores) == (2, 4, False)


def test_a_run_and_its_export_write_the_same_text(command, baseline, tmp_path):
    def sample(model, name, *more):
        command(
            "sample",
            model,
            "--prompt",
            "owl",
            "--prompt",
            "fox elk",
            "--output",
            tmp_path / name,
            *more,
        )
        return [json.loads(path.read_text()) for path in sorted((tmp_path / name).iterdir())]

    command("export", baseline, "--output", tmp_path / "export")
    texts = sample(baseline, "run")
    assert [text["prompt"] for text in texts] == ["owl", "fox elk"]
    assert texts == sample(tmp_path / "export", "exported", "--batch-size", 2)
    assert texts != sample(tmp_path / "export", "longer", "--steps", 9)
    assert texts != sample(tmp_path / "export", "warmer", "sampler.temperature=5")


def test_sample_says_when_the_canvases_run_out(command, model, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    given = "sample", copy, "--prompt", "owl", "--steps", 2, "--output", tmp_path / "texts"
    assert "prompt 1 is cut off at 16 tokens" in command(*given)
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(320)]}))
    assert "cut off" not in command(*given)


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (["--guidance", 2], "--guidance does not apply"),
        (["--steps", 1], "at least 2"),
        (["--prompt-length", 3], "leaves no room for a prompt"),
        (["text_diffusion.lora_rank=2"], "lora_rank=2 does not apply"),
    ],
)
def test_sample_refuses(more, message, command, model):
    assert message in command("sample", model, "--prompt", "owl", *more, status=2)


def test_the_first_version_of_an_exports_record_is_read(model, tmp_path):
    export = shutil.copytree(model, tmp_path / "export")
    shutil.copy(DATA / "text_diffusion/sampling-v1.json", export / "sampling.json")
    opened = open_model(str(export), Choice()).model
    assert opened.instructions == "Name ${one} animal."
    assert (opened.lengths.response_length, opened.sampler.steps) == (12, 5)
    (export / "sampling.json").write_text('{"version": 2}')
    with pytest.raises(UserError, match="has format 2, from a newer release"):
        open_model(str(export), Choice())


def edit(name, old, new):
    return lambda folder: (folder / name).write_text((folder / name).read_text().replace(old, new))


def lose_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["model.decoder.norm.weight"]
    save_file(weights, folder / "fewer")
    (folder / "fewer").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit("config.json", '"diffusion_gemma"', '"llama"'), "has model_type 'llama'"),
        (edit("config.json", 'embeddings": true', 'embeddings": false'), "tied to the decoder"),
        (edit("config.json", '"num_experts": 4', '"num_experts": null'), "no usable model"),
        (edit("config.json", '"num_experts": 4', '"num_experts": 8'), "[8] in the network"),
        (edit("tokenizer.json", "<|turn>", "<start_of_turn>"), "it has no <|turn>"),
        (lose_a_weight, "model.decoder.norm.weight is absent"),
    ],
)
def test_a_model_that_cannot_serve_is_named(damage, message, command, base, model, tmp_path):
    damage(damaged := shutil.copytree(model, tmp_path / "model"))
    given = arguments(tmp_path / "run", {"text_diffusion.model": damaged}, base)
    assert message in command(*given, status=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora_rank": 0, "lora_alpha": 2}, "lora_alpha applies only with"),
        ({"decoder_loss_weight": 0, "encoder_loss_weight": 0}, "cannot both be 0"),
        ({"data": "{a: 1, b: 2}"}, "holdout cannot be used with a mixture"),
    ],
)
def test_settings_that_contradict(changes, message, base):
    with pytest.raises(UserError, match=message):
        load("unused", {f"text_diffusion.{key}": value for key, value in changes.items()}, base)


def test_compiling_is_refused(base):
    with pytest.raises(UserError, match=r"training\.compile does not apply"):
        load("unused", {"training.compile": True}, base)
