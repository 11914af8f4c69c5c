"""The class that a scheduler's author extends. The methods to override are in `handlers`."""

import asyncio
from collections.abc import Mapping, Sequence

from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, ProrataError
from prorata_core.roles import DEFAULT_ROLE
from prorata_sdk.callables import TaskFailed
from prorata_sdk.declarations import Identity, checked_roles
from prorata_sdk.demand import WholeAgents
from prorata_sdk.driver import Driver
from prorata_sdk.handlers import Handlers

_INTERRUPT_SECONDS = 5.0


class Framework(Handlers):
    """Override the handlers that you need, and act through `self.driver` and the offers.

    Handlers run one at a time, in the order of events, and what they ask for is sent when they have
    returned. So a handler must not wait for a later event.
    """

    driver: Driver
    """The driver is set before `on_start` is called."""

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
