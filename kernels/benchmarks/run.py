"""Benchmark fusedloss beside its peers: bf16 on a GPU if there is one, otherwise fp32 on the CPU.

Prints a table, and writes it with results.json and scaling.png to the output folder.
"""

import argparse
import dataclasses
import gc
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
from pathlib import Path

# The peers get the huge pages that fusedloss asks for. PyTorch reads this once.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

import report
import torch
from measure import measure
from workloads import HAS_LIGER, Case

KL = "guided KL"
OPERATIONS = (KL, "bridge", "cross-entropy", "sampling")
# On a CPU these take slower paths than the plain case does.
HARD_INPUTS = ("guided KL near the teacher", "guided KL with large logits")


def suites(device: torch.device) -> dict[str, list[Case]]:
    on_gpu = device.type == "cuda"
    tokens, width = (33_280, 2048) if on_gpu else (2048, 256)
    token_counts = (2048, 8192, 33_280) if on_gpu else (128, 512, 2048, 8192, 33_280)

    def every_operation(count: int) -> list[Case]:
        return [
            *(Case(name, count, 64_000, width) for name in OPERATIONS),
            Case("codebook loss", count if count < 2048 else 8192, 1025, 1024),
        ]

    def without_a_head(count: int) -> list[Case]:
        return [Case("jump", count, 64_000, 6), Case(f"{KL} from logits", count, 64_000, 0)]

    return {
        "operations": every_operation(tokens),
        "headless": without_a_head(min(tokens, 8192)),
        "few": [case for n in (16, 128) for case in (*every_operation(n), *without_a_head(n))],
        "hard": [Case(name, tokens, 64_000, width) for name in HARD_INPUTS],
        "tokens": [Case(KL, count, 64_000, width) for count in token_counts],
        "vocabulary": [
            Case(KL, token_counts[1], size, width) for size in (16_384, 64_000, 262_144)
        ],
        "smoke": [
            Case(name, 64, 1025, 32)
            for name in (*OPERATIONS, *HARD_INPUTS, "codebook loss", "jump", f"{KL} from logits")
        ],
    }


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        hardware = f"{torch.cuda.get_device_name(device)}, bf16"
    else:
        info = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
        name = names[0] if names else platform.machine()
        hardware = f"{name}, {torch.get_num_threads()} threads, fp32"
    liger = f"Liger {importlib.metadata.version('liger-kernel')}" if HAS_LIGER else "no Liger"
    return f"{hardware}, torch {torch.__version__}, {liger}"


def main() -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    cases = suites(device)
    parser = argparse.ArgumentParser(description=__doc__)
    default = ["operations", "headless", "few", "hard", "tokens", "vocabulary"]
    parser.add_argument("--suites", nargs="+", choices=cases, default=default)
    parser.add_argument("--peers", nargs="+", help="run only these, as the table names them")
    parser.add_argument("--seconds", type=float, default=20, help="time to spend on each case")
    parser.add_argument("--output", type=Path, default=Path("reports/fusedloss"))
    parser.add_argument("--resume", action="store_true", help="keep the cases already measured")
    options = parser.parse_args()
    gc.freeze()  # Or the collection before each measurement would walk all of PyTorch.

    options.output.mkdir(parents=True, exist_ok=True)
    # Both are written after each case, so that a run which is cut short leaves what it has.
    saved, table = options.output / "results.json", options.output / "table.md"
    hardware = describe(device)
    records: dict[str, report.Record] = {}
    if options.resume and saved.exists():
        earlier = json.loads(saved.read_text(encoding="utf-8"))
        if earlier["hardware"] != hardware:
            parser.error(f"{saved} was measured on {earlier['hardware']}; drop --resume")
        records = {record["title"]: record for record in earlier["cases"]}
    for case in (case for suite in options.suites for case in cases[suite]):
        if str(case) in records:
            continue
        print(f"Measuring {case}", flush=True)
        results = measure(case, device, options.peers, options.seconds)
        peers = {name: dataclasses.asdict(result) for name, result in results.items()}
        records[str(case)] = {"title": str(case), **dataclasses.asdict(case), "peers": peers}
        document = {"version": 1, "hardware": hardware, "cases": list(records.values())}
        saved.write_text(json.dumps(document, indent=1), encoding="utf-8")
        table.write_text(f"{hardware}\n\n{report.table(records.values())}\n", encoding="utf-8")

    print(f"{hardware}\n\n{report.table(records.values())}")
    swept = [size for size in ("tokens", "vocabulary") if size in options.suites]
    if swept and importlib.util.find_spec("matplotlib") is None:
        print("Install matplotlib for the plot.")
    elif swept:
        sweeps = {size: [records[str(case)] for case in cases[size]] for size in swept}
        report.plot(sweeps, hardware, options.output / "scaling.png")


if __name__ == "__main__":
    main()
