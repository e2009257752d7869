import json
from pathlib import Path

import pytest
import torch

from tests.science_lm.support import settings_with
from tests.training.support import ROOT, run
from trainer.config import schema
from trainer.config.load import read_request, shipped_configs
from trainer.errors import UserError
from trainer.recipes import load_recipe
from trainer.recipes.science_lm import vortex

FILE = ROOT / "configs/vortex.json"
BARE = {"config": FILE, "model_name_or_path": "some/model", "train_files": "some.jsonl"}
WHOLE_RUN = [{"name": "all", "start": 0.0, "end": 1.0, "mixture": None}]
# A new value of each of upstream's keys, and the one setting that must follow it.
EFFECTS = {
    "learning_rate": (0.5, "optimizer.params.lr", 0.5),
    "weight_decay": (0.5, "optimizer.params.weight_decay", 0.5),
    "beta1": (0.5, "optimizer.params.betas", (0.5, 0.95)),
    "beta2": (0.5, "optimizer.params.betas", (0.9, 0.5)),
    "clip_grad_norm": (0.5, "science_lm.grad_clip", 0.5),
    "global_batch_size": (7, "science_lm.global_batch_size", 7),
    "micro_batch_size": (7, "science_lm.batch_size_per_gpu", 7),
    "gradient_accumulation_steps": (7, "training.gradient_accumulation_steps", 7),
    "max_steps": (7, "training.max_train_steps", 7),
    "warmup_steps": (7, "lr_scheduler.params.warmup_steps", 7),
    "save_interval": (7, "experiment.save_every", 7),
    "eval_interval": (7, "evaluation.every", 7),
    "log_interval": (7, "experiment.log_every", 7),
    "use_amp": (False, "training.mixed_precision", "no"),
    "amp_dtype": ("torch.float16", "training.mixed_precision", "fp16"),
    "optimizer": ("Adam", "optimizer.target", "torch.optim.Adam"),
    "use_fused": (False, "training.fused_optimizer", False),
    "curriculum_stages": ("[{name: all, start: 0, end: 1}]", "curriculum_stages", WHOLE_RUN),
    "loss_weights": ("{domain_loss: 0}", "loss_weights.domain_loss", 0),
    "checkpoint_dir": ("/big", "experiment.checkpoint_dir", "/big"),
    "save_optimizer_state": (False, "experiment.save_optimizer_state", False),
    "save_scheduler_state": (False, "experiment.save_scheduler_state", False),
    "log_dir": ("boards", "experiment.tensorboard_dir", str(Path("boards").absolute())),
    "use_wandb": (True, "experiment.wandb_project", "vortex-scientific"),
    "num_workers": (3, "dataloader.num_workers", 3),
    "prefetch_factor": (7, "dataloader.prefetch_steps", 7),
    "pin_memory": (False, "dataloader.pin_memory", False),
    "device": ("cpu", "training.device", "cpu"),
}


def flat(changes=None):
    return schema.flatten(settings_with(BARE, changes))


def test_every_key_of_the_file_has_its_effect(said):
    before = flat()

    def changed(changes):
        return {key: value for key, value in flat(changes).items() if before[key] != value}

    for key, (value, setting, wanted) in EFFECTS.items():
        assert changed({key: value}) == {setting: wanted}
    assert json.loads(FILE.read_text()).keys() - EFFECTS.keys() == {
        "wandb_project",
        "use_mps",
        "quantization",
    }
    assert changed({"use_wandb": True, "wandb_project": "p"}) == {"experiment.wandb_project": "p"}
    assert changed({"wandb_project": "p"}) == {} and "no effect without use_wandb" in said()
    int4 = {"model.quantization": "int4", "parallel.sharding": "replicated"}
    assert changed({"quantization": "int4"}) == int4
    mps = {"training.device": "mps", "training.loss_backend": "torch"}
    mps |= {"training.mixed_precision": "no"}
    assert changed({"use_mps": True}) == changed({"device": "mps"}) == mps
    assert "use_amp has no effect on the mps device" in said()


def test_a_device_given_as_an_argument_overrules_the_files_use_mps():
    assert flat({"config": "vortex_mps", "device": "cuda"})["training.device"] == "cuda"


