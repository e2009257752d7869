import json
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.science_lm.support import (
    Bench,
    final_weights,
    own_loss,
    write_model,
    write_records,
)
from tests.training.ranks import Ranks
from tests.training.support import arguments, assert_identical, metrics, repeatable_metrics, run
from trainer.errors import UserError
from trainer.recipes.science_lm.networks import TERMS
from trainer.runs.folder import RunFolder

AS_BASELINE = {"save_interval": 2, "eval_interval": 2}
ONLY_LM = {f"loss_weights.{term}": 0 for term in TERMS[1:]}


def assert_same_training(folder, reference):
    """Equal but for the order of additions."""
    torch.testing.assert_close(final_weights(folder), final_weights(reference), rtol=0, atol=3e-5)
    names = ("loss", *TERMS, "model_grad_norm", "targets", "documents", "stage")
    got, wanted = (
        [[float(line[name]) for name in names] for line in metrics(f)] for f in (folder, reference)
    )
    torch.testing.assert_close(got, wanted, rtol=1e-4, atol=1e-6)


def scores(folder):
    return json.loads((folder / "eval.json").read_text())


def test_the_loss_is_the_weighted_sum_of_five_logged_terms(baseline):
    lines = metrics(baseline)
    for line in lines:
        terms = [line[term] for term in TERMS]
        weighted = zip((1, 0.3, 0.1, 0.1, 0.2), terms, strict=True)
        assert min(terms) > 0 and line["loss"] == pytest.approx(sum(w * t for w, t in weighted))
    assert [line["stage"] for line in lines] == [0, 1, 2, 2]
    assert [line["step"] for line in lines if "eval/loss" in line] == [2, 4]
    assert scores(baseline)["loss"] == pytest.approx(lines[-1]["eval/loss"])
    assert scores(baseline)["loss"] < scores(baseline)["before_training"]["loss"]
    assert scores(baseline)["documents"] == 20 and len(scores(baseline)["sources"]) == 4


def test_without_auxiliary_weights_a_run_is_transformers_with_adamw(small, llama, tmp_path, said):
    text = "It is $x=2$ [3]."
    files = write_records(tmp_path / "one.jsonl", [{"text": text, "domain": "physics"}])
    changes = {"train_files": files, "evaluation.holdout": 0, "use_fused": False, **ONLY_LM}
    run(tmp_path / "run", changes, small)
    assert said().count("Source corpus is too small for a step") == 1

    model, document = AutoModelForCausalLM.from_pretrained(llama), Bench(llama).document(text)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), eps=1e-3, weight_decay=0.1)
    for line, rate in zip(metrics(tmp_path / "run"), (1, 1, 0.775, 0.325), strict=True):
        loss = own_loss(model, [document])
        assert line["loss"] == pytest.approx(loss.item(), rel=1e-5)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = 0.01 * rate
        optimizer.step()
        optimizer.zero_grad()
    final = tmp_path / "run/checkpoints/final"
    exported, report = AutoModelForCausalLM.from_pretrained(final, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=3e-5)
    assert not any(w.any() for w in load_file(final / "heads/heads.safetensors").values())


def test_regrouping_micro_batches_and_recomputing_keep_the_gradients(small, baseline, tmp_path):
    changes = {"micro_batch_size": 1, "gradient_accumulation_steps": 4}
    run(tmp_path, changes | {"training.activation_checkpointing": True}, small)
    assert_same_training(tmp_path, baseline)


def test_a_resume_is_exact(small, baseline, tmp_path):
    folder = shutil.copytree(baseline, tmp_path / "run")
    run(folder, AS_BASELINE | {"experiment.resume_iter": 2}, small)
    assert_identical(final_weights(folder), final_weights(baseline))
    assert repeatable_metrics(folder) == repeatable_metrics(baseline)
    assert scores(folder) == scores(baseline)


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_two_ranks_continue_what_one_began(small, tmp_path, quantization):
    if quantization:
        pytest.importorskip("bitsandbytes")
    changes = AS_BASELINE | {"quantization": quantization, "model.from_scratch": not quantization}
    changes |= {"experiment.sample_every": 4, "sampler.max_new_tokens": 4}
    run(tmp_path / "one", changes, small)
    two = shutil.copytree(
        tmp_path / "one", tmp_path / "two", ignore=shutil.ignore_patterns("samples")
    )
    changes |= {"gradient_accumulation_steps": 1, "training.activation_checkpointing": True}
    Ranks(arguments(two, changes | {"experiment.resume_iter": 2}, small), 2).succeed()
    assert_same_training(two, tmp_path / "one")
    assert metrics(two)[-1]["eval/loss"] == pytest.approx(
        scores(tmp_path / "one")["loss"], rel=1e-4
    )
    assert scores(two)["loss"] == pytest.approx(scores(tmp_path / "one")["loss"], rel=1e-4)
    previews = [(f / "samples/step-000004.json").read_text() for f in (two, tmp_path / "one")]
    assert previews[0] == previews[1]


