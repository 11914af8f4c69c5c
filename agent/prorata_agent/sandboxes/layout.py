"""Where a launch's files lie. Its working directory holds nothing but the user's own."""

import os
import stat
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from prorata_core.errors import storage_errors
from prorata_core.stream_log import STREAMS

FILES, PRIVATE, OUTPUT = "sandboxes", "private", "output"
TEMPORARY, HOME, LAYER = "tmp", "home", "layer"
IMAGES = "images"


class Sandbox(NamedTuple):
    """Three directories. The last two are made by whoever first needs them."""

    files: str
    private: str
    """For what prorata runs on the user's behalf, such as a job's own Ray."""
    output: str

    @property
    def temporary(self) -> str:
        """An isolated task's /tmp."""
        return f"{self.private}/{TEMPORARY}"

    @property
    def home(self) -> str:
        """Of an isolated task whose user has none."""
        return f"{self.private}/{HOME}"

    @property
    def layer(self) -> str:
        """What a task has changed of its image."""
        return f"{self.private}/{LAYER}"


def make_directory(path: str) -> None:
    """`os.makedirs` first looks for each parent, which is nearly always there."""
    try:
        os.mkdir(path)
    except FileNotFoundError:
        os.makedirs(path)


class Sandboxes:
    def __init__(self, work_dir: Path) -> None:
        self.work_dir = work_dir
        self._parents = [f"{work_dir}/{part}/" for part in (FILES, PRIVATE, OUTPUT)]

    def __getitem__(self, name: str) -> Sandbox:
        files, private, output = self._parents
        return Sandbox(files + name, private + name, output + name)

    def names(self) -> set[str]:
        return {name for p in (FILES, PRIVATE, OUTPUT) for name in os.listdir(self.work_dir / p)}

    def prepare(self) -> None:
        with storage_errors("work in", self.work_dir):
            (self.work_dir / PRIVATE).mkdir(exist_ok=True)
            if not (self.work_dir / OUTPUT).exists():
                self._move_output_out()

    def _move_output_out(self) -> None:
        """Version 0.1.0 kept it in each sandbox. A task that still runs writes on to the file."""
        moved = self.work_dir / f"{OUTPUT}.new"
        moved.mkdir(exist_ok=True)
        for sandbox in (self.work_dir / FILES).iterdir():
            for stream in STREAMS:
                with suppress(FileNotFoundError, PermissionError, NotADirectoryError):
                    found = (sandbox / stream).lstat()
                    if stat.S_ISREG(found.st_mode):
                        (moved / sandbox.name).mkdir(exist_ok=True)
                        (sandbox / stream).rename(moved / sandbox.name / f"{stream}.0")
        moved.rename(self.work_dir / OUTPUT)
