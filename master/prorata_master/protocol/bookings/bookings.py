"""Bookings, as the rest of the protocol sees them: rights, storage and news round the pure plan."""

from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from prorata_core.access import Principal
from prorata_core.errors import Invalid
from prorata_core.pieces import Pace, Pieces
from prorata_core.records import Record, RecordKey
from prorata_core.resources import Quantities
from prorata_core.roles import is_within, parent
from prorata_core.units import format_duration
from prorata_core.wire import bookings_pb2 as pb
from prorata_core.wire import master_pb2, scheduler_pb2
from prorata_master.allocator.model import Grant, Reclaim, own_scalars
from prorata_master.plan.follower import MARGIN_SECONDS, CapacityByAgent, Changes, PlanFollower
from prorata_master.plan.model import Booking, Notice
from prorata_master.plan.registry import BookingRegistry
from prorata_master.protocol.bookings import expiry, records, roles
from prorata_master.protocol.bookings.listing import Diary, diary, listing
from prorata_master.protocol.bookings.waiting import WaitingChanges
from prorata_master.protocol.bookings.wire import booking_to_wire, definition_from_wire
from prorata_master.protocol.resources import offers
from prorata_master.protocol.state.entities import Agent, GoneReason, Presence
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import demotions


class Bookings:
    def __init__(self, state: State) -> None:
        self._state = state
        self._registry = BookingRegistry()
        self._waiting = WaitingChanges()
        grace_seconds = state.settings.reclaim_grace
        self._follower = PlanFollower(self._registry, state.allocator, grace_seconds, self._expire)
        self._changed_agents: dict[str, None] = {}
        self._expected: set[str] = set()
        self._previous_step = self._follower.read_clock(state.now)
        self._overrunning: dict[Grant, int] = {}
        """The tasks that have just outlived their booking, and since when, oldest first."""
        self._untold: deque[tuple[Booking, int, Notice | None]] = deque()
        """Changes that are stored and have yet to be announced: when, and any new notice."""
        self._planning_since = self._previous_step

    def restore(self, stored: Mapping[RecordKey, Record]) -> None:
        """Called once with every stored record, after the rest of the state is restored."""
        for (kind, launch_id), demotion in stored.items():
            if kind == demotions.KIND:
                demotions.restore(self._state, launch_id, demotion)
        registry, terms = self._registry, roles.terms_of(self._state.roles)
        registry.set_terms(terms)
        for role, plan in registry.plans.items():
            if record := stored.get((records.PLAN, role)):
                records.restore_plan(plan, record)
        saved = (record for (kind, _), record in stored.items() if kind == records.BOOKING)
        registry.restore(map(records.booking_from_record, saved))
        self._follower.make_burst_revocable([*registry.live.values(), *registry.finished.values()])
        for plan in registry.plans.values():
            self._changed_agents |= dict.fromkeys(plan.shares)
        self._read_agents()
        self._follower.set_terms(terms)
        self._follower.refit_all("the plan lost room before the master was restarted")

    # Calls

    def enqueue(self, principal: Principal, change: Pieces[None]) -> None:
        """Any call but GET and LIST must be executed within such a change."""
        self._waiting.add(principal.name, change)
        self._registry.enqueue(self._waiting.next_change())

    def execute(self, principal: Principal, call: pb.Call) -> Pieces[pb.Response]:
        now = self._follower.now
        if call.type == pb.Call.LIST:
            return (yield from listing(self._registry, principal, call.list, now))
        if call.type == pb.Call.GET:
            booking = self._registry.get(call.name)
            if not principal.may_touch(booking.owner):
                principal.check_role(booking.definition.role)
            return pb.Response(now=now, booking=booking_to_wire(booking, now))
        self._state.require_store()
        booking = yield from self._change(principal, call, now)
        response = pb.Response(now=now, booking=booking_to_wire(booking, now))
        response.booking.warnings.extend(self._short_notice(booking))
        return response

    def diary(self, principal: Principal) -> Diary:
        return diary(self._registry, principal, self._follower.now)

    def _change(self, principal: Principal, call: pb.Call, now: int) -> Pieces[Booking]:
        if call.type == pb.Call.CREATE:
            return (yield from self._create(principal, call.definition, now))
        if call.type not in (pb.Call.UPDATE, pb.Call.CANCEL):
            raise Invalid("the bookings call has no type; use CREATE, UPDATE, CANCEL, GET or LIST")
        old = self._registry.get(call.name if call.type == pb.Call.CANCEL else call.definition.name)
        principal.check_owner(old.owner, f"the booking {old.name}")
        if call.type == pb.Call.CANCEL:
            return (yield from self._registry.cancel(old.name, now, self._state.require_store))
        principal.check_role(old.definition.role)
        definition = definition_from_wire(call.definition, old.definition.start, now)
        return (yield from self._registry.update(definition, now, self._state.require_store))

    def _create(self, principal: Principal, message: pb.Definition, now: int) -> Pieces[Booking]:
        # A repeated call that names no start means the start that the first one got.
        existing = self._registry.live.get(message.name)
        start = existing.definition.start if existing else now
        definition = definition_from_wire(message, start, now)
        principal.check_role(definition.role)

        def check() -> None:
            self._state.require_store()
            if not existing and definition.role in self._registry.plans:
                roles.check_vacant(self._state, definition, principal.name)

        check()
        booking = yield from self._registry.create(definition, principal.name, now, confirm=check)
        if not existing:  # what was offered there before is not the booking's to use
            offers.rescind_grants(self._state, self._state.allocator.grants(definition.task_role))
        return booking

    def _short_notice(self, booking: Booking) -> Iterator[str]:
        state, now = self._state, self._follower.now
        grace_seconds = state.settings.reclaim_grace
        soon = {s.agent_id for s in booking.slots if s.end > now > s.start - grace_seconds}
        pools = (state.pools[agent_id] for agent_id in soon if agent_id in state.pools)
        holders = (grant for pool in pools for grant in pool.holders)
        if any(kind.revocable for grant in holders for kind in grant.resources):
            yield (
                "it starts at short notice: borrowers that are in its way have "
                f"{format_duration(grace_seconds)} to leave"
            )

    # Time

    def step(self, pace: Pace) -> None:
        """Bring the allocator in line with the plans. Call it before each allocation."""
        self._read_agents()
        if not self._registry.is_under_way:
            self._planning_since = self._follower.read_clock(self._state.now)
        self._save(self._follower.step(self._state.now, pace))
        for _ in pace() if self._untold else ():
            self._tell(*self._untold.popleft())
            if not self._untold:
                break
        self._previous_step = now = self._follower.now
        while self._overrunning and not self._state.usage_unknown:
            grant, since = next(iter(self._overrunning.items()))
            if since + self._follower.lead_seconds >= now >= since:
                break
            del self._overrunning[grant]

    def next_wake(self) -> float | None:
        """When `step` is next due, on the wall clock."""
        return self._state.now if self._untold else self._follower.next_wake()

    def grace_seconds(self, reclaim: Reclaim) -> float:
        return self._capped_grace(reclaim.grant, max(0.0, reclaim.deadline - self._state.steady))

    def _capped_grace(self, grant: Grant, grace_seconds: float) -> float:
        """A task that overstays its booking has had its time, and must not delay the next."""
        since = self._overrunning.get(grant)
        start = None if since is None else self._follower.first_start(grant.pool_id, since)
        if start is None:
            return grace_seconds
        return max(0.0, min(grace_seconds, start - MARGIN_SECONDS - self._state.now))

    def _expire(self, task_role: str, rooms: CapacityByAgent) -> None:
        state, plan = self._state, self._registry.plans.get(parent(task_role))
        promised = plan.terms.target if plan else Quantities()
        for grant in expiry.expire(state, task_role, rooms, promised):
            self._overrunning[grant] = min(self._previous_step + 1, self._follower.now)
            if expiry.kills_on_expiry(state, task_role):
                grace_seconds = self._capped_grace(grant, state.settings.reclaim_grace)
                expiry.end(state, grant, grace_seconds, f"its time in {task_role} is up")

    def _save(self, changes: Changes) -> None:
        state = self._state
        for plan in changes.reassigned:
            state.store(records.PLAN, plan.role, records.plan_to_record(plan))
            state.log(f"the plan of {plan.role} is {plan.capacity} on {len(plan.shares)} agents")
        for booking in changes.saved:
            state.store(records.BOOKING, str(booking.sequence), records.booking_to_record(booking))
        for booking in changes.forgotten:
            state.store(records.BOOKING, str(booking.sequence), None)
        for booking in (*changes.saved, *changes.state_changed):
            notice = booking.notice
            fresh = notice if notice and notice.time >= self._planning_since else None
            self._untold.append((booking, self._follower.now, fresh))

    def _tell(self, booking: Booking, now: int, fresh: Notice | None) -> None:
        state, role = self._state, booking.definition.task_role
        why = f" ({fresh.kind}: {fresh.message})" if fresh else ""
        state.log(f"booking {role} is {booking.state(now)}{why}")
        message = booking_to_wire(booking, now)
        event = scheduler_pb2.Event(
            type=scheduler_pb2.Event.BOOKING_UPDATED, booking_updated=message
        )
        for framework in state.framework_links.values():
            owns = framework.principal.name == booking.owner
            if owns or any(is_within(own, role) for own in framework.roles):
                state.tell(framework, event)
        state.publish("booking_updated", lambda: message, booking.owner)

    # Agents

    def agent_changed(self, agent_id: str) -> None:
        """Read an agent at the next step: it came, went, changed size or was deactivated."""
        self._changed_agents[agent_id] = None

    def needs(self, agent_id: str) -> bool:
        """Whether part of a plan is set aside on this agent."""
        return any(agent_id in plan.shares for plan in self._registry.plans.values())

    def _read_agents(self) -> None:
        if not self._changed_agents and not self._expected:
            return
        state, changed, self._changed_agents = self._state, self._changed_agents, {}
        for agent_id in changed:
            agent = state.agents.get(agent_id)
            if agent and agent.counted and not agent.deactivated:
                size = own_scalars(state.allocator.total(agent_id))
                self._follower.set_agent(agent_id, size, {g.role for g in agent.pool.holders})
                continue
            self._follower.remove_agent(agent_id)
            if agent and agent.counted:
                state.allocator.set_booked_capacity(agent_id, [])
            elif agent_id not in self._expected and self.needs(agent_id):
                self._expected.add(agent_id)
                give_up = partial(self._give_up_on, agent_id)
                state.await_return(
                    state.settings.agent_timeout, ("booked agent", agent_id), give_up
                )
        self._expected = {a for a in self._expected if _may_return(state.agents.get(a))}
        self._follower.set_expected(self._expected)

    def _give_up_on(self, agent_id: str) -> None:
        self._expected.discard(agent_id)
        self._follower.set_expected(self._expected)

    # Roles

    @contextmanager
    def changing_roles(self, configs: Mapping[str, master_pb2.RoleConfig]) -> Iterator[None]:
        """Surrounds a change of these roles, which may be refused. `state.roles` changes inside."""
        state, registry = self._state, self._registry
        self.step(_no_time)
        for role in configs:
            roles.check_unbooked(registry, role, "have settings")
        roles.check_terms(registry, roles.terms_of(state.roles | dict(configs)))
        for role in configs:
            for finished in list(roles.bookings_over(registry, role)):
                registry.forget(finished)
        self.step(_no_time)
        self._follower.suspend_guarantees()
        try:
            yield
        finally:
            terms = roles.terms_of(state.roles)
            for role in sorted(registry.plans.keys() - terms.keys()):
                state.store(records.PLAN, role, None)
            self._follower.set_terms(terms)
            self.step(_no_time)

    def check_use(self, principal: Principal, role: str) -> None:
        """Refuse a subscription to a role that lies within another principal's booking."""
        for booking in roles.bookings_over(self._registry, role):
            if not booking.outcome:
                principal.check_owner(booking.owner, f"the booking {booking.name}")

    def check_reserve(self, role: str) -> None:
        """Refuse a reservation in a booking's role, since it would outlast the booking."""
        roles.check_unbooked(self._registry, role, "hold reservations")

    def validate(self) -> None:
        self._registry.validate()


def _no_time() -> tuple[()]:
    """At this pace the allocator follows the plans as they stand."""
    return ()


def _may_return(agent: Agent | None) -> bool:
    """A node that is started again is a new one to Ray, and brings the same agent back."""
    return agent is not None and (
        agent.presence is Presence.RECOVERING or agent.gone_reason is GoneReason.NODE_DIED
    )
