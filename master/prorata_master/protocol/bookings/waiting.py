"""Changes of bookings that wait to be planned."""

from collections import OrderedDict, deque

from prorata_core import limits
from prorata_core.parts import Parts
from prorata_core.pieces import Pieces


class WaitingChanges:
    """Principals take turns, and each one's changes keep their order."""

    def __init__(self) -> None:
        self._by_principal: OrderedDict[str, deque[Pieces[None]]] = OrderedDict()
        self._parts = Parts("changes of bookings waiting", "wait for some to be answered")

    def add(self, principal: str, change: Pieces[None]) -> None:
        self._parts.check(principal, 1, limits.WAITING_BOOKING_CHANGES)
        self._parts.add(principal, 1)
        self._by_principal.setdefault(principal, deque()).append(change)

    def next_change(self) -> Pieces[None]:
        """Which one it is gets decided by its first piece."""
        principal, changes = next(iter(self._by_principal.items()))
        yield from changes[0]
        changes.popleft()
        self._parts.add(principal, -1)
        if changes:
            self._by_principal.move_to_end(principal)
        else:
            del self._by_principal[principal]
