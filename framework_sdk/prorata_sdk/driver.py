"""Runs a framework against the master, through any number of connections."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Awaitable, Mapping, Sequence
from types import MappingProxyType

from prorata_core.endpoint import Endpoint
from prorata_core.errors import (
    Conflict,
    Denied,
    Invalid,
    ProrataError,
    StorageError,
    TlsMismatch,
    Unavailable,
)
from prorata_core.queue_link import Unsaved
from prorata_core.refusals import refusal_from_wire
from prorata_core.roles import DEFAULT_ROLE
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_sdk.connection import Connection
from prorata_sdk.declarations import Declarations
from prorata_sdk.deliveries import AnyUpdate, Deliveries
from prorata_sdk.demand import Demand
from prorata_sdk.handlers import Handlers
from prorata_sdk.offer import OutstandingOffers
from prorata_sdk.tracker import Tracker
from prorata_sdk.transport import GrpcTransport, Transport
from prorata_sdk.updates import OperationUpdate, Preemption, TaskState, Update

_log = logging.getLogger("prorata.sdk")

_FIRST_RECONNECT_SECONDS = 0.05
_LONGEST_RECONNECT_SECONDS = 1.0
_FIRST_REPEAT_SECONDS = 1.0
_LONGEST_REPEAT_SECONDS = 8.0
_CHECKPOINT_RETRY_SECONDS = 1.0
# The ways in which a subscription fails that say nothing against it.
_TRANSIENT_ERRORS = (Unavailable, StorageError, ProrataError)


class Driver:
    """No method but `run` waits. Call them from a handler or from any task of the same loop."""

    def __init__(
        self,
        framework: Handlers,
        endpoint: Endpoint | None = None,
        *,
        patience_seconds: float = 30,
        transport: Transport | None = None,
    ) -> None:
        """`patience_seconds` bounds the wait for the first connection, and for no later one."""
        if not hasattr(framework, "_identity"):
            raise Invalid(f"{type(framework).__name__}.__init__ must call super().__init__()")
        framework.driver = self
        self._framework = framework
        self._transport = transport or GrpcTransport(endpoint or Endpoint.find())
        self._patience_seconds = patience_seconds
        self._unsaved_ends: dict[bytes, Call] = {}
        """Acknowledgements that wait for a checkpoint, by the update's uuid."""
        self._wakeup = asyncio.Event()
        self._declarations = Declarations(framework._identity)
        self._tracker = Tracker()
        self._offers = OutstandingOffers(self._declarations, self._tracker, self._wakeup.set)
        self._deliveries = Deliveries(self._deliver)
        self._connected = False
        self._stopping = False
        self._tearing_down = False
        self._handled_since_checkpoint = False
        self._repeat_at = math.inf
        self._repeat_seconds = _FIRST_REPEAT_SECONDS

    @property
    def id(self) -> str | None:
        """The framework's id, once the master has given it one."""
        return self._declarations.framework_id

    @property
    def connected(self) -> bool:
        return self._connected

    @property
    def roles(self) -> tuple[str, ...]:
        return self._declarations.identity.roles

    @property
    def tasks(self) -> Mapping[str, TaskState]:
        """A live view of the tasks that have not ended, by id."""
        return MappingProxyType(self._tracker.tasks)

    def declare(self, demand: Demand) -> None:
        """Add a demand, or replace the one of its role and id. Each launch takes one off."""
        self._declarations.declare(demand)
        self._wakeup.set()

    def declare_all(self, demands: Sequence[Demand], role: str | None = None) -> None:
        """Replace all of a role's demands with these, which are served in this order."""
        self._declarations.declare_all(self._declarations.role_or_only(role), demands)
        self._wakeup.set()

    def withdraw(self, demand_id: str = "default", role: str | None = None) -> None:
        self._declarations.withdraw(self._declarations.role_or_only(role), demand_id)
        self._wakeup.set()

    def suppress(self, *roles: str) -> None:
        """Be offered nothing in these roles, or with none, in any."""
        self._declarations.suppress(roles)
        self._wakeup.set()

    def revive(self, *roles: str) -> None:
        """Undo `suppress`, and every `Offer.decline`."""
        self._declarations.revive(roles)
        self._wakeup.set()

    def update(
        self, *, roles: Sequence[str] | None = None, labels: Mapping[str, str] | None = None
    ) -> None:
        """Tasks in a role that is dropped go on. If the master refuses, the change is undone."""
        self._declarations.update(roles, labels)
        self._wakeup.set()

    def kill(self, task_id: str, grace_seconds: float | None = None) -> None:
        """Repeated until the task ends. Does nothing to one that has."""
        self._tracker.kill(task_id, grace_seconds)
        self._wakeup.set()

    def set_time_limit(self, task_id: str, seconds: float) -> None:
        """Replace a command's time limit, which still counts from its start."""
        self._tracker.set_time_limit(task_id, seconds)
        self._wakeup.set()

    def adopt(self, task_id: str, agent_id: str = "") -> None:
        """Follow a task that an earlier run launched, or meant to: it is sure to be told its end.

        Without `agent_id`, the answer may have to wait for every agent after a master's restart.
        """
        self._tracker.adopt(task_id, agent_id)
        self._wakeup.set()

    def adopt_operation(self, operation_id: str, agent_id: str = "") -> None:
        self._tracker.adopt_operation(operation_id, agent_id)
        self._wakeup.set()

    def stop(self) -> None:
        """End `run`. The tasks go on for `failover_seconds`, for another run to take over."""
        self._stopping = True
        self._wakeup.set()

    def teardown(self) -> None:
        """End the framework, its tasks, and `run`."""
        self._tearing_down = True
        self._wakeup.set()

    async def run(self) -> None:
        """Until `stop` or `teardown`. Raises if it is refused, or displaced by another run."""
        try:
            await self._framework.on_start()
            await self._keep_connected()
        finally:
            self._connected = False
            self._offers.forget_all()
            await self._framework.on_stop()

    async def _keep_connected(self) -> None:
        clock = asyncio.get_running_loop().time
        give_up_at = clock() + self._patience_seconds
        pause_seconds, told = _FIRST_RECONNECT_SECONDS, ""
        while not self._stopping:
            async with self._transport.open() as stream, Connection(stream, self._wakeup) as link:
                link.send([self._declarations.subscribe_call()])
                await self._serve(link)
            if self._stopping or link.error is None:
                return
            if self._connected:
                give_up_at, pause_seconds = math.inf, _FIRST_RECONNECT_SECONDS
                await self._disconnected(link.error)
            elif isinstance(link.error, TlsMismatch):
                # A framework that has run must outlast the renewal of the master's certificate.
                if give_up_at < math.inf:
                    raise link.error
                if str(link.error) != told:
                    told = str(link.error)
                    _log.warning("framework %s cannot connect: %s", self.id, told)
            elif type(link.error) not in _TRANSIENT_ERRORS:
                await self._subscription_refused(link.error)
            elif clock() >= give_up_at:
                raise link.error
            await asyncio.sleep(pause_seconds)
            pause_seconds = min(2 * pause_seconds, _LONGEST_RECONNECT_SECONDS)

    async def _serve(self, link: Connection) -> None:
        while True:
            self._wakeup.clear()
            for event in link.take_events():
                await self._handle(event)
            if link.ended:
                if link.drained:
                    return
                continue
            if self._connected:
                await self._repeat_if_due()
                await self._send(link)
            if link.finished or (self._stopping and not self._connected):
                return
            with contextlib.suppress(TimeoutError):
                due = self._repeat_at if self._connected and self._repeat_at < math.inf else None
                async with asyncio.timeout_at(due):
                    await self._wakeup.wait()

    async def _repeat_if_due(self) -> None:
        now = asyncio.get_running_loop().time()
        if not (self._tracker.unsettled or self._deliveries.stuck):
            self._repeat_at, self._repeat_seconds = math.inf, _FIRST_REPEAT_SECONDS
        elif self._repeat_at == math.inf:
            self._repeat_at = now + self._repeat_seconds
        elif now >= self._repeat_at:
            self._repeat_seconds = min(2 * self._repeat_seconds, _LONGEST_REPEAT_SECONDS)
            self._repeat_at = now + self._repeat_seconds
            self._tracker.repeat()
            await self._deliveries.retry()

    def _take_calls(self) -> list[Call]:
        # In this order, a task's id is free before it is used again, a new count already leaves
        # out what was launched, and a kill finds its task.
        return [
            *self._deliveries.acknowledgements(),
            *self._offers.answers(),
            *self._declarations.take_calls(),
            *self._tracker.take_calls(),
        ]

    async def _send(self, link: Connection) -> None:
        stopping, tearing_down, calls = self._stopping, self._tearing_down, self._take_calls()
        if calls or self._handled_since_checkpoint:
            while not await self._guarded(self._checkpoint(calls)):
                if self._stopping:
                    await link.finish()
                    return
                await asyncio.sleep(_CHECKPOINT_RETRY_SECONDS)
            self._handled_since_checkpoint = False
            link.send(calls)
        if tearing_down:
            link.send([Call(type=Call.TEARDOWN)])
        if stopping or tearing_down:
            await link.finish()

    async def _checkpoint(self, calls: list[Call]) -> None:
        """Leave in `calls` what may be sent now."""
        try:
            await self._framework.checkpoint()
        except Unsaved:
            calls[:] = filter(None, map(self._without_saving, calls))
        else:
            calls[:0] = self._unsaved_ends.values()
            self._unsaved_ends = {}

    def _without_saving(self, call: Call) -> Call | None:
        """What is sent in place of a call that follows from state that has not been saved."""
        if call.type == Call.ACCEPT:
            self._tracker.reconcile_all()
            self._wakeup.set()
            decline = Call.Decline(offer_ids=call.accept.offer_ids, filters=call.accept.filters)
            return Call(type=Call.DECLINE, decline=decline)
        if call.type == Call.ACKNOWLEDGE and call.acknowledge.task_id.value not in self.tasks:
            self._unsaved_ends[call.acknowledge.uuid] = call
            return None
        return call

    async def _handle(self, event: Event) -> None:
        framework = self._framework
        match event.type:
            case Event.UPDATE:
                await self._updated(Update(event.update.status))
            case Event.OFFERS:
                await self._offered(event.offers.offers)
            case Event.RESCIND:
                if offer := self._offers.rescind(event.rescind.offer_id.value):
                    await self._guarded(framework.on_rescinded(offer))
            case Event.UPDATE_OPERATION_STATUS:
                update = OperationUpdate(event.update_operation_status.status)
                await self._deliveries.receive(
                    update, lambda: self._tracker.record_operation(update)
                )
            case Event.OUTPUT:
                task_id, sizes = event.output.task_id.value, event.output.sizes
                await self._guarded(framework.on_output(task_id, sizes.stdout, sizes.stderr))
            case Event.SUBSCRIBED:
                await self._subscribed(event.subscribed)
            case Event.REFUSED:
                await self._refused(event.refused)
            case Event.PREEMPTION:
                sent = event.preemption
                notice = Preemption(sent.task_id.value, sent.deadline, sent.reason)
                await self._guarded(framework.on_preemption(notice))
            case Event.BOOKING_UPDATED:
                await self._guarded(framework.on_booking(event.booking_updated))
            case Event.ERROR:
                raise Conflict(event.error.message)

    async def _subscribed(self, subscribed: Event.Subscribed) -> None:
        self._connected = True
        self._declarations.subscribed(subscribed.framework_id.value)
        self._tracker.reconcile_all()
        self._tracker.start_listing()
        self._repeat_at, self._repeat_seconds = math.inf, _FIRST_REPEAT_SECONDS
        await self._guarded(self._framework.on_connected())

    async def _disconnected(self, error: ProrataError) -> None:
        _log.info("framework %s lost its connection: %s", self.id, error)
        self._connected = False
        self._deliveries.acknowledgements()  # the master sends those updates again
        for offer in self._offers.forget_all():
            await self._guarded(self._framework.on_rescinded(offer))
        await self._guarded(self._framework.on_disconnected())

    async def _subscription_refused(self, error: ProrataError) -> None:
        if self._tearing_down and self.id:
            self._stopping = True  # the teardown got through, and its answer did not
        elif self._declarations.undo_update():
            await self._guarded(self._framework.on_refused(error))
        elif not (isinstance(error, Denied) and await self._take_principals_role()):
            raise error

    async def _take_principals_role(self) -> bool:
        """A principal with one role need not name it."""
        if self.roles != (DEFAULT_ROLE,) or not isinstance(self._transport, GrpcTransport):
            return False
        if (role := await self._transport.default_role()) != DEFAULT_ROLE:
            self._declarations.move_to(role)
        return role != DEFAULT_ROLE

    async def _refused(self, refused: Event.Refused) -> None:
        if refused.call == Call.UPDATE_FRAMEWORK:
            self._declarations.undo_update()
        elif refused.call == Call.ACCEPT:  # whose tasks and operations the master never took in
            self._tracker.reconcile_all()
        await self._guarded(self._framework.on_refused(refusal_from_wire(refused.refusal)))

    async def _offered(self, messages: Sequence[pb.Offer]) -> None:
        singles, gangs = self._offers.receive(messages)
        if self._stopping or self._tearing_down:
            return
        for gang in gangs:
            await self._guarded(self._framework.on_gang(gang))
        if singles:
            await self._guarded(self._framework.on_offers(singles))

    async def _updated(self, update: Update) -> None:
        if self._tracker.is_marker(update.status):
            if self._tracker.end_listing():
                await self._guarded(self._framework.on_reconciled())
            return
        if update.state in (TaskState.ERROR, TaskState.DROPPED):
            self._declarations.restate(self._tracker.role_of(update.task_id))
        await self._deliveries.receive(update, lambda: self._tracker.record(update))

    async def _deliver(self, update: AnyUpdate) -> bool:
        if isinstance(update, Update):
            return await self._guarded(self._framework.on_update(update))
        return await self._guarded(self._framework.on_operation(update))

    async def _guarded(self, handling: Awaitable[None]) -> bool:
        """Await a handler, pass what it raises to `on_error`, and say whether it returned."""
        self._handled_since_checkpoint = True
        try:
            await handling
        except Exception as error:
            await self._framework.on_error(error)
            return False
        return True
