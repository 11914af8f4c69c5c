"""Which Python a Ray job's command runs in. The job's daemons and workers run in the same."""

import errno
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from prorata_core.errors import Invalid

_PYTHON = re.compile(r"python[0-9.]*t?")
_SHEBANG_BYTES = 256
_TELL_VERSION = (
    "import sys; sys.path[:] = filter(None, sys.path); import ray; print(ray.__version__)"
)


def driver_python(command: Sequence[str], path: str) -> str | None:
    """None if the command is a wrapper. Raises `Invalid` if that Python has the wrong Ray."""
    named = bool(_PYTHON.fullmatch(Path(command[0]).name))
    program = shutil.which(command[0], path=path)
    if named and not program:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
    python = program if named else program and _interpreter_of(program, path)
    if not python:
        return None
    # A link is not followed, since that would leave its virtual environment.
    python = os.path.abspath(python)
    if Path(python).parent == Path(sys.executable).parent and Path(python).samefile(sys.executable):
        return sys.executable
    found, needed = _ray_version(python), version("ray")
    if not found and not named:
        return None  # Such a script can only start the driver, as `conda run` does.
    if found != needed:
        has = f"has Ray {found}" if found else "cannot import Ray"
        raise Invalid(f"{python} {has}, and jobs here need Ray {needed}; install that into it")
    return python


def _interpreter_of(script: str, path: str) -> str | None:
    """The Python that its first line names, as that of a console script does."""
    try:
        with open(script, "rb") as file:
            line = os.fsdecode(file.readline(_SHEBANG_BYTES))
    except OSError:
        return None
    words = line[2:].split() if line.startswith("#!") else []
    pythons = (word for word in words if _PYTHON.fullmatch(Path(word).name))
    return next((shutil.which(word, path=path) for word in pythons), None)


def _ray_version(python: str) -> str:
    told = subprocess.run([python, "-c", _TELL_VERSION], capture_output=True, errors="replace")
    return "" if told.returncode else told.stdout.strip().rpartition("\n")[2]
