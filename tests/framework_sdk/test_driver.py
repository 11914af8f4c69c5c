"""The driver's promises, against the production master and agent in the simulator."""

import asyncio
import contextlib
from datetime import timedelta

import pytest

from prorata_core.errors import Conflict, Denied, Invalid, NotFound
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_sdk import Demand, Driver, Framework, Task, TaskState, WholeAgents, tracker
from prorata_sdk.bookings import Booking, Bookings, define, stage
from prorata_sdk.testing import Batch
from prorata_sim import Cluster
from prorata_sim.clock import VirtualLoop
from tests.framework_sdk.recorder import Recorder, Tap

RUNNING, FINISHED = TaskState.RUNNING, TaskState.FINISHED
SERVER = Task("serve", id="t")


@pytest.fixture
def tap():
    return Tap()


@pytest.fixture
def cluster(tap):
    settings = {"principals": {"ads-team": {"roles": ["ads"]}}, "reclaim_grace": 10}
    with Cluster(settings, faults=tap) as cluster:
        cluster.add_agent("cpus:2;mem:1024", id="a")
        yield cluster


def test_a_task_is_followed_from_launch_to_exit(cluster):
    framework = cluster.start(Recorder(Task("sleep 5; exit 3", id="t")))
    assert framework.driver.tasks == {"t": RUNNING}
    cluster.advance(5)
    assert framework.states("t") == [RUNNING, TaskState.FAILED]
    last = framework.updates[-1]
    assert (last.exit_code, last.agent_id, last.ended, last.interrupted) == (3, "a", True, False)
    assert not framework.driver.tasks


def test_nothing_is_offered_until_it_is_declared(cluster):
    framework = cluster.start(Recorder())
    cluster.advance(10)
    assert not framework.offers


def test_after_a_master_restart_it_has_the_same_id_tasks_and_remaining_demand(cluster):
    framework = cluster.start(Recorder(*(Task("serve", id=name) for name in "xyz")))
    framework_id = framework.driver.id
    cluster.crash_master(60)
    cluster.advance(62)
    assert framework.driver.id == framework_id
    assert framework.events[2:] == ["disconnected", "connected", "reconciled ['x', 'y']"]
    assert framework.states("x") == [RUNNING]

    cluster.add_agent("cpus:8")
    assert [process.task_id for process in cluster.running] == ["x", "y", "z"]
    assert not any(offer.open for offer in framework.offers)


def test_suppression_is_declared_again_on_a_new_connection(cluster):
    framework = cluster.start(Recorder())
    framework.driver.suppress()
    framework.submit(SERVER)
    cluster.crash_master()
    cluster.advance(10)
    assert not cluster.running
    framework.driver.revive()
    cluster.advance()
    assert cluster.running


def test_a_subscription_whose_answer_is_lost_leaves_no_second_framework(cluster, tap):
    tap.lose_next(Event, Event.SUBSCRIBED)
    framework = cluster.start(Recorder())
    cluster.advance(1)
    [known] = cluster.wait(cluster.operator.frameworks()).frameworks
    assert known.framework_info.id.value == framework.driver.id


def test_a_launch_that_is_lost_with_the_connection_ends_as_unknown(cluster, tap):
    tap.lose_next(Call, Call.ACCEPT)
    framework = cluster.start(Recorder(SERVER))
    cluster.advance(1)
    [update] = framework.updates
    assert (update.state, update.interrupted) == (TaskState.UNKNOWN, True)
    assert not cluster.processes

    framework.submit(SERVER)
    cluster.advance()
    assert framework.driver.tasks == {"t": RUNNING}


def test_a_late_answer_about_a_lost_launch_does_not_end_its_namesake(cluster, tap):
    class Persistent(Recorder):
        async def on_update(self, update):
            await super().on_update(update)
            if update.ended:
                self.offers[-1].launch(SERVER)

    framework = cluster.start(Persistent(demand=Demand("cpus:1")))
    tap.delay = 0.8  # so that it asks again before the first answer is back
    framework.driver.adopt("t", "a")
    cluster.advance(10)
    assert len(tap.of_type(Event, Event.UPDATE)) == 4  # the end of the list, two answers, RUNNING
    assert framework.states("t") == [TaskState.UNKNOWN, RUNNING]


