"""Whole runs: the update, resuming, ranks and the export."""

import json
import math
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.text_diffusion import reference
from tests.text_diffusion.support import in_transformers, read_lines, write_lines
from tests.training.ranks import Ranks
from tests.training.support import (
    arguments,
    assert_identical,
    load,
    metrics,
    repeatable_metrics,
    run,
)
from trainer.commands.open_model import Choice, open_model
from trainer.compute.draws import Draws
from trainer.compute.placement import for_inference
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.io import weights
from trainer.models.diffusion_gemma.checkpoint import Pretrained
from trainer.models.diffusion_gemma.text import Encoder, Example
from trainer.recipes.text_diffusion import tiny
from trainer.recipes.text_diffusion.recipe import losses, make_inputs

FULL = {"text_diffusion.lora_rank": 0}
QUICK = {"evaluation.at_end": False}


def final_weights(folder):
    return load_file(folder / "checkpoints/final/model.safetensors")


def assert_same_training(folder, wanted):
    """Equal but for the order of additions."""
    torch.testing.assert_close(final_weights(folder), final_weights(wanted), rtol=0, atol=5e-5)
    names = ("loss", "loss_encoder", "model_grad_norm", "truncated_responses")
    ours, theirs = ([[line[n] for n in names] for line in metrics(run)] for run in (folder, wanted))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-6)


def test_a_run_is_plain_adamw_on_transformers_model(base, model, tmp_path):
    changes = {
        "text_diffusion.decoder_loss_weight": 0.5,
        "text_diffusion.encoder_loss_weight": 2,
        "lr_scheduler.params.warmup_steps": 2,
        "training.max_train_steps": 4,
    }
    run(tmp_path, FULL | QUICK | changes, base)
    recipe, settings = load(tmp_path, FULL | changes, base)
    objective, theirs = settings.text_diffusion, in_transformers(model)
    encode = Encoder(Pretrained(objective.model).tokenizer, objective, None)
    trained = list(theirs.model.decoder.parameters())
    optimizer = torch.optim.AdamW(trained, betas=(0.95, 0.99), eps=1e-3, weight_decay=1e-4)
    rates = [0, 0.005, 0.01, 1e-5 + (0.01 - 1e-5) * (1 + math.cos(math.pi / 8)) / 2]
    with recipe(settings, World()).stream as stream:
        for step, (rate, line) in enumerate(zip(rates, metrics(tmp_path), strict=True)):
            examples = [encode(record.prompt, record.response) for record in next(stream)]
            draws = Draws(42, step, range(4))
            inputs = make_inputs(examples, draws, objective, 1, len(theirs.lm_head.weight))
            loss = reference.losses(theirs, examples, inputs, objective) @ torch.tensor([0.5, 2])
            assert (line["loss"], line["model_lr"]) == pytest.approx((loss.item(), rate), rel=1e-4)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(trained, 1)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
    exported = in_transformers(tmp_path / "checkpoints/final")
    torch.testing.assert_close(exported.state_dict(), theirs.state_dict(), rtol=0, atol=5e-5)


def test_a_resume_is_exact(base, baseline, tmp_path):
    run(tmp_path, QUICK | {"training.max_train_steps": 1}, base)
    run(tmp_path, QUICK, base)
    assert_identical(final_weights(tmp_path), final_weights(baseline))
    assert repeatable_metrics(tmp_path) == repeatable_metrics(baseline)
    assert metrics(tmp_path)[0]["truncated_responses"] > 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"evaluation.holdout": 2}, "holdout was 3"),
        ({"text_diffusion.lora_alpha": 8}, "lora_alpha was null"),
        ({"text_diffusion.model": "{}/checkpoints/final"}, "now holds other weights"),
    ],
)
def test_a_resume_refuses_what_would_corrupt_it(changes, message, base, baseline):
    with pytest.raises(UserError, match=message):
        run(baseline, {key: str(value).format(baseline) for key, value in changes.items()}, base)


def test_accumulation_and_recomputation_change_nothing(base, baseline, tmp_path):
    changes = {"training.gradient_accumulation_steps": 4, "training.activation_checkpointing": True}
    run(tmp_path, QUICK | changes, base)
    assert_same_training(tmp_path, baseline)
    # Alone, an example that is not self-conditioned needs no first pass.
    assert min(line["backbone_passes"] for line in metrics(tmp_path)) < 3 * 4


@pytest.mark.parametrize(
    "changes",
    [{"training.gradient_accumulation_steps": 2}, FULL | {"parallel.sharding": "zero2"}],
    ids=["LoRA", "full"],
)
def test_two_ranks_resume_train_and_sample_as_one_process(changes, base, tmp_path):
    one, two = tmp_path / "one", tmp_path / "two"
    # Canvases stop at different steps, and the last round leaves a rank without a record.
    changes = changes | {
        "training.activation_checkpointing": True,
        "experiment.sample_every": 2,
        "experiment.export_checkpoints": True,
        "evaluation.batch_size": 1,
        "sampler.steps": 8,
        "sampler.temperature": 0.2,
        "sampler.entropy_threshold": 1,
    }
    run(one, changes | {"experiment.save_every": 1}, base)
    shutil.copytree(one, two, ignore=shutil.ignore_patterns("step-00000[23]*", "final", "eval*"))
    assert "UserWarning" not in Ranks(arguments(two, changes, base), 2).succeed()
    assert_same_training(two, one)
    for name in ("eval.json", "samples/eval-holdout.jsonl", "samples/step-000002.jsonl"):
        assert (two / name).read_text() == (one / name).read_text()
    answers = read_lines(two / "samples/eval-holdout.jsonl")
    assert answers[0]["denoising_steps"] != answers[1]["denoising_steps"]


