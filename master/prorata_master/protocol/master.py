"""The master's one way in. The actor, the simulator and the fault tests are shells round it."""

import math
from collections.abc import Callable, Mapping

from prorata_core.access import OPEN, Keyring, Principal
from prorata_core.errors import ProrataError
from prorata_core.pieces import Pace, unhurried
from prorata_core.records import Record, RecordKey
from prorata_core.refusals import refusal_to_wire
from prorata_core.settings import Settings
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import master_pb2, scheduler_pb2
from prorata_core.wire.accounting_pb2 import Query
from prorata_master.allocator.allocator import OFFERS_PER_STEP
from prorata_master.allocator.model import Reclaim
from prorata_master.protocol import audit, calls
from prorata_master.protocol.accounting import ledger, past_use, reading
from prorata_master.protocol.agents import agents
from prorata_master.protocol.bookings.bookings import Bookings
from prorata_master.protocol.bookings.listing import Diary
from prorata_master.protocol.frameworks import frameworks
from prorata_master.protocol.operations import operations
from prorata_master.protocol.principals import accounts, settings_file, sign_ins, tokens
from prorata_master.protocol.resources import absence, offers, pools, roles
from prorata_master.protocol.state.entities import Executor, Offer, SignIn, Task
from prorata_master.protocol.state.events import (
    AgentReported,
    ClockStepped,
    Effects,
    Event,
    FrameworkCalled,
    LinkClosed,
    OperatorCalled,
    SignInAsked,
    SignInGivenUp,
    StoreChanged,
)
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import executors, promotions, quarantine, tasks, updates
from prorata_master.protocol.views import health, views

STORE_VERSION = 1
"""The version of the records written here. When one changes shape, raise it and add a migration."""

# In the order in which they depend on one another.
_RESTORERS: dict[str, Callable[[State, str, Record], None]] = {
    accounts.KIND: accounts.restore,
    "framework": frameworks.restore,
    "agent": agents.restore,
    absence.KIND: absence.restore,
    "quarantine": quarantine.restore,
    "pool": pools.restore,
    promotions.KIND: promotions.restore,
    ledger.KIND: ledger.restore,
    ledger.CONTACT_KIND: ledger.restore_contact,
    past_use.KIND: past_use.restore,
    "task": tasks.restore,
    "operation": operations.restore,
    "request": State.restore_request,
}


