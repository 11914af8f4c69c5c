"""The environment that every task starts from.

It is built from a list of what is harmless, so no credential gets in by having a new name.
"""

import os
import re
import sys
from collections.abc import Mapping

from prorata_core.ray_glue import loopback

TASKS_PYTHONPATH = "PRORATA_TASKS_PYTHONPATH"
"""Set where PYTHONPATH is the agent's alone: its packages would shadow those of a user's Python."""

_OF_THE_HOST = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LANGUAGE|LC_\w+|TMPDIR|LD_LIBRARY_PATH"
    r"|PYTHON(PATH|HOME|USERBASE)|VIRTUAL_ENV|CONDA_PREFIX|(JAVA|CUDA)_HOME"
    r"|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE"
)
_INHERITED = re.compile(
    _OF_THE_HOST.pattern + r"|TZ|CUDA_DEVICE_ORDER|(?i:(http|https|no)_proxy)|OPENBLAS_CORETYPE"
)


def base_environment(own: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """From the agent's `own`. Where its Ray is kept on loopback, so is one that a task starts."""
    inherited = {
        name: value
        for name, value in own.items()
        if _INHERITED.fullmatch(name) or loopback.VARIABLES.get(name) == value
    }
    inherited["PYTHONPATH"] = own.get(TASKS_PYTHONPATH, own.get("PYTHONPATH", ""))
    if not inherited["PYTHONPATH"]:
        del inherited["PYTHONPATH"]
    # What is installed beside prorata, such as torchrun, is found even if nobody activated it.
    path, beside = inherited.get("PATH", os.defpath), os.path.dirname(sys.executable)
    if beside not in path.split(os.pathsep):
        inherited["PATH"] = f"{path}{os.pathsep}{beside}"
    return {**inherited, **added, "PRORATA_PYTHON": sys.executable}


def without_host_paths(environment: Mapping[str, str]) -> dict[str, str]:
    """For an image, which has programs, libraries and locales of its own."""
    return {name: v for name, v in environment.items() if not _OF_THE_HOST.fullmatch(name)}
