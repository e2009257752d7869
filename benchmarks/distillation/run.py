"""Quality against FLOPs on the video demo: direct distillation, and distillation through a target.

Each case is an ordinary run, so the same command continues an interrupted benchmark.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

from omegaconf import OmegaConf
from report import Result, plot, table

from trainer.config.load import PACKAGE

DEMO = OmegaConf.load(PACKAGE / "configs/video_demo.yaml")
POOL, UPDATES = DEMO.distill.target_samples, 900
TRAINING = ("pool", "target", "pairing", "bridge")
# For the cases in which every update is the bridge's.
BRIDGE_ALONE = {
    "training.max_train_steps": UPDATES,
    "distill.batch_size_per_gpu": 16,
    "optimizer_student.params.lr": 2e-4,
    "optimizer_aux.params.lr": 1e-3,
}
# The other cases take their pool, their target and the teacher's samples from this one.
MAIN, DIRECT = "1-step", "direct"
ON_EVERY_SEED = (MAIN, "2-step")
THROUGH_A_TARGET = {
    MAIN: [],
    "2-step": ["distill.student_steps=2"],
    "4-step": ["distill.student_steps=4"],
    **{f"pool-{size}": [f"distill.target_samples={size}"] for size in (POOL // 4, POOL // 16)},
    "no-pairing": [
        "distill={pairing_steps: 0, pairing_lr: 1e-5, pairing_pull: 0, tau: 0.5}",
        *(f"{key}={value}" for key, value in BRIDGE_ALONE.items()),
    ],
}


def direct_arguments() -> list[str]:
    """URSA's users' file, with the demo's model, and its schedules scaled."""
    users = OmegaConf.load(PACKAGE / "configs/distill_dimo.yaml")
    task = ("teacher_ckpt", "prompt_source", "num_frames", "height", "width", "max_prompt_length")
    from_demo = [
        *(f"distill.{name}" for name in task),
        *(f"evaluation.{name}" for name in ("data", "samples_per_prompt", "batch_size")),
        "training.activation_checkpointing",
    ]
    DEMO._package_ = str(PACKAGE)
    values = {key: OmegaConf.select(DEMO, key) for key in from_demo} | BRIDGE_ALONE
    for key in (
        "distill.teacher_cfg_warmup_steps",
        "distill.t_curriculum_steps",
        "lr_scheduler.params.warmup_steps",
    ):
        values[key] = OmegaConf.select(users, key) * UPDATES // users.training.max_train_steps
    values["lr_scheduler.params.lr_min"] = BRIDGE_ALONE["optimizer_student.params.lr"] / 10
    values["training.mixed_precision"] = "fp32"
    return ["config=distill_dimo", *(f"{key}={value}" for key, value in values.items())]


def measure(case: str, seed: int, output: Path) -> Result:
    folder, main = (output / f"{name}-seed-{seed}" for name in (case, MAIN))
    saved = folder.with_suffix(".json")
    if saved.exists():
        return Result(**json.loads(saved.read_text(encoding="utf-8")))

    arguments = (
        direct_arguments() if case == DIRECT else ["config=video_demo", *THROUGH_A_TARGET[case]]
    )
    arguments += [f"training.seed={seed}", f"experiment.output_dir={folder}"]
    if case != MAIN:
        measure(MAIN, seed, output)
        arguments += ["evaluation.every=0", "experiment.sample_every=0"]
        arguments += [] if case == DIRECT else [f"distill.reuse={main}"]
        for kept in main.glob("evaluations/teacher-*"):
            shutil.copytree(kept, folder / kept.relative_to(main), dirs_exist_ok=True)
    trainer = [sys.executable, "-m", "trainer"]
    subprocess.run([*trainer, *arguments], check=True)
    # A case is charged for the pool and target that it reuses.
    alone = [*arguments, "distill.reuse=null", "--gpus=1", "--json"]
    plan = json.loads(subprocess.check_output([*trainer, "plan", *alone]))
    result = Result(
        flops=sum(stage["flops"] for name, stage in plan["stages"].items() if name in TRAINING),
        scores=json.loads((folder / "judged.json").read_text(encoding="utf-8")),
    )
    saved.write_text(json.dumps(vars(result)), encoding="utf-8")
    return result


def main() -> None:
    cases = [*THROUGH_A_TARGET, DIRECT]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--output", type=Path, default=Path("reports/distillation"))
    options = parser.parse_args()
    results = {
        case: [
            measure(case, seed, options.output)
            for seed in (options.seeds if case in ON_EVERY_SEED else options.seeds[:1])
        ]
        for case in options.cases
    }
    print(table(results))
    plot(results, options.output / "quality.png")


if __name__ == "__main__":
    main()
