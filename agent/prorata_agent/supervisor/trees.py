"""Starting process trees, and seeing each to its very end."""

import errno
import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from prorata_agent.supervisor import attaching, procfs
from prorata_agent.supervisor.capture import Captures
from prorata_agent.supervisor.confinement import Confinement
from prorata_agent.supervisor.eviction import Candidate, Eviction, Usage
from prorata_agent.supervisor.isolation import LEAST_MEMORY_BYTES, Cell, Isolation, send_signal
from prorata_agent.supervisor.journal import Journal
from prorata_agent.supervisor.messages import Ended, Measured, Message, Resize, Spawn, Started
from prorata_agent.supervisor.meter import Meter, Sampler
from prorata_agent.supervisor.poller import Poller
from prorata_agent.supervisor.shepherd import Command, Shepherd
from prorata_core.errors import quoted
from prorata_core.units import format_size

_SPARE_SHEPHERDS = 64
_SWEEP_SECONDS = 10.0
_FLUSH_SECONDS = 2.0
# A process that has left its cell cannot be found, and is waited for only this long.
_STRAY_SECONDS = 1.0
_USUAL_FAILURES = {
    errno.ENOENT: (127, "command not found; check its name, and that it is on the agent's PATH"),
    errno.EACCES: (126, "permission denied; check that it is an executable file"),
    errno.ENOEXEC: (126, "not a program; start a script with a #! line"),
}
_NODE_FAULTS = {errno.EAGAIN, errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE}


@dataclass(slots=True)
class _Tree:
    spawn: Spawn
    shepherd: Shepherd
    meter: Meter
    pid: int = 0
    """It is 0 until the shepherd has told of the start."""
    signalled: bool = False
    in_grace: bool = False
    forgotten: bool = False
    killed: bool = False
    evicted: Usage | None = None
    draining_since: float = math.inf
    empty_since: float = math.inf
    attached: set[str] = field(default_factory=set)
    """The commands whose cells are nested in its own. They end with it."""

    @property
    def is_draining(self) -> bool:
        """Whether its first process has ended, or is to. The others may still be there."""
        return self.shepherd.status.exit_code is not None or self.shepherd.dead

    def members(self) -> set[int]:
        """The shepherd stands in the cell while it spawns, and is no member."""
        first = [self.pid] if self.pid and not self.is_draining else []
        return {*self.shepherd.cell.members(), *first} - {self.shepherd.pid}

    def signal(self, number: int) -> None:
        """Parents come first: a shell that saw its child die would go on to its next command."""
        pids = self.members()
        family = procfs.descendants(self.shepherd.pid) if len(pids) > 1 else []
        send_signal((pid for pid in dict.fromkeys([*family, *pids]) if pid in pids), number)

    def kill(self) -> None:
        self.in_grace, self.killed = False, True
        self.signal(signal.SIGKILL)


