"""Settings files, overrides and the messages for mistakes in them."""

import json
import subprocess
import sys

import pytest
import yaml

from tests.training.support import DATA, PROMPTS, load
from trainer.config import schema
from trainer.config.deepspeed import resolve_parallel
from trainer.config.load import nested, read_request, shipped_configs, to_yaml
from trainer.engine.resume import refuse_changes_to_fixed_settings
from trainer.errors import UserError
from trainer.io.files import write_json
from trainer.recipes import load_recipe
from trainer.runs.checkpoint_format import Checkpoint, manifest
from trainer.runs.folder import RunFolder
from trainer.runs.migrations import RENAMED_SETTINGS
from trainer.runs.saved import SavedRun

UPSTREAM = shipped_configs()["distill_dimo"].read_text()
RELEASED = json.loads((DATA / "training/released_settings.json").read_text())


def from_file(path, *overrides):
    return load_recipe(read_request(path, overrides))[1]


@pytest.mark.parametrize("name", shipped_configs())
def test_a_shipped_config_loads_and_its_resolved_form_is_the_same(name, tmp_path):
    settings = from_file(name)
    (tmp_path / "config.yaml").write_text(to_yaml(settings))
    assert from_file(tmp_path / "config.yaml") == settings


def test_references_follow_overrides():
    settings = from_file(
        "distill_dimo", "optimizer_student.params.lr=3e-5", "training.max_train_steps=1e3"
    )
    assert (settings.lr_scheduler.params.lr_max, settings.lr_scheduler.params.max_steps) == (
        3e-5,
        1000,
    )


@pytest.mark.parametrize(
    "text",
    [
        *("", "007", "null", "no", "worst quality: blur, #1", "[red] {x}", "a=b", "猫", "it's"),
        *("${x}", "${training.seed}", "${oc.env:HOME}", "costs ${", "???", r"\???", "what???"),
    ],
)
def test_text_stays_text(text, tmp_path):
    settings = from_file("distill_dimo", f"distill.negative_prompt={text}")
    (tmp_path / "config.yaml").write_text(to_yaml(settings), encoding="utf-8")
    assert settings.distill.negative_prompt == text
    assert from_file(tmp_path / "config.yaml") == settings


def test_paths_and_names_take_references_and_text_stays_as_typed():
    arguments = ["experiment.name=s${training.seed}", "experiment.output_dir=a/${experiment.name}"]
    settings = from_file(
        "video_demo", *arguments, "training.seed=7", r"distill.negative_prompt=\${x}"
    )
    assert (settings.experiment.output_dir, settings.distill.negative_prompt) == ("a/s7", r"\${x}")


def test_a_gap_in_a_file_must_be_filled(tmp_path):
    (tmp_path / "a.yaml").write_text(UPSTREAM.replace("tau: 1.0", "negative_prompt: ???"))
    assert (
        from_file(tmp_path / "a.yaml", "distill.negative_prompt=b").distill.negative_prompt == "b"
    )
    with pytest.raises(UserError, match=r"line 24: distill\.negative_prompt"):
        from_file(tmp_path / "a.yaml")


@pytest.mark.parametrize("name", RELEASED)
def test_a_released_run_loads_unchanged_and_keeps_its_guard(name, tmp_path):
    """The values are what the first release stored in checkpoints and in config.yaml."""
    stored = RELEASED[name]
    folder = RunFolder(tmp_path)
    folder.write_config(yaml.safe_dump(nested(stored)))
    write_json(tmp_path / "manifest.json", manifest(1, {"run": {"settings": stored}}, []))

    def check(*arguments):
        settings = from_file(folder.config, *arguments)
        refuse_changes_to_fixed_settings(SavedRun(folder, settings, Checkpoint.open(tmp_path)))
        return settings

    now, renamed = schema.flatten(check()), RENAMED_SETTINGS.get(stored["recipe"], {})
    now = json.loads(json.dumps(now))
    assert {old: now[renamed.get(old, old)] for old in stored} == stored
    if "evaluation.holdout" in now:
        with pytest.raises(UserError, match=r"evaluation\.holdout was 5 and is now 4"):
            check("evaluation.holdout=4")


def test_an_old_key_in_an_argument_or_a_users_file_gets_the_usual_error(tmp_path):
    path, text = tmp_path / "a.yaml", shipped_configs()["dpo_sd35_medium"].read_text()
    advice = r"dpo\.holdout is not a setting\. Did you mean evaluation\.holdout"
    with pytest.raises(UserError, match=advice):
        from_file("dpo_sd35_medium", "dpo.holdout=5")
    path.write_text(text.replace("\ndpo:", "\ndpo:\n  holdout: 5"))
    with pytest.raises(UserError, match=f"line 11: {advice}"):
        from_file(path)


def test_a_global_batch_may_be_given_per_gpu():
    arguments = ["text_diffusion.batch_size_per_gpu=3", "training.gradient_accumulation_steps=2"]
    settings = from_file("text_diffusion_tiny", *arguments, "text_diffusion.global_batch_size=null")
    assert (settings.global_batch(4), settings.micro_batch(4)) == (24, 3)
    with pytest.raises(UserError, match="global_batch_size=null"):
        from_file("text_diffusion_tiny", *arguments)


