"""Prove the project on a GPU, and write one report. This is `make gpu-check`.

Nothing is built or installed: the code comes from this tree and from `make gpu-bundle`'s folder.
Each part ends within ten minutes. The report gathers all parts that its folder has seen.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import torch

ROOT = Path(__file__).resolve().parents[2]
SECONDS_PER_PART = 570
PASSED = "passed"
# The tutorial's trial, with fewer steps of the teacher so that it ends in time.
TRIAL = """
    config=ursa_1.7b_video_1step distill.lora_rank=64 distill.teacher_steps=4 distill.pool_steps=4
    distill.target_samples=2 distill.target_steps=4 distill.pairing_steps=2
    training.max_train_steps=6 lr_scheduler.params.warmup_steps=0
    training.gradient_accumulation_steps=2 training.compile=false evaluation.holdout=1
    experiment.log_every=1 experiment.tensorboard=false
"""


class Outcome(NamedTuple):
    status: str
    seconds: float
    log: str
    # Why tests did not run.
    skipped: list[str]


def parts(output: Path, device: str) -> dict[str, list[str]]:
    """Python's arguments, by the name of the part. On a CPU they are a rehearsal, at toy size."""
    pytest = ["-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    training = [*pytest, "tests/gpu/test_training.py", "tests/gpu/test_waiting.py"]
    demo = [*pytest, "-s", "tests/gpu/test_demo.py"]
    losses = ["kernels/benchmarks/run.py", f"--output={output / 'losses'}"]
    update = ["benchmarks/update/real_size.py", "config=ursa_1.7b_video_1step"]
    attention = ["benchmarks/update/attention.py"]
    trial = ["benchmarks/update/trial.py", *TRIAL.split()]
    if device == "cpu":
        sizes = ["num_frames=5", "height=8", "width=16", "max_prompt_length=16"]
        toy = [f"distill.{value}" for value in ("teacher_ckpt=tests/data/ursa/checkpoint", *sizes)]
        return {
            "training": [*training, "-k", "not bf16"],
            "demo": demo,
            "update": [*update, "training.compile=false", *toy],
            "trial": [*trial, *toy, "training.mixed_precision=no"],
            "attention": [*attention, "--tokens=65"],
            "kernels": [*pytest, "tests/losses/test_jump.py"],
            "losses": [*losses, "--suites=smoke", "--seconds=0", "--peers", "fusedloss", "eager"],
        }
    return {
        "training": training,
        "ranks": [*pytest, "tests/gpu/test_ranks.py::test_ranks_agree"],
        "compiled": [*pytest, "tests/gpu/test_ranks.py::test_compiled_and_sharded_together"],
        "demo": demo,
        "update-0.6b": [*update, "distill.teacher_ckpt=BAAI/URSA-0.6B-FSQ320"],
        "update-1.7b": update,
        "trial": trial,
        "attention": attention,
        # The tests that are left out need no GPU.
        "kernels": [
            *pytest,
            "tests/losses",
            "-k",
            "not (every_variant or test_tools or gpu_paths)",
        ],
        "losses": [*losses, "--suites", "operations", "headless", "--seconds=2"],
    }


def environment(scratch: Path) -> dict[str, str]:
    folders = [ROOT / "gpu-bundle", ROOT / "python", os.environ.get("PYTHONPATH")]
    return {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"} | {
        "PYTHONPATH": os.pathsep.join(map(str, filter(None, folders))),
        "PYTHONUNBUFFERED": "1",
        # A fall-back, to the torch back end or to fp32 matmuls, must not pass for the real result.
        "PYTHONWARNINGS": "error:fusedloss is using",
        "PYTEST_ADDOPTS": f"--junit-xml={scratch / 'tests.xml'}",
        "HF_HUB_OFFLINE": "1",
    }


def run(arguments: list[str], seconds: float = SECONDS_PER_PART) -> Outcome:
    start = time.monotonic()
    with tempfile.TemporaryDirectory() as folder, (Path(folder) / "log").open("wb") as log:
        scratch = Path(folder)
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment(scratch),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            status = "failed" if process.wait(seconds) else PASSED
        except subprocess.TimeoutExpired:
            status = "ran out of time"
        finally:
            # The part's own children would keep the GPU from the next part.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        skipped = {
            reason.get("message", "")
            for results in scratch.glob("tests.xml")
            for reason in ElementTree.parse(results).iter("skipped")
        }
        printed = (scratch / "log").read_text(encoding="utf-8", errors="replace")
    return Outcome(status, time.monotonic() - start, printed, sorted(skipped))


def verdict(outcomes: dict[str, Outcome | None]) -> str:
    """It names whatever has not been shown to work."""
    failures = [f"{name} {o.status}" for name, o in outcomes.items() if o and o.status != PASSED]
    gaps = [f"{name} was not run" for name, outcome in outcomes.items() if not outcome]
    gaps += [f"{name} skipped: {why}" for name, o in outcomes.items() if o for why in o.skipped]
    word = "FAILED" if failures else "INCOMPLETE" if gaps else "PASSED"
    return "\n".join([f"**{word}**\n", *(f"- {line}" for line in failures + gaps)])


def report(hardware: str, outcomes: dict[str, Outcome | None]) -> str:
    sections = [
        f"## {name}: {outcome.status} ({outcome.seconds:.0f} s)\n\n```\n{outcome.log}```\n"
        for name, outcome in outcomes.items()
        if outcome
    ]
    return "\n".join([f"# {hardware}\n\n{verdict(outcomes)}\n", *sections])


def describe(device: str) -> str:
    if device == "cpu":
        return f"A rehearsal on a CPU, torch {torch.__version__}"
    gpus = f"{torch.cuda.device_count()} × {torch.cuda.get_device_name()}"
    return f"{gpus}, torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="run only these; the report names them all")
    parser.add_argument("--output", type=Path, default=ROOT / "reports" / "gpu-check")
    parser.add_argument("--rehearse", action="store_true", help="at toy size, without a GPU")
    options = parser.parse_args()
    output, device = options.output.resolve(), "cpu" if options.rehearse else "cuda"
    if options.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif not torch.cuda.is_available():
        # The trainer tells a machine without a GPU from one whose driver is too old.
        log = run(["-m", "trainer", "training.device=cuda"]).log.strip()
        parser.error(f"torch {torch.__version__} sees no GPU.\n{log[max(log.find('error:'), 0) :]}")
    known, hardware = parts(output, device), describe(device)
    if unknown := set(options.parts) - set(known):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(known)}")

    output.mkdir(parents=True, exist_ok=True)
    outcomes: dict[str, Outcome | None] = dict.fromkeys(known)
    saved = output / "outcomes.json"
    if options.parts and saved.exists():
        earlier = json.loads(saved.read_text(encoding="utf-8")).get(hardware, {})
        outcomes |= {name: Outcome(*outcome) for name, outcome in earlier.items() if outcome}
    for name in options.parts or known:
        print(f"Running {name}", flush=True)
        outcomes[name] = outcome = run(known[name])
        print(outcome.log, flush=True)
        saved.write_text(json.dumps({hardware: outcomes}), encoding="utf-8")
        (output / "report.md").write_text(report(hardware, outcomes), encoding="utf-8")
    print(f"{verdict(outcomes)}\nWrote {output / 'report.md'}")
    return int(any(outcome.status != PASSED for outcome in outcomes.values() if outcome))


if __name__ == "__main__":
    sys.exit(main())
