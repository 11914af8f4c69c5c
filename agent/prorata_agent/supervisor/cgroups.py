"""Isolation by control groups, v2 or v1.

A shepherd steps into a task's group, spawns, and steps out, so the task is inside from its first
instruction. Groups are slow to make and remove, so empty ones are used again.
"""

import fcntl
import math
import os
import time
from contextlib import AbstractContextManager, suppress
from itertools import count
from typing import NamedTuple

from prorata_agent.supervisor.delegation import vacate
from prorata_agent.supervisor.isolation import Cell

_PREFIX = "prorata."
_PERIOD_MICROSECONDS = 100_000
_LEAST_CAP_MILLICPUS = 100
# CPU limits wait for a task to be this old. That spares short tasks the writes, and means that
# a shepherd is never throttled while it stands in a group.
_UNLIMITED_SECONDS = 0.5
# A group that is still charged with more, for files in /dev/shm perhaps, is not used again.
_RESIDUE_BYTES = 8 << 20


class Dialect(NamedTuple):
    """The names and scales in which the two versions differ."""

    name: str
    join: str
    memory_limit: str
    memory_usage: str
    memory_events: str
    no_swap: str
    weight: str
    weight_per_cpu: int
    weight_range: tuple[int, int]
    quota: str
    unlimited: str


V2 = Dialect(
    name="cgroup v2",
    join="cgroup.procs",
    memory_limit="memory.max",
    memory_usage="memory.current",
    memory_events="memory.events",
    no_swap="memory.swap.max",
    weight="cpu.weight",
    weight_per_cpu=100,
    weight_range=(1, 10_000),
    quota="cpu.max",
    unlimited="max",
)
V1 = Dialect(
    name="cgroup v1",
    join="tasks",  # moves one thread, which unlike a process takes no global lock
    memory_limit="memory.limit_in_bytes",
    memory_usage="memory.usage_in_bytes",
    memory_events="memory.oom_control",
    no_swap="memory.swappiness",
    weight="cpu.shares",
    weight_per_cpu=1024,
    weight_range=(2, 262_144),
    quota="cpu.cfs_quota_us",
    unlimited="-1",
)


class Group(NamedTuple):
    """One directory under v2, and one for each controller under v1."""

    memory: str
    cpu: str
    pids: str = ""
    """Under v1, if that controller can be used."""

    @property
    def directories(self) -> set[str]:
        return {self.memory, self.cpu, self.pids} - {""}

    def child(self, name: str) -> "Group":
        return Group(
            f"{self.memory}/{name}", f"{self.cpu}/{name}", self.pids and f"{self.pids}/{name}"
        )


def locate(mountinfo: str, membership: str, path: str | None) -> tuple[Dialect, Group]:
    """The group at `path`, or this process's own, from the texts of two files of /proc/self."""
    paths: dict[str, str] = {}
    for line in membership.splitlines():
        _, controllers, own = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), path or own)
    directories = {}
    for line in mountinfo.splitlines():
        fields = line.split()
        root, mount_point, filesystem, options = fields[3], fields[4], fields[-3], fields[-1]
        mounted = {"cgroup2": [""], "cgroup": options.split(",")}.get(filesystem, [])
        for controller in paths.keys() & mounted:
            inside = os.path.relpath(paths[controller], root)
            if not inside.startswith(".."):
                directories[controller] = os.path.normpath(f"{mount_point}/{inside}")
    if {"memory", "cpu"} <= directories.keys():
        return V1, Group(directories["memory"], directories["cpu"], directories.get("pids", ""))
    if "" in directories:
        return V2, Group(directories[""], directories[""])
    raise FileNotFoundError("the cpu and memory controllers are not mounted")


def _locate(path: str | None) -> tuple[Dialect, Group]:
    with open("/proc/self/mountinfo") as mounts, open("/proc/self/cgroup") as membership:
        return locate(mounts.read(), membership.read(), path)


