"""One of several masters: it stands by, leads while its term holds, and stands by again."""

import asyncio
import contextlib
import logging
import socket
import threading
from collections.abc import Callable
from pathlib import Path

from prorata_core.access import Keyring
from prorata_core.errors import ProrataError, StorageError, Unavailable
from prorata_core.settings import Settings
from prorata_core.store import Superseded
from prorata_core.store.postgres.election import Election
from prorata_core.store.term import Term, steady
from prorata_core.wire import common_pb2 as pb
from prorata_master.server.engine import Engine
from prorata_master.server.http import standby
from prorata_master.server.http.app import bind, serving
from prorata_master.server.partition import PartitionWatch
from prorata_master.server.server import MasterServer

log = logging.getLogger("prorata.master")

_TURNS_PER_LEASE = 20
_LONGEST_TURN_SECONDS = 0.5
_RETRY_SECONDS = 2.0
# Renewals have a thread of their own, so that a busy master keeps the lead. A hung one must not.
_LONGEST_HANG_SECONDS = 60.0
_OUTDATED = "it has missed a `prorata up` or `down`, and may not lead; run that command again"


class Candidate:
    def __init__(
        self,
        settings: Settings,
        keyring: Keyring,
        host: str,
        on_term: Callable[[int | None], None] = lambda _: None,
        revision: str = "",
    ) -> None:
        """`on_term` is told a term's number once this master serves, and None once it does not."""
        assert settings.store
        self.server: MasterServer | None = None
        """While it leads."""
        self._settings = settings
        self._keyring = keyring
        self._host = host
        self._on_term = on_term
        self._election = Election(settings.store, host, settings.leader_lease, revision)
        machine = socket.gethostname()
        self._partition = PartitionWatch(
            settings.agent_timeout, lambda agent: agent.info.hostname == machine
        )
        self._turn_seconds = min(settings.leader_lease / _TURNS_PER_LEASE, _LONGEST_TURN_SECONDS)
        self._turn_taken = asyncio.Event()
        self._stopping = threading.Event()
        self._awake_at = steady()
        self._is_fit = False
        self._failure: str | None = None
        self._store_problem: str | None = None

    @property
    def problem(self) -> str | None:
        """Why it could not lead if it had to."""
        return self._failure or self._store_problem

    @property
    def is_ready(self) -> bool:
        """Whether it serves, or stands by for another that has been elected."""
        return bool(self.server or self._leader()) and not self.problem

    async def run(self) -> None:
        """Until it is cancelled, when it hands the lead on."""
        loop = asyncio.get_running_loop()
        turns = threading.Thread(target=self._take_turns, args=(loop,), daemon=True)
        turns.start()
        try:
            while True:
                try:
                    await self._lead(await self._stand_by())
                except ProrataError as error:
                    if str(error) != self._failure:
                        log.error("cannot lead: %s", error)
                    self._failure, self._is_fit = str(error), False
                    await asyncio.sleep(_RETRY_SECONDS)
                    self._election.resign()  # It may have won again just as it failed.
        finally:
            self._election.resign()
            self._stopping.set()
            await asyncio.to_thread(turns.join, self._settings.leader_lease)
            self._election.close()

    async def _stand_by(self) -> Term:
        settings = self._settings
        bind(settings.bind, settings.grpc_port, "grpc_port").close()
        app = standby.application(self._leader, settings.http_port)
        with bind(settings.bind, settings.http_port) as listener:
            async with serving(app, listener, settings.tls):
                self._is_fit = True
                while (term := self._election.term) is None:
                    await self._next_turn()
                    if self._leader():
                        self._failure = None
        return term

    async def _lead(self, term: Term) -> None:
        server = MasterServer(self._settings, self._keyring, Path(), self._host, term)
        try:
            await server.start()
            self.server, self._failure = server, None
            log.info("leading, in term %d", term.number)
            self._on_term(term.number)
            self._partition.begin_term()
            while term.holds() and not isinstance(server.engine.failure, Superseded):
                self._describe_standbys(server.engine.info)
                self._give_way_if_cut_off(server.engine)
                await self._next_turn()
            server.engine.halt("this master no longer leads")
            log.warning("no longer leading: %s", server.engine.failure or "the lease has run out")
        finally:
            self.server = None
            self._on_term(None)
            await server.stop()
            self._election.resign()

    def _give_way_if_cut_off(self, engine: Engine) -> None:
        has_standby = any(each.ready for each in engine.info.standbys)
        if self._partition.should_give_way(engine.core.state, has_standby, steady()):
            self._is_fit = False
            engine.halt("this master no longer leads")
            raise Unavailable("no agent on another machine reaches this master")

    def _leader(self) -> str | None:
        leader = self._election.masters.leader
        return None if leader == self._host else leader

    def _describe_standbys(self, info: pb.MasterInfo) -> None:
        versions = self._election.masters.versions
        del info.standbys[:]
        for host in self._settings.masters:
            if host != self._host:
                info.standbys.add(hostname=host, ready=host in versions, version=versions.get(host))

    async def _next_turn(self) -> None:
        """It does not wait for long, since a turn may hang on a database that is silent."""
        self._turn_taken.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(2 * self._turn_seconds):
                await self._turn_taken.wait()
        self._awake_at = steady()

    def _take_turns(self, loop: asyncio.AbstractEventLoop) -> None:
        while not self._stopping.is_set():
            awake = steady() - self._awake_at < _LONGEST_HANG_SECONDS
            if not awake and (term := self._election.term):
                term.ended = True
            self._take_turn(standing=self._is_fit and awake)
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._turn_taken.set)
            self._stopping.wait(self._turn_seconds)
        self._election.resign()
        self._take_turn(standing=False)

    def _take_turn(self, *, standing: bool) -> None:
        problem = None
        try:
            self._election.take_turn(standing=standing)
            problem = _OUTDATED if self._election.is_outdated else None
        except StorageError as error:
            problem = str(error)
        if problem != self._store_problem:
            log.warning("%s", problem or "in touch with the store again")
        self._store_problem = problem