def test_a_file_may_list_thousands_of_paths(tmp_path):
    paths = [f"part-{number}.csv" for number in range(12_000)]
    content = yaml.safe_load(UPSTREAM)
    content["distill"]["prompt_source"] = paths
    (tmp_path / "a.yaml").write_text(json.dumps(content))
    assert from_file(tmp_path / "a.yaml").distill.prompt_source == paths


def aliases(entry, count):
    return "a0: &a0 [x]\n" + "".join(
        f"a{n + 1}: &a{n + 1} [{entry.replace('*', f'*a{n}')}]\n" for n in range(count)
    )


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.json", '{"steps": 1, "steps": 2}', "key 'steps' twice"),
        ("a.json", '{"a": {"b": 1, "b": 2}}', "key 'b' twice"),
        ("a.json", '{"a":' * 33 + "1" + "}" * 33, "more than 32 deep"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.yaml", "a:\n" + "- " * 100_000, "more than 32 deep"),
        ("a.yaml", "a: " + "[" * 100_000, "more than 32 deep|maximum nesting depth"),
        ("a.yaml", aliases("*", 40), "more than 32 deep"),
        ("a.yaml", aliases("*", 150), "more than 32 deep"),
        ("a.yaml", aliases("*", 500), r"a.yaml is too large: .* ratio of 100x\. Name"),
        ("a.yaml", aliases("*, *, *, *", 12), r"a.yaml is too large: .* limit of 250000\. Name"),
        ("a.yaml", json.dumps({"a": [0] * 250_000}), "limit of 250000"),
        ("a.yaml", "a: &a [*a]", "line 1: .*recursive aliases"),
    ],
    ids=range(12),
)
def test_duplicates_and_files_past_the_limits_are_refused(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    with pytest.raises(UserError, match=message):
        from_file(tmp_path / name)


def test_sources_may_be_lists_or_mixtures_and_become_absolute(monkeypatch):
    monkeypatch.chdir(PROMPTS.parent)
    for text, wanted in {
        "*.txt": str(PROMPTS.with_name("*.txt")),
        "prompts.txt, *.txt": f"{PROMPTS},{PROMPTS.with_name('*.txt')}",
        "mode=a, b/absent.csv": "mode=a, b/absent.csv",
        "s3://bucket/a,b/*.csv": "s3://bucket/a,b/*.csv",
        "[prompts.txt, b.csv]": [str(PROMPTS), "b.csv"],
        "{prompts.txt: 3, b.csv: 0.5}": {str(PROMPTS): 3, "b.csv": 0.5},
    }.items():
        settings = from_file("video_demo", f"distill.prompt_source={text}", "evaluation.holdout=0")
        assert settings.distill.prompt_source == wanted


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_from_windows(encoding, tmp_path):
    (tmp_path / "a.yaml").write_text(UPSTREAM, encoding=encoding, newline="\r\n")
    assert from_file(tmp_path / "a.yaml") == from_file("distill_dimo")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "lambda_kd:",
            "lamda_kd:",
            r"a.yaml, line 21: distill.lamda_kd is not .* distill.lambda_kd\?",
        ),
        ("training:", "trainig:", r"line 8: trainig is not a setting. Did you mean training\?"),
        ("  tau: 1.0", "  tau: 1.0\n  tau: 2.0", "line 25: .*duplicate key"),
        ("  tau: 1.0", "\ttau: 1.0", "line 24: not valid YAML"),
        ("tau: 1.0", "tau: 1,0", r"line 24: distill.tau must be a number \(above 0\), not '1,0'"),
        ("tau: 1.0", "tau: !!python/object/apply:os.getpid []", "line 24: not valid YAML"),
        ("  teacher_ckpt: models/URSA-1.7B-FSQ320\n", "", "distill.teacher_ckpt is required"),
        ("training.max_train_steps}", "training.steps}", "max_steps cannot be resolved"),
        (UPSTREAM, "", "holds no settings"),
        (UPSTREAM, "seed: 1", "names no recipe"),
    ],
    ids=range(10),
)
def test_a_mistake_in_a_file_is_located(old, new, message, tmp_path):
    (tmp_path / "a.yaml").write_text(UPSTREAM.replace(old, new))
    with pytest.raises(UserError, match=message):
        from_file(tmp_path / "a.yaml")


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("max_train_steps=5", r"Did you mean training.max_train_steps\?"),
        ("distill.seed=5", r"Did you mean training.seed\?"),
        ("distill.zzz=5", "Beside it there can be: .*teacher_ckpt"),
        ("distill=5", "must be a group of settings"),
        ("distill.fake_rounds=1.5", r"must be a whole number \(at least 1\)"),
        ("distill.fake_rounds=true", "must be a whole number"),
        ("distill.tau=.nan", "must be a number"),
        ("distill.enable_teacher_cfg=maybe", "must be true or false"),
        ("distill.lambda_ent=0.1", "lambda_ent must be 0"),
        ("distill.lora_alpha=4", "applies only with lora_rank"),
        ("distill.prompt_source={a: -1}", "must be text"),
        ("training.mixed_precision=int8", "one of no, fp32, bf16, fp16"),
        ("optimizer_aux.target=os.system", "one of torch.optim.AdamW"),
        ("optimizer_aux.params.betas=[0.9]", "a list of 2 values"),
        ("optimizer_aux.params.momentum=0.9", "does not apply to torch.optim.AdamW"),
        ("lr_scheduler.target=StepLR", "one of cosine, constant"),
        ("lr_scheduler.params.lr_min=1", "must not exceed lr_max"),
        ("parallel.shard_size=2", "only with parallel.sharding=hybrid"),
        ("lr_scheduler.params.warmup_ratio=0.1", "and warmup_steps are both set"),
        ("lr_scheduler.params.final_ratio=0.1", "and lr_min are both set"),
        ("lr_scheduler.params.lr_max=null", "lr_min needs lr_max"),
        ("distill.tau=" + "[" * 40, "more than 32 deep"),
        pytest.param("distill.tau=" + aliases("*, *", 20), "tau has a .* too large", id="aliases"),
        ("a." * 40 + "b=1", "more than 32 deep"),
        ("recipe=os:system", "unknown recipe"),
        ("other.yaml", r"Did you mean config=other.yaml\?"),
    ],
)
def test_a_mistake_in_an_argument_is_explained(argument, message):
    with pytest.raises(UserError, match=message):
        from_file("distill_dimo", argument)


