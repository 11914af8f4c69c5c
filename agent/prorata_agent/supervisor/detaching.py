"""Becoming a process that outlives the Ray worker that started it."""

import os
import signal
from contextlib import suppress

from prorata_core import oom


def detach() -> None:
    """Go on in a grandchild, with none of what Ray imposed, since children would inherit it."""
    # Ray kills a worker's children and its process group, but not a grandchild in its own session.
    if os.fork():
        os._exit(0)
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
    with suppress(OSError):
        os.setpriority(os.PRIO_PROCESS, 0, 0)
    oom.protect()
