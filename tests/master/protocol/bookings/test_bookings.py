"""Bookings through the whole master, under the virtual clock."""

import pytest

from prorata_core.access import ADMIN, Principal
from prorata_core.errors import Conflict, Denied, Invalid, NotFound, OverLimit, StorageError
from prorata_core.wire import bookings_pb2 as pb
from prorata_core.wire import common_pb2
from prorata_master.protocol.state.events import StoreChanged
from tests.master.protocol.world import Watcher, World, demand, operation, task, wire

SALES = Principal("sales-team", roles=("sales",))
RIVAL = Principal("field-team", roles=("sales",))
ADS = Principal("ads-team", roles=("eng",))
GRACE = 15


class Cluster(World):
    """Times are counted from when it was made."""

    def __init__(self, *sizes, guarantee=None, **role):
        super().__init__(reclaim_grace=GRACE)
        self.origin = int(self.now)
        self.agents = {
            f"a{i}": self.agent(f"cpus:{n};mem:9999", f"a{i}") for i, n in enumerate(sizes)
        }
        self.sales = {"guarantee": {"cpus": guarantee or sum(sizes)}, "bookable": True} | role
        self.set_roles({"sales": self.sales})
        self.launched = 0

    def step(self):
        super().step()
        self.master.state.bookings.validate()

    def at(self, seconds):
        self.advance(self.origin + seconds - self.now)

    def definition(self, name, count, start=0, duration=100, shape=None, **fields):
        stage = {"shape": {"amounts": shape or {"cpus": 1}}, "count": count}
        stages = [stage | {"duration_seconds": duration}]
        start = None if start is None else self.origin + start
        return {"name": name, "role": "sales", "stages": stages, "start": start} | fields

    def book(self, *what, by=SALES, call="CREATE", **fields):
        return self.ask(
            "bookings", by, type=call, definition=self.definition(*what, **fields)
        ).booking

    def booking(self, name):
        return self.ask("bookings", type="GET", name=name).booking

    def user(self, name, count):
        wants = [demand("cpus:1;mem:1", count)]
        return self.framework(f"sales/{name}", principal=SALES, demands=wants)

    def borrower(self, count):
        wants = [demand("cpus:1", count, revocable="ONLY")]
        return self.fill(self.framework("eng", can=["REVOCABLE_RESOURCES"], demands=wants))

    def fill(self, framework):
        """Launch on every offer."""
        while framework.offers:
            offer = next(iter(framework.offers.values()))
            infos = []
            for _ in range(offer.task_count):
                self.launched += 1
                infos.append(task(f"t{self.launched}", agent=offer.agent_id.value))
                infos[-1].ClearField("resources")
                infos[-1].resources.extend(offer.resources)
                for resource in infos[-1].resources:
                    resource.scalar.value = 1
            framework.launch(*infos, offers=[offer])
        assert not framework.statuses
        return framework

    def end_the_preempted(self, framework):
        for task_id in preempted(framework):
            holder = next(a for a in self.agents.values() if task_id in task_ids(a))
            holder.update(task_id, "KILLED")

    def roles_of_tasks(self):
        agents = self.master.state.agents.values()
        return sorted(t.role for a in agents for t in a.tasks.values() if not t.ended)


def task_ids(agent):
    return [known.task.task_id.value for known in agent.tasks.values()]


def preempted(framework):
    """Each task's deadline."""
    return {e.preemption.task_id.value: e.preemption.deadline for e in framework.seen("PREEMPTION")}


def offered_tasks(framework):
    assert not any(r.HasField("revocable") for o in framework.offers.values() for r in o.resources)
    return sum(offer.task_count for offer in framework.offers.values())


def news(peer):
    told = [e.booking_updated for e in peer.events if e.HasField("booking_updated")]
    return [pb.Booking.State.Name(booking.state) for booking in told]


def test_borrowers_leave_in_time_and_only_as_many_as_needed():
    cluster = Cluster(10)
    borrower = cluster.borrower(20)
    assert cluster.launched == 10
    cluster.book("x", 6, start=100)
    user = cluster.user("x", 8)
    cluster.at(80)
    assert not preempted(borrower)
    cluster.at(85)
    assert len(preempted(borrower)) == 6
    assert max(preempted(borrower).values()) < cluster.origin + 100
    cluster.end_the_preempted(borrower)
    cluster.at(99.9)
    assert not borrower.offers
    assert not user.offers
    cluster.at(100)
    assert offered_tasks(user) == 6
    cluster.fill(user).world.at(199)
    assert len(preempted(borrower)) == 6


