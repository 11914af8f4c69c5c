"""The ancestor of every process on one node of an embedded Ray, or of a job's.

It adopts orphans, so that a supervisor or a task that detaches itself is still below it, and
ending the node is ending one tree. Its stdin is a socket, on which it is told what to start and
answers with a line: what it started, or in a string why it could not. If it was given nodes to
await, a second line says that they are there. From then on it only collects the dead.

For a job it runs in the user's Python, so it may import only Ray and the standard library.
"""

import contextlib
import ctypes
import json
import os
import socket
import sys
from pathlib import Path
from typing import Any

from prorata_core.ray_glue import private_node

_PR_SET_CHILD_SUBREAPER = 36

# Run in place of this program, which has Ray in its memory. It ends with its last child.
_REAPER = """
import os  # prorata: the parent of one Ray node
try:
    while True: os.wait()
except ChildProcessError: pass
"""


def main() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # Daemons must not inherit the socket, or it would never close.
    link = socket.socket(fileno=os.dup(sys.stdin.fileno()))
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    if not (line := link.makefile().readline()):
        return
    try:
        _carry_out(json.loads(line), link)
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
        with contextlib.suppress(OSError):
            _answer(link, str(error).strip().partition("\n")[0] or type(error).__name__)
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _REAPER])


def _carry_out(order: dict[str, Any], link: socket.socket) -> None:
    directory, state_api = Path(order["directory"]), order.get("state_api", False)
    started = private_node.start_node(directory, order["head"], order["ray"], state_api=state_api)
    _answer(link, started)
    if awaited := order.get("awaited"):
        private_node.await_nodes(started.cluster_address, awaited["labels"], awaited["count"])
        _answer(link, True)


def _answer(link: socket.socket, answer: object) -> None:
    link.sendall(json.dumps(answer).encode() + b"\n")


if __name__ == "__main__":
    main()
