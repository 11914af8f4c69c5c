"""Deleting old sandboxes, out of the way of launches."""

import asyncio
import logging
import subprocess
from pathlib import Path

from prorata_agent.providers import confined
from prorata_core.errors import ProrataError

log = logging.getLogger("prorata.agent")

_GATHER_SECONDS = 0.25
_BATCH = 1_000


class Remover:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._waiting: list[str] = []
        self._worker: asyncio.Task[None] | None = None

    def remove(self, sandbox: str) -> None:
        self._waiting.append(sandbox)
        if self._worker is None or self._worker.done():
            self._worker = asyncio.create_task(self._work())

    def stop(self) -> None:
        """The next agent removes what is left."""
        if self._worker:
            self._worker.cancel()

    async def _work(self) -> None:
        await asyncio.sleep(_GATHER_SECONDS)
        while self._waiting:
            batch, self._waiting = self._waiting[:_BATCH], self._waiting[_BATCH:]
            try:
                await asyncio.to_thread(self._delete, batch)
            except (OSError, ProrataError) as error:
                log.warning("cannot remove old sandboxes from %s: %s", self._root, error)

    def _delete(self, sandboxes: list[str]) -> None:
        # rm follows no link, and unlike a thread of ours does not compete for the interpreter.
        command = ["rm", "-rf", "--", *sandboxes]
        if subprocess.run(command, cwd=self._root, stderr=subprocess.DEVNULL).returncode:
            for sandbox in sandboxes:  # some directory in one of them is read-only
                confined.delete_directory(self._root, sandbox)