def test_firm_work_stays_off_the_plan_and_bookings_stay_on_it():
    cluster = Cluster(4, 4, guarantee=4)
    other = cluster.framework("eng", demands=[demand("cpus:1", 8)])
    (slot,) = cluster.book("x", 4).slots
    user = cluster.user("x", 8)
    assert (offered_tasks(other), offered_tasks(user)) == (4, 4)
    assert {offer.agent_id.value for offer in user.offers.values()} == {slot.agent_id}


@pytest.mark.parametrize("on_expiry", ["revocable", "kill"])
def test_of_two_bookings_back_to_back_each_gets_all_of_its_time(on_expiry):
    cluster = Cluster(10, on_expiry=on_expiry)
    cluster.book("first", 10, duration=30)
    cluster.book("second", 4, start=30)
    first, second = cluster.fill(cluster.user("first", 10)), cluster.user("second", 4)
    cluster.at(29.9)
    assert not preempted(first)
    cluster.at(30)
    deadlines = [deadline - cluster.origin for deadline in preempted(first).values()]
    assert deadlines == [30] * (4 if on_expiry == "revocable" else 10)
    assert {kill.grace_seconds for kill in cluster.agents["a0"].ordered("kill")} == {0}
    cluster.end_the_preempted(first)
    assert offered_tasks(second) == 4


@pytest.mark.parametrize(
    ("on_expiry", "deadlines"), [("revocable", []), ("kill", [100 + GRACE] * 2)]
)
def test_when_a_booking_ends_its_tasks_borrow_or_die(on_expiry, deadlines):
    cluster = Cluster(4, on_expiry=on_expiry)
    cluster.book("x", 2)
    user = cluster.fill(cluster.user("x", 4))
    cluster.at(200)
    assert cluster.roles_of_tasks() == ["sales", "sales"]
    assert [deadline - cluster.origin for deadline in preempted(user).values()] == deadlines
    assert not user.offers
    assert news(user) == ["ENDED"]


@pytest.mark.parametrize("mishap", ["none", "agent restarts", "agent is away", "master restarts"])
def test_what_outlives_its_booking_is_listed_as_borrowed_from_then_on(mishap):
    cluster = Cluster(4)
    agent = cluster.agents["a0"]
    cluster.book("x", 2)
    user = cluster.framework("sales/x", principal=SALES, failover_timeout=3600)
    custom = {"executor_id": {"value": "e"}, "command": {"value": "e"}, "resources": wire("cpus:1")}
    user.launch(task(agent="a0", executor=custom))
    agent.update("t", "RUNNING")
    user.acknowledge()
    cluster.at(200)
    # A new booking of the same name must not take the old one's tasks for its own.
    cluster.book("x", 2, start=200, duration=1000)
    if mishap == "master restarts":
        cluster.restart()
        user.subscribe()
    elif mishap != "none":
        agent.disconnect()
        cluster.advance(cluster.settings.agent_timeout if mishap == "agent is away" else 1)
    if mishap != "none":
        agent.register()
    user.acknowledge()

    def listed(resources):
        return [(each.allocation_info.role, each.HasField("revocable")) for each in resources]

    state, borrowed = cluster.ask("get_state"), [("sales", True)]
    ((running,), (executor,)) = state.get_tasks.tasks, state.get_executors.executors
    assert running.role == "sales"
    assert listed(running.resources) == listed(executor.executor_info.resources) == borrowed
    assert listed(state.get_agents.agents[0].allocated_resources) == borrowed

    agent.update("t", "FINISHED")
    user.acknowledge()
    agent.report(executor_ended={"launch_id": agent.executors.popitem()[0]})
    (ended,) = cluster.ask("get_tasks", completed=True).completed_tasks
    assert listed(ended.resources) == borrowed
    assert "demotion" not in {kind for kind, _ in cluster.records}


def test_shrinking_a_booking_expires_only_the_excess_and_cancelling_takes_back_offers():
    cluster = Cluster(4)
    cluster.book("x", 3)
    cluster.fill(cluster.user("x", 3))
    cluster.book("x", 2, call="UPDATE")
    assert cluster.roles_of_tasks() == ["sales", "sales/x", "sales/x"]
    cluster.book("y", 1)
    user = cluster.user("y", 1)
    assert user.offers
    cluster.ask("bookings", SALES, type="CANCEL", name="y")
    assert not user.offers


def test_short_notice_is_warned_of_and_borrowers_keep_their_grace():
    cluster = Cluster(4)
    borrower = cluster.borrower(4)
    assert not cluster.book("later", 1, start=500).warnings
    assert "15s to leave" in cluster.book("x", 1).warnings[0]
    assert list(preempted(borrower).values()) == [cluster.origin + GRACE]


def test_a_resource_outside_the_guarantee_is_best_effort():
    (warning,) = Cluster(4).book("x", 1, shape={"cpus": 1, "mem": 64}).warnings
    assert warning.startswith("mem is best effort")


