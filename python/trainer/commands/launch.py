"""Starting a node's ranks. Unlike torchrun, this passes on their exit status and adds no noise."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

# After one rank fails, the others mostly find out by themselves, and say why.
_GRACE_SECONDS = 10


def run_ranks(arguments: Sequence[str], count: int) -> int:
    """Run `python -m trainer ARGUMENTS` on `count` ranks. Returns the first failure's status."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    shared = {
        "OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // count)),
        **os.environ,
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(count)),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    command = [sys.executable, "-m", "trainer", *arguments]
    ranks = [
        subprocess.Popen(command, env={**shared, "RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(count)
    ]

    def pass_on(number: int, _: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, pass_on)
    status, deadline = 0, float("inf")
    while True:
        statuses = [rank.poll() for rank in ranks]
        if not status and (status := next(filter(None, statuses), 0)):
            deadline = time.monotonic() + _GRACE_SECONDS
        if None not in statuses:
            return 128 - status if status < 0 else status
        if time.monotonic() > deadline:
            pass_on(signal.SIGKILL, None)
        time.sleep(0.1)
