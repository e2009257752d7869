"""Fine-tuning a teacher: its captions, URSA's own files, and held-out rows."""

import json
import re
import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional as F

import fusedloss
from tests.training.ranks import Ranks
from tests.training.support import DATA, TEACHER, arguments, assert_identical, load, metrics, run
from tests.training.test_denoise import BOAT, FOX, settings, weights
from trainer.errors import UserError
from trainer.models.ursa import URSA
from trainer.models.ursa.prompts import PromptTokenizer
from trainer.models.ursa.transformer import _Backbone
from trainer.recipes.ursa.denoise import recipe

CACHE = DATA / "ursa-media/cache"
UPSTREAM = {
    "denoise.short_caption_probability": 0.5,
    "denoise.short_caption_column": "text",
    "denoise.motion_column": "flow",
}
DISTINCT = [{**(FOX, BOAT)[n % 2], "codes": list(range(n, n + 12))} for n in range(12)]


@pytest.fixture
def prompts(monkeypatch):
    """The texts that were tokenised, other than by a stream."""
    seen, encode = [], PromptTokenizer.encode
    monkeypatch.setattr(PromptTokenizer, "encode", lambda *a: seen.extend(a[1]) or encode(*a))
    return seen


def held_out_losses(folder):
    return {line["step"]: line["eval/loss"] for line in metrics(folder) if "eval/loss" in line}


def write(path, rows):
    pq.write_table(pa.Table.from_pylist(rows), path)
    return path


def test_ursas_own_cache_trains_with_upstreams_prompts(tmp_path, prompts):
    model = shutil.copytree(TEACHER, tmp_path / "model")
    config = json.loads((model / "transformer/config.json").read_text())
    config |= {"lm_head_size": 64000, "vocab_size": 64000 + config["lm_vocab_size"]}
    (model / "transformer/config.json").write_text(json.dumps(config))
    torch.save({"path.emb": torch.randn(64000, 6)}, model / "scheduler/scheduler_model.pth")
    changes = UPSTREAM | {"denoise.model": model, "denoise.data": CACHE}
    changes |= {"denoise.from_scratch": True, "denoise.batch_size_per_gpu": 5}
    changes |= {"denoise.short_caption_probability": 1, "denoise.motion_probability": 1}
    changes |= {"denoise.prompt_dropout": 0, "training.max_train_steps": 1}
    run(tmp_path / "run", changes, settings(tmp_path))
    records = json.loads(CACHE.with_suffix(".json").read_text(encoding="utf-8"))
    assert sorted(prompts[-5:]) == sorted(r["motion_prefix"] + r["short_caption"] for r in records)


def test_the_network_sees_each_form_of_a_caption_at_upstreams_rate(tmp_path, monkeypatch):
    words = ["[pad]", "long", "short", "motion=2.5,", "motion=9.0,"]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "[pad]"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model = shutil.copytree(TEACHER, tmp_path / "model")
    tokenizer.save(str(model / "tokenizer/tokenizer.json"))
    (model / "tokenizer/tokenizer_config.json").write_text('{"pad_token": "[pad]"}')
    ids, forward = [], _Backbone.forward
    monkeypatch.setattr(_Backbone, "forward", lambda *a: ids.extend(a[1].tolist()) or forward(*a))
    rows = [
        FOX | {"caption": "long", "text": "short", "flow": 2.5},
        FOX | {"caption": "long", "text": None, "flow": None},
    ]
    changes = UPSTREAM | {"denoise.model": model, "denoise.motion_score": 9}
    run(tmp_path / "run", changes | {"denoise.batch_size_per_gpu": 500}, settings(tmp_path, rows))
    seen = Counter(" ".join(words[id] for id in row if id) for row in ids)
    wanted = {"": 0.1, "short": 0.09, "long": 0.27, "motion=9.0, long": 0.27}
    wanted |= {"motion=2.5, long": 0.135, "motion=2.5, short": 0.135}
    assert {text: n / len(ids) for text, n in seen.items()} == pytest.approx(wanted, abs=0.03)


def test_captions_tokenised_at_each_use_train_like_the_streams(tmp_path):
    base = settings(tmp_path) | {"denoise.prompt_dropout": 0.5}
    run(tmp_path / "stream", base=base)
    # These captions are their own short forms.
    run(tmp_path / "each", {"denoise.short_caption_probability": 0.5}, base)
    assert_identical(weights(tmp_path / "each"), weights(tmp_path / "stream"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"flow": "fast"}, r"grids\.parquet.*row \d.*`flow` is 'fast'"),
        ({"flow": -1.0}, "is -1.0, but a motion score is a number of at least 0"),
        ({"text": 3}, "`text`, the denoise.short_caption_column, is 3, not text"),
        ({"caption": [7, 11]}, "holds token ids"),
    ],
)
def test_a_column_of_the_wrong_kind_is_named(row, message, tmp_path):
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", UPSTREAM, settings(tmp_path, [FOX | {"text": "a", "flow": 1} | row]))