def test_the_owner_is_told_at_once_of_a_future_shortfall():
    cluster = Cluster(6, 4)
    cluster.book("x", 10, start=600)
    owner, stranger = cluster.framework("sales", principal=SALES), Watcher(cluster, ADS)
    operator = Watcher(cluster)
    cluster.ask("mark_agent_gone", agent_id={"value": "a1"})
    assert (news(owner), news(operator), news(stranger)) == (["DROPPED"], ["DROPPED"], [])
    assert "lost agent a1" in cluster.booking("x").notice.message


def test_draining_moves_bookings_to_a_spare_agent():
    cluster = Cluster(4, 4, guarantee=4)
    (slot,) = cluster.book("x", 4, start=600).slots
    cluster.ask("drain_agent", agent_id={"value": slot.agent_id})
    (moved,) = cluster.booking("x").slots
    assert (moved.start, moved.count) == (slot.start, 4)
    assert moved.agent_id != slot.agent_id


def test_an_agent_that_is_back_in_time_drops_nothing_and_one_that_is_not_does():
    cluster = Cluster(4)
    before, agent = cluster.book("x", 4, start=600), cluster.agents["a0"]
    agent.disconnect()
    cluster.at(20)
    agent.register()
    cluster.at(100)
    assert cluster.booking("x") == before
    agent.disconnect()
    cluster.at(200)
    assert cluster.booking("x").state == pb.Booking.DROPPED


def test_a_restart_keeps_bookings_and_expires_those_that_ended_meanwhile():
    cluster = Cluster(4, 4)
    cluster.book("short", 2, duration=10)
    daily = {"period": "DAILY", "times": 3, "time_zone": "Europe/Berlin"}
    kept = [cluster.book("long", 6), cluster.book("daily", 8, start=600, recurrence=daily)]
    cluster.fill(cluster.user("short", 2))
    cluster.fill(cluster.user("long", 6))
    cluster.now += 20
    cluster.restart()
    for agent in cluster.agents.values():
        cluster.advance(5)
        agent.register()
    assert [cluster.booking("long"), cluster.booking("daily")] == kept
    assert cluster.booking("short").state == pb.Booking.ENDED
    assert cluster.roles_of_tasks() == ["sales"] * 2 + ["sales/long"] * 6
    assert not cluster.user("daily", 1).offers


def test_an_agent_that_misses_a_restart_costs_its_bookings_only_after_the_timeout():
    cluster = Cluster(4)
    cluster.book("x", 4, start=600)
    cluster.restart()
    cluster.at(29)
    assert cluster.booking("x").state == pb.Booking.PENDING
    cluster.at(31)
    assert cluster.booking("x").state == pb.Booking.DROPPED


def node_dies(cluster, name):
    cluster.ask("mark_agent_gone", agent_id={"value": name}, dead_node_id=f"node-{name}")


@pytest.mark.parametrize("master_restarts", ["never", "before", "after"])
def test_agents_that_come_back_one_by_one_on_new_nodes_drop_nothing(master_restarts):
    cluster = Cluster(4, 4)
    before = [cluster.book("now", 8), cluster.book("later", 8, start=600)]
    if master_restarts == "before":
        cluster.restart()
    for name in cluster.agents:
        node_dies(cluster, name)
    if master_restarts == "after":
        cluster.restart()
    for name in cluster.agents:
        cluster.advance(14)
        cluster.agent("cpus:4;mem:9999", name, node_id=f"new-{name}")
    cluster.at(90)
    assert [cluster.booking("now"), cluster.booking("later")] == before
    assert offered_tasks(cluster.user("now", 9)) == 8


def test_a_dead_node_is_waited_for_until_the_timeout_or_an_operators_word():
    cluster = Cluster(4, 4, 4)
    for name in "xyz":
        cluster.book(name, 4, start=600)

    def live():
        return [name for name in "xyz" if cluster.booking(name).state == pb.Booking.PENDING]

    node_dies(cluster, "a0")
    node_dies(cluster, "a1")
    cluster.at(29)
    assert live() == ["x", "y", "z"]
    cluster.ask("mark_agent_gone", agent_id={"value": "a1"})
    assert live() == ["x", "y"]
    cluster.at(30)
    assert live() == ["x"]


def test_a_repeated_create_without_a_start_is_the_same_booking():
    cluster = Cluster(4)
    first = cluster.book("x", 4, start=None)
    cluster.at(5)
    assert cluster.book("x", 4, start=None) == first


def test_nothing_is_promised_that_cannot_be_stored():
    cluster = Cluster(4)
    cluster.handle(StoreChanged("the disk is full"))
    with pytest.raises(StorageError):
        cluster.book("x", 1)
    with pytest.raises(NotFound):
        cluster.booking("x")


