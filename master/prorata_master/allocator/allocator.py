"""The allocator's one way in."""

import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain

from prorata_core.pieces import Pieces, finish
from prorata_core.resources import Quantities, Resources
from prorata_core.roles import lineage
from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.cycle.pacing import Cycles
from prorata_master.allocator.cycle.prefetch import most_followers
from prorata_master.allocator.model import (
    BookedCapacity,
    Demand,
    Explanation,
    Grant,
    Policy,
    Quarantine,
    Reclaim,
    RolePolicy,
    Subscription,
    TaskTerms,
    TreeReport,
    UnmetDemand,
    WhatIf,
    as_revocable,
)
from prorata_master.allocator.placement.scoring import stranded
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.preemption.promotion import Promoter
from prorata_master.allocator.preemption.reclaim import Reclaimer
from prorata_master.allocator.preemption.stale_offers import over_quota, overdrawn
from prorata_master.allocator.reports.audit import audit
from prorata_master.allocator.reports.explain import Explainer
from prorata_master.allocator.reports.forecast import Forecast
from prorata_master.allocator.reports.lending import with_advice
from prorata_master.allocator.reports.report import tree_report, unmet_demand
from prorata_master.allocator.reports.what_if import what_if
from prorata_master.allocator.reports.witnesses import Witnesses
from prorata_master.allocator.state.amounts import add, charge_for, set_member
from prorata_master.allocator.state.booked import bookable, set_booked_capacity
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import (
    DEFAULT_POLICY,
    NO_TERMS,
    UNSUBSCRIBED,
    Allocation,
    Pool,
)
from prorata_master.allocator.state.gpu_slots import GPUS, is_fraction, usable_gpus

OFFERS_PER_STEP = 512
"""The master cuts a cycle short after this many, and goes on with it in its next step."""


