"""Run the tests and benchmarks that need a GPU, and write a report. This is `make gpu-check`.

The kernel steps need only torch, triton and pytest: nothing is built or installed.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parents[1]


class Step(NamedTuple):
    title: str
    arguments: list[str]  # Python's
    seconds: int  # The limits of all steps add up to less than 8 minutes.


def steps(output: Path) -> list[Step]:
    # Compiling for other GPUs needs no GPU, and belongs to `make test`.
    tests = ["-m", "pytest", "-q", "--tb=short", "tests/losses", "-k", "not every_variant"]
    benchmarks = ["kernels/benchmarks/run.py", "--suites", "operations", "--seconds", "2"]
    return [
        Step("Kernel tests", tests, 200),
        Step("Kernel benchmarks", [*benchmarks, "--output", str(output)], 180),
    ]


def run(step: Step) -> tuple[bool, str]:
    """Return whether the step passed, and its section of the report."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    paths = [str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    # A fall-back to the torch back end must not pass for the kernels' result.
    environment["PYTHONWARNINGS"] = "error:fusedloss is using"
    start = time.monotonic()
    try:
        finished = subprocess.run(
            [sys.executable, *step.arguments],
            cwd=ROOT,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=step.seconds,
        )
        outcome, log = "failed" if finished.returncode else "passed", finished.stdout
    except subprocess.TimeoutExpired as expired:
        outcome, log = "ran out of time", expired.stdout or b""
    heading = f"## {step.title}: {outcome} ({time.monotonic() - start:.0f} s)"
    return outcome == "passed", f"{heading}\n\n```\n{log.decode(errors='replace')}```\n"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "reports" / "gpu-check")
    output = parser.parse_args().output.resolve()
    if not torch.cuda.is_available():
        parser.error(f"torch {torch.__version__} sees no GPU; `make test` runs without one")
    output.mkdir(parents=True, exist_ok=True)
    report = output / "report.md"
    sections = [f"# {torch.cuda.get_device_name()}, torch {torch.__version__}\n"]
    failures = 0
    for step in steps(output):
        print(f"{step.title} (at most {step.seconds} s)", flush=True)
        passed, section = run(step)
        failures += not passed
        sections.append(section)
        print(section)
        report.write_text("\n".join(sections), encoding="utf-8")
    print(f"Wrote {report}")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
