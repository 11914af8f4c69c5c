"""The class that a scheduler's author extends."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Mapping, Sequence

from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, ProrataError
from prorata_core.roles import DEFAULT_ROLE
from prorata_core.wire.bookings_pb2 import Booking
from prorata_sdk.callables import TaskFailed
from prorata_sdk.declarations import Identity, checked_roles
from prorata_sdk.demand import WholeAgents
from prorata_sdk.driver import Driver
from prorata_sdk.offer import Offer
from prorata_sdk.updates import OperationUpdate, Preemption, Update

_log = logging.getLogger("prorata.sdk")

_INTERRUPT_SECONDS = 5.0


class Framework:
    """Override the handlers that you need, and act through `self.driver` and the offers.

    Handlers run one at a time, in the order of events, and what they ask for is sent when they have
    returned. So a handler must not wait for a later event.
    """

    driver: Driver
    """There from `on_start` on."""

    def __init__(
        self,
        name: str | None = None,
        *,
        roles: str | Sequence[str] = DEFAULT_ROLE,
        key: str | None = None,
        id: str | None = None,
        failover_seconds: float = 300,
        labels: Mapping[str, str] | None = None,
        whole_agents: WholeAgents | None = None,
    ) -> None:
        """
        `key` takes over the principal's framework of that key and its tasks, or starts it.
        `id` takes over the framework that had this `driver.id`.
        `failover_seconds` is how long its tasks outlive a lost connection.
        Without `whole_agents`, it is offered only what it declares.
        """
        if key and id:
            raise Invalid("a framework is taken over by its key or by its id; give one")
        self._identity = Identity(
            name or type(self).__name__,
            checked_roles(roles),
            key,
            id,
            failover_seconds,
            dict(labels or {}),
            whole_agents,
            follows_output=type(self).on_output is not Framework.on_output,
        )

    def run(self, endpoint: Endpoint | None = None) -> None:
        """Block until it stops. In a coroutine, use `await Driver(framework).run()`.

        Ctrl-C ends its tasks too, unless it has a key or an id by which to take them over.
        It is meant for a script, so a refusal or a missing master exits with one line.
        """
        try:
            asyncio.run(self._run_until_interrupted(endpoint))
        except TaskFailed:
            raise
        except ProrataError as error:
            raise SystemExit(f"error: {error}") from None

    async def _run_until_interrupted(self, endpoint: Endpoint | None) -> None:
        driver = Driver(self, endpoint)
        running = asyncio.create_task(driver.run())
        try:
            await asyncio.shield(running)
        except asyncio.CancelledError:
            if self._identity.key or self._identity.id or not driver.connected:
                driver.stop()
            else:
                driver.teardown()
            await asyncio.wait([running], timeout=_INTERRUPT_SECONDS)
            raise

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
