"""Whole runs, against a plain loop over diffusers and peft, and against each other."""

import contextlib
import json
import math
import shutil

import pytest
import torch
from diffusers import StableDiffusion3Pipeline
from peft import LoraConfig, get_peft_model_state_dict
from safetensors.torch import load_file
from torch.nn import functional as F
from torch.testing import assert_close

from tests.dpo.support import (
    PAIRS,
    command,
    golden_rows,
    lora,
    small,
    tensor,
    transformer,
    write_rows,
)
from tests.training.ranks import Ranks
from tests.training.support import arguments, assert_identical, metrics, repeatable_metrics, run
from trainer.commands.open_model import Choice, open_model
from trainer.compute.draws import Draws, normal_rows
from trainer.errors import UserError
from trainer.models.sd3.family import Prompts
from trainer.runs.checkpoint_format import Checkpoint

VALIDATED = {"evaluation.data": PAIRS, "evaluation.every": 1}
FULL_WEIGHTS = "checkpoints/final/transformer/diffusion_pytorch_model.safetensors"


def plain_loss(policy, reference, row, draws, scale, purpose="training"):
    """One pair, as upstream computes it, with a scheduler shift of 3 and a beta of 100."""
    cells = {name: tensor(value).float() for name, value in row.items() if isinstance(value, bytes)}
    noise = draws.normal(f"{purpose} noise", 16, 8, 8)
    share = (1000 - math.floor(1000 * draws.normal(f"{purpose} level").sigmoid())) / 1000
    sigma = 3 * share / (1 + 2 * share)

    def error(network, clean):
        noisy, timestep = (1 - sigma) * clean + sigma * noise, torch.tensor([1000 * sigma])
        positive, negative = (
            network(
                noisy,
                cells[f"{p}prompt_embeds"][None],
                cells[f"{p}pooled_prompt_embeds"][None],
                timestep,
            )[0].double()
            for p in ("", "negative_")
        )
        return (negative + scale * (positive - negative) - (noise - clean)).square().mean()

    win, lose = (
        error(policy, cells[n]) - error(reference, cells[n])
        for n in ("img_win_latents", "img_lose_latents")
    )
    return -F.logsigmoid(-50 * (win - lose))


@pytest.mark.parametrize(("rank", "scale"), [(2, 4), (2, 1), (0, 4)])
def test_a_run_equals_a_plain_loop(model, tmp_path, rank, scale):
    changes = {"dpo.lora_rank": rank, "dpo.guidance_scale": scale, "dpo.shuffle": False}
    changes |= {"dpo.batch_size_per_gpu": 1, "training.gradient_accumulation_steps": 2}
    saved = run(tmp_path, changes | {"evaluation.data": PAIRS}, small(model))

    policy, reference = transformer(model), transformer(model).requires_grad_(False)
    if rank:
        policy.add_adapter(
            LoraConfig(r=2, lora_alpha=6, target_modules=saved.settings.dpo.lora_targets)
        )
    for name, weight in policy.named_parameters():
        if "lora_A" in name:
            weight.data = normal_rows(0, f"model.{name}", weight.shape, slice(0, rank)) / rank
    optimizer = torch.optim.AdamW(policy.parameters(), 0.01, eps=0.01, weight_decay=1e-4)
    rows, losses = golden_rows(), []
    for step in range(2):
        for update in ((0, 1), (2, 3)):
            draws = {slot: Draws(0, step, range(slot, slot + 1)) for slot in update}
            losses.append(
                sum(plain_loss(policy, reference, rows[s], draws[s], scale) for s in update) / 2
            )
            losses[-1].backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

    logged = [line["loss"] for line in metrics(tmp_path)]
    assert logged == pytest.approx(torch.stack(losses).view(2, 2).mean(1).tolist(), abs=1e-3)
    if rank:
        wanted = {f"transformer.{k}": v for k, v in get_peft_model_state_dict(policy).items()}
        assert_close(lora(tmp_path), wanted, rtol=0, atol=1e-4)
    else:
        trained = transformer(tmp_path / "checkpoints/final")
        assert_close(trained.state_dict(), policy.state_dict(), rtol=0, atol=1e-4)
    held_out = [
        plain_loss(
            policy, reference, row, Draws(0, 0, range(at, at + 1)), scale, "validation"
        ).item()
        for at, row in enumerate(rows)
    ]
    scores = json.loads((tmp_path / "eval.json").read_text())
    assert scores["loss"] == pytest.approx(sum(held_out) / 4, abs=2e-3)
    assert scores["accuracy"] == sum(loss < math.log(2) for loss in held_out) / 4


