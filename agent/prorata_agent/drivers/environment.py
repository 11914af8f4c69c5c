"""The environment that every task starts from.

It is built from a list of what is harmless, so no credential gets in by having a new name.
"""

import os
import re
import sys
from collections.abc import Mapping

from prorata_core.ray_glue import loopback

_INHERITED = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|LANG|LANGUAGE|LC_\w+|TZ|TMPDIR|LD_LIBRARY_PATH"
    r"|PYTHON(PATH|HOME|USERBASE)|VIRTUAL_ENV|CONDA_PREFIX|(JAVA|CUDA)_HOME|CUDA_DEVICE_ORDER"
    r"|SSL_CERT_(FILE|DIR)|REQUESTS_CA_BUNDLE|(?i:(http|https|no)_proxy)|OPENBLAS_CORETYPE"
)


def base_environment(own: Mapping[str, str], added: Mapping[str, str]) -> dict[str, str]:
    """From the agent's `own`. Where its Ray is kept on loopback, so is one that a task starts."""
    inherited = {
        name: value
        for name, value in own.items()
        if _INHERITED.fullmatch(name) or loopback.VARIABLES.get(name) == value
    }
    # What is installed beside prorata, such as torchrun, is found even if nobody activated it.
    path, beside = inherited.get("PATH", os.defpath), os.path.dirname(sys.executable)
    if beside not in path.split(os.pathsep):
        inherited["PATH"] = f"{path}{os.pathsep}{beside}"
    return {**inherited, **added, "PRORATA_PYTHON": sys.executable}