@pytest.mark.parametrize("key", ["save_optimizer_state", "save_scheduler_state"])
def test_leaving_state_out_warns_and_resumes_without_it(small, baseline, tmp_path, said, key):
    run(tmp_path, {key: False, "save_interval": 2}, small)
    assert f"{key} is off, so a resume will be inexact" in said()
    assert_identical(final_weights(tmp_path), final_weights(baseline))
    stored = load_file(tmp_path / "checkpoints/step-000002/rank-00000.safetensors")
    assert any("/optimizer/" in name for name in stored) == (key != "save_optimizer_state")

    run(tmp_path, {"save_interval": 1, "experiment.resume_iter": 2}, small)
    assert "This resume is inexact" in said()
    rates, usual = ([line["model_lr"] for line in metrics(f)] for f in (tmp_path, baseline))
    assert rates == (usual[:2] * 2 if key == "save_scheduler_state" else usual)
    assert metrics(tmp_path)[3]["loss"] != metrics(baseline)[3]["loss"]
    if key == "save_scheduler_state":  # Where the schedule began again is itself state.
        run(tmp_path, {"experiment.resume_iter": 3}, small)
        assert metrics(tmp_path)[3]["model_lr"] == rates[3]


def test_checkpoints_and_logs_go_where_they_are_told(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    big, folder = tmp_path / "checkpoints/first", tmp_path / "run"
    (big / "lost+found").mkdir(parents=True)
    changes = {"checkpoint_dir": "checkpoints/first", "experiment.tensorboard": True}
    run(folder, changes | {"max_steps": 1}, small)
    assert (big / "step-000001").is_dir() and (folder / "checkpoints/final").samefile(big / "final")
    assert list(folder.glob("logs/events.*")) and (folder / "metrics.jsonl").is_file()

    moved = big.rename(tmp_path / "moved")
    (folder / "checkpoints").unlink()
    (folder / "checkpoints").symlink_to(moved)
    run(folder, changes | {"checkpoint_dir": moved, "log_dir": "boards", "max_steps": 2}, small)
    assert [line["step"] for line in metrics(folder)] == [1, 2]
    assert (moved / "step-000002").is_dir() and list(tmp_path.glob("boards/events.*"))


def test_no_run_takes_over_anothers_checkpoints_or_loses_its_own(tmp_path):
    def refused(folder, place, message):
        with pytest.raises(UserError, match=message):
            RunFolder(folder).keep_checkpoints_in(str(place))

    big, first, second = tmp_path / "big", tmp_path / "first", tmp_path / "second"
    for folder in (first, second):
        RunFolder(folder).write_config("")
    RunFolder(first).keep_checkpoints_in(str(big))
    refused(second, big, "belongs to the run .*first")
    refused(second, "checkpoints/inner", "lies within")
    (big / "step-000001").mkdir()
    refused(first, "elsewhere", "For a new run, choose another experiment.output_dir")
    copy = shutil.copytree(first, tmp_path / "copy", symlinks=True)
    refused(copy, "checkpoints", "belongs to the run .*first")

    renamed = first.rename(tmp_path / "renamed")
    refused(second, big, "holds checkpoints already")
    RunFolder(renamed).keep_checkpoints_in(str(big))
    big.rename(tmp_path / "unmounted")
    for place in (big, "checkpoints"):
        refused(renamed, place, "which is gone")
    assert not big.exists() and not (second / "checkpoints").is_symlink()


def test_eval_refuses_data_whose_held_out_part_has_changed(baseline, sources, command):
    changed = sources | {"papers": sources["general"]}
    output = command("eval", baseline, f"science_lm.train_files={changed}", status=2)
    assert "that the run held out cannot be found" in output


def test_a_model_that_cannot_pack_gets_one_document_a_sequence(small, tmp_path, said):
    write_model(tmp_path / "bloom", "bloom")
    run(tmp_path / "run", {"model_name_or_path": tmp_path / "bloom", "max_steps": 2}, small)
    assert "cannot keep packed documents apart" in said()
    assert [line["documents"] for line in metrics(tmp_path / "run")] == [4, 8]


@pytest.mark.parametrize(("kind", "bits"), [("llama", "int8"), ("gpt2", "int4")])
def test_a_quantised_backbone_is_bitsandbytes_own(kind, bits, tmp_path):
    pytest.importorskip("bitsandbytes")
    from transformers import BitsAndBytesConfig

    write_model(tmp_path, kind, hidden_size=64, initializer_range=0.1)
    options = {"load_in_8bit": True}
    if bits == "int4":
        options = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    theirs = AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=BitsAndBytesConfig(**options), device_map="cpu"
    )
    for module in theirs.modules():  # Or it takes its path for inference, which rounds inputs.
        module.training = "bitsandbytes" in type(module).__module__
    benches = [Bench(tmp_path, c) for c in ({"quantization": bits}, {"model.lora_rank": 16})]
    documents = [benches[0].document(text) for text in ("Water boils at 100 °C.", "So $a<b$.")]
    quantised, exact = (bench.terms(documents)["lm_loss"] for bench in benches)
    wanted = own_loss(theirs, documents)
    assert abs(quantised - wanted) < 0.1 * abs(exact - wanted)
    (quantised + exact).backward()
    gradients = [
        torch.cat([p.grad.flatten() for n, p in bench.network.trained().items() if "lora" in n])
        for bench in benches
    ]
    assert torch.cosine_similarity(*gradients, dim=0) > (0.999 if bits == "int8" else 0.9)
    layer_weights = [n for n, p in benches[0].network.blocks()[0].named_parameters() if p.ndim > 1]
    assert all("lora" in name for name in layer_weights)


