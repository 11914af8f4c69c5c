"""The pure core, with make-believe processes and a clock that the test moves."""

from collections import Counter

import msgpack
from hypothesis import given, settings
from hypothesis import strategies as st

from prorata_agent.core import Agent, AgentConfig, effects, events, history
from prorata_agent.supervisor.followers import Followers
from prorata_core.errors import ProrataError
from prorata_core.settings.agent import AgentSettings
from prorata_core.states import TERMINAL_TASK_STATES
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order
from prorata_core.wire.executor_pb2 import Call
from tests.agent import orders


class Bench:
    def __init__(self, **agent_settings):
        info = pb.AgentInfo(hostname="node", id={"value": "agent"})
        self.facts = AgentConfig(info, AgentSettings(**agent_settings))
        self.now = 1000.0
        self.records, self.updates = {}, {}
        self.supervisor, self.processes, self.outcomes = 0, set(), {}
        self.started, self.instructions = Counter(), []
        self.restart()

    def restart(self):
        self.followers = Followers()
        self.agent = Agent(self.facts, self.records, self.now)
        pids = dict.fromkeys([*self.processes, *self.outcomes], 1)
        self.handle(events.SupervisorMet(str(self.supervisor), pids), *self.outcomes.values())
        self.handle(events.Connected(), events.OrderReceived(orders.registered()))

    def order(self, *sent):
        self.handle(*map(events.OrderReceived, sent))

    def end(self, name, exit_code=0, *, heard=True, **fields):
        """Returns the supervisor's news, which reaches the agent at once if it is `heard`."""
        if name not in self.processes:
            return []
        self.processes.remove(name)
        follower = not exit_code and self.followers.next_after(name, self.now)
        if follower:
            fields |= {"handed_on": True, "used": (self.now, 0, 0, 0)}
        self.outcomes[name] = events.ProcessEnded(name, exit_code, **fields)
        news = [self.outcomes[name]]
        if follower:
            news.append(self._start(self.followers.take(follower)))
        if heard:
            self.handle(*news)
        return news

    def call(self, kind, **body):
        self.handle(events.ExecutorCalled("executor", Call(type=kind, **body)))

    def wait(self, seconds):
        end = self.now + seconds
        while (wake := self.agent.next_wake()) is not None and wake <= end:
            self.now = max(self.now, wake)
            self.handle()
        self.now = end

    def handle(self, *happened, die_after_storing=False):
        for event in happened:
            self.agent.handle(event, self.now)
        done = self.agent.step(self.now)
        self.agent.validate()
        for key, record in done.writes.items():
            self.records[key] = msgpack.unpackb(msgpack.packb(record))
            if record is None:
                del self.records[key]
        if die_after_storing:
            return self.restart()
        for report in done.reports:
            known = [update for task in report.register.tasks for update in task.unacknowledged]
            for update in [report.update] if report.HasField("update") else known:
                heard = self.updates.setdefault(update.launch_id, {})
                assert heard.setdefault(update.sequence, update.status) == update.status
        self.instructions += done.instructions
        for instruction in done.instructions:
            self._carry_out(instruction)
        return None

    def _carry_out(self, instruction):
        match instruction:
            case effects.Start(name) if instruction.follows:
                self.followers.hold(name, name, instruction.follows, instruction.start_by)
            case effects.Start(name):
                self.handle(self._start(name))
            case effects.Release(name) if self.followers.take(name):
                self.handle(self._start(name))
            case effects.Recall(name) | effects.Signal(name) if self.followers.take(name):
                self.handle(events.ProcessEnded(name, None, signalled=True))
            case effects.Signal(name, force=True):
                self.end(name, 137, signalled=True)
            case effects.Forget(name):
                self.followers.take(name)
                self.processes.discard(name)
                self.outcomes.pop(name, None)
            case effects.TellExecutor(_, event) if event is not None and event.HasField("launch"):
                self.started[event.launch.task.name] += 1

    def _start(self, name):
        self.started[name] += 1
        self.processes.add(name)
        return events.ProcessStarted(name, 1)

    def last(self, name):
        return self.updates[name][max(self.updates[name])]