def test_a_kill_is_repeated_until_it_gets_through(cluster, tap):
    framework = cluster.start(Recorder(Task("trap '' TERM; serve", id="t")))
    tap.lose_next(Call, Call.KILL)
    framework.driver.kill("t", grace_seconds=20)
    cluster.advance(19)
    assert framework.driver.tasks == {"t": TaskState.KILLING}
    cluster.advance(2)
    assert framework.updates[-1].exit_code == 137

    kills = len(tap.of_type(Call, Call.KILL))
    framework.driver.kill("t")
    cluster.advance(60)
    assert len(tap.of_type(Call, Call.KILL)) == kills


def test_a_lost_acknowledgement_does_not_repeat_the_update(cluster, tap):
    tap.lose_next(Call, Call.ACKNOWLEDGE)
    framework = cluster.start(Recorder(Task("sleep 1", id="t")))
    cluster.advance(5)
    assert framework.states("t") == [RUNNING, FINISHED]


def test_a_silent_master_is_given_up_after_three_heartbeats():
    class Mute:
        opened = ()

        @contextlib.asynccontextmanager
        async def open(self):
            self.opened += (round(loop.time()),)
            self.said = False
            yield self

        def send(self, calls):
            pass

        async def receive(self):
            if self.said:
                await asyncio.Future()
            self.said = True
            subscribed = {"framework_id": {"value": "f"}, "heartbeat_interval_seconds": 2}
            return [Event(type=Event.SUBSCRIBED, subscribed=subscribed)]

    transport = Mute()
    with contextlib.closing(VirtualLoop()) as loop, pytest.raises(TimeoutError):
        loop.run(asyncio.wait_for(Driver(Recorder(), transport=transport).run(), 15))
    assert transport.opened == (0, 6, 12)


def test_a_slow_handler_is_not_mistaken_for_a_silent_master(cluster):
    class Slow(Recorder):
        async def on_update(self, update):
            await asyncio.sleep(100)
            await super().on_update(update)

    framework = cluster.start(Slow(Task("true", id="t")))
    cluster.advance(300)
    assert framework.states("t") == [RUNNING, FINISHED]
    assert "disconnected" not in framework.events


class Failing(Recorder):
    failing = True

    async def on_update(self, update):
        if self.failing and update.task_id == "t":
            raise OSError("the database is away")
        await super().on_update(update)


@pytest.mark.parametrize(
    ("task", "states"),
    [
        (Task("true", id="t"), [RUNNING, FINISHED]),
        (Task("true", id="t", files={"../out": b""}), [TaskState.ERROR]),
    ],
    ids=["that the master would send again", "that is sent only once"],
)
def test_a_handler_that_raises_loses_no_update_and_holds_up_no_other_task(
    cluster, tap, task, states
):
    cluster.raise_handler_errors = False
    framework = cluster.start(Failing(task, Task("true", id="other")))
    cluster.advance(100)
    assert framework.states("other") == [RUNNING, FINISHED]
    assert {c.acknowledge.task_id.value for c in tap.of_type(Call, Call.ACKNOWLEDGE)} == {"other"}
    framework.failing = False
    cluster.advance(10)
    assert framework.states("t") == states


def test_an_update_comes_again_if_the_framework_dies_in_its_handler(cluster):
    class Dying(Recorder):
        async def on_update(self, update):
            if update.ended:
                cluster.crash_framework(self)
                await asyncio.sleep(0)

    cluster.start(Dying(Task("true", id="t"), key="k"))
    successor = cluster.start(Recorder(*(Task("serve", id=name) for name in "xyz"), key="k"))
    assert successor.states("t") == [RUNNING, FINISHED]  # they came, and were lost, together
    assert len(cluster.running) == 2  # its CPU was freed, and only once


def test_nothing_is_launched_or_acknowledged_before_the_checkpoint_returns(cluster, tap):
    class Saving(Recorder):
        full = False

        async def checkpoint(self):
            if self.full:
                raise OSError("the disk is full")

    def acknowledged():
        return len({call.acknowledge.uuid for call in tap.of_type(Call, Call.ACKNOWLEDGE)})

    cluster.raise_handler_errors = False
    framework = cluster.start(Saving(Task("sleep 1", id="t"), demand=Demand("cpus:1", 1)))
    framework.driver.declare(Demand("cpus:1"))
    cluster.advance()
    framework.full = True
    framework.offers[-1].launch(Task("serve", id="next"))
    cluster.advance(10)
    assert (len(cluster.processes), acknowledged()) == (1, 1)
    framework.full = False
    cluster.advance(2)
    assert (len(cluster.processes), acknowledged()) == (2, 3)


