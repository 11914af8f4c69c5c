"""`xargs -P`, which keeps no record of anything, and so shows what the machine can do."""

import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks.launchers import PROGRAM, Run


def missing() -> str:
    return "" if shutil.which("xargs") else "xargs (Debian: findutils)"


@contextmanager
def started(at_once: int) -> Iterator[Run]:
    def run(count: int) -> None:
        command = ["xargs", "-n", "1", "-P", str(at_once), PROGRAM]
        subprocess.run(command, input=b"x\n" * count, check=True)

    yield run
