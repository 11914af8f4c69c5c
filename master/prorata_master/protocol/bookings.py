"""Bookings, as the rest of the protocol sees them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from prorata_core.access import Principal
from prorata_core.errors import Unsupported
from prorata_core.store import Record, RecordKey
from prorata_core.wire import bookings_pb2, master_pb2
from prorata_master.allocator.model import Reclaim
from prorata_master.protocol.state import State


class Bookings:
    def __init__(self, state: State) -> None:
        self._state = state

    def restore(self, records: Mapping[RecordKey, Record]) -> None:
        """Called once with every stored record, after the rest of the state is restored."""

    def execute(self, principal: Principal, call: bookings_pb2.Call) -> bookings_pb2.Response:
        raise Unsupported("bookings are not supported")

    def step(self) -> None:
        """Called before each allocation."""

    def next_wake(self) -> float | None:
        """On the wall clock."""
        return None

    def agent_changed(self, agent_id: str) -> None:
        """It came, went, changed size or was deactivated. See `Agent.counted`."""

    def needs(self, agent_id: str) -> bool:
        """Whether part of a plan is set aside on it."""
        return False

    @contextmanager
    def changing_roles(self, configs: Mapping[str, master_pb2.RoleConfig]) -> Iterator[None]:
        """Surrounds a change of these roles, which may be refused. `state.roles` changes inside."""
        yield

    def check_use(self, principal: Principal, role: str) -> None:
        """May a framework of this principal subscribe to the role?"""

    def check_reserve(self, role: str) -> None:
        """May resources be reserved to the role?"""

    def grace_seconds(self, reclaim: Reclaim) -> float:
        return max(0.0, reclaim.deadline - self._state.steady)