@pytest.mark.parametrize("by", ["key", "id"])
def test_a_second_run_displaces_the_first_and_takes_over_its_tasks(cluster, by):
    first = cluster.start(Recorder(SERVER, key="k"))
    second = Recorder(**{by: "k" if by == "key" else first.driver.id})
    with pytest.raises(Conflict):
        cluster.start(second)
    cluster.advance()
    assert first.events[-1] == "stopped"
    assert second.events == ["connected", "reconciled ['t']"]
    assert second.driver.id == first.driver.id


def test_adopted_tasks_are_asked_about_until_their_agent_is_back(cluster):
    class Restarted(Recorder):
        async def on_start(self):
            self.driver.adopt("t", "a")
            self.driver.adopt("never sent", "a")

    cluster.crash_framework(cluster.start(Recorder(SERVER, key="k")))
    cluster.cut_off("a", 10)
    cluster.crash_master()
    framework = cluster.start(Restarted(key="k"))
    cluster.advance(9)
    assert (framework.events, framework.updates) == (["connected"], [])
    cluster.advance(10)
    assert framework.states("t") == [RUNNING]
    assert framework.states("never sent") == [TaskState.UNKNOWN]
    assert framework.events[-1] == "reconciled ['t']"


def test_a_task_on_a_dead_node_ends_even_if_the_master_restarts_meanwhile(cluster):
    framework = cluster.start(Recorder(SERVER))
    cluster.kill_node("a", confirm_seconds=100)
    cluster.advance(50)
    cluster.crash_master()
    cluster.advance(60)
    assert framework.states("t") == [RUNNING, TaskState.UNREACHABLE, TaskState.GONE]


def test_a_held_offer_is_void_once_the_connection_is_lost(cluster):
    framework = cluster.start(Recorder(demand=Demand("cpus:1")))
    [offer] = framework.offers
    cluster.cut_off(framework, 5)
    cluster.advance()
    assert (framework.rescinded, offer.open, offer.room) == ([offer], False, 0)
    with pytest.raises(Conflict, match="rescinded"):
        offer.launch(SERVER)
    assert not framework.driver.tasks


def test_a_launch_that_crosses_a_rescind_is_dropped_and_the_counts_agree_again(cluster, tap):
    framework = cluster.start(Recorder(demand=Demand("cpus:2", 2)))
    cluster.advance(29.5)
    tap.delay = 1
    framework.offers[0].launch(SERVER)
    cluster.advance(5)
    assert framework.states("t") == [TaskState.DROPPED]
    [*_, request] = tap.of_type(Call, Call.REQUEST)
    assert request.request.demands[0].demands[0].count == 1


def test_an_offer_for_a_demand_that_has_been_withdrawn_goes_back_unseen(cluster, tap):
    framework = cluster.start(Recorder())
    tap.delay = 1
    framework.driver.declare(Demand("cpus:1"))
    cluster.advance(1.5)
    framework.driver.withdraw()
    cluster.advance(5)
    assert tap.of_type(Event, Event.OFFERS)
    assert not framework.offers


def test_a_role_that_is_added_brings_only_what_is_declared_in_it(cluster, tap):
    framework = cluster.start(Recorder(roles=()))
    framework.driver.update(roles=["x", "y"], labels={"team": "ads"})
    framework.driver.declare(Demand("cpus:1", role="y"))
    cluster.advance(5)
    assert [(offer.role, offer.room) for offer in framework.offers] == [("y", 1)]
    assert len(tap.of_type(Event, Event.OFFERS)) == 1
    [known] = cluster.wait(cluster.operator.frameworks()).frameworks
    assert [(x.key, x.value) for x in known.framework_info.labels.labels] == [("team", "ads")]
    with pytest.raises(Invalid, match="2 roles"):
        framework.driver.declare(Demand("cpus:1"))
    with pytest.raises(Invalid, match="lacks the role 'z'"):
        framework.driver.suppress("z")


