"""What can happen to an agent. A process goes by the launch id of its task or executor."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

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
    out_of_memory: bool = False
    error: str = ""
    """Why it could not start, or why its result could not be read."""
    result: bytes | None = None


@dataclass(frozen=True, slots=True)
class SupervisorMet:
    """Comes first after a start, and again after a supervisor's death.

    A `ProcessEnded` follows for each of its processes that has ended already.
    """

    supervisor_id: str
    pids: Mapping[str, int] = field(default_factory=dict)
    """Of every process that it has not been told to `Forget`; 0 if one could not start."""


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
    | SupervisorMet
    | Probed
    | Published
    | ExecutorCalled
    | ExecutorLeft
)
