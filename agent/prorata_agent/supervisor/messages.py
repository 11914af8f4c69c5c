"""What passes between the agent and the supervisor: a stream of msgpack arrays."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

import msgpack

VERSION = 9
"""Raise it with any change here. An agent must go on speaking the last release's, as in
`version_1.py`, since that supervisor stays until its tasks have ended."""

_BUFFER_BYTES = 256 << 20


class Greeting(NamedTuple):
    """The supervisor's first word on each connection."""

    version: int
    supervisor_id: str
    pid: int
    isolation: str
    pids: dict[str, int]
    outcomes: int
    """So many `Ended` follow at once, of processes that ended earlier."""
    kept: bytes = b""
    """The latest `Keep`."""
    lost: Sequence[str] = ()
    """The processes that a predecessor with this id started, and whose ends died with it."""


class Started(NamedTuple):
    id: str
    pid: int


class Wrote(NamedTuple):
    id: str
    output_sizes: Sequence[int]
    """How much it has written to stdout and to stderr."""


class Ended(NamedTuple):
    id: str
    exit_code: int | None
    signalled: bool = False
    fatal_peak_bytes: int = 0
    """Set if it ran out of memory."""
    error: str = ""
    node_fault: bool = False
    output_sizes: Sequence[int] = ()
    lease_expired: bool = False
    used: Sequence[float] = ()
    """The fields of a `meter.Reading`, if it started."""
    handed_on: bool = False
    """Whether its follower has taken its turn. All news of that one comes after this."""
    on_host: bool = False
    """Set if it is known to have had no `Confinement`, and so no /tmp or layer of its own."""


class Measured(NamedTuple):
    """The answer to a `Measure`."""

    id: str
    used: Sequence[float] = ()
    """The fields of a `meter.SoFar`, if it runs and has been sampled."""


class Configure(NamedTuple):
    """The agent's first word on each connection."""

    environment: dict[str, str]
    cpu_cap: bool
    stream_limit_bytes: int


class Spawn(NamedTuple):
    id: str
    program: str
    argv: list[str]
    directory: str
    variables: dict[str, str]
    """Added to the configured environment."""
    millicpus: int = 0
    memory_bytes: int = 0
    """For both limits, 0 means none."""
    output: str = ""
    """The directory for its stdout and stderr, made when needed. With none they are dropped."""
    beside: str = ""
    """A process whose directory, variables, limits and namespaces it starts from."""
    confinement: Sequence[Any] | None = None
    """The fields of a `Confinement`. With none it runs on the host as it is."""
    max_processes: int = 0
    attach: str = ""
    """A socket of the agent's, which is sent its streams. It then shares the limits of `beside`."""
    window: Sequence[int] = ()
    """With `attach`: the rows and columns of its terminal, if it is to have one."""
    follows: str = ""
    """It is held until that process succeeds, or a `Release`. It is dropped if the agent goes."""
    start_by: float = 0.0
    """With `follows`: after this time, on the monotonic clock, only a `Release` starts it."""
    checkpoint: str = ""
    """A directory. If it leaves files there for the agent to keep, its follower stays held."""


class Release(NamedTuple):
    """Start a follower."""

    id: str


class Recall(NamedTuple):
    """If this follower is still held, it ends as it would of a `Signal`: without having run."""

    id: str


class Lease(NamedTuple):
    """It comes before the process's `Spawn`. Times are on the clock that counts from the boot."""

    id: str
    seconds: float
    at: float


class Renew(NamedTuple):
    at: float
    released: list[str]


class Keep(NamedTuple):
    """What the agent could not write to its disk, for the next agent."""

    data: bytes


class Signal(NamedTuple):
    id: str
    force: bool


class Resize(NamedTuple):
    id: str
    millicpus: int
    memory_bytes: int


class Measure(NamedTuple):
    id: str


class Forget(NamedTuple):
    id: str


class Exit(NamedTuple):
    pass


Message: TypeAlias = (
    Greeting
    | Started
    | Wrote
    | Ended
    | Measured
    | Configure
    | Keep
    | Lease
    | Renew
    | Spawn
    | Release
    | Recall
    | Signal
    | Resize
    | Measure
    | Forget
    | Exit
)
_TYPES: dict[str, type[Message]] = {cls.__name__: cls for cls in get_args(Message)}


class Codec:
    """One for each connection."""

    def __init__(self) -> None:
        self._packer = msgpack.Packer(unicode_errors="surrogateescape")
        self._unpacker = msgpack.Unpacker(
            max_buffer_size=_BUFFER_BYTES, unicode_errors="surrogateescape"
        )

    def encode(self, message: Message) -> bytes:
        return self.pack(type(message).__name__, message)

    def pack(self, name: str, fields: Sequence[object]) -> bytes:
        encoded: bytes = self._packer.pack((name, fields))
        return encoded

    def decode(self, data: bytes) -> Iterator[Message]:
        """The messages that `data` completes."""
        self._unpacker.feed(data)
        for name, fields in self._unpacker:
            yield _TYPES[name](*fields)