ZERO_3 = {"zero_optimization": {"stage": 3, "offload_param": {"device": "cpu"}}, "bf16": {}}


@pytest.mark.parametrize(
    ("name", "text", "wanted"),
    [
        ("ds.json", json.dumps(ZERO_3), ("zero3", True)),
        ("ds.json", '{"zero_optimization": {"stage": 0}}', ("replicated", False)),
        (
            "a.yaml",
            "deepspeed_config: {zero_stage: 2, offload_optimizer_device: none}",
            ("zero2", False),
        ),
        ("a.yaml", "deepspeed_config: {deepspeed_config_file: beside.json}", ("zero3", True)),
    ],
)
def test_deepspeed_settings_translate(name, text, wanted, tmp_path, said):
    (tmp_path / "beside.json").write_text(json.dumps(ZERO_3))
    (tmp_path / name).write_text(text)
    parallel = resolve_parallel(load(tmp_path, {"parallel.deepspeed_config": tmp_path / name})[1])
    assert (parallel.sharding, parallel.cpu_offload) == wanted
    assert f"translates to FSDP2 with parallel.sharding={wanted[0]}" in said()
    assert ("no effect" in said() and "bf16" in said()) == wanted[1]


def test_deepspeed_settings_from_accelerate_launch(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_ZERO_STAGE", "2")
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE", "cpu")
    parallel = resolve_parallel(load(tmp_path)[1])
    assert (parallel.sharding, parallel.cpu_offload) == ("zero2", True)
    with pytest.raises(UserError, match="is zero3, but accelerate launch asks for zero2"):
        resolve_parallel(load(tmp_path, {"parallel.sharding": "zero3"})[1])
    monkeypatch.setenv("ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE", "nvme")
    with pytest.raises(UserError, match="offload to 'nvme' is not supported"):
        resolve_parallel(load(tmp_path)[1])


IN_A_FRESH_PROCESS = """
import json, sys
from trainer import cli
for arguments in json.loads(sys.argv[1]):
    sys.argv = ["trainer", *arguments.split()]
    try:
        cli.main()
    except SystemExit as stopped:
        print("status", stopped.code, "torch" in sys.modules)
"""


def test_help_and_mistyped_keys_need_no_torch(tmp_path):
    (tmp_path / "config.yaml").write_text(UPSTREAM)
    helps = ["--help", "data --help", "configs", "train -h", "train --help config=vortex"]
    names = [
        "video_demo",
        "shapes_teacher",
        "dpo_sd35_medium",
        "omnivoice_train",
        "text_diffusion_tiny",
    ]
    typos = [f"config={name}" for name in [*names, "vortex_7b"]] + ["plan config=video_demo"]
    typos += [f"{command} {tmp_path}" for command in ("eval", "export", "sample --prompt=a")]
    typos += ["actor_rollout_ref.model.path=a data.train_files=b"]
    lines = json.dumps(helps + [f"{line} training.sed=1" for line in typos])
    command = [sys.executable, "-c", IN_A_FRESH_PROCESS, lines]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    statuses = [line for line in done.stdout.splitlines() if line.startswith("status ")]
    assert statuses == ["status 0 False"] * len(helps) + ["status 2 False"] * len(typos)
    assert done.stderr.count("Did you mean training.seed?") == len(typos)
    assert all(text in done.stdout for text in ("VERL_OMNI", "tts-tiny", "science_lm.domains †"))
