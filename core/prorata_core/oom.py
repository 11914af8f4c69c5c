"""The order in which the kernel kills when memory runs out: plain Ray work, tasks, and then us.

Ray gives each of its workers the highest score, and every child inherits its parent's.
"""

import os
from contextlib import suppress
from pathlib import Path

_PROTECTED = -900
_TASK_PENALTY = 500
_HIGHEST = 1000


def protect() -> None:
    """Without CAP_SYS_RESOURCE a score cannot go below the one that the raylet started with."""
    scores = [_PROTECTED, 0]
    with suppress(OSError):
        scores.append(int(_file(os.environ.get("RAY_RAYLET_PID", "self")).read_text()))
    for score in scores:
        with suppress(OSError):
            _file("self").write_text(str(score))
            return


def expose() -> None:
    """Put this process, and all that it starts, ahead of those that are protected."""
    with suppress(OSError):
        score = max(0, int(_file("self").read_text())) + _TASK_PENALTY
        _file("self").write_text(str(min(score, _HIGHEST)))


def _file(process: str) -> Path:
    return Path("/proc", process, "oom_score_adj")