def test_a_booking_is_its_owners_and_the_operators():
    cluster = Cluster(4)
    cluster.book("x", 1)
    for attempt in (
        lambda: cluster.book("y", 1, by=ADS),
        lambda: cluster.ask("bookings", ADS, type="GET", name="x"),
        lambda: cluster.book("x", 2, by=RIVAL, call="UPDATE"),
        lambda: cluster.ask("bookings", RIVAL, type="CANCEL", name="x"),
        lambda: cluster.framework("sales/x", principal=RIVAL),
        lambda: cluster.framework("sales/x/below", principal=RIVAL),
    ):
        with pytest.raises(Denied):
            attempt()
    assert not cluster.ask("bookings", ADS, type="LIST").plans
    assert len(cluster.ask("bookings", RIVAL, type="LIST").bookings) == 1
    assert cluster.book("x", 2, by=ADMIN, call="UPDATE").owner == SALES.name


def test_a_booking_and_an_ordinary_role_cannot_share_a_name():
    cluster = Cluster(4)
    cluster.set_roles({"sales/emea": {"weight": 2}})
    cluster.framework("sales/field", principal=RIVAL)
    for name in ("emea", "field"):
        with pytest.raises(Conflict, match="choose another name"):
            cluster.book(name, 1)
    cluster.book("x", 1)
    with pytest.raises(Conflict, match="belongs to the booking x"):
        cluster.set_roles({"sales/x": {"weight": 2}})
    reserved = operation("reserve", resources="mem(sales/x):1").reserve.resources
    with pytest.raises(Conflict, match="belongs to the booking x"):
        cluster.ask(
            "reserve_resources", agent_id=common_pb2.AgentID(value="a0"), resources=reserved
        )
    cluster.at(100)
    cluster.set_roles({"sales/x": {"weight": 2}})


def test_the_plan_follows_the_guarantees():
    cluster = Cluster(10)
    cluster.book("old", 6)
    cluster.book("new", 3)
    cluster.set_roles({"sales/emea/north": {"guarantee": {"cpus": 3}}})
    listing = cluster.ask("bookings", type="LIST", list={"finished": True})
    assert listing.plans[0].capacity.amounts == {"cpus": 7}
    assert [(b.definition.name, b.state) for b in listing.bookings] == [
        ("old", pb.Booking.ACTIVE),
        ("new", pb.Booking.DROPPED),
    ]
    for refused in ({"bookable": False}, {"guarantee": {"cpus": 3}}, {"limit": {"cpus": 1}}):
        with pytest.raises((Conflict, Invalid)):
            cluster.set_roles({"sales": cluster.sales | refused})
    user = cluster.user("old", 10)
    assert offered_tasks(user) == 6
    cluster.at(100)
    cluster.set_roles({"sales": {}, "sales/emea/north": {}})
    assert not [key for key in cluster.records if key[0] in ("booking", "plan")]
    assert offered_tasks(user) == 10  # no booked capacity or guarantee is left behind


def stage(**fields):
    return {"stages": [{"shape": {"amounts": {"cpus": 1}}, "duration_seconds": 9} | fields]}


@pytest.mark.parametrize(
    ("fields", "error", "says"),
    [
        ({"name": ""}, Invalid, "cannot name a booking"),
        ({"name": ".unbooked"}, Invalid, "cannot name a booking"),
        ({"name": "a b"}, Invalid, "contains ' '"),
        ({"role": "ops"}, Conflict, "not bookable; book in sales"),
        ({"stages": []}, Invalid, "needs a stage"),
        ({"stages": stage()["stages"] * 33}, OverLimit, "at most 32"),
        (stage(shape={"amounts": {"cpus": float("nan")}}), Invalid, "cpus is nan"),
        (stage(shape={"amounts": {"cpus": 0}}), Invalid, "shape is empty"),
        (stage(shape={"amounts": {"gpus": 1}}), Conflict, "can promise none of gpus:1"),
        (stage(count=3, gang=2), Invalid, "whole gangs"),
        (stage(duration_seconds=2**63), OverLimit, "duration"),
        ({"deadline": 5}, Invalid, "move the deadline"),
        ({"start": 2**62}, Invalid, "100 years"),
        ({"recurrence": {"period": "DAILY", "time_zone": "../x"}}, Invalid, "no time zone"),
        ({"recurrence": {"period": "DAILY", "times": 999}}, OverLimit, "366"),
        (stage(duration_seconds=86_401) | {"recurrence": {"period": "DAILY"}}, Invalid, "overlap"),
    ],
)
def test_a_bad_definition_is_refused_with_its_cause(fields, error, says):
    cluster = Cluster(4)
    with pytest.raises(error, match=says):
        cluster.ask("bookings", type="CREATE", definition=cluster.definition("x", 1) | fields)