@pytest.mark.parametrize(
    "changes",
    [
        {"denoise.short_caption_column": "text"},
        {"denoise.motion_probability": 0.6},
        {"denoise.weights": "student.pt", "denoise.from_scratch": True},
        {"evaluation.every": 1},
        {"evaluation.holdout": 2, "denoise.data": "{a.parquet: 1, b.parquet: 2}"},
    ],
)
def test_a_setting_without_effect_is_refused(changes, tmp_path):
    with pytest.raises(UserError, match=rf"{next(iter(changes))} (needs|would not|cannot)"):
        load(tmp_path / "run", changes, settings(tmp_path))


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_other_weights_train_like_a_model_that_holds_them(tmp_path, lora_rank):
    base = settings(tmp_path) | {"training.max_train_steps": 1}
    run(tmp_path / "first", base=base)
    torch.save(weights(tmp_path / "first"), tmp_path / "tuned.bin")
    base |= {"denoise.lora_rank": lora_rank}
    run(tmp_path / "whole", {"denoise.model": tmp_path / "first/checkpoints/final"}, base)
    run(tmp_path / "apart", {"denoise.weights": tmp_path / "tuned.bin"}, base)
    assert_identical(weights(tmp_path / "apart"), weights(tmp_path / "whole"))


def test_the_held_out_loss_is_of_unseen_rows_under_fixed_noise(tmp_path, monkeypatch, said):
    trained, scored, noisy_passes, forward = [], [], [], _Backbone.forward
    monkeypatch.setattr(_Backbone, "forward", lambda *a: noisy_passes.append(a[1:3]) or forward(*a))

    def watched(hidden, weight, clean, **options):
        prompt_ids, noisy = noisy_passes[-1]
        if torch.is_grad_enabled():
            trained.append(clean.view_as(noisy))
        else:
            scored.append((prompt_ids, noisy, clean.view_as(noisy)))
        return fusedloss.cross_entropy(hidden, weight, clean, **options)

    monkeypatch.setattr(recipe, "cross_entropy", watched)
    changes = {"evaluation.holdout": 3, "evaluation.every": 2, "denoise.lora_rank": 2}
    run(tmp_path / "run", changes | {"denoise.prompt_dropout": 1}, settings(tmp_path, DISTINCT))

    # Steps 0, 2 and 3, and then the evaluation of the result.
    assert_identical(scored, scored[:3] * 4)
    prompt_ids, noisy, clean = map(torch.cat, zip(*scored[:3], strict=True))
    assert prompt_ids[:, 1].tolist() == [7] * 3 and not torch.equal(noisy, clean)
    unseen, seen = (set(grids[:, 0, 0, 0].tolist()) for grids in (clean, torch.cat(trained)))
    assert len(unseen) == 3 and seen == set(range(12)) - unseen
    for step, model in [(0, TEACHER), (3, tmp_path / "run/checkpoints/final")]:
        logits = URSA.from_pretrained(model).visual_logits(prompt_ids, noisy)
        wanted = F.cross_entropy(logits.flatten(0, 1), clean.flatten()).item()
        assert float(re.findall(rf"Step {step}, held out: loss (\S+)", said())[0]) == pytest.approx(
            wanted, abs=1e-4
        )
    assert held_out_losses(tmp_path / "run")[3] == pytest.approx(wanted, rel=1e-5)
    scores = json.loads((tmp_path / "run/eval.json").read_text())
    assert (scores["rows"], scores["loss"]) == (3, pytest.approx(wanted, rel=1e-5))


def test_two_ranks_draw_the_same_captions_and_score_the_same(tmp_path):
    rows = [row | {"text": "a", "flow": 1.0} for row in DISTINCT]
    mixed = write(tmp_path / "held.parquet", [*rows[:2], rows[2] | {"shape": [4, 3]}])
    base = settings(tmp_path, rows) | UPSTREAM | {"evaluation.data": mixed, "evaluation.every": 1}
    run(tmp_path / "one", base=base)
    Ranks(arguments(tmp_path / "two", {"denoise.batch_size_per_gpu": 2}, base), 2).succeed()
    losses = held_out_losses(tmp_path / "one")
    assert len(set(losses.values())) == 3
    assert held_out_losses(tmp_path / "two") == pytest.approx(losses, rel=1e-5)


def test_the_best_step_is_kept_and_exported(command, tmp_path):
    """Learning the fox's codes makes those of another fox less likely."""
    held = write(tmp_path / "held.parquet", [BOAT | {"caption": "a fox"}])
    changes = {"evaluation.data": held, "evaluation.every": 1, "experiment.keep_last": 1}
    changes |= {"training.max_train_steps": 6, "optimizer.params.lr": 0.02}
    base = settings(tmp_path, [FOX]) | changes
    run(folder := tmp_path / "run", base=base)
    losses = held_out_losses(folder)
    best = min(range(1, 7), key=losses.get)
    assert best < 6
    command("export", folder, "--best", "--output", tmp_path / "best")
    run(tmp_path / "short", {"training.max_train_steps": best, "evaluation.every": 0}, base)
    exported = URSA.from_pretrained(tmp_path / "best").state_dict()
    assert_identical(exported, weights(tmp_path / "short"))


@pytest.mark.parametrize("lora_rank", [0, 64])
def test_the_shipped_config_fits_eight_gpus(command, tmp_path, lora_rank):
    # A path that does not exist stands for the release, without asking the hub.
    absent = [f"denoise.model={tmp_path}/URSA-1.7B-FSQ320", f"denoise.data={tmp_path}/codes"]
    config = ["config=ursa_1.7b_video_finetune", f"denoise.lora_rank={lora_rank}", *absent]
    output = command("plan", *config, "--gpus", 8, "--gpu-memory", 80)
    assert "13×40×64" in output and "It fits" in output
