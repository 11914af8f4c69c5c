"""The ancestor of every process on one embedded node.

It adopts orphans, so that a supervisor or a task that detaches itself is still below it, and
ending the node is ending one tree. It reads one line of JSON saying what to start, answers with
one, and from then on only collects the dead.
"""

import ctypes
import json
import os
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
    # Daemons must not hold the pipe open, nor write to it.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    if not (line := sys.stdin.readline()):
        return
    order = json.loads(line)
    try:
        with answers:
            started = private.start_node(Path(order["directory"]), order["head"], order["ray"])
            json.dump(started, answers)
    except Exception:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    os.execv(sys.executable, [sys.executable, "-I", "-S", "-c", _REAPER])


if __name__ == "__main__":
    main()
