"""The master as a Ray actor. Ray restarts it by calling `__init__` again, so that starts it."""

import asyncio
import logging
import time
from pathlib import Path

from prorata_core import oom
from prorata_core.access import Keyring
from prorata_core.errors import Conflict, ProrataError
from prorata_core.garbage import collect_in_short_pauses
from prorata_core.logs import log_to
from prorata_core.settings import Settings
from prorata_core.wire import common_pb2 as pb
from prorata_master.server.server import MasterServer

log = logging.getLogger("prorata.master")

_RETRY_SECONDS = 0.25
_PATIENCE_SECONDS = 3.0


class MasterActor:
    def __init__(
        self, settings: Settings, keyring: Keyring, state_dir: Path, log_file: Path, host: str
    ) -> None:
        log_to(log_file)
        collect_in_short_pauses()
        oom.protect()
        self._server = MasterServer(settings, keyring, state_dir, host)
        self._failure: ProrataError | None = None
        self._settled = asyncio.Event()
        self._starting = asyncio.ensure_future(self._start())

    async def ready(self) -> pb.MasterInfo:
        """Raises the reason why it cannot start."""
        await self._settled.wait()
        if self._failure:
            raise self._failure
        return self._server.engine.info

    async def stop(self) -> None:
        self._starting.cancel()
        await self._server.stop()

    async def _start(self) -> None:
        """It keeps trying, because after a crash nobody is there to start it again."""
        patient_until = time.monotonic() + _PATIENCE_SECONDS
        while True:
            try:
                await self._server.start()
            except ProrataError as error:
                if str(error) != str(self._failure):
                    log.error("cannot start: %s", error)
                self._failure = error
                # Its predecessor may take a moment to let go of the lock and the ports.
                if not isinstance(error, Conflict) or time.monotonic() > patient_until:
                    self._settled.set()
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                self._failure = None
                self._settled.set()
                return
