"""The follower on the real allocator, watched between every two of its updates."""

from contextlib import suppress

from hypothesis import given, settings
from hypothesis import strategies as st

from prorata_core.errors import ProrataError
from prorata_core.pieces import finish
from prorata_core.resources import Quantities, parse_resources
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import BookedCapacity, Policy, RolePolicy
from prorata_master.plan.follower import PlanFollower
from prorata_master.plan.model import PlanTerms
from tests.master.plan.plans import Registry, ask, q, stage

GRACE = 3
LEAD = 5
UNBOOKED = "eng/.unbooked"


class Watched(Allocator):
    def __init__(self):
        super().__init__(Policy(reclaim_grace_seconds=GRACE))
        self.log, self.cpus, self.booked_capacity = [], {}, {}
        self.after_each_update = lambda: None

    def set_roles(self, policies):
        super().set_roles(policies)
        for role, policy in policies.items():
            cpus = policy.guarantee["cpus"] // 1000
            if role != "eng" and cpus != self.cpus.get(role, 0):
                self.cpus[role] = cpus
                self.log.append((role, cpus))
        self.after_each_update()

    def set_booked_capacity(self, agent_id, booked_capacity):
        super().set_booked_capacity(agent_id, booked_capacity)
        self.booked_capacity[agent_id] = list(booked_capacity)
        self.log.append(("booked_capacity", agent_id))

    def booked(self):
        return {role: n for role, n in self.cpus.items() if n and role != UNBOOKED}


class World:
    def __init__(self, target, *agents):
        self.allocator, self.registry, self.clock = Watched(), Registry(), 0
        self.follower = PlanFollower(self.registry, self.allocator, GRACE, self.expire)
        self.follower.read_clock(0)
        self.set_target(target)
        for i, cpus in enumerate(agents):
            self.add_agent(f"a{i}", cpus)
        self.step(0)

    def expire(self, role, rooms):
        self.allocator.log.append(("expire", role))

    def set_target(self, cpus):
        target = q(f"cpus:{cpus}")
        self.follower.suspend_guarantees()
        self.allocator.set_roles({"eng": RolePolicy(guarantee=target)})
        self.follower.set_terms({"eng": PlanTerms(target)})

    def add_agent(self, agent_id, cpus):
        self.allocator.add_agent(agent_id, parse_resources(f"cpus:{cpus}"), agent_id, {})
        self.follower.set_agent(agent_id, q(f"cpus:{cpus}"))

    def remove_agent(self, agent_id):
        self.follower.remove_agent(agent_id)
        self.allocator.remove_pool(agent_id)

    def book(self, definition):
        self.registry.create(definition, "ads-team", self.follower.now)
        self.step(self.clock)

    def step(self, clock):
        """What the step did to the allocator."""
        self.clock, self.allocator.log = clock, []
        self.changes = self.follower.step(clock)
        return self.allocator.log


def test_a_step_expires_then_releases_then_grows_from_the_smallest_then_lends():
    world = World(10, 10)
    world.book(ask("old", stage(9, 30)))
    for name, count in [("large", 5), ("small", 1), ("medium", 2)]:
        world.book(ask(name, stage(count, 30), start=30))
    assert world.step(30) == [
        ("expire", "eng/old"),
        ("eng/old", 0),
        ("eng/small", 1),
        ("eng/medium", 2),
        ("eng/large", 5),
        (UNBOOKED, 2),
        ("booked_capacity", "a0"),
    ]


def test_a_loss_is_taken_before_anything_else_so_what_it_drops_expires_in_the_same_step():
    world = World(10, 7, 3)
    for count in (6, 3, 1):
        world.book(ask(f"n{count}", stage(count, 60)))
    world.remove_agent("a1")
    assert world.step(5)[0] == ("expire", "eng/n3")
    assert world.allocator.booked() == {"eng/n6": 6, "eng/n1": 1}
    assert (
        "lost agent a1 and shrank from cpus:10 to cpus:7" in world.registry.get("n3").notice.message
    )


def test_room_is_lent_until_the_grace_and_a_margin_before_its_booking():
    world = World(10, 10)
    world.book(ask("x", stage(6, 30), start=100))
    assert world.follower.next_wake() == 100 - LEAD
    assert world.step(99 - LEAD) == []
    assert world.allocator.booked_capacity["a0"] == [BookedCapacity(UNBOOKED, q("cpus:10"), True)]
    world.step(100 - LEAD)
    assert world.allocator.booked_capacity["a0"] == [
        BookedCapacity("eng/x", q("cpus:6"), False),
        BookedCapacity(UNBOOKED, q("cpus:4"), True),
    ]
    assert (world.allocator.booked(), world.follower.next_wake()) == ({}, 100)


