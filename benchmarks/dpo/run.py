"""One shuffled epoch of a preference parquet: the recipe's loader against pandas + torch.load.

    python benchmarks/dpo/run.py --gigabytes 4

Each loader runs in a process of its own, and must deliver the same tensors.
"""

import argparse
import json
import math
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

LOADERS = ("tokenstream, first use", "tokenstream", "pandas", "pandas, Arrow-backed")


def in_new_process(arguments: list[str], limit_gib: float) -> dict[str, float] | None:
    """None if it had to be stopped at the memory limit."""
    command = [sys.executable, Path(__file__).with_name("tasks.py"), *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        while child.poll() is None:
            pages = int(Path(f"/proc/{child.pid}/statm").read_text().split()[1])
            if pages * resource.getpagesize() > limit_gib * 2**30:
                child.kill()
                return None
            time.sleep(0.02)
        if child.returncode:
            sys.exit(f"{command} failed")
        return json.loads(child.communicate()[0] or "{}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", default="4")
    parser.add_argument("--limit-gib", type=float, default=math.inf, help="for each loader")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path, checksums = Path(folder) / "pairs.parquet", set()
        file = [str(path), arguments.gigabytes]
        in_new_process(["write", *file], math.inf)
        print(f"{path.stat().st_size / 1e9:.2f} GB, in the page cache\n")
        print("| Loader | Opening, s | Epoch, s | Peak GiB |\n|---|---|---|---|")
        for loader in LOADERS:
            started = time.perf_counter()
            if found := in_new_process([loader, *file], arguments.limit_gib):
                checksums.add(found["checksum"])
                print("| {} | {open:.1f} | {epoch:.1f} | {peak:.2f} |".format(loader, **found))
            else:
                stopped = f"stopped {time.perf_counter() - started:.0f} s after launch"
                print(f"| {loader} | {stopped} | | over {arguments.limit_gib:g} |")
        if len(checksums) != 1:
            sys.exit("The loaders delivered different tensors.")


if __name__ == "__main__":
    main()
