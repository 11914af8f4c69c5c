"""Random sequences of every operation, against invariants worked out from the grants alone."""

import copy
from functools import partial

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from prorata_core.errors import Conflict, Invalid
from prorata_core.pieces import finish, take_turn
from prorata_core.resources import Quantities, Resources
from prorata_core.roles import is_within, lineage, parent
from prorata_master.allocator.model import (
    BookedCapacity,
    Demand,
    Quarantine,
    Restriction,
    Scope,
    Subscription,
)
from tests.master.allocator.cluster import Cluster, is_borrowed, q, quota, r

ROLES = st.sampled_from(["a", "a/x", "a/x/p", "a/y", "b", "c"])
FRAMEWORKS = st.sampled_from(["f", "g", "h"])
INDEX = st.integers(0, 30)
TOTALS = st.sampled_from(
    [
        "cpus:4;gpus:2",
        "cpus:6;ports:[1-4]",
        "cpus:2;cpus(a):2;cpus(a,a/x):1",
        "cpus:3;cpus{REV}:2;gpus@card:1",
        "cpus:4;disk:5;disk(a)[all]<SHARED>:3;disk(b)[own]:2",
    ]
)
QUOTAS = st.sampled_from(["", "", "cpus:1", "cpus:3", "cpus:6;gpus:1", "seats:1"])
DEMANDS = st.builds(
    dict,
    shape=st.sampled_from(
        ["cpus:1", "cpus:3", "cpus:1;gpus:1", "gpus:0.4", "cpus:1;ports:2", "cpus:1;seats:1"]
    ).map(q),
    count=st.integers(1, 6),
    gang=st.sampled_from([1, 1, 2]),
    priority=st.integers(0, 1),
    duration=st.sampled_from([None, None, 2, 500]),
    owner=st.sampled_from(["", "ana", "ben"]),
    spread=st.sampled_from(["", "", "", "hostname"]),
    job=st.sampled_from(["", "", "j"]),
    revocable=st.sampled_from(["never", "by_role", "by_role", "allowed", "only"]),
    volumes=st.sampled_from([(), (), (), ("all",), ("own",)]),
    avoid=st.sampled_from([(), (), ("a0",), ("a0", "a1")]).map(frozenset),
)
RESTRICTIONS = st.sampled_from(
    [
        None,
        Restriction(True, "on trial"),
        Restriction(False, "paused"),
        Restriction(False, "suspected", proven=False),
    ]
)


def is_firm(kind):
    return not (kind.revocable or kind.reservations)


