"""Whole runs, on one rank and on two."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional as F

from tests.training.ranks import Ranks
from tests.training.support import arguments, assert_identical, metrics, repeatable_metrics, run
from tests.tts.support import (
    CHECKPOINT,
    CPU,
    SMALL,
    final_weights,
    golden_network,
    settings_with,
    write_data,
    write_shard,
)
from trainer.commands.open_model import Choice, open_model
from trainer.compute.world import World
from trainer.errors import UserError
from trainer.models.omnivoice.model import OmniVoice
from trainer.recipes.tts.data import SpeechData

WEIGHTS = torch.tensor([8, 8, 6, 6, 4, 4, 2, 2]) / 40
EVERY_STEP = {"save_steps": 1, "eval_steps": 2}


def sums_and_counts(network, inputs):
    """Each codebook's, from whole logits."""
    logits = network(OmniVoice.logits, inputs, "eager", torch.ones_like(inputs.audio_mask))
    labels = inputs.labels.transpose(1, 2).flatten(0, 1)
    losses = F.cross_entropy(logits.mT, labels, reduction="none")
    return torch.stack(
        [losses.sum(0), (labels != -100).sum(0), (logits.argmax(2) == labels).sum(0)]
    )


def scores(folder):
    return json.loads((folder / "eval.json").read_text())


@pytest.mark.parametrize("normalize", ["step", "micro_batch"])
def test_updates_equal_a_plain_loop_with_transformers_schedule(tmp_path, normalize):
    changes = {"tts.normalize": normalize, "warmup_ratio": 0.3, "steps": 5, "max_grad_norm": 0.5}
    run(tmp_path, changes, SMALL)

    network, origin = golden_network()
    optimizer = torch.optim.AdamW(network.parameters(), 0.01, eps=0.001, weight_decay=0.01)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 2, 5)
    with SpeechData(settings_with(changes), origin).training(World()) as stream:
        for line in metrics(tmp_path):
            batches = next(stream).batches
            parts = [sums_and_counts(network, inputs) for inputs in batches]
            parts = [sum(parts)] if normalize == "step" else parts
            loss = sum(WEIGHTS @ (sums / n.clamp(min=1)) for sums, n, _ in parts) / len(parts)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(network.parameters(), 0.5)
            filled = sum((inputs.document_ids >= 0).sum() for inputs in batches) / 200
            logged = [line[name] for name in ("loss", "model_grad_norm", "packing_efficiency")]
            assert logged == pytest.approx([loss.item(), norm.item(), filled.item()], rel=1e-4)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
    wanted = dict(network.model.state_dict())
    torch.testing.assert_close(final_weights(tmp_path), wanted, rtol=0, atol=2e-5)


def test_a_resume_is_exact(tmp_path, baseline):
    folder = shutil.copytree(baseline, tmp_path / "run")
    run(folder, EVERY_STEP | {"resume_from_checkpoint": folder / "checkpoints/step-000001"}, SMALL)
    assert (folder / "set-aside-1/step-000004").is_dir()
    assert_identical(final_weights(folder), final_weights(baseline))
    assert repeatable_metrics(folder) == repeatable_metrics(baseline)


def test_the_starting_checkpoint_may_move_but_not_change(tmp_path, baseline):
    folder = shutil.copytree(baseline, tmp_path / "run")
    config = shutil.copytree(CHECKPOINT, tmp_path / "moved") / "config.json"
    run(folder, {"init_from_checkpoint": config.parent, "steps": 5}, SMALL)
    config.write_text(config.read_text().replace("1000000.0", "10000.0"))
    with pytest.raises(UserError, match="init_from_checkpoint or llm_name_or_path now holds"):
        run(folder, {"init_from_checkpoint": config.parent, "steps": 6}, SMALL)


def test_two_ranks_take_over_from_one(tmp_path, baseline):
    folder = shutil.copytree(baseline, tmp_path / "run")
    changes = {"gradient_accumulation_steps": 1, "experiment.resume_iter": 1}
    changes |= {"experiment.sample_every": 2, "training.activation_checkpointing": True}
    Ranks(arguments(folder, EVERY_STEP | changes, SMALL), size=2).succeed()
    assert_same(folder, baseline)
    assert np.load(folder / "samples/step-000002.npy").shape == (8, 19)


def test_two_ranks_match_one_with_lora_on_length_groups(tmp_path):
    changes = {"attn_implementation": "sdpa", "model.lora_rank": 2, "eval_steps": 2}
    two = changes | {"gradient_accumulation_steps": 1, "parallel.sharding": "zero2"}
    ranks = Ranks(arguments(tmp_path / "two", two, SMALL), size=2)
    run(tmp_path / "one", changes, SMALL)
    ranks.succeed()
    assert_same(tmp_path / "two", tmp_path / "one")


