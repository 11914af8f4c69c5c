"""Starting process trees, and seeing each to its very end."""

import errno
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from prorata_agent.supervisor.isolation import LEAST_MEMORY_BYTES, Cell, Isolation, send_signal
from prorata_agent.supervisor.messages import Ended, Message, Resize, Spawn, Started
from prorata_core.errors import quoted

_APPEND = os.O_WRONLY | os.O_CREAT | os.O_APPEND
_TO_SANDBOX = [
    (os.POSIX_SPAWN_OPEN, 1, "stdout", _APPEND, 0o644),
    (os.POSIX_SPAWN_OPEN, 2, "stderr", _APPEND, 0o644),
]
_TO_NOWHERE = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)
_SWEEP_SECONDS = 10.0
_USUAL_FAILURES = {
    errno.ENOENT: (127, "command not found; check its name, and that it is on the agent's PATH"),
    errno.EACCES: (126, "permission denied; check that it is an executable file"),
    errno.ENOEXEC: (126, "not a program; start a script with a #! line"),
}


@dataclass(slots=True)
class _Tree:
    spawn: Spawn
    cell: Cell
    pid: int
    exit_code: int | None = None
    """Of its first process. The others may still be there."""
    signalled: bool = False
    in_grace: bool = False
    forgotten: bool = False


class Trees:
    def __init__(self, isolation: Isolation, tell: Callable[[Message], None]) -> None:
        self.environment: dict[str, str] = {}
        self._isolation = isolation
        self._tell = tell
        self._live: dict[str, _Tree] = {}
        self._by_pid: dict[int, _Tree] = {}
        self._draining: dict[str, _Tree] = {}
        self._outcomes: dict[str, tuple[int, Ended]] = {}

    @property
    def any_live(self) -> bool:
        return bool(self._live)

    @property
    def any_draining(self) -> bool:
        return bool(self._draining)

    def pids(self) -> dict[str, int]:
        live = {name: tree.pid for name, tree in self._live.items() if not tree.forgotten}
        return live | {name: pid for name, (pid, _) in self._outcomes.items()}

    def outcomes(self) -> list[Ended]:
        return [ended for _, ended in self._outcomes.values()]

    def spawn(self, spawn: Spawn) -> None:
        if spawn.id in self._live or spawn.id in self._outcomes:
            return
        try:
            tree = self._start(self._placed(spawn))
        except Exception as error:  # no one command may take the others down with it
            exit_code, cause = _explain(error, spawn.program)
            message = f"cannot run {quoted(os.fsdecode(spawn.program))}: {cause}"
            self._record(0, Ended(spawn.id, exit_code, error=message))
        else:
            self._live[spawn.id] = self._by_pid[tree.pid] = tree
            self._tell(Started(spawn.id, tree.pid))

    def signal(self, name: str, *, force: bool) -> None:
        self.reap()  # so that a process which has just ended keeps its own outcome
        tree = self._live.get(name)
        if tree is None or (not force and (tree.signalled or tree.exit_code is not None)):
            return
        tree.signalled |= tree.exit_code is None
        tree.in_grace = not force
        send_signal(_members(tree), signal.SIGKILL if force else signal.SIGTERM)

    def resize(self, resize: Resize) -> None:
        """Its memory limit never falls, which would kill it for what it was allowed to take."""
        if tree := self._live.get(resize.id):
            had_bytes = tree.spawn.memory_bytes
            memory_bytes = had_bytes and max(had_bytes, resize.memory_bytes)
            tree.spawn = tree.spawn._replace(memory_bytes=memory_bytes)
            with suppress(OSError):
                _limit(tree.cell, resize.millicpus, memory_bytes)

    def forget(self, name: str) -> None:
        if self._outcomes.pop(name, None) is None and name in self._live:
            self._live[name].forgotten = True
            self.signal(name, force=True)

    def reap(self) -> None:
        """Orphans are the supervisor's children too, since it is their subreaper."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            if tree := self._by_pid.pop(pid, None):
                code = os.waitstatus_to_exitcode(status)
                tree.exit_code = code if code >= 0 else 128 - code
                self._draining[tree.spawn.id] = tree
        for tree in list(self._draining.values()):
            self._drain(tree)

    def patrol(self) -> None:
        """The kernel kills one process of a group that is out of memory. This ends the rest."""
        self._isolation.patrol()
        for tree in self._live.values():
            if tree.cell.was_out_of_memory():
                tree.in_grace = False
                send_signal(_members(tree), signal.SIGKILL)

    def kill_all(self) -> None:
        """Whatever is in any cell, be it this supervisor's or an earlier one's."""
        give_up_at = time.monotonic() + _SWEEP_SECONDS
        while (pids := {*self._isolation.leftovers(), *self._by_pid}) and (
            time.monotonic() < give_up_at
        ):
            send_signal(pids, signal.SIGKILL)
            time.sleep(0.005)
            self.reap()

    def _placed(self, spawn: Spawn) -> Spawn:
        if not spawn.beside:
            return spawn
        if spawn.beside not in self._live:
            raise ValueError("its task has ended")
        main = self._live[spawn.beside].spawn
        return spawn._replace(
            directory=main.directory,
            variables=main.variables | spawn.variables,
            millicpus=main.millicpus,
            memory_bytes=main.memory_bytes,
        )

    def _start(self, spawn: Spawn) -> _Tree:
        environment = self.environment | spawn.variables
        cell = self._isolation.open_cell()
        try:
            _limit(cell, spawn.millicpus, spawn.memory_bytes)
            # posix_spawnp takes both from the caller, which has one thread and so may change them.
            os.chdir(spawn.directory)
            os.putenv("PATH", environment.get("PATH", os.defpath))
            with cell.entered():
                pid = os.posix_spawnp(
                    spawn.program,
                    spawn.argv,
                    environment,
                    file_actions=_TO_NOWHERE if spawn.beside else _TO_SANDBOX,
                    setsid=True,
                    setsigdef=_IGNORED_BY_PYTHON,
                )
        except BaseException:
            cell.close()
            raise
        return _Tree(spawn, cell, pid)

    def _drain(self, tree: _Tree) -> None:
        """A shell dies of SIGTERM at once; its children still get the rest of their grace."""
        if survivors := tree.cell.members():
            if not tree.in_grace:
                send_signal(survivors, signal.SIGKILL)
            return
        name = tree.spawn.id
        ended = Ended(name, tree.exit_code, tree.signalled, tree.cell.was_out_of_memory())
        tree.cell.close()
        del self._live[name], self._draining[name]
        if not tree.forgotten:
            self._record(tree.pid, ended)

    def _record(self, pid: int, ended: Ended) -> None:
        self._outcomes[ended.id] = pid, ended
        self._tell(ended)


def _explain(error: Exception, program: str) -> tuple[int | None, str]:
    if isinstance(error, OSError) and error.filename == program:
        return _USUAL_FAILURES.get(error.errno or 0, (None, str(error.strerror)))
    return None, str(error)


def _members(tree: _Tree) -> set[int]:
    return {*tree.cell.members(), *([tree.pid] if tree.exit_code is None else [])}


def _limit(cell: Cell, millicpus: int, memory_bytes: int) -> None:
    cell.limit(millicpus, memory_bytes and max(memory_bytes, LEAST_MEMORY_BYTES))