CUSTOM, DEFAULT = orders.executor("executor", "run"), orders.executor("default")
LAUNCHES = [
    orders.launch("a", "run", max_completion_time=orders.seconds(20)),
    orders.launch_in(DEFAULT, *(orders.item(n, "run", executor=DEFAULT) for n in "bc"), group=True),
    orders.launch_in(CUSTOM, orders.item("d", executor=CUSTOM)),
    orders.launch_in(CUSTOM, orders.item("e", executor=CUSTOM), start=False),
]
NAMES = st.sampled_from([*"abcde", "executor", "default"])
ORDERS = st.one_of(
    st.sampled_from(LAUNCHES),
    st.builds(orders.kill, NAMES, reason=st.sampled_from([None, "REASON_AGENT_DRAINING"])),
    st.builds(orders.acknowledge, NAMES, st.integers(1, 3)),
    st.builds(lambda name: Order(shutdown_executor={"launch_id": name}), NAMES),
)
STEPS = st.one_of(
    st.tuples(st.just("order"), st.sampled_from(LAUNCHES), st.booleans()),
    st.tuples(st.just("order"), ORDERS, st.booleans()),
    st.tuples(st.just("end"), NAMES, st.integers(0, 1)),
    st.tuples(st.just("update"), NAMES, st.sampled_from([pb.TASK_RUNNING, pb.TASK_FINISHED])),
    st.tuples(st.just("wait"), st.sampled_from([1, 6, 70])),
    st.tuples(st.sampled_from(["subscribe", "restart", "lose the supervisor"])),
)


def take(bench, step, number):
    match step:
        case "order", order, dies:
            bench.handle(events.OrderReceived(order), die_after_storing=dies)
        case "end", name, exit_code:
            bench.end(name, exit_code)
        case "update", name, state:
            status = {"task_id": {"value": name}, "state": state, "uuid": number.to_bytes(16)}
            bench.call(Call.UPDATE, update={"status": status})
        case "wait", seconds:
            bench.wait(seconds)
        case ("subscribe",):
            bench.call(Call.SUBSCRIBE)
        case ("restart",):
            bench.restart()
        case _:
            bench.supervisor, bench.processes, bench.outcomes = bench.supervisor + 1, set(), {}
            bench.handle(events.SupervisorMet(str(bench.supervisor)))


@settings(max_examples=100)
@given(st.lists(STEPS, min_size=8, max_size=25))
def test_whatever_happens_a_launch_starts_at_most_once_and_ends_exactly_once(steps):
    bench = Bench()
    for number, step in enumerate(steps):
        try:
            take(bench, step, number)
        except ProrataError:
            assert step[0] in ("update", "subscribe")
    bench.order(*LAUNCHES)
    bench.handle(events.StopRequested())
    bench.wait(6)

    assert set(bench.started.values()) <= {1}
    assert not bench.processes
    assert not bench.outcomes
    for name in "abcde":
        ended = [status.state in TERMINAL_TASK_STATES for status in bench.updates[name].values()]
        assert ended == [False] * (len(ended) - 1) + [True]
        bench.order(orders.acknowledge(name, len(ended)))
    assert {kind for kind, _ in bench.records} == {"master", "past"}


def test_a_second_kill_only_brings_sigkill_forward_and_a_restart_does_not_delay_it():
    bench = Bench(kill_grace=30)
    bench.order(orders.launch("a", "run"))
    bench.order(orders.kill("a"), orders.kill("a", grace_seconds=99))
    assert bench.agent.next_wake() == bench.now + 30
    bench.order(orders.kill("a", grace_seconds=99, max_grace_seconds=10))
    bench.wait(9)
    bench.restart()
    assert bench.processes == {"a"}
    bench.wait(1)
    assert (bench.last("a").state, bench.last("a").exit_code) == (pb.TASK_KILLED, 137)


def test_a_signal_that_was_stored_but_not_sent_is_sent_after_the_restart():
    bench = Bench(kill_grace=30)
    bench.order(orders.launch("a", "run"))
    bench.handle(events.OrderReceived(orders.kill("a")), die_after_storing=True)
    assert bench.instructions[-1] == effects.Signal("a", force=False)
    bench.now += 30
    bench.handle(die_after_storing=True)
    assert bench.last("a").state == pb.TASK_KILLED