def test_a_booking_that_follows_another_holds_only_what_it_needs_beyond_it():
    world = World(10, 10)
    world.book(ask("first", stage(6, 30)))
    world.book(ask("second", stage(8, 30), start=30))
    world.step(29)
    held = {mark.role: mark.quantities["cpus"] for mark in world.allocator.booked_capacity["a0"]}
    assert held == {"eng/first": 6000, "eng/second": 2000, UNBOOKED: 2000}


def test_a_plan_takes_only_room_that_is_free_of_firm_work_and_grows_as_that_ends():
    world = World(0, 4)
    task = world.allocator.record_task("f", "ops", "a0", parse_resources("cpus:3"), now=0)
    world.set_target(4)
    world.step(0)
    assert world.registry.plans["eng"].capacity == q("cpus:1")
    world.allocator.release(task)
    world.step(world.follower.next_wake())
    assert world.registry.plans["eng"].capacity == q("cpus:4")
    assert world.follower.next_wake() is None


def test_a_lost_agent_is_replaced_by_a_spare_one():
    world = World(4, 4, 4)
    world.book(ask("x", stage(4, 30), start=100))
    world.remove_agent("a0")
    world.step(1)
    (moved,) = world.changes.saved
    assert [(s.agent_id, s.start, s.tasks) for s in moved.slots] == [("a1", 100, 4)]
    assert moved.notice.kind == "moved"


def test_a_clock_that_slips_back_does_not_stop_a_booking_that_has_begun():
    world = World(4, 4)
    world.book(ask("x", stage(4, 30), start=100))
    world.step(100)
    assert world.step(98) == []


actions = st.one_of(
    st.tuples(
        st.sampled_from(["create", "create", "update"]),
        st.sampled_from("wxyz"),
        st.builds(stage, st.integers(1, 6), st.integers(1, 100)),
        st.integers(-5, 40),
        st.sampled_from([0, 0, 100]),
    ),
    st.tuples(st.just("cancel"), st.sampled_from("wxyz")),
    st.tuples(st.just("tick"), st.integers(1, 40) | st.integers(-200, 200)),
    st.tuples(st.just("wake")),
    st.tuples(st.just("toggle"), st.sampled_from(["a0", "a1", "a2"])),
    st.tuples(st.just("target"), st.integers(1, 12)),
)


def act(world, agents, kind, *details):
    now = world.follower.now
    if kind in ("create", "update"):
        name, work, delay, slack = details
        deadline = now + delay + work.duration_seconds + slack
        definition = ask(name, work, start=now + delay, deadline=deadline)
        if kind == "update":
            world.registry.update(definition, now)
        else:
            world.registry.create(definition, "ads-team", now)
    elif kind == "cancel":
        world.registry.cancel(details[0], now)
    elif kind == "tick":
        world.clock += details[0]
    elif kind == "wake":
        world.clock = world.follower.next_wake() or world.clock
    elif kind == "target":
        world.set_target(details[0])
    else:
        agents ^= {details[0]}
        world.add_agent(details[0], 4) if details[0] in agents else world.remove_agent(details[0])


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(st.lists(actions, min_size=10, max_size=40))
def test_whatever_happens_the_allocator_matches_the_plan_and_never_passes_it(script):
    world, agents = World(8, 4, 4, 4), {"a0", "a1", "a2"}
    allocator, plan = world.allocator, world.registry.plans["eng"]
    world.step(1000)

    def never_more_than_the_plan():
        assert sum(allocator.cpus.values()) * 1000 <= plan.terms.target["cpus"]
        if allocator.booked().items() - before.items():  # it has begun to change them
            assert sum(allocator.booked().values()) * 1000 <= plan.capacity["cpus"]

    for action in script:
        allocator.after_each_update = lambda: None
        with suppress(ProrataError):
            act(world, agents, *action)
        before, allocator.after_each_update = allocator.booked(), never_more_than_the_plan
        world.step(world.clock)

        now = world.follower.now
        world.registry.validate()
        allocator.validate()
        assert not finish(plan.table.overbooked(now))
        assert plan.capacity["cpus"] == min(plan.terms.target["cpus"], 4000 * len(agents))
        running = {
            booking.definition.task_role: tasks
            for booking in world.registry.live.values()
            if (tasks := sum(s.tasks for s in booking.slots if s.start <= now < s.end))
        }
        assert allocator.booked() == running
        for agent_id in agents:
            marks = Quantities.sum(mark.quantities for mark in allocator.booked_capacity[agent_id])
            assert marks == plan.shares.get(agent_id, Quantities())
