"""The ancestor of every process on one embedded node.

It adopts orphans, so that a supervisor or a task that detaches itself is still below it, and
ending the node is ending one tree. Its stdin is a socket, on which it is told what to start and
answers what it started. From then on it only collects the dead.
"""

import ctypes
import json
import os
import socket
import sys
from pathlib import Path

from prorata_core.ray_glue import private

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
    order = json.loads(line)
    try:
        started = private.start_node(Path(order["directory"]), order["head"], order["ray"])
        link.sendall(json.dumps(started).encode())
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _REAPER])


if __name__ == "__main__":
    main()
