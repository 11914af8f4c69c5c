"""What happens to the master, and what it asks its shell to do.

A link is one stream, and a request one call that awaits an answer. The shell numbers both from one
sequence, and never uses a number twice.
"""

from dataclasses import dataclass, field

from prorata_core.access import Principal
from prorata_core.errors import ProrataError
from prorata_core.records import Record, RecordKey
from prorata_core.wire import agent_link_pb2, master_pb2, scheduler_pb2


@dataclass(slots=True)
class FrameworkCalled:
    link: int
    principal: Principal
    call: scheduler_pb2.Call
    request: int | None = None
    """A request gets a `Reply`. Any other call hears only of a refusal, as a REFUSED event."""


@dataclass(slots=True)
class AgentReported:
    link: int
    principal: Principal
    report: agent_link_pb2.Report


@dataclass(frozen=True, slots=True)
class OperatorCalled:
    request: int
    """For SUBSCRIBE, this number is also the link on which the events come."""
    principal: Principal
    call: master_pb2.Call


@dataclass(frozen=True, slots=True)
class SignInAsked:
    """The holder of a token wants a sign-in to the dashboard, or a link that leads to one."""

    request: int
    principal: Principal
    digest: str
    is_link: bool


@dataclass(frozen=True, slots=True)
class SignInGivenUp:
    request: int
    digest: str
    successor: str = ""
    """The digest of the sign-in that it is traded for, unless its holder signs out."""


@dataclass(frozen=True, slots=True)
class LinkClosed:
    link: int


@dataclass(frozen=True, slots=True)
class StoreChanged:
    failure: str | None
    """Why it cannot be written, or None now that it can."""
    warning: str | None = None
    """What may soon keep it from being written."""


@dataclass(frozen=True, slots=True)
class ClockStepped:
    """The wall clock was set, so this much of its change is not time that has passed."""

    seconds: float


Event = (
    FrameworkCalled
    | AgentReported
    | OperatorCalled
    | SignInAsked
    | SignInGivenUp
    | LinkClosed
    | StoreChanged
    | ClockStepped
)


@dataclass(slots=True)
class Send:
    link: int
    message: scheduler_pb2.Event | agent_link_pb2.Order | master_pb2.Event
    can_wait: bool = False
    """Whether the message may wait a moment, to share a write with the link's next one."""


@dataclass(frozen=True, slots=True)
class Close:
    """End a link after what was sent on it. The master has already forgotten it."""

    link: int
    error: ProrataError | None = None


@dataclass(frozen=True, slots=True)
class Reply:
    request: int
    outcome: master_pb2.Response | ProrataError


@dataclass(frozen=True, slots=True)
class Revoke:
    """End the links of a principal, and tell the master of each as of any that has closed."""

    error: ProrataError
    name: str
    launch_id: str | None = None
    """Only those opened with this launch's token or, if it is empty, with the principal's own."""
    spared: frozenset[int] = frozenset()

    def covers(self, link: int, caller: Principal) -> bool:
        is_theirs = caller.name == self.name and self.launch_id in (None, caller.launch_id)
        return is_theirs and link not in self.spared


Output = Send | Close | Reply | Revoke


@dataclass(slots=True)
class Effects:
    """Commit `writes` as one transaction. Only then carry out `outputs`, in order."""

    writes: dict[RecordKey, Record | None] = field(default_factory=dict)
    """A value of None erases the record."""
    outputs: list[Output] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