class Master:
    """Give it events with `handle`, then call `step` and carry out the effects.

    Call `step` again by `next_wake`, even if nothing has happened. Long work goes on from step
    to step, at the pace that the caller sets.
    """

    def __init__(
        self,
        settings: Settings,
        info: pb.MasterInfo,
        store_id: str,
        records: Mapping[RecordKey, Record],
        now: float,
        keyring: Keyring = OPEN,
    ) -> None:
        """`info.id` must be `master_id(...)`, different for every master of a store."""
        self.state = state = State(settings, info, store_id, now, keyring)
        state.bookings = self._bookings = Bookings(state)
        self._last_full_cycle = -math.inf
        roles.restore(state, {name: r for (kind, name), r in records.items() if kind == "role"})
        for wanted, restore in _RESTORERS.items():
            for (kind, name), record in records.items():
                if kind == wanted:
                    restore(state, name, record)
        self._bookings.restore(records)
        sign_ins.restore(state, records)
        for agent in state.agents.values():
            agents.await_leases(state, agent)
        if state.recovering:
            state.timers.set("recovery pause", state.pause_until, lambda: None)
        settings_file.seed(state)
        self._heartbeat()

    def authenticate(self, token: str) -> Principal:
        """Raises the refusal."""
        return tokens.authenticate(self.state, token)

    def signed_in(self, digest: str) -> tuple[Principal, SignIn]:
        """Raises the refusal."""
        return sign_ins.find(self.state, digest)

    def handle(self, event: Event, now: float) -> None:
        if isinstance(event, ClockStepped):
            self.state.step_clock(event.seconds)
            ledger.step_clock(self.state, event.seconds)
            self.state.log(f"the clock was set by {event.seconds:+.1f}s")
        self.state.advance(now)
        try:
            match event:
                case AgentReported():
                    calls.from_agent(self.state, event)
                case FrameworkCalled():
                    calls.from_framework(self.state, event)
                    if event.request is not None:
                        self.state.reply(event.request, master_pb2.Response())
                case OperatorCalled():
                    calls.from_operator(self.state, event)
                case SignInAsked():
                    sign_ins.begin(self.state, event)
                    self.state.reply(event.request, master_pb2.Response())
                case SignInGivenUp():
                    sign_ins.give_up(self.state, event)
                    self.state.reply(event.request, master_pb2.Response())
                case LinkClosed():
                    self._forget_link(event.link)
                case StoreChanged():
                    self.state.store_failure = event.failure
                    self.state.store_warning = event.warning
                    updates.release_acknowledgements(self.state)
        except ProrataError as error:
            self.refuse(event, error)

    def refuse(self, event: Event, error: ProrataError) -> None:
        """Refuse `event`. An agent loses its link, and so does a caller not yet subscribed."""
        state = self.state
        state.counters["calls_refused"] += 1
        match event:
            case FrameworkCalled(link=link, request=request):
                framework = state.framework_links.get(link)
                if request is not None:
                    state.reply(request, error)
                elif framework:
                    refused = scheduler_pb2.Event(type=scheduler_pb2.Event.REFUSED)
                    refused.refused.call = event.call.type
                    refused.refused.refusal.CopyFrom(refusal_to_wire(error))
                    state.tell(framework, refused)
                if not framework:
                    state.close(link, error)
            case OperatorCalled() if event.call.type != master_pb2.Call.SUBSCRIBE:
                state.reply(event.request, error)
            case OperatorCalled():
                state.close(event.request, error)
            case SignInAsked() | SignInGivenUp():
                state.reply(event.request, error)
            case AgentReported():
                self._forget_link(event.link)
                state.close(event.link, error)

    def step(self, now: float, pace: Pace = unhurried) -> Effects:
        state = self.state
        state.advance(now)
        state.timers.run_due(state.steady, pace)
        past_use.follow(state)
        self._bookings.step(pace)
        state.long_calls.work(pace)
        if not state.offers_paused:
            self._allocate()
        absence.raise_marks(state)
        ledger.write(state)
        effects, state.effects = state.effects, Effects()
        return effects

    def next_wake(self) -> float | None:
        """When `step` is next due, on the wall clock."""
        state = self.state
        if state.long_calls:
            return state.now
        steady = [state.timers.next_deadline()]
        if not state.offers_paused:
            steady.append(state.allocator.next_wake(offers_only=state.usage_unknown))
        times = [state.to_wall_clock(time) for time in steady if time is not None]
        return min([*times, self._bookings.next_wake() or math.inf])

    def jobs_address(self) -> str | None:
        """Where the job queue listens."""
        return health.jobs_address(self.state)

    def usage_reader(self, caller: Principal, query: Query) -> reading.Reader:
        """It is to read the store once the steps so far are committed. Raises the refusal."""
        return ledger.reader(self.state, caller, query)

    def diary(self, caller: Principal) -> Diary:
        return self._bookings.diary(caller)

    def validate(self) -> None:
        """Assert that every index and total agrees with the facts that it is derived from."""
        audit.audit(self.state)
        views.validate(self.state)

    def _allocate(self) -> None:
        state = self.state
        everything = state.steady >= self._last_full_cycle + state.settings.allocation_interval
        if everything:
            self._last_full_cycle = state.steady
        if state.usage_unknown:  # Nothing is preempted or made firm on a guess.
            self._make_offers(everything)
            return
        # Offers that are reclaimed are free at once, so the claimant is served in the same step.
        for _ in range(2):
            # Room in a guarantee goes to a running borrower before it goes to a new task.
            promotions.record(state, state.allocator.promote(state.steady))
            self._make_offers(everything)
            reclaims = state.allocator.reclaim(state.steady)
            for reclaim in reclaims:
                self._reclaim(reclaim)
            if not reclaims:
                promotions.record(state, state.allocator.promote(state.steady))
                return
            everything = False
        state.after(0, "allocate", lambda: None)

    def _make_offers(self, everything: bool) -> None:
        state = self.state
        grants = state.allocator.allocate(state.steady, everything=everything, most=OFFERS_PER_STEP)
        offers.make(state, grants)

    def _reclaim(self, reclaim: Reclaim) -> None:
        state = self.state
        grace_seconds = self._bookings.grace_seconds(reclaim)
        match holder := state.holder(reclaim.grant):
            case Offer():
                offers.rescind(state, [holder])
            case Task():
                tasks.preempt(state, holder, grace_seconds, reclaim.reason)
            case Executor():
                for task in holder.agent.tasks.values():
                    if (
                        task.framework is holder.framework
                        and task.record.executor_id.value == holder.id
                    ):
                        tasks.preempt(state, task, grace_seconds, reclaim.reason)
                executors.shut_down(state, holder)

    def _forget_link(self, link: int) -> None:
        state = self.state
        state.long_calls.cancel(link)
        if watcher := state.watchers.pop(link, None):
            state.events_held.pop(link, None)
            state.watcher_parts.add(watcher.name, -1)
        if framework := state.framework_links.get(link):
            frameworks.disconnect(state, framework)
        if agent := state.agent_links.get(link):
            agents.disconnect(state, agent)

    def _heartbeat(self) -> None:
        state = self.state
        heartbeat = scheduler_pb2.Event(type=scheduler_pb2.Event.HEARTBEAT)
        for framework in state.framework_links.values():
            state.tell(framework, heartbeat)
        state.publish("heartbeat", lambda: None)
        state.after(state.settings.heartbeat_interval, "heartbeat", self._heartbeat)


def master_id(store_id: str, incarnation: str) -> str:
    """Every id that a master makes starts with its own, and so with its store's."""
    return f"{store_id[:8]}-{incarnation}"