class Allocator:
    """Decides who is offered what. The caller has validated all input but role policies."""

    def __init__(self, policy: Policy) -> None:
        self._state = ClusterState(policy)
        self._holds = Holds(self._state)
        self._claims = Claims(self._state)
        self._cycles = Cycles(self._state, self._holds, self._claims)
        self._reclaimer = Reclaimer(self._state, self._claims)
        self._promoter = Promoter(self._state, self._claims)
        self._forecast: Forecast | None = None  # It is kept until a grant or a demand changes.
        self._forecast_of = 0
        self._witnesses = Witnesses(self._state)
        self.settings_revision = 0
        """It grows with each change of a role's policy or name, or of a principal's grants."""
        self._pools = self._state.pools
        self._clients = self._state.clients
        self._principals = self._clients.principals

    # Roles

    def set_roles(self, policies: Mapping[str, RolePolicy]) -> None:
        """Replace these roles' policies, all or none. A default policy forgets the role.

        Raises `Invalid` or `Conflict` if the tree that would result breaks a rule.
        """
        bursts = {name: self.role_policy(name).burst_revocable for name in policies}
        if self._state.tree.set_policies(policies):
            self.settings_revision += 1
            for name, policy in policies.items():
                self._principals.name_roles(("policy", name), [name] * (policy != DEFAULT_POLICY))
                if policy.burst_revocable != bursts[name]:
                    for client in self._clients.matching(None, name):
                        self._clients.wake(client)  # Its demands may now borrow, or be firm.
            self._state.loosen_quota()
            self._cycles.reconsider()
            self._holds.reconsider()
            self._promoter.reconsider()
            self._reclaimer.reconsider()

    def name_role(self, role: str, named: bool) -> None:
        """A named role has a share of its own, even with the default policy."""
        self.settings_revision += 1
        self._principals.name_roles(("role", role), [role] * named)

    def set_principal(self, name: str, granted: Collection[str], operator: bool) -> None:
        """One that is not an operator has one share in each named role. Grants name roles."""
        if operator == (name in self._principals.names):
            for agent in self._pools.operators_only:
                self._restrictions_changed(agent)
        self.settings_revision += 1
        self._principals.set_principal(name, operator)
        self._principals.name_roles(("principal", name), granted)

    def role_policy(self, role: str) -> RolePolicy:
        """The role's policy as set, or the default."""
        return self._state.tree.policy(role)

    def change_unaccounted(self, held: Mapping[str, Mapping[str, int]], sign: int) -> None:
        """Count what these roles may be holding on an agent that has not reported, or stop that."""
        unaccounted = self._state.tree.unaccounted
        for role, amounts in held.items():
            add(unaccounted.setdefault(role, {}), amounts, sign)
            if not unaccounted[role]:
                del unaccounted[role]
        if held and sign < 0:
            self._state.loosen_quota()
            self._holds.reconsider()

    def excess_offers(self) -> list[Grant]:
        """The offers to rescind so that limits and headroom hold after a change of quota."""
        return over_quota(self._state)

    # Pools

    def add_agent(
        self, agent_id: str, total: Resources, hostname: str, attributes: Mapping[str, str]
    ) -> None:
        """Add an agent. `total` includes its local providers' and extra revocable resources."""
        agent = self._pools.by_id[agent_id] = Pool(agent_id, hostname, attributes)
        set_member(self._pools.operators_only, agent, agent.operators_only)
        self._state.set_total(agent, total, agents=1)

    def add_external(self, pool_id: str, total: Resources) -> None:
        """Add an external provider. It is offered only while an active agent reaches it."""
        pool = self._pools.by_id[pool_id] = Pool(pool_id, "", {}, external=True)
        self._pools.externals[pool] = None
        self._state.set_total(pool, total)

    def set_reach(self, pool_id: str, agent_ids: Collection[str]) -> None:
        """Set which agents reach an external provider."""
        pool = self._pools.by_id[pool_id]
        pool.reach = dict.fromkeys(sorted(agent_ids))
        self._pools.rearranged(pool)

    def set_smallest_unit(self, provider: str, unit: Quantities) -> None:
        """Set the least of a provider's resources that is worth offering."""
        if unit != self._pools.smallest_units.get(provider, Quantities()):
            self._pools.smallest_units[provider] = unit
            for pool in self._pools.with_providers:
                self._pools.mark_dirty(pool)

    def set_total(self, pool_id: str, total: Resources) -> list[Grant]:
        """Change a pool's resources. Returns the offers that no longer fit, to be rescinded.

        Tasks may be left holding more than there is; the excess is not offered when they end.
        """
        pool = self._pools.by_id[pool_id]
        if total != pool.total:
            self._state.set_total(pool, total)
            self._reclaimer.check_bookings(pool)
        return overdrawn(pool)

    def set_active(self, pool_id: str, active: bool) -> None:
        """An inactive pool still counts in the totals, and is not offered."""
        pool = self._pools.by_id[pool_id]
        if active != pool.active:
            pool.active = active
            self._pools.rearranged(pool)
            self._holds.forget(pool)
            self._claims.forget(pool)

    def set_quarantine(self, agent_id: str, quarantine: Quarantine | None) -> None:
        """The agent still counts in the totals. The caller rescinds the offers that are out."""
        agent = self._pools.by_id[agent_id]
        if quarantine != agent.quarantine:
            agent.quarantine = quarantine
            set_member(self._pools.quarantined, agent, quarantine is not None)
            self._restrictions_changed(agent)

    def _restrictions_changed(self, agent: Pool) -> None:
        self._state.revision += 1
        self._pools.rearranged(agent)
        self._holds.forget(agent)
        self._claims.forget(agent)
        self._reclaimer.reconsider()

    def remove_pool(self, pool_id: str) -> None:
        """The caller has released its grants. Its filters and bookings go with it."""
        pool = self._pools.by_id[pool_id]
        assert not pool.allocs, f"{pool_id} still has grants"
        self.set_active(pool_id, False)
        self.set_quarantine(pool_id, None)
        self.set_booked_capacity(pool_id, ())
        self._state.filters.clear_pool(pool)
        self._state.set_total(pool, Resources(), agents=-pool.is_agent)
        self._pools.externals.pop(pool, None)
        self._pools.operators_only.pop(pool, None)
        del self._pools.by_id[pool_id]

    def total(self, pool_id: str) -> Resources:
        return self._pools.by_id[pool_id].total

    def cluster_total(self) -> Quantities:
        return Quantities(self._state.order.total)

    def revision_of(self, pool_id: str) -> int:
        """It grows whenever the pool's total, grants or bookings change."""
        return self._pools.by_id[pool_id].revision

    def free(self, pool_id: str) -> Resources:
        """What no offer or task holds. A shared volume is always free."""
        return self._pools.by_id[pool_id].free

    def stranded_gpus(self, agent_id: str, free: Quantities) -> int:
        """The thousandths of GPUs in `free` that have too little CPU or memory beside them."""
        return stranded(self._state, "gpus", free.milli, self.total(agent_id).quantities.milli)

    def gpus_fit(self, agent_id: str, gpus: int) -> bool:
        """Whether one task's thousandths of GPUs are free as whole devices, or on one device."""
        agent = self._pools.by_id[agent_id]
        return usable_gpus(agent.gpu_slots, agent.free.scalars[GPUS], gpus) >= gpus

    # Frameworks

    def set_framework(self, framework_id: str, subscription: Subscription) -> None:
        """Add or update a framework. It loses its filters and demand in roles that it leaves."""
        known = self._clients.by_framework.get(framework_id, {})
        for client in self._clients.subscribed(framework_id, known.keys() - subscription.roles):
            self._state.filters.clear_client(client)
            self._clients.unsubscribe(client)
        for role in sorted(subscription.roles):
            client = self._clients.ensure(framework_id, role)
            if client.subscribe(subscription, self._state.policy.min_allocatable):
                self._clients.wake(client)

    def set_principal_of(self, framework_id: str, principal: str | None) -> None:
        """Say whose a framework is before it has any role or task, and `None` once it has gone."""
        if principal is None:
            del self._principals.of_framework[framework_id]
        else:
            self._principals.of_framework[framework_id] = principal

    def remove_framework(self, framework_id: str) -> None:
        """The framework is offered nothing more. Its grants count until they are released."""
        self.set_framework(framework_id, UNSUBSCRIBED)

    def suppress(self, framework_id: str, roles: Collection[str]) -> None:
        for client in self._clients.subscribed(framework_id, roles):
            client.suppressed = True
            self._clients.changed[client] = None

    def revive(self, framework_id: str, roles: Collection[str]) -> None:
        """Unsuppress these roles and clear their filters."""
        for client in self._clients.subscribed(framework_id, roles):
            client.suppressed, client.reclaims = False, True
            self._state.filters.clear_client(client)
            self._clients.wake(client)

    def declare(self, framework_id: str, role: str, demands: Sequence[Demand] | None) -> None:
        """Replace a framework's demand in a role. With `None` it is offered whole agents again.

        A new demand or a higher count clears the role's filters.
        """
        self._forecast = None
        for client in self._clients.subscribed(framework_id, (role,)):
            if client.backlog.declare(demands or ()) and self._state.filters.clear_client(client):
                self._clients.wake(client)
            if self._state.set_asides and client.searched & client.backlog.renewed:
                client.searched -= client.backlog.renewed
                self._clients.woken[client] = None
            client.reclaims = True
            self._clients.changed[client] = None
            self._reclaimer.consider((client,))
            if client.declares != (demands is not None):
                client.declares = demands is not None
                self._clients.wake(client)

    def demands(self, framework_id: str, role: str) -> Sequence[Demand] | None:
        """The framework's demands as declared, less what has been launched since."""
        client = self._clients.find(framework_id, role)
        return client.backlog.demands() if client and client.declares else None

    def demand_of(self, offer: Grant) -> Demand | None:
        """The demand that a new offer was cut to."""
        pending = self._state.allocs[offer].client.backlog.by_id.get(offer.demand_id or "")
        return pending.demand if pending and offer.demand_id is not None else None

    # Grants

    def allocate(
        self, now: float, *, everything: bool = False, most: int = sys.maxsize
    ) -> list[Grant]:
        """Run one cycle. It costs next to nothing if nothing has changed since the last.

        Only with `everything` does it make offers of nothing but shared volumes, which never run
        out: pass it at most once per interval. After about `most` offers it leaves the rest to the
        next cycle, which is then due at once.
        """
        self._reclaimer.consider(chain(self._clients.woken, self._clients.loosened))
        return self._cycles.run(now, everything, most)

    def reclaim(self, now: float) -> list[Reclaim]:
        """What must be taken back, beyond what already has notice. Call it after `allocate`."""
        return self._reclaimer.run(now, only_for_bookings=self._cycles.is_catching_up(now))

    def promote(self, now: float) -> list[Grant]:
        """Make borrowed tasks firm where quota now has room, and return their changed grants.

        Call it after `reclaim`, and before `allocate` too, so that old work goes ahead of new.
        """
        return self._promoter.run(now)

    def next_wake(self, *, offers_only: bool = False) -> float | None:
        """When time alone could next change the answer of `allocate`, `reclaim` or `promote`."""
        if offers_only:
            return self._cycles.next_wake()
        times = (self._cycles.next_wake(), self._reclaimer.next_wake(), self._promoter.next_wake())
        return min((time for time in times if time is not None), default=None)

    def record_task(
        self,
        framework_id: str,
        role: str,
        pool_id: str,
        resources: Resources,
        *,
        now: float,
        demand_id: str | None = None,
        terms: TaskTerms = NO_TERMS,
        gpu_slot: int | None = None,
        paired_with: Grant | None = None,
    ) -> Grant:
        """Record a task, an executor or a pending operation, started at `now`.

        It never refuses: after a restart the framework may not be back yet, and the pool may
        have shrunk. With `demand_id` it takes one off that demand's count. A fraction of a GPU is
        put on a slot, unless it has `gpu_slot` from before a restart.
        """
        client, pool = self._clients.ensure(framework_id, role), self._pools.by_id[pool_id]
        grant = Grant(framework_id, role, pool_id, resources, demand_id, paired_with=paired_with)
        drawn, charge = pool.source_of(resources), charge_for(resources)
        alloc = Allocation(grant, client, pool, drawn, charge, False, now, terms)
        self._state.enter(alloc)
        if pool.is_agent and is_fraction(gpus := resources.scalars[GPUS]):
            grant.gpu_slot = pool.share_gpu(alloc, gpus, gpu_slot)
        if charge.revocable:
            self._promoter.started(alloc)
            self._reclaimer.check_bookings(pool)
        client.reclaims = True
        if demand_id is not None:
            client.backlog.launched(demand_id)
            self._clients.changed[client] = None
        return grant

    def most_followers(self, offer: Grant) -> int:
        """How many more tasks may run in turn after each that a new offer has room for."""
        return most_followers(self._state, self._state.allocs[offer])

    def count_launches(self, offer: Grant, tasks: int) -> None:
        """Take tasks that hold nothing yet off the count of an offer's demand."""
        for client in self._clients.subscribed(offer.framework_id, (offer.role,)):
            client.backlog.launched(offer.demand_id or "", tasks)
            self._clients.changed[client] = None

    def pass_on(self, grant: Grant, now: float) -> None:
        """A firm task has ended, and one on the same terms has started in its grant."""
        alloc = self._state.allocs[grant]
        self._state.usage.task_ended(alloc.client, alloc.started)
        alloc.started = now
        if alloc.terms.duration:
            self.set_duration(grant, alloc.terms.duration)

    def release(self, grant: Grant) -> None:
        """An offer or a task has ended."""
        alloc = self._state.allocs[grant]
        self._promoter.ended(alloc)
        self._state.remove(alloc)
        if not alloc.is_offer:
            self._state.usage.task_ended(alloc.client, alloc.started)
        self._clients.prune(alloc.client)

    def refuse(self, offer: Grant, unused: Resources, seconds: float, now: float) -> None:
        """The framework turned down this part of a released offer.

        Unless `seconds` is 0, nothing within `unused` is offered to it in that role and pool
        for that long, and for at least one interval.
        """
        self._turn_down(offer, unused, seconds, now)

    def pass_over(self, offer: Grant, now: float) -> None:
        """A released offer expired unanswered: its resources go to someone else first."""
        self._turn_down(offer, None, self._state.policy.interval_seconds, now)

    def set_duration(self, grant: Grant, seconds: float) -> None:
        """A running task has a new time limit."""
        alloc = self._state.allocs[grant]
        self._state.timed_tasks.put(alloc, alloc.started + seconds)
        alloc.terms = replace(alloc.terms, duration=seconds)
        self._forecast = None
        # Reservations were made for when it would end.
        self._holds.forget(alloc.pool)
        self._pools.mark_dirty(alloc.pool)

    def make_revocable(self, grant: Grant, role: str) -> None:
        """Move a running task to `role`, as borrowed. It is never promoted."""
        old = self._state.allocs[grant]
        deadline = self._state.preempting.get(old)
        self._promoter.ended(old)
        self._state.remove(old)
        grant.role, grant.resources = role, as_revocable(grant.resources)
        client = self._clients.ensure(grant.framework_id, role)
        terms = replace(old.terms, promotable=False)
        new = replace(old, client=client, charge=charge_for(grant.resources), terms=terms)
        self._state.enter(new)
        self._state.revocable[new] = None
        if deadline is not None:
            self._state.preempting[new] = deadline
        self._clients.prune(old.client)
        self._reclaimer.check_bookings(new.pool)
        self._reclaimer.reconsider()

    # Bookings

    def set_booked_capacity(self, agent_id: str, bookings: Sequence[BookedCapacity]) -> None:
        """Replace an agent's bookings.

        A role that has bookings gets firm offers of the resources that they name only inside them.
        """
        agent = self._pools.by_id[agent_id]
        if tuple(bookings) != agent.bookings:
            set_booked_capacity(self._state, agent, bookings)
            if self._pools.avoided:
                self._pools.rearranged(agent)
            self._claims.forget(agent)
            self._reclaimer.check_bookings(agent)
            self._reclaimer.reconsider()

    def bookable(self, agent_id: str) -> Quantities:
        """The agent's own unreserved scalars, less firm tasks that run outside its bookings."""
        return bookable(self._pools.by_id[agent_id])

    # Questions

    def grants(self, role: str) -> list[Grant]:
        """The offers and tasks of a role's subtree, oldest first."""
        top = self._state.tree.by_name.get(role)
        clients = [c for node in top.subtree() for c in node.clients.values()] if top else []
        allocs = (alloc for client in clients for alloc in client.allocs)
        return [alloc.grant for alloc in sorted(allocs, key=lambda alloc: alloc.started)]

    def report(self) -> Pieces[TreeReport]:
        return tree_report(self._state)

    def report_on(self, roles: Iterable[str]) -> TreeReport:
        """It has only these roles and their ancestors."""
        return finish(tree_report(self._state, {each for role in roles for each in lineage(role)}))

    def explain(
        self, now: float, *, framework_id: str | None = None, role: str | None = None
    ) -> Pieces[list[Explanation]]:
        """Why a framework's demands, or those in a role's subtree, are waiting."""
        self._clients.settle_changed()
        self._state.order.refresh()
        if self._forecast is None or self._forecast_of != self._state.revision:
            self._forecast = Forecast(self._state, self._holds, self._witnesses, now)
            self._forecast_of = self._state.revision
        explainer = Explainer(self._state, self._claims, self._witnesses, self._forecast, now)
        explanations = []
        for client in self._clients.matching(framework_id, role):
            whys = []
            for why in explainer.explain(client) if client.subscription is not UNSUBSCRIBED else ():
                whys.append(why)
                yield
                self._clients.settle_changed()
                self._state.order.refresh()
            explanations += with_advice(whys, client.role, self._reclaimer.protected(client, now))
        return explanations

    def what_if(self, now: float, work: Sequence[WhatIf]) -> list[Explanation]:
        """Why and until when work would wait, behind all that is declared. It leaves no trace."""
        self._clients.settle_changed()
        self._state.order.refresh()
        return what_if(self._state, self._holds, self._claims, self._witnesses, work, now)

    def unmet_demand(self) -> Pieces[list[UnmetDemand]]:
        """What is waiting and limits would allow, for the autoscaler."""
        return unmet_demand(self._state)

    @property
    def unsettled_cycles(self) -> int:
        """How many cycles were stopped by their cap of rounds. Each shows a bug."""
        return self._state.unsettled_cycles

    def validate(self) -> None:
        """Recompute every derived total from the grants, and assert that it matches."""
        audit(self._state)

    def _turn_down(
        self, offer: Grant, unused: Resources | None, seconds: float, now: float
    ) -> None:
        pool = self._pools.by_id.get(offer.pool_id)
        for client in self._clients.subscribed(offer.framework_id, (offer.role,)):
            if offer.reclaimed and (unused is None or offer.resources <= unused):
                client.reclaims = False
            if pool and seconds and (unused is None or unused):
                self._state.filters.add(client, pool, unused, seconds, now)
