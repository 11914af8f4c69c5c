"""Joining this process's streams, or its terminal, to a command inside a replica."""

import asyncio
import os
import signal
import sys
import termios
import threading
import tty
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, nullcontext, suppress

from prorata_core.tunnel import FRAME_BYTES, running
from prorata_sdk.jobs import Process

_STDIN, _STDOUT = 0, 1


def window(wanted: bool | None) -> tuple[int, int] | None:
    """The rows and columns for the command's terminal. By default it has one if this does."""
    here = os.isatty(_STDIN) and os.isatty(_STDOUT)
    if not (here if wanted is None else wanted):
        return None
    return termios.tcgetwinsize(_STDIN) if os.isatty(_STDIN) else (24, 80)


def variables(has_terminal: bool) -> dict[str, str]:
    return {"TERM": os.environ.get("TERM", "xterm")} if has_terminal else {}


async def attach(process: Process, *, has_terminal: bool) -> int:
    """Returns its exit code. With a terminal, Ctrl-C and the like go to the command as keys."""
    is_raw = has_terminal and os.isatty(_STDIN)
    loop = asyncio.get_running_loop()
    # A file cannot be polled, and a read that blocks must not keep the program from ending.
    threading.Thread(target=_feed, args=(process, loop), daemon=True).start()
    with _raw_mode() if is_raw else nullcontext():
        async with running(*[_follow_window(process) for _ in range(is_raw)]):
            async for stdout, stderr in process.output():
                stream = sys.stdout if stdout else sys.stderr
                stream.buffer.write(stdout or stderr)
                stream.buffer.flush()
    return process.exit_code or 0


def _feed(process: Process, loop: asyncio.AbstractEventLoop) -> None:
    with suppress(CancelledError, RuntimeError):  # The command has ended first.
        with suppress(OSError):
            while (data := os.read(_STDIN, FRAME_BYTES)) and not loop.is_closed():
                asyncio.run_coroutine_threadsafe(process.write(data), loop).result()
        if not loop.is_closed():
            asyncio.run_coroutine_threadsafe(process.close_stdin(), loop)


async def _follow_window(process: Process) -> None:
    resized = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGWINCH, resized.set)
    while True:
        await process.resize(*termios.tcgetwinsize(_STDIN))
        await resized.wait()
        resized.clear()


@contextmanager
def _raw_mode() -> Iterator[None]:
    before = termios.tcgetattr(_STDIN)
    tty.setraw(_STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):  # The terminal may have been closed.
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)