@pytest.mark.parametrize("rank", [2, 0])
@pytest.mark.parametrize("precision", ["no", "bf16", "fp16"])
def test_the_first_loss_is_ln_2(model, tmp_path, rank, precision):
    changes = {"training.max_train_steps": 1, "dpo.updates_per_step": 1, "dpo.beta": 5000}
    changes |= {"dpo.lora_rank": rank, "training.mixed_precision": precision}
    # In fp16 the one update overflows, so the run ends by saying that nothing was learnt.
    with contextlib.suppress(*[UserError] * (precision == "fp16")):
        run(tmp_path, changes, small(model))
    saved = Checkpoint.open(tmp_path / "checkpoints/step-000001").within("actor").within("weights")
    (line,) = metrics(tmp_path)
    assert line["loss"] == pytest.approx(math.log(2), abs=1e-7)
    assert line["actor/implicit_acc"] == line["actor/rewards/chosen"] == 0
    assert {saved.read(name).dtype for name in saved.names()} == {torch.float32}


def test_a_resume_is_exact_and_validation_changes_nothing(model, baseline, tmp_path):
    run(tmp_path / "resumed", VALIDATED | {"training.max_train_steps": 1}, small(model))
    run(tmp_path / "resumed", VALIDATED, small(model))
    assert repeatable_metrics(tmp_path / "resumed") == repeatable_metrics(baseline)
    run(tmp_path / "unvalidated", {}, small(model))
    for name in ("resumed", "unvalidated"):
        assert_identical(lora(tmp_path / name), lora(baseline))


def assert_diffusers_gives_the_trained_outputs(folder, model, export):
    parts = dict.fromkeys(
        f"{p}{n}" for p in ("tokenizer", "text_encoder") for n in ("", "_2", "_3")
    )
    pipe = StableDiffusion3Pipeline(transformer(model), scheduler=None, vae=None, **parts)
    pipe.load_lora_weights(export)
    networks = open_model(str(folder), Choice()).model.load(torch.device("cpu"))
    noisy, tokens, pooled = torch.randn(1, 16, 4, 4), torch.randn(1, 3, 8), torch.randn(1, 16)
    inputs = (noisy, torch.tensor([700.0]), Prompts(tokens[None], pooled[None]))
    theirs = pipe.transformer(noisy, tokens, pooled, inputs[1]).sample
    assert_close(theirs, networks.policy(*inputs))
    assert not torch.allclose(theirs, networks.reference(*inputs), atol=1e-3)


@pytest.mark.parametrize("sharding", ["zero3", "zero2"])
def test_two_ranks_match_one_and_export_for_diffusers(model, baseline, tmp_path, sharding):
    changes = VALIDATED | {"dpo.batch_size_per_gpu": 1, "parallel.sharding": sharding}
    Ranks(arguments(tmp_path, changes, small(model)), 2).succeed()
    assert_close(lora(tmp_path), lora(baseline), rtol=0, atol=5e-5)
    for name in ("loss", "eval/loss", "eval/accuracy", "actor_grad_norm"):
        ours, wanted = ([line[name] for line in metrics(f)] for f in (tmp_path, baseline))
        assert ours == pytest.approx(wanted, abs=1e-3)
    assert command("export", tmp_path, "--output", tmp_path / "lora") == 0
    assert_diffusers_gives_the_trained_outputs(tmp_path, model, tmp_path / "lora")


