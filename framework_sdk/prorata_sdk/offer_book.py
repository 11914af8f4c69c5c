"""The offers that a framework has not yet answered."""

import itertools
import secrets
from collections.abc import Callable, Iterable

from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import scheduler_pb2
from prorata_sdk.declarations import Declarations
from prorata_sdk.demand import Demand
from prorata_sdk.ledger import Ledger
from prorata_sdk.offer import Offer


class OfferBook:
    """Joins each `Offer` to the rest of the driver, and is the one user of its private parts."""

    def __init__(
        self, declarations: Declarations, ledger: Ledger, wake: Callable[[], None]
    ) -> None:
        self._declarations = declarations
        self._ledger = ledger
        self._wake = wake
        self._open: dict[str, Offer] = {}
        """Under the id of each of its parts."""
        self._due: dict[str, Offer] = {}
        """Those that may need an answer now."""
        self._id_prefix = secrets.token_hex(5)
        self._id_numbers = itertools.count(1)

    def receive(self, messages: Iterable[pb.Offer]) -> tuple[list[Offer], list[list[Offer]]]:
        """The single offers and the gangs, less those cut to a demand that has since changed."""
        offers = [self._add(message) for message in messages if message.id.value not in self._open]
        for offer in offers:
            if mate := self._open.get(offer._message.paired_offer_id.value):
                mate.join(offer)
        singles: list[Offer] = []
        gangs: dict[str, list[Offer]] = {}
        for offer in filter(self.is_open, offers):
            if not offer._message.HasField("demand_id"):
                if self._declarations.takes_whole_agents:
                    singles.append(offer)
                else:
                    offer.decline(0)
            elif offer.demand is None or not offer.fits(offer.demand.shape):
                offer.decline(0)
            elif offer.demand.gang > 1:
                gangs.setdefault(offer._message.bundle_id or offer.id, []).append(offer)
            else:
                singles.append(offer)
        return singles, list(gangs.values())

    def rescind(self, offer_id: str) -> Offer | None:
        """The offer, if it was being held. The master itself fails what was launched on one."""
        offer = self._open.get(offer_id)
        if offer is None or offer._operations:
            return None
        del offer._parts[offer_id], self._open[offer_id]
        self._close(offer)
        if offer._parts:  # what was joined to it goes back
            offer._refuse_seconds = 0
            self._due[offer.id] = offer
        else:
            self._due.pop(offer.id, None)
        return offer if offer._held else None

    def void(self) -> list[Offer]:
        """Forget all, as the master does when the connection ends. Returns the held ones."""
        held = [o for id, o in self._open.items() if id == o.id and o._held and not o._operations]
        self._open.clear()
        self._due.clear()
        return held

    def answers(self) -> list[scheduler_pb2.Call]:
        due, self._due = self._due, {}
        answered = [o for o in due.values() if o._operations or not (o._held and o.open)]
        for offer in answered:
            self._close(offer)
        return [offer._answer() for offer in answered]

    # What an offer asks.

    def is_open(self, offer: Offer) -> bool:
        return self._open.get(offer.id) is offer

    def wanted(self, role: str, demand: Demand) -> int:
        return self._declarations.wanted(role, demand.id)

    def new_id(self) -> str:
        return f"{self._id_prefix}-{next(self._id_numbers)}"

    def launched(self, offer: Offer, task_id: str) -> None:
        self._ledger.launched(task_id, offer.agent_id, offer.role)
        if offer.demand:
            self._declarations.launched(offer.role, offer.demand.id)
        self.changed(offer)

    def applied(self, offer: Offer, pool_id: str) -> str:
        operation_id = self.new_id()
        self._ledger.applied(operation_id, pool_id)
        self.changed(offer)
        return operation_id

    def joined(self, offer: Offer, other: Offer) -> None:
        self._open.update(dict.fromkeys(other._parts, offer))
        self._due.pop(other.id, None)

    def changed(self, offer: Offer) -> None:
        if self.is_open(offer):
            self._due[offer.id] = offer
            self._wake()

    def _add(self, message: pb.Offer) -> Offer:
        demand = None
        if message.HasField("demand_id"):
            demand = self._declarations.demand(message.allocation_info.role, message.demand_id)
        offer = Offer(message, self, demand)
        self._open[offer.id] = self._due[offer.id] = offer
        return offer

    def _close(self, offer: Offer) -> None:
        for part in offer._parts:
            self._open.pop(part, None)
