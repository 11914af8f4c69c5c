"""What a driver tells a framework. `Framework` inherits these handlers."""

import logging
from collections.abc import Sequence
from typing import Any

from prorata_core.errors import ProrataError
from prorata_core.wire.bookings_pb2 import Booking
from prorata_sdk.declarations import Identity
from prorata_sdk.offer import Offer
from prorata_sdk.updates import OperationUpdate, Preemption, Update

_log = logging.getLogger("prorata.sdk")


class Handlers:
    driver: Any
    _identity: Identity

    async def on_start(self) -> None:
        """Once, before connecting. Load saved state, adopt its tasks, and declare demand."""

    async def on_connected(self) -> None:
        """Each time that the master accepts the subscription."""

    async def on_reconciled(self) -> None:
        """After each `on_connected`, when `driver.tasks` has all that earlier runs left running."""

    async def on_disconnected(self) -> None:
        """Tasks go on, and the driver reconnects. It keeps what is asked of it meanwhile."""

    async def on_offers(self, offers: Sequence[Offer]) -> None:
        """Launch on them. What is neither used nor held is declined."""

    async def on_gang(self, offers: Sequence[Offer]) -> None:
        """Offers that between them have room for a demand's whole gang."""
        await self.on_offers(offers)

    async def on_rescinded(self, offer: Offer) -> None:
        """An offer that was being held is void."""

    async def on_update(self, update: Update) -> None:
        """A task's updates come in order. If this raises, it is given the same one again later."""

    async def on_output(self, task_id: str, stdout_bytes: int, stderr_bytes: int) -> None:
        """A running task has written more, and so much in all. This is not repeated if missed."""

    async def on_operation(self, update: OperationUpdate) -> None:
        """As `on_update`, for an operation."""

    async def on_preemption(self, notice: Preemption) -> None:
        """A revocable task is being taken back."""

    async def on_booking(self, booking: Booking) -> None:
        """A booking of its principal or role has changed."""

    async def on_refused(self, error: ProrataError) -> None:
        """The master turned down a call, which changed nothing."""
        _log.warning("the master refused a call of %s: %s", self._identity.name, error)

    async def on_error(self, error: Exception) -> None:
        """Another handler raised. Raise from here to end the run with that exception."""
        _log.error("a handler of %s raised", self._identity.name, exc_info=error)

    async def checkpoint(self) -> None:
        """Save state here: once for each batch of events, before anything that follows is sent.

        Until it returns, no update is acknowledged and no task launched. If it raises, it is
        tried again each second.
        """

    async def on_stop(self) -> None:
        """Once, as the run ends for any reason. Release what `on_start` opened."""