class Cgroups:
    patrol_seconds = 0.5

    def __init__(self, family: int, parent: str | None) -> None:
        """Raises OSError, and leaves nothing behind, if the host does not allow it."""
        self.dialect, above = _locate(parent)
        if self.dialect is V2 and not parent:
            vacated = vacate(above.memory)
            above = Group(vacated, vacated)
        self.home = _locate(None)[1]
        if not all(os.access(group.pids, os.W_OK) for group in (above, self.home)):
            above, self.home = above._replace(pids=""), self.home._replace(pids="")
        self.name = self.dialect.name
        self.cpu_cap = True
        self._root = above.child(f"{_PREFIX}{family:08x}")
        self._numbers = count()
        self._slots: set[_Slot] = set()
        self._to_remove: list[Group] = []
        try:
            self._make_root(above)
            trial = self.open_cell()
            with trial.entered():
                trial.limit(0, 1 << 40)
            trial.close()
        except OSError:
            self.close()
            raise

    def open_cell(self, within: Group | None = None) -> Cell:
        slot = _Slot(self, (within or self._root).child(f"{os.getpid()}-{next(self._numbers)}"))
        self._slots.add(slot)
        return slot

    def remove(self, slot: "_Slot") -> None:
        self._slots.remove(slot)
        if not _remove(slot.group):
            self._to_remove.append(slot.group)  # its last process is not quite gone

    def patrol(self) -> None:
        settled = time.monotonic() - _UNLIMITED_SECONDS
        for slot in self._slots:
            if slot.busy_since < settled:
                slot.enforce()
        self._to_remove = [group for group in self._to_remove if not _remove(group)]

    def leftovers(self) -> list[int]:
        return _members(self._root.memory)

    def close(self) -> None:
        for _ in range(100):
            if _remove(self._root):
                return
            time.sleep(0.01)

    def weight(self, millicpus: int) -> int:
        least, most = self.dialect.weight_range
        return max(least, min(most, millicpus * self.dialect.weight_per_cpu // 1000))

    def _make_root(self, above: Group) -> None:
        if self.dialect is V2:
            # Refused for a group that has processes of its own, unless it is the root.
            _write(f"{above.memory}/cgroup.subtree_control", "+cpu +memory")
        turn = _lock(above, fcntl.LOCK_EX)
        try:
            _remove_abandoned(above)
            _make(self._root)
            _lock(self._root, fcntl.LOCK_SH)  # for life
        finally:
            os.close(turn)
        if self.dialect is V2:
            _write(f"{self._root.memory}/cgroup.subtree_control", "+cpu +memory")
            with suppress(OSError):  # It may not have been delegated.
                for group in above, self._root:
                    _write(f"{group.memory}/cgroup.subtree_control", "+pids")
        # Or all tasks together would weigh no more than any one process beside them.
        _write(f"{self._root.cpu}/{self.dialect.weight}", self.weight(1000 * (os.cpu_count() or 1)))


class _Slot:
    def __init__(self, owner: Cgroups, group: Group) -> None:
        self.group = group
        self.busy_since = math.inf
        self._owner = owner
        self._dialect = dialect = owner.dialect
        self._millicpus = self._enforced_millicpus = 0
        self._memory_bytes = self._max_processes = 0
        self._out_of_memory = False
        self._door: _Door | None = None
        self._gauges: dict[str, int] = {}
        _make(group)
        with suppress(FileNotFoundError):  # a kernel that does not account for swap
            _write(f"{group.memory}/{dialect.no_swap}", 0)

    def entered(self) -> AbstractContextManager[None]:
        self._door = self._door or _Door(self.group, self._owner.home, self._dialect)
        return self._door

    def limit(self, millicpus: int, memory_bytes: int) -> None:
        self._millicpus, self.busy_since = millicpus, min(self.busy_since, time.monotonic())
        if memory_bytes != self._memory_bytes:
            limit = memory_bytes or self._dialect.unlimited
            _write(f"{self.group.memory}/{self._dialect.memory_limit}", limit)
            self._memory_bytes = memory_bytes

    def limit_processes(self, most: int) -> None:
        if most != self._max_processes:
            with suppress(FileNotFoundError):  # There is no such controller here.
                _write(f"{self.group.pids or self.group.memory}/pids.max", most or "max")
            self._max_processes = most

    def enforce(self) -> None:
        with suppress(OSError):
            self._enforce_cpu(self._millicpus)

    def enclose(self, init_pid: int) -> None:
        pass

    def nested(self) -> Cell:
        return self._owner.open_cell(self.group)

    def members(self) -> list[int]:
        return _members(self.group.memory)

    def fatal_peak_bytes(self) -> int:
        """The kernel stops a group at its limit, so that is its peak."""
        if self._memory_bytes and not self._out_of_memory:
            with suppress(OSError):
                events = self._read(self._dialect.memory_events)
                self._out_of_memory = b"oom_kill " in events and b"oom_kill 0" not in events
        return self._memory_bytes if self._out_of_memory else 0

    def reset(self) -> bool:
        self.busy_since = math.inf
        try:
            self._enforce_cpu(0)
            nested = os.stat(self.group.memory).st_nlink > 2
            residue_bytes = int(self._read(self._dialect.memory_usage))
            return not (nested or self._out_of_memory) and residue_bytes < _RESIDUE_BYTES
        except OSError:
            return False

    def close(self) -> None:
        if self._door:
            self._door.close()
        while self._gauges:
            os.close(self._gauges.popitem()[1])
        self._owner.remove(self)

    def _read(self, gauge: str) -> bytes:
        """The file stays open, since it is read after every task."""
        if gauge not in self._gauges:
            self._gauges[gauge] = os.open(f"{self.group.memory}/{gauge}", os.O_RDONLY)
        return os.pread(self._gauges[gauge], 4096, 0)

    def _enforce_cpu(self, millicpus: int) -> None:
        if millicpus == self._enforced_millicpus:
            return
        self._enforced_millicpus = millicpus
        dialect, directory = self._dialect, self.group.cpu
        _write(f"{directory}/{dialect.weight}", self._owner.weight(millicpus or 1000))
        quota = max(millicpus, _LEAST_CAP_MILLICPUS) * _PERIOD_MICROSECONDS // 1000
        capped = millicpus and self._owner.cpu_cap
        _write(f"{directory}/{dialect.quota}", quota if capped else dialect.unlimited)


class _Door:
    """The way into a group and home again. Its files stay open for task after task."""

    def __init__(self, group: Group, home: Group, dialect: Dialect) -> None:
        self._in = [f"{directory}/{dialect.join}" for directory in group.directories]
        self._out = [f"{directory}/{dialect.join}" for directory in home.directories]
        self._opened: dict[str, int] = {}

    def __enter__(self) -> None:
        try:
            self._join(self._in)
        except OSError:
            self._join(self._out)
            raise

    def __exit__(self, *_: object) -> None:
        self._join(self._out)

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.popitem()[1])

    def _join(self, paths: list[str]) -> None:
        for path in paths:
            if path not in self._opened:
                self._opened[path] = os.open(path, os.O_WRONLY)
            os.write(self._opened[path], b"0")


def _members(directory: str) -> list[int]:
    """Those of groups below it too, which a task may make."""
    try:
        with open(f"{directory}/cgroup.procs", "rb") as file:
            pids = [int(pid) for pid in file.read().split()]
        if os.stat(directory).st_nlink > 2:
            pids += [p for e in os.scandir(directory) if e.is_dir() for p in _members(e.path)]
    except OSError:
        return []
    return [pid for pid in pids if pid > 0]  # 0 stands for one in another pid namespace


def _lock(group: Group, how: int) -> int:
    """Held until the descriptor is closed."""
    descriptor = os.open(group.memory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def _remove_abandoned(above: Group) -> None:
    """As much as is empty of what supervisors left when they were killed."""
    for name in os.listdir(above.memory):
        if name.startswith(_PREFIX):
            with suppress(OSError):
                os.close(_lock(above.child(name), fcntl.LOCK_EX | fcntl.LOCK_NB))
                _remove(above.child(name))


def _make(group: Group) -> None:
    for directory in group.directories:
        with suppress(FileExistsError):
            os.mkdir(directory)


def _remove(group: Group) -> bool:
    for top in group.directories:
        for directory, _, _ in os.walk(top, topdown=False):
            with suppress(OSError):
                os.rmdir(directory)
    return not any(map(os.path.exists, group.directories))


def _write(path: str, value: int | str) -> None:
    descriptor = os.open(path, os.O_WRONLY)
    try:
        os.write(descriptor, str(value).encode())
    finally:
        os.close(descriptor)
