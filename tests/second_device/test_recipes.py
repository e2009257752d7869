"""Every recipe's commands on the second device, against the same commands on the CPU."""

import json
import shutil

import pytest
import torch
from PIL import Image
from transformers import Dinov2Config, Dinov2Model

from tests.clips.support import DEMO, GOLDEN
from tests.dpo.support import PAIRS
from tests.gpu import recipes
from tests.second_device import child
from tests.training.support import PROMPTS, TEACHER, arguments, metrics
from tests.tts.test_model import backbone

EVERYTHING_ON = {
    "training.device": "auto",
    "training.ema_decay": 0.5,
    "experiment.sample_every": 2,
}
EVALUATED = {
    "evaluation.holdout": 2,
    "evaluation.every": 2,
    "evaluation.teacher_steps": 2,
    "evaluation.batch_size": 4,
}
TARGET = {
    "distill.target_samples": 4,
    "distill.target_steps": 1,
    "distill.teacher_steps": 2,
    "distill.pairing_steps": 1,
    "distill.pool_steps": 3,
    "distill.target_kl_share": 0.5,
    "distill.use_surrogate_grad": True,
}
HELD_OUT = {"evaluation.holdout": 2, "evaluation.every": 2}


def teacher(folder):
    """The golden one, with an encoder, and with previews of two steps."""
    model = shutil.copytree(TEACHER, folder / "teacher", ignore=shutil.ignore_patterns("vae"))
    shutil.copytree(GOLDEN / "ibq_vae", model / "vae")
    shutil.copy(DEMO / "teacher/sampling.json", model)
    return in_two_steps(model)


def in_two_steps(model):
    path = model / "sampling.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_inference_steps": 2}))
    return model


def distill(folder):
    model = folder / "image model"
    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, patch_size=56)
    Dinov2Model(config).save_pretrained(model)
    (model / "preprocessor_config.json").write_text('{"image_processor_type": "BitImageProcessor"}')
    changes = {"evaluation.image_model": model, "distill.aux_noise_std": 0.01}
    return recipes.distill(folder) | EVALUATED | changes


def distill_through_a_target(folder):
    return recipes.distill(folder) | EVALUATED | TARGET | {"distill.teacher_ckpt": teacher(folder)}


def distill_image_to_video_in_two_steps_with_lora(folder):
    changes = {"distill.image_to_video": True, "distill.student_steps": 2, "distill.lora_rank": 2}
    return distill_through_a_target(folder) | changes | {"distill.student_mode": "baked"}


def denoise(folder):
    return recipes.denoise(folder) | HELD_OUT | {"denoise.model": teacher(folder)}


def preference(folder):
    return recipes.preference(folder) | HELD_OUT | {"preference.model": teacher(folder)}


def dpo(folder):
    changes = {"evaluation.data": PAIRS, "evaluation.every": 2, "dpo.guidance_scale": 2}
    return recipes.dpo(folder) | changes


def tts(folder):
    return recipes.tts(folder) | {"eval_steps": 2, "evaluation.samples": 1, "sampler.num_step": 2}


def text_diffusion(folder):
    return recipes.text_diffusion(folder) | {"evaluation.holdout": 2, "sampler.steps": 2}


def science_lm(folder):
    return recipes.science_lm(folder) | {"eval_interval": 2, "sampler.max_new_tokens": 3}


# With the options of `sample`.
RECIPES = {
    distill: [],
    distill_through_a_target: [],
    distill_image_to_video_in_two_steps_with_lora: ["--image=../start.png"],
    denoise: [],
    preference: [],
    dpo: ["--width=32", "--height=32", "--guidance=2"],
    tts: ["--frames=6", "sampler.class_temperature=1"],
    text_diffusion: [],
    science_lm: ["sampler.temperature=1.5", "sampler.top_p=0.8"],
}


