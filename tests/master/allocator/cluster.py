"""Plays the master round an allocator: frameworks accept what they declared, and victims die."""

from dataclasses import replace

from prorata_core.pieces import finish
from prorata_core.resources import Quantities, Resources, format_resources, parse_resources
from prorata_core.resources.quantities import parse_amounts
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import (
    BookedCapacity,
    Demand,
    Policy,
    RolePolicy,
    Subscription,
    TaskTerms,
)

GRACE = 30

q = Quantities.parse
r = parse_resources


def quota(guarantee="", limit="", **more):
    return RolePolicy(guarantee=q(guarantee), limit=parse_amounts(limit), **more)


def booking(role, quantities, lendable=False):
    return BookedCapacity(role, q(quantities), lendable)


def shown(offers):
    return sorted((o.framework_id, o.pool_id, format_resources(o.resources)) for o in offers)


def preempted(cluster):
    return sorted(reclaim.grant.demand_id for reclaim in cluster.reclaims)


def is_borrowed(*grants):
    return any(kind.revocable for grant in grants for kind in grant.resources)


class Cluster:
    """Agents are a0, a1 and so on. A framework is named after its role unless told otherwise."""

    def __init__(self, *agents, roles=None, **policy):
        self.allocator = Allocator(Policy(**policy))
        self.allocator.set_roles(roles or {})
        self.now = 0.0
        self.agents = 0
        self.frameworks = {}
        self.shapes = {}
        self.offers = []
        self.tasks = {}
        self.deadlines = {}
        self.killed = []
        self.reclaims = []
        self.promoted = []
        self.relaunching = set()
        for resources in agents:
            self.add_agent(resources)

    def add_agent(self, resources, **attributes):
        name = f"a{self.agents}"
        self.agents += 1
        self.allocator.add_agent(name, r(resources), f"{name}.example", attributes)

    def add_external(self, name, resources, *agents):
        self.allocator.add_external(f"provider:{name}", r(resources))
        self.allocator.set_reach(f"provider:{name}", agents)

    def join(self, role, name=None, **takes):
        self.frameworks[name or role] = role
        self.allocator.set_framework(name or role, Subscription(frozenset([role]), **takes))

    def want(self, name, shape, count=1, **more):
        """Add to a framework's demand."""
        if name not in self.frameworks:
            self.join(name, takes_revocable=True, takes_external=True)
        demand = Demand(f"d{len(self.shapes)}", q(shape), count, **more)
        self.shapes[demand.id] = demand
        role = self.frameworks[name]
        self.allocator.declare(name, role, [*(self.allocator.demands(name, role) or ()), demand])
        return demand.id

    def borrow(self, name, shape, count=1, **more):
        self.want(name, shape, count, revocable="only", **more)
        self.run()

    def allocate(self):
        offers = self.allocator.allocate(self.now, everything=True)
        self.offers += offers
        self.allocator.validate()
        return offers

    def drop(self, offer):
        self.offers.remove(offer)
        self.allocator.release(offer)

    def decline(self, offer, seconds=5):
        self.drop(offer)
        self.allocator.refuse(offer, offer.resources, seconds, self.now)

    def accept(self, offer):
        parts = [offer, *(other for other in self.offers if other.paired_with is offer)]
        demand = self.shapes[offer.demand_id]
        terms = TaskTerms(
            demand.priority,
            demand.owner,
            demand.duration,
            demand.job,
            gang_id=str(offer.bundle) if demand.gang > 1 else "",
            promotable=demand.revocable in ("by_role", "allowed"),
        )
        left = {part: part.resources for part in parts}
        for part in parts:
            self.drop(part)
        for _ in range(offer.tasks):
            held = []
            for part in parts:
                cut = left[part].take_up_to(demand.shape)
                left[part] -= cut
                cut += part.resources.where(lambda kind: kind.volume)
                how = {"paired_with": held[0]} if held else {"demand_id": demand.id}
                held.append(self._hold(part, cut, terms=terms, **how))
            self.tasks[held[0]] = held

    def launch(self, offer, resources, refuse_seconds=0):
        self.drop(offer)
        task = self._hold(offer, r(resources))
        self.tasks[task] = [task]
        self.allocator.refuse(offer, offer.resources - task.resources, refuse_seconds, self.now)
        return task

    def _hold(self, offer, resources, **how):
        return self.allocator.record_task(
            offer.framework_id, offer.role, offer.pool_id, resources, now=self.now, **how
        )

    def finish(self, task):
        self.deadlines.pop(task, None)
        for grant in self.tasks.pop(task):
            self.allocator.release(grant)

    def run(self, cycles=1):
        """Each cycle takes a second. Victims use all of their grace."""
        for _ in range(cycles):
            for task in [t for t, deadline in self.deadlines.items() if deadline <= self.now]:
                self._kill(task)
            while self._settle():
                pass
            self.now += 1

    def _settle(self):
        self.promoted += self.allocator.promote(self.now)
        for offer in self.allocate():
            if offer.demand_id and not offer.paired_with:
                self.accept(offer)
        reclaims = self.allocator.reclaim(self.now)
        self.reclaims += reclaims
        for reclaim in reclaims:
            if reclaim.grant in self.tasks:
                self.deadlines[reclaim.grant] = reclaim.deadline
            else:
                self.drop(reclaim.grant)
        self.promoted += self.allocator.promote(self.now)
        return reclaims

    def _kill(self, task):
        self.killed.append(task)
        self.finish(task)
        if task.framework_id in self.relaunching:
            name, role = task.framework_id, task.role
            demands = {demand.id: demand for demand in self.allocator.demands(name, role)}
            count = demands[task.demand_id].count if task.demand_id in demands else 0
            demands[task.demand_id] = replace(self.shapes[task.demand_id], count=count + 1)
            self.allocator.declare(name, role, [*demands.values()])

    def of(self, name):
        return [task for task in self.tasks if task.framework_id == name]

    def holds(self, name, resource="cpus"):
        grants = [grant for task in self.of(name) for grant in self.tasks[task]]
        return Resources.sum(grant.resources for grant in grants).scalars[resource] / 1000

    def borrows(self, name):
        """For each of a framework's tasks, oldest first, whether it is borrowed."""
        return [is_borrowed(*self.tasks[task]) for task in self.of(name)]

    def role(self, name):
        return next(role for role in finish(self.allocator.report()).roles if role.role == name)

    def why(self, name):
        explanation = finish(self.allocator.explain(self.now, framework_id=name))[-1]
        assert explanation.remedy
        return explanation.code, explanation.reason
