"""Deleting old sandboxes, out of the way of launches."""

import asyncio
import logging
import math
import subprocess
from contextlib import suppress
from itertools import islice

from prorata_agent.providers import confined
from prorata_agent.sandboxes.layout import FILES, HOME, LAYER, OUTPUT, PRIVATE, TEMPORARY, Sandboxes
from prorata_core.errors import Invalid, ProrataError

log = logging.getLogger("prorata.agent")

_GATHER_SECONDS = 0.25
_BATCH = 1_000


class Remover:
    def __init__(self, sandboxes: Sandboxes) -> None:
        self._waiting: dict[str, list[str]] = {}
        """What is still to go of each sandbox."""
        self._work_dir = sandboxes.work_dir
        self._batches_done = 0
        self._worker: asyncio.Task[None] | None = None

    def remove(self, sandbox: str, *, keep_output: bool = False) -> None:
        parts = (FILES, PRIVATE) if keep_output else (FILES, PRIVATE, OUTPUT)
        # Output is kept back only on a disk that is running short, which cannot wait.
        self._add(sandbox, [f"{part}/{sandbox}" for part in parts], at_once=keep_output)

    def remove_scratch(self, sandbox: str) -> None:
        """An isolated task's /tmp, home and changes to its image, which end with it."""
        self._add(sandbox, [f"{PRIVATE}/{sandbox}/{part}" for part in (TEMPORARY, HOME, LAYER)])

    async def catch_up(self) -> None:
        """Return once all that has been asked for so far is gone."""
        asked = self._batches_done + 1 + math.ceil(len(self._waiting) / _BATCH)
        while self._worker and not self._worker.done() and self._batches_done < asked:
            await asyncio.wait([self._worker], timeout=_GATHER_SECONDS)

    def stop(self) -> None:
        """The next agent removes what is left."""
        if self._worker:
            self._worker.cancel()

    def _add(self, sandbox: str, paths: list[str], *, at_once: bool = False) -> None:
        self._waiting.setdefault(sandbox, []).extend(paths)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work(0 if at_once else _GATHER_SECONDS))

    async def _work(self, delay_seconds: float) -> None:
        await asyncio.sleep(delay_seconds)
        while self._waiting:
            names = list(islice(self._waiting, _BATCH))
            paths = [path for name in names for path in self._waiting.pop(name)]
            try:
                await asyncio.to_thread(self._delete, paths)
            except (OSError, ProrataError) as error:
                log.warning("cannot remove old sandboxes from %s: %s", self._work_dir, error)
            self._batches_done += 1

    def _delete(self, paths: list[str]) -> None:
        # rm follows no link, and unlike a thread of ours does not compete for the interpreter.
        command = ["rm", "-rf", "--", *paths]
        if subprocess.run(command, cwd=self._work_dir, stderr=subprocess.DEVNULL).returncode:
            for path in paths:  # Some directory in one of them is read-only.
                with suppress(Invalid, NotADirectoryError):  # A task replaced its /tmp.
                    confined.delete_directory(self._work_dir, path)
