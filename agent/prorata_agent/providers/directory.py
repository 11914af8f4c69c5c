"""The built-in `directory`: a storage pool under a local or shared path."""

import asyncio
import os

from prorata_agent.providers.file_threads import FileThreads
from prorata_agent.providers.roster import Roster, describe, log
from prorata_agent.providers.storage import Storage
from prorata_core.errors import StorageError
from prorata_core.resources import Kind, Resources
from prorata_core.settings.providers import ProviderSettings

_CHECK_INTERVAL_SECONDS = 2.0
_CHECK_TIMEOUT_SECONDS = 10.0


class Directory:
    """Is on the roster for as long as its directory answers."""

    def __init__(self, settings: ProviderSettings, agent_name: str, roster: Roster) -> None:
        assert settings.path is not None
        root = settings.path / settings.name
        # Agents on one machine are given the same path, and must not share what is local.
        self._storage = Storage(root if settings.scope == "external" else root / agent_name)
        self._settings = settings
        self._roster = roster
        self._thread = FileThreads(1)
        self._made = False
        self._problem = ""

    async def check(self) -> None:
        try:
            # Not `wait_for`, which in Python 3.11 can swallow a cancellation.
            async with asyncio.timeout(_CHECK_TIMEOUT_SECONDS):
                await self._thread.run(self._touch)
        except (StorageError, TimeoutError) as error:
            problem = str(error) or f"{self._storage.root} does not answer"
            if problem != self._problem:
                log.warning("provider %s is not offered: %s", self._settings.name, problem)
            self._problem = problem
            self._roster.remove(self._settings.name)
        else:
            self._problem = ""
            capacity = Resources({Kind("disk"): self._settings.capacity})
            self._roster.report(self._storage, describe(self._settings), capacity)

    async def watch(self) -> None:
        while True:
            await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
            await self.check()

    def _touch(self) -> None:
        # Made only once: after an unmount, a fresh root would pass for the one with the data.
        if not self._made:
            self._storage.root.mkdir(parents=True, exist_ok=True)
            self._made = True
        os.statvfs(self._storage.root)
