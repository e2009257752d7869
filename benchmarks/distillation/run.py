"""Quality against FLOPs on the video demo: the method, its ablations, and two other methods.

Each case is an ordinary run, so the same command continues an interrupted benchmark.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from report import Result, plot, table

from trainer.commands.open_model import Choice, open_model
from trainer.compute.world import World
from trainer.config.load import read_request
from trainer.config.schema import flatten
from trainer.recipes import load_settings
from trainer.recipes.ursa.base import open_base
from trainer.recipes.ursa.distill.student import evaluation_of
from trainer.runs.folder import RunFolder

Changes = Mapping[str, object]

DEMO: Any = load_settings(read_request("video_demo"), is_saved=True)
OF_THE_DEMO = flatten(DEMO)
TRAINING = ("pool", "target", "pairing", "bridge")
MAIN, SEARCH, DIRECT, LORA = "1-step", "pairing-by-search", "direct", "lora"
# The last commit with pairing by search, which that case runs in place of this trainer.
SEARCH_COMMIT = "bfd3077"


def times(factor: float, *keys: str) -> dict[str, object]:
    return {key: type(OF_THE_DEMO[key])(OF_THE_DEMO[key] * factor) for key in keys}


LENGTHS = ("distill.target_samples", "distill.target_steps", "distill.pairing_steps")
LARGER = times(27 / 16, *LENGTHS, "training.max_train_steps")
RATES = ("distill.target_lr", "distill.pairing_lr")
RATES += ("optimizer_student.params.lr", "optimizer_aux.params.lr")
# An ablation spends what it saves on more updates, so that its FLOPs stay the same.
VARIANTS: dict[str, Changes] = {
    MAIN: {},
    "2-step": {"distill.student_steps": 2},
    "4-step": {"distill.student_steps": 4},
    "1-step-larger": LARGER,
    "2-step-larger": LARGER | {"distill.student_steps": 2},
    "plain-jumps": {"distill.pool_steps": "null", "distill.teacher_steps": DEMO.distill.pool_steps},
    "no-target-kl": {"distill.target_kl_share": 0, "distill.target_steps": 640},
    "no-pairing": {"distill.pairing_steps": 0, "training.max_train_steps": 520},
    "no-bridge": {"distill.pairing_steps": 378, "training.max_train_steps": 378},
    "temperature-1": {"distill.tau": 1, "distill.student_temperature": 1},
    LORA: {"distill.lora_rank": 16} | times(3, *RATES),
}
ONE_SEED = (LORA, "1-step-larger", "2-step-larger")
# The case whose pool, and whose target if it suits, another one takes.
REUSES = dict.fromkeys(VARIANTS.keys() - {MAIN, "plain-jumps"}, MAIN)
REUSES["2-step-larger"] = "1-step-larger"

# What makes a config for the real model run the demo's task, at the demo's rates.
TASK = {
    **{
        key: OF_THE_DEMO[key]
        for key in (
            *("distill.teacher_ckpt", "distill.prompt_source", "distill.batch_size_per_gpu"),
            *("evaluation.holdout", "training.activation_checkpointing", *RATES[2:]),
        )
    },
    "distill": "{num_frames: 2, height: 28, width: 28, max_prompt_length: 6, motion_score: null}",
    "distill.negative_prompt": "''",
}
OTHER_METHODS: dict[str, Changes] = {
    # That commit's proportions: for each of the pool's samples, 4 in the fit, 2 in pairing, and 18
    # in the bridge.
    SEARCH: {
        "config": "ursa_1.7b_video_1step",
        **TASK,
        **times(1, "distill.target_samples", *RATES),
        "distill.target_steps": 256,
        "distill.pairing_steps": 128,
        "training.max_train_steps": 128 + 1152,
        "lr_scheduler.params.warmup_steps": 26,
    },
    # The users' file, with its schedules scaled from 10,000 updates to the demo's FLOPs.
    DIRECT: {
        "config": "distill_dimo",
        **TASK,
        "training.max_train_steps": 360,
        "distill.teacher_cfg_warmup_steps": 36,
        "distill.t_curriculum_steps": 360,
        "lr_scheduler.params.warmup_steps": 18,
        "lr_scheduler.params.lr_min": DEMO.optimizer_student.params.lr / 10,
    },
}
FAST = {
    "training.mixed_precision": "fp32",
    "training.compile": True,
    "experiment.sample_every": 0,
    "distill.rehearse": False,
    # `score` does this once, and with the same teacher's samples for every run.
    "evaluation": "{every: 0, max_prompts: 3, teacher_steps: 1}",
}


def measure(case: str, seed: int, output: Path) -> Result:
    folder = output / f"{case}-seed-{seed}"
    saved = folder.with_suffix(".json")
    if not saved.exists():
        flops = train(case, seed, folder)
        saved.write_text(json.dumps({"flops": flops, "scores": score(folder)}), encoding="utf-8")
    return Result(**json.loads(saved.read_text(encoding="utf-8")))


def train(case: str, seed: int, folder: Path) -> float:
    """Train a case, and return its FLOPs. It is charged for a pool and target that it reuses."""
    settings = {"config": "video_demo", **FAST, **(VARIANTS | OTHER_METHODS)[case]}
    settings |= {"training.seed": seed, "experiment.output_dir": folder}
    arguments = [f"{key}={value}" for key, value in settings.items()]
    reuse = []
    if other := REUSES.get(case):
        measure(other, seed, folder.parent)
        reuse = [f"distill.reuse={folder.with_name(f'{other}-seed-{seed}')}"]
    trainer = [sys.executable, "-m", "trainer"]
    environment = with_earlier_trainer(folder.parent) if case == SEARCH else None
    subprocess.run([*trainer, *arguments, *reuse], check=True, env=environment)
    plan = [*trainer, "plan", *arguments, "--gpus=1", "--json"]
    stages = json.loads(subprocess.check_output(plan, env=environment))["stages"]
    return float(sum(stage["flops"] for name, stage in stages.items() if name in TRAINING))


def with_earlier_trainer(output: Path) -> dict[str, str]:
    """Unpack the trainer of `SEARCH_COMMIT`, and return an environment that imports it."""
    tree, repository = output / SEARCH_COMMIT, Path(__file__).parents[2]
    if not tree.exists():
        archive = ["git", "archive", f"--prefix={tree.name}/", SEARCH_COMMIT]
        packed = subprocess.check_output([*archive, "python/trainer", "configs"], cwd=repository)
        subprocess.run(["tar", "-x", "-C", output], input=packed, check=True)
    return os.environ | {"PYTHONPATH": str(tree.absolute() / "python")}


def score(folder: Path) -> dict[str, Any]:
    """Score a run's last step as the demo is scored: on its prompts, and with its seed."""
    opened = open_model(str(folder), Choice(best=False))
    settings = replace(DEMO, distill=replace(opened.run.settings.distill, teacher_steps=None))
    teacher = open_base(settings, torch.device("cpu"))
    evaluation = evaluation_of(settings, teacher, RunFolder(folder.parent), World())
    return evaluation.scores(opened.model.read, folder.name)


def main() -> None:
    cases = [*VARIANTS, *OTHER_METHODS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("reports/distillation"))
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    results = {
        case: [
            measure(case, seed, options.output)
            for seed in (options.seeds[:1] if case in ONE_SEED else options.seeds)
        ]
        for case in options.cases
    }
    print(table(results))
    plot(results, options.output / "quality.png")


if __name__ == "__main__":
    main()
