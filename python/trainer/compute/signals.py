"""The signals that ask a run to save and stop. Its launcher passes the same ones on."""

import signal

STOP_SIGNALS = {
    signal.SIGTERM: "SIGTERM",
    signal.SIGUSR1: "SIGUSR1",
    signal.SIGINT: "Ctrl-C",
    signal.SIGHUP: "SIGHUP",
}


def signals_to_handle() -> list[signal.Signals]:
    """Return the stop signals, less a SIGHUP that this process ignores, as it does under nohup."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]