def assert_same(folder, reference):
    torch.testing.assert_close(final_weights(folder), final_weights(reference), rtol=0, atol=2e-5)
    for got, wanted in zip(*map(repeatable_metrics, (folder, reference)), strict=True):
        del got["backbone_passes"], wanted["backbone_passes"]
        assert got == pytest.approx(wanted, rel=1e-4)
    torch.testing.assert_close(scores(folder), scores(reference), rtol=1e-4, atol=0)


@torch.no_grad()
def test_evaluation_is_by_codebook_and_the_same_however_it_is_batched(tmp_path, baseline):
    network, origin = golden_network({"init_from_checkpoint": baseline / "checkpoints/final"})
    other = {"seed": 1, "attn_implementation": "sdpa", "batching.window": 2}
    windows = SpeechData(settings_with(other), origin).dev_windows()
    batches = [window.load(members) for window in windows for members in window.batches.members]
    sums, counts, hits = sum(sums_and_counts(network, inputs) for inputs in batches)
    saved, logged = scores(baseline), metrics(baseline)[-1]
    assert (saved["step"], saved["samples"]) == (4, 5)
    assert saved["codebook_loss"] == pytest.approx((sums / counts).tolist(), rel=1e-5)
    assert saved["codebook_accuracy"] == pytest.approx((hits / counts).tolist())
    assert saved["loss"] == pytest.approx((WEIGHTS @ (sums / counts)).item(), rel=1e-5)
    assert [logged[f"eval/loss_{c}"] for c in range(8)] == pytest.approx(saved["codebook_loss"])


def test_an_evaluation_is_logged_even_between_logging_steps(tmp_path):
    run(
        tmp_path,
        {"logging_steps": 10, "eval_steps": 3, "keep_last_n_checkpoints": 2, "save_steps": 1},
        SMALL,
    )
    assert [(line["step"], "eval/loss" in line) for line in metrics(tmp_path)] == [
        (3, True),
        (4, True),
    ]
    assert len(list(tmp_path.glob("checkpoints/step-*"))) == 2


def test_the_result_is_in_upstreams_layout(baseline):
    final = baseline / "checkpoints/final"
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (final, CHECKPOINT))
    assert {k: (v.shape, v.dtype) for k, v in ours.items()} == {
        k: (v.shape, v.dtype) for k, v in theirs.items()
    }
    ours, theirs = (json.loads((f / "config.json").read_text()) for f in (final, CHECKPOINT))
    assert ours.keys() == theirs.keys()
    assert all(
        ours[key] == theirs[key] for key in ours.keys() - {"llm_config", "transformers_version"}
    )
    assert all(
        ours["llm_config"].get(key) == value
        for key, value in theirs["llm_config"].items()
        if key != "transformers_version"
    )
    ours, theirs = map(transformers.AutoTokenizer.from_pretrained, (final, CHECKPOINT))
    assert ours.get_vocab() == theirs.get_vocab()
    assert len(list(baseline.glob("checkpoints/step-*"))) == 4


@torch.no_grad()
def check_merged(folder):
    tuned, saved = open_model(str(folder), Choice(overrides=["training.mixed_precision=no"]))
    origin = tuned.origin
    adapted = tuned.load(CPU)
    merged, _ = golden_network({"init_from_checkpoint": folder / "checkpoints/final"})
    window = next(SpeechData(saved.settings, origin).dev_windows())
    inputs = window.load(window.batches.members[0])
    torch.testing.assert_close(*(n(OmniVoice.hidden, inputs, "sdpa") for n in (adapted, merged)))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_lora_changes_only_its_targets_and_the_audio_matrices(tmp_path, baseline, precision):
    changes = {"model.lora_rank": 2, "model.lora_targets": "[q_proj, up_proj]"}
    run(tmp_path, changes | {"mixed_precision": precision, "training.ema_decay": 0.5}, SMALL)
    assert metrics(tmp_path)[0]["loss"] == pytest.approx(metrics(baseline)[0]["loss"], rel=0.02)
    before, after = load_file(CHECKPOINT / "model.safetensors"), final_weights(tmp_path)
    changed = {name.split(".")[-2] for name in before if not before[name].equal(after[name])}
    assert changed == {"q_proj", "up_proj", "audio_embeddings", "audio_heads"}
    check_merged(tmp_path)


def test_sharding_costs_bf16_gradients_no_accuracy(tmp_path):
    codes = np.random.default_rng(0).integers(8, size=(20, 8, 200))
    data = write_data(tmp_path, {f"s{number}": one for number, one in enumerate(codes)})
    # With so large an eps, Adam's first update is the gradient.
    changes = {"learning_rate": 1000, "optimizer.params.eps": 1000, "weight_decay": 0, "steps": 1}
    changes |= {"data_config": data, "batch_tokens": 4096, "batching.window": 20}
    changes |= {"gradient_accumulation_steps": 1}
    run(tmp_path / "exact", changes, SMALL)
    # Offloading puts a single rank under FSDP.
    sharded = changes | {"mixed_precision": "bf16", "parallel.cpu_offload": True}
    run(tmp_path / "sharded", sharded, SMALL)
    before = load_file(CHECKPOINT / "model.safetensors")
    wanted, got = (final_weights(tmp_path / name) for name in ("exact", "sharded"))
    for name in ("audio_embeddings.weight", "audio_heads.weight"):
        assert (got[name] - wanted[name]).norm() / (wanted[name] - before[name]).norm() < 0.02