class Trees:
    def __init__(
        self,
        isolation: Isolation,
        poller: Poller,
        captures: Captures,
        journal: Journal,
        tell: Callable[[Message], None],
        follower_of: Callable[[Spawn], Spawn | None],
    ) -> None:
        """`follower_of` is asked what to start in the place of each process that succeeds."""
        self.environment: dict[str, str] = {}
        self._isolation = isolation
        self._poller = poller
        self._captures = captures
        self._journal = journal
        self._tell = tell
        self._follower_of = follower_of
        self._live: dict[str, _Tree] = {}
        self._draining: dict[str, _Tree] = {}
        self.eviction = Eviction()
        self._sampler = Sampler()
        self._spare: list[Shepherd] = []

    def __len__(self) -> int:
        return len(self._live)

    @property
    def any_live(self) -> bool:
        return bool(self._live)

    @property
    def any_draining(self) -> bool:
        return bool(self._draining)

    def pids(self) -> dict[str, int]:
        live = {name: tree.pid for name, tree in self._live.items() if not tree.forgotten}
        return live | {name: pid for name, (pid, _) in self._journal.outcomes.items()}

    def spawn(self, spawn: Spawn) -> None:
        if spawn.id in self._live or spawn.id in self._journal.outcomes:
            return
        self._journal.note_start(spawn.id)
        try:
            tree = self._live[spawn.id] = self._start(self._placed(spawn))
        except Exception as error:  # No one command may take the others down with it.
            self._captures.close(spawn.id)
            self._record(0, _failure(spawn, error))
        else:
            self._poller.redirect(tree.shepherd.socket.fileno(), lambda: self._hear(tree))

    def refuse(self, name: str) -> None:
        """Report a process as killed before it could start."""
        self._record(0, Ended(name, None, signalled=True))

    def signal(self, name: str, *, force: bool) -> None:
        if name in self._live:
            self._hear(self._live[name])  # A process that has just ended keeps its own outcome.
        tree = self._live.get(name)
        if tree is None or (not force and (tree.signalled or tree.is_draining)):
            return
        tree.signalled |= not tree.is_draining
        if force:
            tree.kill()
        else:
            tree.in_grace = True
            if tree.pid:
                tree.signal(signal.SIGTERM)

    def resize(self, resize: Resize) -> None:
        """Its memory limit never falls, which would kill it for what it was allowed to take."""
        if tree := self._live.get(resize.id):
            had_bytes = tree.spawn.memory_bytes
            memory_bytes = had_bytes and max(had_bytes, resize.memory_bytes)
            tree.spawn = tree.spawn._replace(memory_bytes=memory_bytes)
            with suppress(OSError):
                _limit(tree.shepherd.cell, resize.millicpus, memory_bytes)

    def measure(self, name: str) -> Measured:
        tree = self._live.get(name)
        return Measured(name, (tree and tree.meter.so_far) or ())

    def forget(self, name: str) -> None:
        self._journal.forget(name)
        if name in self._live:
            self._live[name].forgotten = True
            self.signal(name, force=True)

    def reap(self) -> None:
        """The supervisor's children are the shepherds, and the orphans of any that was killed."""
        with suppress(ChildProcessError):
            while (child := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if os.WIFSTOPPED(child[1]):
                    send_signal([child[0]], signal.SIGCONT)
        for tree in list(self._draining.values()):
            self._drain(tree)

    def patrol(self) -> None:
        """The kernel kills one process of a group that is out of memory. This ends the rest."""
        self._isolation.patrol()
        self._sampler.sample(tree.meter for tree in self._live.values())
        for tree in self._live.values():
            if tree.shepherd.cell.fatal_peak_bytes():
                tree.kill()

    def evict_if_short_of_memory(self) -> None:
        if self._live and (victim := self.eviction.victim(self._candidates)):
            tree = self._live[victim[0]]
            tree.evicted = victim[1]
            tree.kill()

    def kill_all(self) -> None:
        """Whatever is in any cell, be it this supervisor's or an earlier one's."""
        give_up_at = time.monotonic() + _SWEEP_SECONDS
        while ((pids := self._isolation.leftovers()) or self._live) and (
            time.monotonic() < give_up_at
        ):
            send_signal(pids, signal.SIGKILL)
            time.sleep(0.005)
            for name in list(self._live):
                self.signal(name, force=True)
        while self._spare:
            self._dismiss(self._spare.pop())

    def _candidates(self) -> dict[str, Candidate]:
        running = {name: tree for name, tree in self._live.items() if not tree.is_draining}
        return {name: Candidate(t.members(), t.spawn.memory_bytes) for name, t in running.items()}

    def _placed(self, spawn: Spawn) -> Spawn:
        if not spawn.beside:
            return spawn
        if (task := self._live.get(spawn.beside)) and not task.pid:
            task.shepherd.await_word()
            self._hear(task)
        if spawn.beside not in self._live:
            raise ValueError("its task has ended")
        main, pid = self._live[spawn.beside].spawn, self._live[spawn.beside].pid
        return spawn._replace(
            directory=main.directory,
            variables=main.variables | spawn.variables,
            millicpus=0 if spawn.attach else main.millicpus,
            memory_bytes=0 if spawn.attach else main.memory_bytes,
            max_processes=0 if spawn.attach else main.max_processes,
            confinement=_joining(main, pid, spawn),
        )

    def _start(self, spawn: Spawn) -> _Tree:
        confinement = spawn.confinement and tuple(spawn.confinement)
        in_image = confinement and Confinement(*confinement).layer
        environment = spawn.variables if in_image else self.environment | spawn.variables
        command = Command(spawn.program, spawn.argv, environment, spawn.directory, confinement)
        shepherd, outputs = self._hire(spawn), []
        try:
            _limit(shepherd.cell, spawn.millicpus, spawn.memory_bytes)
            shepherd.cell.limit_processes(spawn.max_processes)
            outputs = self._captures.open(spawn) if spawn.output else []
            if spawn.attach:
                outputs = [attaching.call_agent(spawn.attach)]
                command = command._replace(window=tuple(spawn.window))
            tree = _Tree(spawn, shepherd, Meter(shepherd.pid))
            shepherd.start(command, outputs)
            return tree
        except BaseException:
            self._release(shepherd, reusable=not spawn.attach)
            raise
        finally:
            for output in outputs:
                os.close(output)

    def _hire(self, spawn: Spawn) -> Shepherd:
        while self._spare and not spawn.attach:
            shepherd = self._spare.pop()
            shepherd.listen()
            if not shepherd.dead:
                return shepherd
            self._dismiss(shepherd)
        if spawn.attach:
            self._live[spawn.beside].attached.add(spawn.id)
            cell = self._live[spawn.beside].shepherd.cell.nested()
        else:
            cell = self._isolation.open_cell()
        try:
            shepherd = Shepherd(cell)
        except OSError:
            cell.close()
            raise
        self._poller.watch(shepherd.socket.fileno(), shepherd.listen)
        return shepherd

    def _release(self, shepherd: Shepherd, *, reusable: bool) -> None:
        is_wanted = reusable and shepherd.status.idle and len(self._spare) < _SPARE_SHEPHERDS
        if is_wanted and shepherd.cell.reset():
            self._spare.append(shepherd)
            self._poller.redirect(shepherd.socket.fileno(), lambda: self._hear_spare(shepherd))
        else:
            self._dismiss(shepherd)

    def _dismiss(self, shepherd: Shepherd) -> None:
        self._poller.unwatch(shepherd.socket.fileno())
        shepherd.dismiss()

    def _hear_spare(self, shepherd: Shepherd) -> None:
        shepherd.listen()
        if shepherd.dead:
            self._spare.remove(shepherd)
            self._dismiss(shepherd)

    def _hear(self, tree: _Tree) -> None:
        shepherd = tree.shepherd
        shepherd.listen()
        if failure := shepherd.status.failure:
            error = ValueError(failure) if isinstance(failure, str) else OSError(*failure)
            self._captures.close(tree.spawn.id)
            self._close(tree, _failure(tree.spawn, error)._replace(signalled=tree.signalled))
            return
        if not tree.pid and (shepherd.status.pid or shepherd.dead):
            self._on_started(tree)
        if tree.is_draining:
            self._draining[tree.spawn.id] = tree
            tree.draining_since = min(tree.draining_since, time.monotonic())
            self._drain(tree)

    def _on_started(self, tree: _Tree) -> None:
        shepherd = tree.shepherd
        tree.pid = shepherd.status.pid or shepherd.pid  # The command was quick to kill it.
        if not shepherd.status.idle:
            self._captures.watch(tree.spawn.id)
        if tree.spawn.confinement and not tree.spawn.beside:
            shepherd.cell.enclose(tree.pid)
        if tree.killed:  # The signal may have come before there was a process to take it.
            tree.kill()
        elif tree.in_grace and tree.is_draining:
            tree.signalled = tree.in_grace = False  # It has ended untouched.
        elif tree.in_grace:
            tree.signal(signal.SIGTERM)
        self._tell(Started(tree.spawn.id, tree.pid))

    def _drain(self, tree: _Tree) -> None:
        """A shell dies of SIGTERM at once; its children still get the rest of their grace."""
        shepherd, status = tree.shepherd, tree.shepherd.status
        if not status.idle:
            if tree.members():
                tree.empty_since = math.inf
                if shepherd.dead or not (tree.in_grace or self._may_be_flushing(tree)):
                    tree.signal(signal.SIGKILL)
                return
            tree.empty_since = min(tree.empty_since, time.monotonic())
            if not shepherd.dead and time.monotonic() < tree.empty_since + _STRAY_SECONDS:
                return
        name, peak_bytes = tree.spawn.id, shepherd.cell.fatal_peak_bytes()
        ended = Ended(
            name,
            status.exit_code,
            tree.signalled,
            peak_bytes,
            output_sizes=self._captures.close(name),
            used=tree.meter.read(status.cpu_seconds, peak_bytes),
            on_host=not tree.spawn.confinement,
        )
        if status.exit_code is None:
            ended = ended._replace(exit_code=128 + signal.SIGKILL, error="its parent was killed")
        if tree.evicted and ended.exit_code:
            ended = _as_evicted(ended, tree.evicted)
        succeeded = ended.exit_code == 0 and not (tree.signalled or tree.forgotten or peak_bytes)
        if succeeded and (follower := self._follower_of(tree.spawn)):
            self._close(tree, ended._replace(handed_on=True))
            self.spawn(follower)
        else:
            self._close(tree, ended)

    def _close(self, tree: _Tree, ended: Ended) -> None:
        name = tree.spawn.id
        del self._live[name]
        self._draining.pop(name, None)
        if main := self._live.get(tree.spawn.beside):
            main.attached.discard(name)
        for other in filter(None, map(self._live.get, tree.attached)):
            other.kill()
        self._release(tree.shepherd, reusable=not (tree.spawn.attach or tree.attached))
        if not tree.forgotten:
            self._record(tree.pid, ended)

    def _may_be_flushing(self, tree: _Tree) -> bool:
        """After `exec > >(tee log)`, a script's last lines come from a process that outlives it."""
        in_time = time.monotonic() < tree.draining_since + _FLUSH_SECONDS
        return in_time and not tree.killed and self._captures.is_open(tree.spawn.id)

    def _record(self, pid: int, ended: Ended) -> None:
        self._journal.note_end(pid, ended)
        self._tell(ended)


def _joining(main: Spawn, init_pid: int, second: Spawn) -> Confinement | None:
    """A second process is confined as its task is, and may bring more mounts."""
    steps = Confinement(*second.confinement).steps if second.confinement else ()
    if main.confinement:
        return Confinement(*main.confinement)._replace(steps=steps, init_pid=init_pid)
    if steps:
        raise ValueError("its executor was started with no read-only volume; use another executor")
    return None


def _failure(spawn: Spawn, error: Exception) -> Ended:
    exit_code, cause, node_fault = None, str(error), isinstance(error, OSError)
    if isinstance(error, OSError) and error.filename == spawn.program:
        exit_code, cause = _USUAL_FAILURES.get(error.errno or 0, (None, str(error.strerror)))
        node_fault = error.errno in _NODE_FAULTS
    message = f"cannot run {quoted(os.fsdecode(spawn.program))}: {cause}"
    return Ended(spawn.id, exit_code, error=message, node_fault=node_fault)


def _as_evicted(ended: Ended, usage: Usage) -> Ended:
    """One that kept within what it asked for is not to blame."""
    error = f"its node ran short of memory, of which it used {format_size(usage.used_bytes)}"
    advice = "" if usage.limit_bytes else "; ask for mem, so that it is set aside"
    return ended._replace(error=error + advice, node_fault=bool(usage.limit_bytes))


def _limit(cell: Cell, millicpus: int, memory_bytes: int) -> None:
    cell.limit(millicpus, memory_bytes and max(memory_bytes, LEAST_MEMORY_BYTES))