def test_dotted_settings_work_as_arguments_and_in_the_file(tmp_path):
    path = tmp_path / "mine.json"
    content = {"model.name_or_path": "a/b", "train_files": {"x": "1.txt"}, "training.seed": 3}
    path.write_text(json.dumps(content | {"optimizer.params.lr": 0.5}))
    arguments = ["train_files.y=2.txt", "loss_weights.lm_loss=2", "learning_rate=0.25"]
    _, settings = load_recipe(read_request(path, [*arguments, "model.lora_rank=4"]))
    assert settings.science_lm.train_files == {"x": "1.txt", "y": "2.txt"}
    assert (settings.model.name_or_path, settings.model.rank) == ("a/b", 4)
    assert (settings.training.seed, settings.loss_weights.lm_loss) == (3, 2)
    assert settings.optimizer.params.lr == 0.25


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("vortex_7b", {}),
        ("vortex_13b_int8", {"quantization": "int8", "micro_batch_size": 4}),
        ("vortex_mps", {"use_mps": True, "micro_batch_size": 4}),
    ],
)
def test_presets_are_the_file_with_upstreams_changes(name, changes):
    preset = flat({"config": name})
    assert preset == flat(changes | {"global_batch_size": None})


def test_only_vortexs_files_are_claimed():
    paths = [*shipped_configs().values(), *FILE.parent.glob("*.json")]
    claimed = {path.stem for path in paths if vortex.certainty(read_request(path))}
    assert claimed == {"vortex", "vortex_7b", "vortex_13b_int8", "vortex_mps"}


def test_a_few_keys_that_omnivoice_has_too_go_to_the_program_that_the_arguments_name(tmp_path):
    (tmp_path / "a.json").write_text('{"learning_rate": 0.5, "warmup_steps": 1}')
    assert flat({"config": tmp_path / "a.json"})["recipe"] == "science_lm"


def stages(*edges):
    entries = [{"name": f"s{n}", "start": a, "end": b} for n, (a, b) in enumerate(edges)]
    return {"curriculum_stages": entries}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lerning_rate": 1}, "argument lerning_rate=1: .* Did you mean learning_rate"),
        ({"loss_weights.equation": 1}, "Did you mean loss_weights.equation_loss"),
        ({"amp_dtype": "int8"}, "amp_dtype must be bfloat16, float16 or float32"),
        ({"quantization": "int2"}, "quantization must be one of int8, int4"),
        ({"quantization": "int8", "model.lora_rank": 0}, "quantised weights cannot train"),
        ({"quantization": "int8", "device": "mps"}, "not supported on the mps device"),
        ({"quantization": "int8", "model.from_scratch": True}, "would freeze random weights"),
        (stages((0, 0.4), (0.5, 1)), "a gap from 0.4 to 0.5, between s0 and s1"),
        (stages((0, 0.6), (0.5, 1)), "an overlap from 0.5 to 0.6, between s0 and s1"),
        (stages((0.1, 1)), "a gap from 0 to 0.1, between the start of the run and s0"),
        (stages((0, 0.9)), "a gap from 0.9 to 1"),
        (stages((0, 1), (1, 1)), "entry 2: end must be after start"),
        ({"curriculum_stages": [{"name": "a", "begin": 0}]}, "entry 1: begin is not a setting"),
        ({"curriculum_stages": "foundation"}, "must be a list of groups of name, start, end"),
        (stages((0, 1)), "s0 needs a mixture"),
        (
            {"curriculum_stages": [{"name": "a", "start": 0, "end": 1, "mixture": {"web": 1}}]},
            "a draws from web, which is not among the sources",
        ),
        ({"train_files.web": "web.jsonl"}, "no stage draws from web"),
        ({"evaluation.holdout": 300}, "holding out 300 of the 300 documents of general"),
        ({"device": "cuda"}, "needs GPU 0"),
        ({"use_mps": True, "device": "cuda"}, "no mps device"),
    ],
)
def test_mistakes_are_named_before_anything_is_written(
    small, tmp_path, monkeypatch, changes, message
):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(UserError, match=message):
        run(tmp_path / "run", changes, small)
    assert not (tmp_path / "run").exists()


def test_the_model_and_the_data_are_required():
    with pytest.raises(UserError, match="model_name_or_path is required"):
        load_recipe(read_request(FILE))
