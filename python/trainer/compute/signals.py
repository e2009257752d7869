"""The signals that ask a run to save and stop, which its launcher forwards."""

import signal

STOP_SIGNALS = {
    signal.SIGTERM: "SIGTERM",
    signal.SIGUSR1: "SIGUSR1",
    signal.SIGINT: "Ctrl-C",
    signal.SIGHUP: "SIGHUP",
}


def signals_to_handle() -> list[signal.Signals]:
    """Return the stop signals, without SIGHUP if this process ignores it, as under nohup."""
    is_under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [number for number in STOP_SIGNALS if not (number == signal.SIGHUP and is_under_nohup)]
