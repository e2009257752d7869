"""OmniVoice's training JSON and data config."""

import dataclasses
import json

import pytest

from tests.tts.support import CHECKPOINT, DATA_CONFIG, GOLDEN, SMALL, settings_with
from trainer.config import schema
from trainer.config.load import read_request
from trainer.errors import UserError
from trainer.recipes import load_recipe
from trainer.recipes.tts.omnivoice_json import TrainingConfig, training_config
from trainer.recipes.tts.recipe import starting_model
from trainer.recipes.tts.shards import read_data_config

UPSTREAM = json.loads(SMALL["config"].read_text())


def loaded(folder, content, *overrides):
    (folder / "train.json").write_text(json.dumps(content, indent=1))
    return load_recipe(read_request(folder / "train.json", overrides))[1]


def test_any_subset_has_upstreams_defaults(tmp_path):
    assert json.loads(json.dumps(dataclasses.asdict(TrainingConfig()))).items() > UPSTREAM.items()
    assert loaded(tmp_path, {"seed": 42}) == loaded(tmp_path, UPSTREAM)


def test_every_field_reaches_the_settings_and_comes_back(tmp_path):
    def another(value):
        if isinstance(value, list):
            return [number / 2 for number in value]
        return value / 2 if isinstance(value, float) else value + 2

    changed = {k: another(v) for k, v in UPSTREAM.items() if type(v) in (int, float, list)} | {
        "audio_codebook_weights": [1] * 10,
        "output_dir": "out",
        "data_config": str(DATA_CONFIG),
        "llm_name_or_path": "some/model",
        "init_from_checkpoint": str(CHECKPOINT),
        "resume_from_checkpoint": None,
        "lr_scheduler_type": "constant",
        "warmup_type": "steps",
        "mixed_precision": "fp16",
        "allow_tf32": False,
        "use_deepspeed": True,
        "deepspeed_config": "zero.json",
        "attn_implementation": "eager",
    }
    settings = loaded(tmp_path, changed)
    assert json.loads(json.dumps(training_config(settings))) == changed
    assert settings.batching.mode == "grouped"
    assert settings.lr_scheduler.is_constant and settings.lr_scheduler.params.warmup(9999) == 2002


def test_a_results_train_config_loads_again(baseline):
    saved = read_request(baseline / "checkpoints/final/train_config.json")
    values = schema.flatten(load_recipe(saved)[1])
    assert (values["batching.batch_tokens_per_gpu"], values["optimizer.params.lr"]) == (100, 0.01)


def test_arguments_take_either_name(tmp_path):
    settings = loaded(tmp_path, UPSTREAM, "output_dir=a", "max_grad_norm=-1", "model.lora_rank=4")
    assert (settings.experiment.output_dir, settings.tts.grad_clip) == ("a", 0)
    assert settings.model.lora_rank == 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"learning_rat": 1}, "line 4: learning_rat is not a setting. Did you mean learning_rate"),
        ({"batch_tokens": 0}, "line 4: batch_tokens must be a whole number"),
        ({"num_audio_codebook": 4}, "audio_codebook_weights must have a number for each of the 4"),
        ({"use_lora": True, "lora_bias": "all"}, "lora_bias must be none"),
        ({"use_lora": True, "lora_modules_to_save": ["audio_heads"]}, "always train whole"),
        ({"audio_mask_id": 1025}, "audio_mask_id must be above every code and below"),
        ({"mask_ratio_range": [1, 0]}, r"mask_ratio_range must be \[lowest, highest\]"),
        ({"resume_from_checkpoint": str(CHECKPOINT)}, "Give it as init_from_checkpoint"),
    ],
)
def test_mistakes_are_reported(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        loaded(tmp_path, {"steps": 1, "seed": 1, **content})


def test_upstreams_lora_fields(tmp_path, said):
    content = {"steps": 1, "lora_r": 4, "lora_alpha": 12, "lora_target_modules": ["q_proj"]}
    content |= {"lora_dropout": 0.05, "lora_modules_to_save": ["audio_heads", "audio_embeddings"]}
    model = loaded(tmp_path, content, "use_lora=true").model
    assert (model.lora_rank, model.lora_scale, model.lora_targets) == (4, 3, ["q_proj"])
    assert "lora_dropout=0.05 has no effect" in said()
    assert loaded(tmp_path, content).model.lora_rank == 0
    assert "without use_lora=true: lora_r, lora_alpha" in said()


def test_flex_attention_is_for_packs_only():
    with pytest.raises(UserError, match=r"flex_attention needs batching\.mode=packed"):
        settings_with({"batching.mode": "grouped", "tts.attention": "flex_attention"})


def test_a_resume_stays_in_its_runs_folder(tmp_path, baseline):
    content = {"resume_from_checkpoint": str(baseline / "checkpoints/step-000002")}
    experiment = loaded(tmp_path, content).experiment
    assert (experiment.folder, experiment.resume_iter) == (baseline, 2)
    with pytest.raises(UserError, match=f"output_dir must be {baseline}"):
        loaded(tmp_path, content, "output_dir=elsewhere")


def test_fields_without_effect_are_pointed_out(said):
    changes = {"deepspeed_config": "zero.json", "audio_codebook_weights": [1] * 8}
    settings = settings_with(changes | {"attn_implementation": "flash_attention_2"})
    assert starting_model(settings).origin.audio.audio_codebook_weights[0] == 8
    assert settings.parallel.deepspeed_config is None
    for words in ("only when both are set", "the checkpoint's own", "runs through sdpa"):
        assert words in said()


def test_a_data_config_gives_each_manifests_repeats():
    assert read_data_config(DATA_CONFIG) == {
        "train": {GOLDEN / "data/data.lst": 2},
        "dev": {GOLDEN / "data/dev.lst": 1},
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"valid": []}, "'valid' is not a split"),
        ({"train": []}, "lists no manifest under train"),
        ({"train": ["a.lst"]}, "train must be a list of"),
        ({"train": [{"manifest_path": ["a.lst"]}]}, "train entry 1: there is no file a.lst"),
        ({"train": [{"manifest_path": ["/moved/a.lst"]}]}, r"/moved/a.lst\. If the data has moved"),
        ({"train": [{"manifest_path": ["a"], "repeat": 1.5}]}, "repeat must be a whole number"),
        ({"train": [{"manifest_path": ["a"], "repeats": 2}]}, "Did you mean repeat"),
    ],
)
def test_a_bad_data_config_is_reported(tmp_path, content, message):
    (tmp_path / "data.json").write_text(json.dumps(content))
    with pytest.raises(UserError, match=message):
        read_data_config(tmp_path / "data.json")
