"""What can happen to an agent. A process goes by the launch id of its task or executor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from prorata_core.disk import DiskSpace
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import executor_pb2


@dataclass(frozen=True, slots=True)
class Connected:
    """A new stream to the master is open."""


@dataclass(frozen=True, slots=True)
class Disconnected:
    pass


@dataclass(frozen=True, slots=True)
class OrderReceived:
    order: link.Order


@dataclass(frozen=True, slots=True)
class ProvidersChanged:
    providers: Sequence[link.Provider]


@dataclass(frozen=True, slots=True)
class StopRequested:
    """The agent is leaving, and its tasks with it."""


@dataclass(frozen=True, slots=True)
class ProcessStarted:
    launch_id: str
    pid: int


@dataclass(frozen=True, slots=True)
class ProcessEnded:
    """It and all that it started are gone."""

    launch_id: str
    exit_code: int | None
    """If it never started: as in a shell where the program was to blame, otherwise None."""
    signalled: bool = False
    """Whether a `Signal` arrived before it ended by itself."""
    fatal_peak_bytes: int = 0
    """If it ran out of memory, the most that it was seen to use."""
    error: str = ""
    """Why it could not start, or why its result could not be read."""
    result: bytes | None = None
    node_fault: bool = False
    """Whether `error` lies with the node, and not with the command."""
    output_sizes: Sequence[int] = ()
    lease_expired: bool = False
    """Whether the supervisor killed it for that."""
    used: Sequence[float] = ()
    """When it ended, on the steady clock, its seconds of running and of CPU, and its peak bytes."""
    handed_on: bool = False
    """Whether the supervisor has given its follower the turn. It has then succeeded."""


@dataclass(frozen=True, slots=True)
class ProcessWrote:
    launch_id: str
    output_sizes: Sequence[int]
    """Of stdout and stderr, from the beginning."""


class DiskUse(NamedTuple):
    sandbox_bytes: int
    volume_bytes: Mapping[str, int]
    """By their paths in the sandbox, of the volumes that have been written to."""
    output_bytes: int = 0


class Remains(NamedTuple):
    """What an ended launch still takes of the disk."""

    files_bytes: int
    output_bytes: int


@dataclass(frozen=True, slots=True)
class DiskMeasured:
    space: DiskSpace
    running: Mapping[str, DiskUse]
    """By launch id."""
    ended: Mapping[str, Remains]
    """By sandbox. They are measured only when the disk is low."""


@dataclass(frozen=True, slots=True)
class WallClockSet:
    ahead_seconds: float
    """Of the monotonic clock."""


@dataclass(frozen=True, slots=True)
class SupervisorMet:
    """Comes first after a start, and again after a supervisor's death.

    A `ProcessEnded` follows for each of its processes that has ended already.
    """

    supervisor_id: str
    pids: Mapping[str, int] = field(default_factory=dict)
    """Of every process that it has not been told to `Forget`; 0 if one could not start."""
    kept: bytes = b""
    """What it was last told to `Keep`."""
    lost: Sequence[str] = ()
    """A supervisor may go on under the id of one that has died. The ends of these are not known."""


@dataclass(frozen=True, slots=True)
class Probed:
    launch_id: str
    problem: str = ""
    """Empty if the task is healthy."""


@dataclass(frozen=True, slots=True)
class Published:
    launch_id: str
    error: str = ""


@dataclass(frozen=True, slots=True)
class ExecutorCalled:
    """The one event that may be refused, by a `ProrataError` from `handle`."""

    launch_id: str
    call: executor_pb2.Call


@dataclass(frozen=True, slots=True)
class ExecutorLeft:
    """Its event stream broke."""

    launch_id: str


Event: TypeAlias = (
    Connected
    | Disconnected
    | OrderReceived
    | ProvidersChanged
    | StopRequested
    | ProcessStarted
    | ProcessEnded
    | ProcessWrote
    | DiskMeasured
    | WallClockSet
    | SupervisorMet
    | Probed
    | Published
    | ExecutorCalled
    | ExecutorLeft
)
