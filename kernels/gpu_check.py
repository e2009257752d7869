"""Run the tests and benchmarks that need a GPU, and write a report. This is `make gpu-check`.

The kernel steps need only torch, triton and pytest: nothing is built or installed. The training
steps run where the whole project is installed.
"""

import argparse
import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]

TOTAL_SECONDS = 465
# No step may leave a later one less than this.
RESERVED_SECONDS = 70


class Step(NamedTuple):
    title: str
    arguments: list[str]  # Python's


def kernel_steps(output: Path) -> list[Step]:
    # Compiling for other GPUs needs no GPU, and belongs to `make test`.
    tests = ["-m", "pytest", "-q", "--tb=short", "tests/losses", "-k", "not every_variant"]
    benchmarks = ["kernels/benchmarks/run.py", "--suites", "operations", "--seconds", "2"]
    return [
        Step("Kernel tests", tests),
        Step("Kernel benchmarks", [*benchmarks, "--output", str(output)]),
    ]


def training_steps() -> list[Step]:
    return [
        Step("Training tests", ["-m", "pytest", "-q", "--tb=short", "tests/training/test_gpu.py"]),
        Step("Update benchmark", ["benchmarks/update/run.py", "--device", "cuda"]),
    ]


def project_is_installed() -> bool:
    return any(importlib.metadata.distributions(name="tokenstream-trainer"))


def run(step: Step, seconds: float) -> tuple[bool, str]:
    """Return whether the step passed, and its section of the report."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    environment["PYTHONUNBUFFERED"] = "1"
    # A fall-back, to the torch back end or to fp32 matmuls, must not pass for the real result.
    environment["PYTHONWARNINGS"] = "error:fusedloss is using"
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            outcome = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "ran out of time"
        finally:
            # The step's own children would keep the GPU from the next step.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        heading = f"## {step.title}: {outcome} ({time.monotonic() - start:.0f} s)"
        return outcome == "passed", f"{heading}\n\n```\n{log.read()}```\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "reports" / "gpu-check")
    output = parser.parse_args().output.resolve()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; `make test` runs without one")
    output.mkdir(parents=True, exist_ok=True)
    report = output / "report.md"
    report.write_text("", encoding="utf-8")

    def add(section: str) -> None:
        print(section)
        with report.open("a", encoding="utf-8") as file:
            print(section, file=file)

    add(f"# {torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    steps = kernel_steps(output)
    if project_is_installed():
        steps += training_steps()
    else:
        add("Skipped the training steps: the project is not installed. `make setup` installs it.\n")
    deadline = time.monotonic() + TOTAL_SECONDS
    failures = 0
    for number, step in enumerate(steps, 1):
        seconds = deadline - time.monotonic() - RESERVED_SECONDS * (len(steps) - number)
        print(f"{step.title} (at most {seconds:.0f} s)", flush=True)
        passed, section = run(step, seconds)
        failures += not passed
        add(section)
    print(f"Wrote {report}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