def test_full_tuning_moves_from_two_ranks_to_one(model, tmp_path):
    full = small(model) | {"dpo.lora_rank": 0, "training.ema_decay": 0.5}
    run(tmp_path / "one", {}, full)
    first_half = {"dpo.batch_size_per_gpu": 1, "training.max_train_steps": 1}
    Ranks(arguments(tmp_path / "two", first_half, full), 2).succeed()
    run(tmp_path / "two", {}, full)
    one, two = (load_file(tmp_path / name / FULL_WEIGHTS) for name in ("one", "two"))
    assert_close(two, one, rtol=0, atol=1e-4)
    assert command("export", tmp_path / "one", "--ema", "--output", tmp_path / "ema") == 0
    assert not torch.equal(transformer(tmp_path / "ema").proj_out.weight, one["proj_out.weight"])


@pytest.mark.parametrize(("rank", "sharding"), [(2, "replicated"), (2, "zero3"), (0, "zero3")])
def test_sharded_bf16_starts_at_ln_2(model, tmp_path, rank, sharding):
    changes = {"dpo.lora_rank": rank, "training.mixed_precision": "bf16", "dpo.updates_per_step": 1}
    changes |= {"parallel.sharding": sharding, "parallel.cpu_offload": sharding == "replicated"}
    Ranks(arguments(tmp_path, changes, small(model)), 2).succeed()
    first, second = (line["loss"] for line in metrics(tmp_path))
    assert first == pytest.approx(math.log(2), abs=1e-7) != second


def test_eval_counts_each_pair_once_however_they_are_divided(baseline, tmp_path):
    folder = shutil.copytree(baseline, tmp_path / "run")
    three = f"evaluation.data={write_rows(tmp_path / 'three.parquet', golden_rows()[:3])}"
    assert command("eval", folder, three, "dpo.batch_size_per_gpu=1") == 0
    Ranks(["eval", folder, three, "dpo.batch_size_per_gpu=4"], 2).succeed()
    alone, shared = (json.loads(path.read_text()) for path in folder.glob("evaluations/step-*-*"))
    assert alone.pop("changed_settings") != shared.pop("changed_settings")
    assert shared == pytest.approx(alone, abs=1e-4)
    assert alone["pairs"] == 3


def test_other_base_weights_stop_a_resume(pipeline, baseline, tmp_path):
    with pytest.raises(UserError, match=r"dpo\.model now holds other weights"):
        run(shutil.copytree(baseline, tmp_path / "run"), {}, small(pipeline))


@pytest.mark.learning
@pytest.mark.parametrize("ranks", [1, 2])
def test_red_is_learned_to_beat_blue(pipeline, tmp_path, ranks):
    pairs = tmp_path / "pairs.parquet"
    assert (
        command(
            "data", "dpo-dummy", "--model", pipeline, "--output", pairs, "--pairs=96", "--size=32"
        )
        == 0
    )
    changes = {
        "dpo.data": pairs,
        "evaluation.holdout": 64,
        "dpo.lora_rank": 8,
        "dpo.lora_alpha": 16,
    }
    changes |= {"dpo.batch_size_per_gpu": 4 // ranks, "dpo.updates_per_step": 1}
    changes |= {"training.max_train_steps": 20, "training.activation_checkpointing": False}
    changes |= {"optimizer.params.eps": 1e-8, "evaluation.at_start": True}
    output = Ranks(arguments(tmp_path / "run", changes, small(pipeline)), ranks).succeed()
    assert "Step 0, held out: loss 0.6931, accuracy 0.000" in output
    assert json.loads((tmp_path / "run/eval.json").read_text())["accuracy"] > 0.9