@pytest.mark.parametrize("connected", [True, False])
def test_an_update_that_is_refused_is_undone(cluster, connected):
    framework = cluster.start(Recorder(roles="ads", demand=Demand("cpus:1")), principal="ads-team")
    if not connected:
        cluster.cut_off(framework, 1)
        cluster.advance()
    framework.driver.update(roles=["sales"])
    cluster.advance(5)
    assert [type(error) for error in framework.refusals] == [Denied]
    assert framework.offers[-1].open  # the demand in the role that it meant to leave still stands
    assert (framework.driver.roles, framework.driver.connected) == (("ads",), True)


def test_a_subscription_that_is_refused_ends_the_run(cluster):
    with pytest.raises(Denied, match="sales"):
        cluster.start(Recorder(roles="sales"), principal="ads-team")


def test_a_framework_that_was_away_too_long_is_not_quietly_started_anew(cluster):
    framework = cluster.start(Recorder(SERVER, failover_seconds=5))
    cluster.cut_off(framework, 10)
    with pytest.raises((NotFound, Conflict)):
        cluster.advance(20)
    assert not cluster.running


def test_whole_agents_are_offered_again_when_the_demand_is_met(cluster):
    framework = cluster.start(Recorder(SERVER, whole_agents=WholeAgents()))
    cluster.advance(2)
    assert [offer.demand is None for offer in framework.offers] == [False, True]


def test_a_borrower_has_notice_and_knows_that_it_was_interrupted(cluster):
    stubborn = Task("trap '' TERM; serve", id="t")
    borrower = cluster.start(Recorder(stubborn, demand=Demand("cpus:2", revocable="only")))
    cluster.wait(cluster.operator.set_role("ads", guarantee="cpus:2"))
    cluster.start(Recorder(Task("serve"), roles="ads"))
    cluster.advance_until(lambda: borrower.updates[-1].ended)
    [notice] = borrower.preemptions
    assert (notice.task_id, notice.deadline) == ("t", pytest.approx(cluster.now, abs=0.1))
    assert borrower.updates[-1].interrupted


def test_it_hears_of_its_bookings(cluster):
    cluster.wait(cluster.operator.set_role("ads", guarantee="cpus:2", bookable=True))
    framework = cluster.start(Recorder(roles="ads"))
    booking = define("night", stage("cpus:1", timedelta(seconds=60)), role="ads")
    cluster.wait(Bookings(cluster.operator).create(booking))
    cluster.advance(70)
    assert framework.bookings[-1].state == Booking.ENDED


def test_stop_leaves_the_tasks_and_teardown_ends_them(cluster):
    first = cluster.start(Recorder(SERVER, key="k"))
    first.driver.stop()
    cluster.run(first)
    assert cluster.running
    second = cluster.start(Recorder(key="k"))
    second.driver.teardown()
    cluster.run(second)
    cluster.advance()
    assert not cluster.running


def test_a_teardown_that_is_lost_is_sent_again(cluster, tap):
    framework = cluster.start(Recorder(SERVER))
    tap.lose_next(Call, Call.TEARDOWN)
    framework.driver.teardown()
    cluster.run(framework)
    cluster.advance()
    assert not cluster.running


def test_what_it_keeps_does_not_grow_with_the_tasks_that_it_has_run(cluster, monkeypatch):
    def size(thing, depth=3):
        if isinstance(thing, dict | list | set):
            return len(thing)
        if not type(thing).__module__.startswith("prorata_sdk"):
            return 0
        parts = getattr(thing, "__dict__", {}).values() if depth else ()
        return sum(size(part, depth - 1) for part in parts)

    monkeypatch.setattr(tracker, "_REMEMBERED", 10)
    batch = cluster.start(Batch("sleep 1"))
    sizes = []
    for _ in range(2):
        batch.resume()
        cluster.advance(30)
        batch.pause()
        cluster.advance(2)
        sizes.append(size(batch.driver))
    assert batch.ended[FINISHED] > 100
    assert sizes[0] == sizes[1]


def test_forgetting_the_base_class_is_explained():
    class Forgetful(Framework):
        def __init__(self):
            pass

    with pytest.raises(Invalid, match=r"super\(\).__init__"):
        Driver(Forgetful())