def test_a_dev_split_that_is_all_dropped_stops_the_run_before_it_trains(tmp_path):
    for name, frames in (("train", 5), ("dev", 500)):
        line = write_shard(tmp_path, name, {"a": np.zeros((8, frames), int)})
        (tmp_path / f"{name}.lst").write_text(line)
    splits = {name: [{"manifest_path": [f"{name}.lst"]}] for name in ("train", "dev")}
    (tmp_path / "data.json").write_text(json.dumps(splits))
    with pytest.raises(UserError, match=r'Every dev sample is dropped.*dev.tar, sample "a" has'):
        run(tmp_path / "run", {"data_config": tmp_path / "data.json"}, SMALL)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("part", ["", "checkpoints/step-000002"])
def test_starting_from_a_run_points_to_its_weights(baseline, part):
    with pytest.raises(UserError, match=f"Give {baseline}/checkpoints/final, or .*export"):
        golden_network({"init_from_checkpoint": baseline / part})


def test_a_step_without_labels_has_no_loss(tmp_path):
    run(tmp_path, {"mask_ratio_range": "[0, 0]", "steps": 1, "num_workers": 0}, SMALL)
    assert (metrics(tmp_path)[0]["loss"], scores(tmp_path)["loss"]) == (0, 0)


@pytest.mark.parametrize(
    ("codes", "cause"),
    [(np.full((8, 5), 32), "the code 32"), (np.zeros((7, 5), int), "7 codebooks")],
)
def test_codes_that_the_model_lacks_stop_the_command(tmp_path, command, codes, cause):
    data = write_data(tmp_path, {"a.1": codes})
    said = command(*arguments(tmp_path / "run", {"data_config": data}, SMALL), status=2)
    assert f'shard.tar: sample "a.1" has {cause}' in said


def test_unusable_labels_are_named_once_and_counted(tmp_path, said):
    fields = {
        "a": {"clean_start_token_idx": 6},
        "b": {"instruct": ["x"]},
        "c": {"clean_start_token_idx": "2"},
        "d": dict.fromkeys(("instruct", "clean_start_token_idx"), math.nan),
    }
    labels = [{"id": name, "text": "Hi.", **own} for name, own in fields.items()]
    data = write_data(tmp_path, dict.fromkeys(fields, np.zeros((8, 5), int)), labels)
    changes = {"data_config": data, "steps": 2, "gradient_accumulation_steps": 1}
    run(tmp_path / "run", changes, SMALL)
    assert [line["dropped_samples"] for line in metrics(tmp_path / "run")] == [4, 8]
    assert (scores(tmp_path / "run")["samples"], scores(tmp_path / "run")["dropped_samples"]) == (
        2,
        2,
    )
    training = said().partition("Finished")[0]
    assert training.count('"a" is dropped: in its label, clean_start_token_idx must be') == 1
    assert training.count('"b" is dropped: in its label, instruct must be text') == 1


def test_a_missing_data_config_is_reported_before_any_model_is_sought(tmp_path, command):
    changes = {"data_config": "null", "init_from_checkpoint": tmp_path / "absent"}
    assert "data config is not set" in command(*arguments(tmp_path, changes, SMALL), status=2)


def test_flex_attention_is_refused_where_it_cannot_train(tmp_path):
    with pytest.raises(UserError, match="flex_attention cannot train on this cpu"):
        run(tmp_path, {"tts.attention": "flex_attention"}, SMALL)


@pytest.mark.learning
def test_a_few_steps_on_a_pretrained_backbone_lower_the_loss(tmp_path):
    changes = {"init_from_checkpoint": "null", "llm_name_or_path": "distilbert/distilgpt2"}
    changes |= {"steps": 6, "gradient_accumulation_steps": 1, "learning_rate": 3e-4}
    run(tmp_path, changes | {"optimizer.params.eps": 1e-8}, SMALL)
    assert scores(tmp_path)["loss"] < min(metrics(tmp_path)[0]["loss"], math.log(1025))
    assert final_weights(tmp_path)["llm.wte.weight"].shape == (50257 + 7, 768)
    shutil.rmtree(tmp_path / "checkpoints")


@pytest.mark.learning
def test_the_tiny_config_learns_to_say_unseen_words(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    command("data", "tts-tiny")
    command("config=tts_tiny")
    assert scores(tmp_path / "experiments/tts_tiny")["sampler_accuracy"] > 0.9