def test_lora_exports_merged_and_as_an_adapter(small, llama, sources, tmp_path):
    text = "Held out: $y=3$ [2]."
    held = write_records(tmp_path / "held.jsonl", [{"text": text}])
    changes = {"model.lora_rank": 2, "eval_files": held, "evaluation.holdout": None}
    run(tmp_path / "run", changes | {"train_files": sources["science"]}, small)
    final, documents = tmp_path / "run/checkpoints/final", [Bench(llama).document(text)]
    base = AutoModelForCausalLM.from_pretrained(llama)
    before, after = own_loss(base, documents).item(), scores(tmp_path / "run")["lm_loss"]
    assert abs(before - after) > 0.01
    merged = AutoModelForCausalLM.from_pretrained(final)
    for model in (merged, PeftModel.from_pretrained(base, final / "adapter")):
        assert own_loss(model, documents).item() == pytest.approx(after, rel=1e-5)
    assert all(w.any() for w in load_file(final / "heads/heads.safetensors").values())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_mixed_precision_stays_close(small, baseline, tmp_path, dtype):
    run(tmp_path, {"use_amp": True, "amp_dtype": dtype, "max_steps": 1}, small)
    got, wanted = metrics(tmp_path)[0], metrics(baseline)[0]
    assert got["loss"] != wanted["loss"] and got["documents"] == wanted["documents"]
    assert [got[term] for term in TERMS] == pytest.approx([wanted[t] for t in TERMS], rel=0.02)


def test_sample_eval_and_plan(small, baseline, tmp_path, command):
    folder = shutil.copytree(baseline, tmp_path / "run")
    final, prompts = folder / "checkpoints/final", ["s1: cells", "force"]
    model, tokenizer = (c.from_pretrained(final) for c in (AutoModelForCausalLM, AutoTokenizer))
    wanted = []
    for prompt in prompts:
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        made = model.generate(ids, max_new_tokens=5)[0, ids.shape[1] :]
        wanted.append(tokenizer.decode(made, skip_special_tokens=True))
    options = ["sampler.max_new_tokens=5", "--batch-size=2", *(f"--prompt={p}" for p in prompts)]
    for source in (folder, final):
        output = tmp_path / f"from-{source.name}"
        command("sample", source, *options, "--output", output)
        assert [json.loads(p.read_text())["text"] for p in sorted(output.iterdir())] == wanted
    assert "--steps does not apply" in command("sample", folder, *options, "--steps=3", status=2)

    command("eval", folder, "--step", 2)
    assert scores(folder)["loss"] == pytest.approx(metrics(folder)[1]["eval/loss"])

    printed = command("plan", *arguments(folder, base=small), "--gpus=1", "--json")
    trained = sum(weight.numel() for weight in final_weights(folder).values())
    planned = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]
    assert planned["checkpoint_gb"] == pytest.approx(12 * trained / 1e9)
