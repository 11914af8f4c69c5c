"""The supervisor's loop: one thread that waits on the agent and on its children.

It outlives the agent and Ray. It ends when it is told to, or when its directory is deleted.
"""

import math
import os
import signal
import socket
import time
from collections import deque

from prorata_agent.supervisor import messages
from prorata_agent.supervisor.batcher import Batcher
from prorata_agent.supervisor.capture import Captures
from prorata_agent.supervisor.followers import Followers
from prorata_agent.supervisor.isolation import Isolation
from prorata_agent.supervisor.journal import Journal
from prorata_agent.supervisor.leases import Leases
from prorata_agent.supervisor.poller import Poller
from prorata_agent.supervisor.trees import Trees
from prorata_core.disk import is_empty_directory

_DRAIN_SECONDS = 0.05
# A wait does not count the time for which the machine is suspended, and a lease does.
_LEASE_POLL_SECONDS = 0.25
_ABANDONED_SECONDS = 2.0
_READ_BYTES = 1 << 16
_BACKLOG_BYTES = 1 << 20
_CORES = len(os.sched_getaffinity(0))


class Server:
    def __init__(self, listener: socket.socket, isolation: Isolation, journal: Journal) -> None:
        self._journal = journal
        self._listener = listener
        self._isolation = isolation
        self._poller = Poller()
        self._captures = Captures(self._poller, self._tell)
        self._trees = Trees(
            isolation, self._poller, self._captures, journal, self._tell, self._follower_of
        )
        self._agent: socket.socket | None = None
        self._codec = messages.Codec()
        self._orders: deque[messages.Message] = deque()
        self._unsent = bytearray()
        self._batcher = Batcher()
        self._leases = Leases()
        self._followers = Followers[messages.Spawn]()
        self._kept = b""
        self._running = True
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._stop())
        self._poller.watch(self._signals, self._on_signals)
        self._poller.watch(listener.fileno(), self._accept)

    def run(self) -> None:
        try:
            self._trees.kill_all()  # an earlier supervisor's, whose exit codes nobody could learn
            patrol_at = 0.0
            while self._running:
                self._wait()
                self._expire_leases()
                self._obey_up_to_a_spawn()
                if self._trees.any_live and time.monotonic() >= patrol_at:
                    patrol_at = time.monotonic() + self._isolation.patrol_seconds
                    self._trees.patrol()
                self._trees.evict_if_short_of_memory()
                if time.monotonic() >= self._captures.due_at:
                    self._captures.attend()
                self._flush()
        finally:
            self._listener.close()
            self._followers.clear()
            self._trees.kill_all()
            self._isolation.close()

    def _wait(self) -> None:
        seconds = min(self._batcher.send_at, self._captures.due_at) - time.monotonic()
        if self._trees.any_live:
            seconds = min(seconds, self._isolation.patrol_seconds)
            seconds = min(seconds, self._trees.eviction.look_at - time.monotonic())
        if self._leases.due_at < math.inf:
            seconds = min(seconds, _LEASE_POLL_SECONDS)
        if self._trees.any_draining:
            seconds = min(seconds, _DRAIN_SECONDS)
        if not self._agent:
            seconds = min(seconds, _ABANDONED_SECONDS)
        self._poller.wait(0 if self._orders else seconds)
        if not self._agent and _directory_is_deleted():
            self._stop()
        if self._trees.any_draining:
            self._trees.reap()

    def _expire_leases(self) -> None:
        for name in self._leases.expire(_since_boot()):
            self._signal(name, force=True)

    def _spawn(self, spawn: messages.Spawn) -> None:
        if self._leases.has_expired(spawn.id):
            self._trees.refuse(spawn.id)
        elif spawn.follows:
            self._followers.hold(spawn.id, spawn, spawn.follows, spawn.start_by)
        else:
            self._trees.spawn(spawn)

    def _signal(self, name: str, *, force: bool) -> None:
        self._recall(name)
        self._trees.signal(name, force=force)

    def _recall(self, name: str) -> None:
        if self._followers.take(name):
            self._trees.refuse(name)

    def _follower_of(self, leader: messages.Spawn) -> messages.Spawn | None:
        """The leader has just succeeded. In any doubt the turn is left for the agent to give."""
        name = self._followers.next_after(leader.id, time.monotonic())
        if not name or _since_boot() >= self._leases.due_at:
            return None
        if not leader.checkpoint or is_empty_directory(leader.checkpoint):
            return self._followers.take(name)
        return None

    def _stop(self) -> None:
        self._running, self._journal.is_stopping = False, True

    def _on_signals(self) -> None:
        os.read(self._signals, _READ_BYTES)
        self._trees.reap()

    def _accept(self) -> None:
        """One agent at a time: a new one is greeted only when all the last one sent is done."""
        self._agent = self._listener.accept()[0]
        self._agent.setblocking(False)
        self._codec = messages.Codec()
        self._poller.unwatch(self._listener.fileno())
        self._poller.watch(self._agent.fileno(), self._receive)
        outcomes = self._journal.outcomes.values()
        self._tell(
            messages.Greeting(
                messages.VERSION,
                self._journal.supervisor_id,
                os.getpid(),
                self._isolation.name,
                self._trees.pids(),
                len(outcomes),
                self._kept,
                list(self._journal.lost),
            )
        )
        for _, ended in outcomes:
            self._tell(ended)
        self._captures.retell()

    def _receive(self) -> None:
        assert self._agent
        try:
            data = self._agent.recv(_READ_BYTES)
        except BlockingIOError:
            return
        except ConnectionError:
            data = b""
        for message in self._codec.decode(data):
            self._orders.append(message)
            if _starts_a_process(message):
                self._batcher.spawn_ordered()
        if not data:
            while self._orders:
                self._obey_up_to_a_spawn()
            self._followers.clear()
            self._poller.unwatch(self._agent.fileno())
            self._agent.close()
            self._agent = None
            self._unsent.clear()
            self._poller.watch(self._listener.fileno(), self._accept)

    def _obey_up_to_a_spawn(self) -> None:
        """A spawn may take a fork, and what ends meanwhile should not wait for a whole batch."""
        while self._orders:
            self._obey(message := self._orders.popleft())
            if _starts_a_process(message):
                self._batcher.spawn_done()
                return

    def _obey(self, message: messages.Message) -> None:
        match message:
            case messages.Spawn():
                self._spawn(message)
            case messages.Release() if spawn := self._followers.take(message.id):
                self._trees.spawn(spawn)
            case messages.Recall():
                self._recall(message.id)
            case messages.Forget():
                self._followers.take(message.id)
                self._leases.forget(message.id)
                self._trees.forget(message.id)
            case messages.Signal():
                self._signal(message.id, force=message.force)
            case messages.Resize():
                self._trees.resize(message)
            case messages.Measure():
                self._tell(self._trees.measure(message.id))
            case _:
                self._take_note(message)

    def _take_note(self, message: messages.Message) -> None:
        """Of an order that is about no process which it has now."""
        match message:
            case messages.Lease():
                self._leases.grant(*message, now=_since_boot())
                self._expire_leases()
            case messages.Renew():
                self._leases.renew(*message, now=_since_boot())
            case messages.Keep():
                self._kept = message.data
            case messages.Configure():
                self._trees.environment = message.environment
                self._isolation.cpu_cap = message.cpu_cap
                self._captures.limit_bytes = message.stream_limit_bytes
            case messages.Exit():
                self._stop()

    def _tell(self, message: messages.Message) -> None:
        """News of output is not piled up for an agent that does not read, so all is bounded."""
        if isinstance(message, messages.Ended) and self._leases.has_expired(message.id):
            message = message._replace(lease_expired=message.signalled)
        backed_up = isinstance(message, messages.Wrote) and len(self._unsent) > _BACKLOG_BYTES
        if self._agent and not backed_up:
            self._unsent += self._codec.encode(message)
            if self._can_wait(message):
                self._batcher.noted(time.monotonic(), can_wait=True)
            elif isinstance(message, messages.Ended):
                self._batcher.ended(time.monotonic())
            else:
                self._batcher.noted(time.monotonic())

    def _can_wait(self, news: messages.Message) -> bool:
        """Only news of chains does, and an end that frees a slot only while no core is idle."""
        if isinstance(news, messages.Ended):
            return news.handed_on or (bool(self._followers) and len(self._trees) > _CORES)
        return isinstance(news, messages.Started) and bool(self._followers)

    def _flush(self) -> None:
        now = time.monotonic()
        if now < self._batcher.send_at < math.inf:
            return
        self._batcher.sent(now)
        if not self._agent or not self._unsent:
            return
        try:
            del self._unsent[: self._agent.send(self._unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self._unsent.clear()
        self._poller.wake_when_writable(self._agent.fileno(), bool(self._unsent))


def _starts_a_process(order: messages.Message) -> bool:
    if isinstance(order, messages.Spawn):
        return not order.follows
    return isinstance(order, messages.Release)


def _directory_is_deleted() -> bool:
    """Then no agent could ever reach this supervisor again."""
    return os.readlink("/proc/self/cwd").endswith(" (deleted)")


def _since_boot() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)
