"""What the agent's shell is to do."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from prorata_core.containers import Container
from prorata_core.records import Record, RecordKey
from prorata_core.resources import Resources
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import executor_pb2


class Owner(NamedTuple):
    """The principal whom a launch acts as."""

    name: str = ""
    operator: bool = True
    user: str = ""
    """The Unix user that the settings map it to, if any."""


@dataclass(frozen=True, slots=True)
class Start:
    """Make the sandbox and run the command. `ProcessEnded` follows, even if that fails."""

    launch_id: str
    sandbox: str
    """The name of a directory."""
    command: pb.CommandInfo
    resources: Resources
    units: Sequence[pb.Units]
    variables: Mapping[str, str]
    owner: Owner
    token: str = field(default="", repr=False)
    container: Container | None = None
    follows: str = ""
    """If set, the supervisor holds it until that process succeeds, or until a `Release`."""
    start_by: float = 0.0
    """With `follows`: after this time only a `Release` starts it."""


@dataclass(frozen=True, slots=True)
class Release:
    """Start a follower that is held."""

    launch_id: str


@dataclass(frozen=True, slots=True)
class Recall:
    """If a follower is still held, it never starts, and `ProcessEnded` follows."""

    launch_id: str


@dataclass(frozen=True, slots=True)
class Lease:
    """Have the supervisor kill the process that starts next under this id, unless it is renewed."""

    launch_id: str
    seconds: float
    at: float


@dataclass(frozen=True, slots=True)
class Renew:
    at: float
    released: Sequence[str]


@dataclass(frozen=True, slots=True)
class Signal:
    """SIGTERM, or with `force` SIGKILL, to the whole tree. A second SIGTERM is not passed on."""

    launch_id: str
    force: bool


@dataclass(frozen=True, slots=True)
class Resize:
    launch_id: str
    resources: Resources


@dataclass(frozen=True, slots=True)
class Forget:
    """The supervisor may drop the process's outcome. It kills one that is still running."""

    launch_id: str


@dataclass(frozen=True, slots=True)
class Keep:
    """Have the supervisor hold the writes that the disk refused, in the place of any earlier."""

    data: bytes


@dataclass(frozen=True, slots=True)
class Probe:
    """Run the check once, and answer with `Probed`."""

    launch_id: str
    check: pb.HealthCheck


@dataclass(frozen=True, slots=True)
class Publish:
    """Link a task's volumes into its executor's sandbox, and answer with `Published`."""

    launch_id: str
    sandbox: str
    resources: Resources
    units: Sequence[pb.Units]
    executor: str
    """The executor's launch id."""
    owner: Owner


@dataclass(frozen=True, slots=True)
class TellExecutor:
    launch_id: str
    event: executor_pb2.Event | None
    """None ends its stream."""


@dataclass(frozen=True, slots=True)
class Apply:
    """Have a provider do it, and report `operation_ended`."""

    order: link.Order.Apply


@dataclass(frozen=True, slots=True)
class AnswerFile:
    """Report `file_answer`."""

    question: link.Order.FileQuestion
    sandbox: str | None
    """None if there is none, or no longer."""


@dataclass(frozen=True, slots=True)
class RemoveSandbox:
    sandbox: str
    keep_output: bool = False


@dataclass(frozen=True, slots=True)
class HangUp:
    """Break the stream to the master, and try again later."""

    reason: str


Instruction: TypeAlias = (
    Start
    | Release
    | Recall
    | Lease
    | Renew
    | Signal
    | Resize
    | Forget
    | Keep
    | Probe
    | Publish
    | TellExecutor
    | Apply
    | AnswerFile
    | RemoveSandbox
    | HangUp
)


@dataclass(slots=True)
class Effects:
    """Store `writes` first, all or none; then do the rest, each list in its order."""

    writes: dict[RecordKey, Record | None] = field(default_factory=dict)
    """None erases a record."""
    instructions: list[Instruction] = field(default_factory=list)
    reports: list[link.Report] = field(default_factory=list)
    urgent: bool = False
    """Unless this is set, the reports may wait for a moment, to share a write with others."""
    log: list[str] = field(default_factory=list)