def test_two_ranks_in_bf16_are_near_fp32(base, baseline, tmp_path):
    """As the released config runs: each sharded layer has bf16 weights and an fp32 adapter."""
    changes = {"training.mixed_precision": "bf16", "training.activation_checkpointing": True}
    Ranks(arguments(tmp_path, changes, base), 2).succeed()
    ours, exact = ([line["loss"] for line in metrics(run)] for run in (tmp_path, baseline))
    assert ours != exact and ours == pytest.approx(exact, rel=0.03)
    assert json.loads((tmp_path / "eval.json").read_text())["holdout"]["examples"] == 3


def test_a_batch_that_does_not_divide_among_the_ranks_is_refused(base, tmp_path):
    recipe, settings = load(tmp_path, None, base)
    with pytest.raises(UserError, match=r"batch_size=4 is the global .* 3 rank.*batch_size=6\."):
        recipe(settings, World(size=3))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_is_near_fp32(precision, base, baseline, tmp_path):
    run(tmp_path, {"training.mixed_precision": precision, "training.max_train_steps": 1}, base)
    loss, exact = metrics(tmp_path)[0]["loss"], metrics(baseline)[0]["loss"]
    assert loss != exact and loss == pytest.approx(exact, rel=0.03)
    assert json.loads((tmp_path / "eval.json").read_text())["holdout"]["examples"] == 3


def test_the_last_exports_are_kept_and_give_the_adapters_outputs(
    base, model, tmp_path, monkeypatch
):
    monkeypatch.setattr(weights, "SHARD_BYTES", 200_000)
    changes = {
        "experiment.export_checkpoints": True,
        "experiment.save_every": 1,
        "training.max_train_steps": 6,
        "text_diffusion.lora_alpha": 12,
    }
    run(tmp_path, QUICK | changes, base)
    exports = sorted(tmp_path.glob("checkpoints/*/export"))
    assert [path.parent.name for path in exports] == [f"step-00000{n}" for n in range(2, 7)]
    assert len(list(exports[0].glob("model-*-of-*.safetensors"))) > 2

    tuned, saved = open_model(str(tmp_path), Choice(step=2))
    adapted = tuned.place(for_inference(World(), tuned.kernels).place)
    objective, examples = saved.settings.text_diffusion, [Example([2, 9, 8], [*range(20, 27)])] * 4
    inputs = make_inputs(examples, Draws(0, 0, range(4)), objective, 1, 280)
    got = torch.stack(adapted(losses, inputs, objective, "auto", True))
    merged, original = in_transformers(exports[0]), in_transformers(model)
    torch.testing.assert_close(got, reference.losses(merged, examples, inputs, objective))
    assert (got - reference.losses(original, examples, inputs, objective)).abs().min() > 0.01
    towers = (whole.model.encoder.vision_tower.state_dict() for whole in (merged, original))
    assert_identical(*towers)
    assert merged.generate(torch.tensor([[2, 9]]), max_new_tokens=4).sequences.shape == (1, 2 + 4)


def test_weights_stored_twice_in_bf16_each_get_one_update(base, model, tmp_path):
    twice = shutil.copytree(model, tmp_path / "twice")
    state = in_transformers(model).state_dict()
    stored = {key: value.to(torch.bfloat16, copy=True) for key, value in state.items()}
    save_file(stored, twice / "model.safetensors", {"format": "pt"})
    saved = run(tmp_path / "run", QUICK | {"text_diffusion.model": twice}, base)
    merged, read = final_weights(tmp_path / "run"), saved.weights("model").read
    assert {key: value.dtype for key, value in merged.items()} == dict.fromkeys(
        stored, torch.bfloat16
    )
    a = read("layers.0.mlp.gate_proj.lora_A.default.weight")
    update = read("layers.0.mlp.up_proj.lora_B.default.weight") @ a
    for half in ("decoder", "encoder.language_model"):
        key = f"model.{half}.layers.0.mlp.up_proj.weight"
        torch.testing.assert_close(
            merged[key], (stored[key] + update).bfloat16(), atol=0, rtol=0.008
        )


def test_cut_records_are_named_and_counted(base, tmp_path, said):
    fits, long = {"prompt": "owl", "response": "fox"}, "owl " * 20
    data = [
        fits,
        fits | {"prompt": long},
        fits | {"response": long},
        {"prompt": long, "response": long},
    ]
    path = write_lines(tmp_path / "data.jsonl", [*data[:3], data[2]])
    changes = {
        "text_diffusion.data": path,
        "evaluation.data": write_lines(tmp_path / "test.jsonl", data),
        "evaluation.holdout": 0,
        "training.max_train_steps": 2,
    }
    run(tmp_path / "run", changes, base)
    last = metrics(tmp_path / "run")[-1]
    assert (last["truncated_prompts"], last["truncated_responses"]) == (2, 4)
    assert said().count("data.jsonl, line 2: the prompt loses its end") == 1
    assert "test.jsonl, line 3: the response loses its end" in said()
    test = json.loads((tmp_path / "run/eval.json").read_text())["test"]
    assert (test["truncated_prompts"], test["truncated_responses"]) == (2, 2)
    assert (
        read_lines(tmp_path / "run/samples/eval-test.jsonl")[2]["reference"].split() == ["owl"] * 8
    )


@pytest.mark.learning
def test_the_tiny_model_learns_to_answer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_task(tmp_path / "data/qa-tiny")
    run(tmp_path / "run", None, {"config": "text_diffusion_tiny"})
    scores = json.loads((tmp_path / "run/eval.json").read_text())["test"]
    assert scores["examples"] == 200
    assert scores["accuracy"] > 0.9 and scores["bleu"] > 90
    assert scores["canvases"] > 1.9 and scores["steps_per_canvas"] < 10
