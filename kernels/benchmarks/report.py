"""The table and the plot of a benchmark run's records."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

Record = dict[str, Any]


def table(records: Iterable[Record]) -> str:
    lines = [
        "| Case | Peer | Best ms | Slowest ms | × fusedloss | Extra MiB | Loss |",
        "|---|---|--:|--:|--:|--:|--:|",
    ]
    for record in records:
        title = record["title"]
        ours = record["peers"].get("fusedloss", {}).get("seconds")
        for name, result in record["peers"].items():
            if result["skipped"]:
                cells = [result["skipped"], "", "", "", ""]
            else:
                best, slowest = min(result["seconds"]), max(_warm(result["seconds"]))
                memory = _mebibytes(result)
                cells = [
                    f"{best * 1e3:,.1f}",
                    f"{slowest * 1e3:,.1f}",
                    f"{best / min(ours):.2f}" if ours else "",
                    "" if memory is None else f"{memory:,.0f}",
                    "" if result["loss"] is None else f"{result['loss']:.6g}",
                ]
            lines.append(f"| {' | '.join([title, name, *cells])} |")
            title = ""
    return "\n".join(lines)


def _warm(rounds: list[float]) -> list[float]:
    return rounds[1:] or rounds


def _mebibytes(result: Record) -> float | None:
    return max(_warm(result["extra_bytes"])) / 2**20 if result["extra_bytes"] else None


def plot(sweeps: dict[str, list[Record]], hardware: str, path: Path) -> None:
    """One column for each swept size, with time above and memory below."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 7), layout="constrained")
    figure.suptitle(f"Guided KL, forward + backward\n{hardware}", fontsize=10)
    columns = figure.subplots(2, len(sweeps), squeeze=False, sharex="col").T
    for (size, records), (time, memory) in zip(sweeps.items(), columns, strict=True):
        for name in records[0]["peers"]:
            ran = [r for r in records if name in r["peers"] and not r["peers"][name]["skipped"]]
            sizes, results = [r[size] for r in ran], [r["peers"][name] for r in ran]
            style = {"marker": "o", "label": name, "linestyle": ":" if name == "matmuls" else "-"}
            time.loglog(sizes, [min(result["seconds"]) for result in results], **style)
            memory.semilogx(sizes, [_mebibytes(result) for result in results], **style)
        fixed = (key for key in ("tokens", "vocabulary", "width") if key != size)
        time.set(title=", ".join(f"{key} {records[0][key]:,}" for key in fixed), ylabel="seconds")
        memory.set(xlabel=size, ylabel="MiB beyond inputs and gradients")
        memory.set_xticks([r[size] for r in records], [f"{r[size]:,}" for r in records])
        for axes in (time, memory):
            axes.grid(alpha=0.3)
            axes.xaxis.minorticks_off()
    columns[0][0].legend()
    figure.savefig(path, dpi=100)