class Operations(RuleBasedStateMachine):
    @initialize(
        fairness=st.sampled_from(["hdrf", "mesos"]),
        minimum=st.sampled_from([(), (q("cpus:1"),)]),
        totals=st.lists(TOTALS, min_size=1, max_size=3),
        roles=st.lists(ROLES, min_size=3, max_size=3),
        burst=st.booleans(),
    )
    def start(self, fairness, minimum, totals, roles, burst):
        self.cluster = Cluster(
            *totals,
            fairness=fairness,
            min_allocatable=minimum,
            reclaim_grace_seconds=2,
            burst_revocable=burst,
        )
        self.allocator = self.cluster.allocator
        self.agents = [f"a{number}" for number in range(len(totals))]
        self.cluster.add_external("solver", "seats@solver:2", "a0", "a2", "a3")
        self.roles = {}
        self.shrunk = False
        self.readers = {}
        for name, role in zip("fgh", roles, strict=True):
            self.subscribe(name, {role}, revocable=True)

    @invariant()
    def questions_survive_any_change_between_their_pieces(self):
        allocator = self.allocator
        explain = partial(allocator.explain, self.cluster.now)
        for name, ask in enumerate((explain, allocator.report, allocator.unmet_demand)):
            if take_turn(self.readers.setdefault(name, ask()), lambda: range(1)):
                del self.readers[name]

    def grants(self):
        return [*self.cluster.offers, *(g for task in self.cluster.tasks.values() for g in task)]

    def pools(self):
        return [*self.agents, "provider:solver"]

    def rescind(self, offers):
        bundles = {offer.bundle for offer in offers} - {0}
        for offer in [o for o in self.cluster.offers if o in offers or o.bundle in bundles]:
            self.cluster.drop(offer)

    @rule(total=TOTALS)
    def add_agent(self, total):
        self.agents.append(f"a{self.cluster.agents}")
        self.cluster.add_agent(total)

    @rule(index=INDEX, change=st.sampled_from(["remove", "pause", "resume"]) | TOTALS)
    def change_agent(self, index, change):
        if not self.agents:
            return
        agent = self.agents[index % len(self.agents)]
        if change == "remove":
            self.rescind([offer for offer in self.cluster.offers if offer.pool_id == agent])
            for task in [task for task in self.cluster.tasks if task.pool_id == agent]:
                self.cluster.finish(task)
            self.agents.remove(agent)
            self.allocator.remove_pool(agent)
        elif change in ("pause", "resume"):
            self.allocator.set_active(agent, change == "resume")
        else:
            self.shrunk |= any(task.pool_id == agent for task in self.cluster.tasks)
            self.rescind(self.allocator.set_total(agent, r(change)))

    @rule(index=INDEX, launches=st.none() | RESTRICTIONS, everyone=RESTRICTIONS)
    def quarantine(self, index, launches, everyone):
        if self.agents:
            commands = {Scope(): everyone} if everyone else {}
            quarantine = Quarantine(launches, commands) if launches or everyone else None
            self.allocator.set_quarantine(self.agents[index % len(self.agents)], quarantine)

    @rule(
        role=ROLES,
        guarantee=QUOTAS,
        limit=QUOTAS,
        weight=st.integers(1, 3),
        burst=st.sampled_from([None, None, None, False, True]),
        min_run=st.sampled_from([None, None, 2]),
    )
    def set_role(self, role, guarantee, limit, weight, burst, min_run):
        before = finish(self.allocator.report())
        try:
            policy = quota(
                guarantee, limit, weight=weight, burst_revocable=burst, min_run_seconds=min_run
            )
            self.allocator.set_roles({role: policy})
        except (Invalid, Conflict):
            assert finish(self.allocator.report()) == before
        else:
            self.rescind(self.allocator.excess_offers())

    @rule(index=INDEX, role=ROLES, cpus=st.integers(0, 2), lendable=st.booleans())
    def booking(self, index, role, cpus, lendable):
        if self.agents:
            agent = self.agents[index % len(self.agents)]
            amount = q(f"cpus:{cpus}") & self.allocator.bookable(agent)
            self.allocator.set_booked_capacity(
                agent, [BookedCapacity(role, amount, lendable)] if amount else []
            )

    @rule(name=FRAMEWORKS, roles=st.sets(ROLES, max_size=2), revocable=st.booleans())
    def subscribe(self, name, roles, revocable):
        self.roles[name] = sorted(roles)
        takes = Subscription(frozenset(roles), takes_revocable=revocable, takes_external=True)
        self.allocator.set_framework(name, takes)

    @rule(name=FRAMEWORKS, revive=st.booleans())
    def suppress_or_revive(self, name, revive):
        (self.allocator.revive if revive else self.allocator.suppress)(name, self.roles[name])

    @rule(
        name=FRAMEWORKS,
        asks=st.none() | st.lists(DEMANDS, min_size=1, max_size=3),
        then=st.booleans(),
    )
    def declare(self, name, asks, then):
        shapes = self.cluster.shapes
        for role in self.roles[name]:
            demands = [Demand(f"d{len(shapes) + n}", **ask) for n, ask in enumerate(asks or ())]
            shapes |= {demand.id: demand for demand in demands}
            self.allocator.declare(name, role, demands if asks else None)
        if then:
            self.cycle(0, accept=True)

    @rule(seconds=st.sampled_from([0, 0, 1, 3, 100]), accept=st.booleans())
    def cycle(self, seconds, accept):
        cluster = self.cluster
        cluster.now += seconds
        for task in [task for task, due in cluster.deadlines.items() if due <= cluster.now]:
            cluster.finish(task)
        self.promote()
        before = self.margins()
        offers = cluster.allocate()
        for key, margin in self.margins().items():
            assert margin >= min(before.get(key, 0), 0), key
        self.check_nothing_was_missed()
        for offer in offers:
            if accept and offer.demand_id and not offer.paired_with:
                cluster.accept(offer)
        for reclaim in self.allocator.reclaim(cluster.now):
            if reclaim.grant in cluster.tasks:
                assert is_borrowed(*cluster.tasks[reclaim.grant])
                assert reclaim.grant not in cluster.deadlines
                cluster.deadlines[reclaim.grant] = reclaim.deadline
            else:
                self.rescind([reclaim.grant])
        self.promote()
        assert all(why.reason and why.remedy for why in finish(self.allocator.explain(cluster.now)))
        assert all(unmet.tasks > 0 for unmet in finish(self.allocator.unmet_demand()))

    def promote(self):
        cluster, before = self.cluster, self.margins()
        for grant in self.allocator.promote(cluster.now):
            task = grant.paired_with or grant
            assert task not in cluster.deadlines
            assert not is_borrowed(*cluster.tasks[task])
            assert cluster.shapes[task.demand_id].revocable in ("by_role", "allowed")
        for key, margin in self.margins().items():
            assert margin >= min(before.get(key, 0), 0), key

    def check_nothing_was_missed(self):
        """A cycle looks only at what is new. One that looks at everything must find no more."""
        twin = copy.deepcopy(self.allocator)
        twin._holds.reconsider()  # The allocator does this only once an interval.
        twin.allocate(self.cluster.now)
        twin._pools.layout += 1
        for pool in twin._pools.by_id.values():
            twin._pools.mark_dirty(pool)
        for client in twin._clients:
            twin._clients.wake(client)
        missed = twin.allocate(self.cluster.now)
        assert [o for o in missed if not any(kind.shared for kind in o.resources)] == []

    @rule(index=INDEX, answer=st.sampled_from([0, 5, "expire", "launch", "launch"]))
    def answer(self, index, answer):
        offers = [offer for offer in self.cluster.offers if not offer.paired_with]
        if not offers:
            return
        offer = offers[index % len(offers)]
        if answer != "launch":
            self.rescind([offer])
            if answer == "expire":
                self.allocator.pass_over(offer, self.cluster.now)
            else:
                self.allocator.refuse(offer, offer.resources, answer, self.cluster.now)
        elif offer.demand_id:
            self.cluster.accept(offer)
        else:
            volumes = offer.resources.where(lambda kind: kind.volume)
            used = offer.resources.take_up_to(q("cpus:2;gpus:1;seats:1")) + volumes
            self.cluster.drop(offer)
            task = self.allocator.record_task(
                offer.framework_id, offer.role, offer.pool_id, used, now=0
            )
            self.cluster.tasks[task] = [task]

    @rule(index=INDEX, expire_to=st.none() | st.none() | ROLES)
    def finish(self, index, expire_to):
        if tasks := list(self.cluster.tasks):
            task = tasks[index % len(tasks)]
            if expire_to and task.resources.where(is_firm).scalars:
                for grant in self.cluster.tasks[task]:
                    self.allocator.make_revocable(grant, expire_to)
            else:
                self.cluster.finish(task)

    def held(self, role, counts):
        grants = (grant for grant in self.grants() if is_within(grant.role, role))
        return Quantities.sum(grant.resources.where(counts).scalars for grant in grants)

    def total(self, counts):
        return Quantities.sum(self.allocator.total(p).where(counts).scalars for p in self.pools())

    def consumed(self, role):
        return self.held(role, is_firm) + self.total(lambda k: k.role and is_within(k.role, role))

    def need(self, role):
        names = [name for leaf in ("a/x/p", "a/y", "b", "c") for name in lineage(leaf)]
        below = Quantities.sum(self.need(name) for name in set(names) if parent(name) == role)
        return (self.allocator.role_policy(role).guarantee - self.consumed(role)) | below

    def margins(self):
        """What no cycle may take below zero: room under each limit, and spare headroom."""
        total, used, need = self.total(is_firm), self.held("", is_firm), self.need("")
        margins = {name: total[name] - used[name] - need[name] for name in need}
        for role in ("a", "a/x", "a/x/p", "a/y", "b", "c"):
            used = self.consumed(role) + self.held(role, lambda kind: kind.revocable)
            for name, limit in self.allocator.role_policy(role).limit.items():
                margins[role, name] = limit - used[name]
        return margins

    @invariant()
    def nothing_is_allocated_twice(self):
        for pool in [] if self.shrunk else self.pools():
            total = self.allocator.total(pool).where(lambda kind: not kind.shared)
            held = [
                g.resources.where(lambda k: not k.shared)
                for g in self.grants()
                if g.pool_id == pool
            ]
            assert Resources.sum(held).where(lambda kind: not kind.revocable) <= total
            free = self.allocator.free(pool).where(lambda kind: not kind.shared)
            assert Quantities.sum(some.quantities for some in [*held, free]) == total.quantities

    @invariant()
    def the_report_matches_a_naive_recomputation(self):
        self.allocator.validate()
        report = finish(self.allocator.report())
        assert report.required_headroom == self.need("")
        assert report.available_headroom == self.total(is_firm) - self.held("", is_firm)
        for role in report.roles:
            assert role.consumed == self.consumed(role.role)
            assert self.shrunk or role.allocated <= report.total

    def teardown(self):
        if hasattr(self, "cluster"):
            for grant in self.grants():
                self.allocator.release(grant)
            self.allocator.validate()
            assert not any(role.allocated for role in finish(self.allocator.report()).roles)


TestOperations = Operations.TestCase
TestOperations.settings = settings(
    max_examples=40,
    stateful_step_count=50,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