def test_a_task_that_ended_before_the_signal_reached_it_keeps_its_own_outcome():
    bench = Bench()
    bench.order(orders.launch("a", "run"))
    bench.order(orders.kill("a"))
    bench.end("a", 0, signalled=False)
    assert bench.last("a").state == pb.TASK_FINISHED


def test_an_executor_that_sits_on_a_kill_dies_only_if_the_master_needs_the_resources():
    bench = Bench()
    bench.order(*LAUNCHES[2:])
    bench.call(Call.SUBSCRIBE)
    bench.order(orders.kill("d"))
    bench.wait(3600)
    assert bench.processes == {"executor"}
    bench.order(orders.kill("d", grace_seconds=10, reason="REASON_CONTAINER_PREEMPTED"))
    bench.wait(15)
    assert bench.last("d").reason == pb.TaskStatus.REASON_CONTAINER_PREEMPTED
    assert bench.last("e").reason == pb.TaskStatus.REASON_EXECUTOR_TERMINATED


def test_an_executors_task_waits_for_its_volume():
    bench = Bench()
    volume = "disk(eng)[logs]:10"
    bench.order(LAUNCHES[2])
    bench.call(Call.SUBSCRIBE)
    for name in "e", "f":
        bench.order(orders.launch_in(CUSTOM, orders.item(name, None, volume), start=False))
    assert set(bench.started) == {"executor", "d"}
    bench.handle(events.Published("e"), events.Published("f", "the disk is missing"))
    assert set(bench.started) == {"executor", "d", "e"}
    assert bench.last("f").message == "the disk is missing"


def test_a_sandbox_is_kept_for_its_time_after_its_last_user_has_ended():
    bench = Bench(keep_sandboxes_for=100)

    def removed():
        return [i.sandbox for i in bench.instructions if isinstance(i, effects.RemoveSandbox)]

    bench.order(LAUNCHES[2])
    bench.call(Call.SUBSCRIBE)
    take(bench, ("update", "d", pb.TASK_FINISHED), 0)
    bench.wait(1000)
    bench.end("executor")
    bench.wait(99)
    assert removed() == []
    bench.wait(1)
    assert removed() == [history.sandbox_name("executor", "executor")]


def test_what_is_remembered_does_not_grow_with_the_number_of_tasks(monkeypatch):
    monkeypatch.setattr(history, "_REMEMBERED_LAUNCHES", 20)
    bench = Bench(keep_sandboxes=5)
    for name in map(str, range(100)):
        bench.order(orders.launch(name, "run", max_completion_time=orders.seconds(1e6)))
        bench.end(name)
        bench.order(orders.acknowledge(name, 2))
    assert (len(bench.records), len(bench.agent.sandboxes())) == (1 + 20, 5)


def test_a_flood_of_tasks_leaves_another_principals_sandbox():
    bench = Bench(keep_sandboxes=5)
    for name in map(str, range(20)):
        order = orders.launch(name, "run")
        order.launch.items[0].task.principal = "bob" if name == "0" else "ann"
        bench.order(order)
        bench.end(name)
        bench.order(orders.acknowledge(name, 2))
    kept = ["0", "16", "17", "18", "19"]
    assert bench.agent.sandboxes() == {history.sandbox_name(name, name) for name in kept}


def test_an_executor_may_report_live_states_in_any_order_and_nothing_follows_the_end():
    bench = Bench()
    bench.order(LAUNCHES[2])
    bench.call(Call.SUBSCRIBE)
    states = [pb.TASK_KILLING, pb.TASK_RUNNING, pb.TASK_STARTING, pb.TASK_LOST, pb.TASK_RUNNING]
    for number, state in enumerate(states):
        take(bench, ("update", "d", state), number)
    assert [status.state for status in bench.updates["d"].values()] == states[:-1]


def test_a_steady_clock_that_began_anew_times_no_executors_task():
    bench = Bench()
    bench.order(LAUNCHES[2])
    bench.supervisor, bench.processes, bench.now = 1, set(), 5000.0
    bench.restart()
    assert bench.last("d").state == pb.TASK_GONE
    assert not bench.last("d").used.HasField("held_seconds")