@pytest.fixture
def training(tmp_path_factory):
    """Gives the arguments that train a recipe for so many steps."""

    def of(recipe, changes):
        torch.manual_seed(0)
        base = recipes.without(recipe(tmp_path_factory.mktemp("inputs")), "steps", "max_steps")
        base |= EVERYTHING_ON | changes
        return lambda steps: arguments("run", {"training.max_train_steps": steps}, base)

    return of


@pytest.mark.parametrize("recipe", RECIPES)
def test_train_resume_sample_eval_and_export(recipe, training, on_both, tmp_path):
    for_steps = training(recipe, {"training.mixed_precision": "no"})
    on_both(*for_steps(1))
    folder = on_both(*for_steps(2))
    assert [line["step"] for line in metrics(folder / "run") if "loss" in line] == [1, 2]
    assert list(folder.glob("run/samples/step-*"))

    Image.new("RGB", (6, 4), "red").save(tmp_path / "start.png")
    on_both("sample", "run", "--prompt=fox", *RECIPES[recipe])
    on_both("eval", "run")
    on_both("export", "run", "--output=exported", computes=False)
    assert list(folder.glob("samples/*")) and list(folder.glob("exported/**/*.safetensors"))


def test_weights_are_scored_without_their_run(on_both):
    described = ("num_frames=2", "height=4", "width=6", "max_prompt_length=8")
    settings = [f"distill.{pair}" for pair in described]
    settings += [f"evaluation.data={PROMPTS}", "evaluation.teacher_steps=2"]
    settings += [
        "evaluation.max_prompts=2",
        "distill.student_steps=1",
        "distill.student_mode=baked",
    ]
    weights = TEACHER / "transformer/diffusion_pytorch_model.safetensors"
    folder = on_both("eval", TEACHER, "--weights", weights, *settings, "--output=scores")
    assert (folder / "scores/eval.json").exists()


def tts_from_a_language_model(folder):
    backbone(folder, "gpt2")
    return tts(folder) | {"init_from_checkpoint": "null", "llm_name_or_path": folder}


AS_USERS_RUN = {
    "training.mixed_precision": "bf16",
    "training.activation_checkpointing": True,
    "experiment.tensorboard": True,
}
IN_ROUNDS = {"distill.batch_size_per_gpu": 2, "training.gradient_accumulation_steps": 2}
UNSCORED = {"evaluation.every": 0, "experiment.sample_every": 0}
VARIANTS = {
    "four steps": (distill_through_a_target, UNSCORED | IN_ROUNDS | {"distill.student_steps": 4}),
    "fp16": (distill, UNSCORED | {"training.mixed_precision": "fp16"}),
    "baked adapter": (denoise, {"denoise.lora_rank": 2, "denoise.baked": True}),
    "whole preference": (preference, {"preference.lora_rank": 0}),
    "whole dpo": (dpo, {"dpo.lora_rank": 0, "dpo.guidance_scale": 1, "evaluation.every": 0}),
    "eager packs": (tts, {"tts.attention": "eager", "model.lora_rank": 2}),
    "grouped": (tts_from_a_language_model, {"batching.mode": "grouped"}),
    "text_diffusion": (text_diffusion, {}),
    "from scratch": (science_lm, {"model.from_scratch": True}),
    "int8": (science_lm, {"quantization": "int8"}),
}


@pytest.mark.parametrize(("recipe", "changes"), VARIANTS.values(), ids=VARIANTS)
def test_variants_in_16_bits(recipe, changes, training, command, tmp_path, monkeypatch):
    """Autocast rounds in other places on a CPU, so only the first loss is compared."""
    for_steps = training(recipe, AS_USERS_RUN | changes)
    monkeypatch.chdir(tmp_path)
    child.run_trainer(*for_steps(2))
    ours = (tmp_path / "run").rename("device")
    command(*for_steps(1))
    assert metrics(ours)[0]["loss"] == pytest.approx(metrics(tmp_path / "run")[0]["loss"], rel=0.05)
