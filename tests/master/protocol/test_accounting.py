"""The ledger and the half-life, on the simulated cluster."""

import math

import pytest

from prorata_core.errors import Invalid, OverLimit
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.settings import parse_settings
from prorata_core.wire.accounting_pb2 import Attempt
from prorata_core.wire.agent_link_pb2 import Executor
from prorata_master.protocol.accounting import reading, rows
from prorata_sdk import Demand, Task
from prorata_sdk.task import task_to_wire
from prorata_sim import Cluster
from prorata_sim.trace.ledger import read_ledger
from tests.framework_sdk.recorder import Recorder
from tests.master.protocol.world import World

HOUR = 3600


@pytest.fixture
def cluster():
    settings = {"heartbeat_interval": 600, "agent": {"executor_timeout": HOUR}}
    with Cluster(parse_settings(settings)) as cluster:
        cluster.add_agent("cpus:4", id="a")
        yield cluster


def run(cluster, *seconds, role="eng", **demand):
    tasks = [Task(f"sleep {each}") for each in seconds]
    demand = Demand("cpus:1", len(tasks), role=role, **demand)
    return cluster.start(Recorder(*tasks, demand=demand, roles=role))


def attempts(cluster, **query):
    async def read():
        return [attempt async for attempt in cluster.operator.attempts(**query)]

    return cluster.wait(read())


def cpu_seconds(cluster, by="role", **query):
    totals = cluster.wait(cluster.operator.usage(by, **query))
    return {total.name: round(total.hours["cpus"] * HOUR) for total in totals}


def test_an_attempt_counts_for_its_part_of_a_window_also_while_it_runs(cluster):
    began = cluster.now
    run(cluster, 100, 2 * HOUR, 9 * HOUR)
    cluster.advance(3 * HOUR)
    assert cpu_seconds(cluster) == {"eng": 100 + 5 * HOUR}
    assert cpu_seconds(cluster, since=began + 50, until=began + 150) == {"eng": 250}
    assert cpu_seconds(cluster, "owner", since=began + 1.5 * HOUR) == {"admin": 2 * HOUR}
    assert cpu_seconds(cluster, role="en") == cpu_seconds(cluster, since=cluster.now + 9) == {}
    steps = cluster.wait(cluster.operator.usage(since=began, step_seconds=HOUR))
    assert [round(step.hours["cpus"], 2) for step in steps[:3]] == [2.03, 2, 1]


@pytest.mark.parametrize("down", ["master", "agent", "both"])
def test_an_end_during_an_outage_has_its_true_time(cluster, down):
    run(cluster, 100)
    cluster.advance(10)
    if down != "agent":
        cluster.crash_master(500)
    if down != "master":
        cluster.crash_agent("a", 700)
    cluster.advance(1000)
    [attempt] = attempts(cluster)
    assert (attempt.outcome, attempt.estimated) == ("finished", False)
    assert cpu_seconds(cluster) == {"eng": 100}


@pytest.mark.parametrize("master_dies_too", [False, True])
def test_a_machine_that_never_returns_is_charged_until_it_was_last_heard(cluster, master_dies_too):
    run(cluster, 9 * HOUR)
    cluster.advance(630)
    if master_dies_too:
        cluster.crash_master(100)
    cluster.kill_node("a", confirm_seconds=1000)
    expected = {"eng": 600 if master_dies_too else 630}
    cluster.advance(500)
    assert cpu_seconds(cluster) == expected
    cluster.advance(1000)
    assert not cluster._master.core.state.ledger.last_heard
    cluster.crash_master()
    [attempt] = attempts(cluster)
    assert (attempt.outcome, attempt.estimated) == ("lost", True)
    assert cpu_seconds(cluster) == expected


def test_a_borrower_that_becomes_firm_is_charged_as_each_for_its_time(cluster):
    cluster.wait(cluster.operator.set_role("eng", burst_revocable=True))
    run(cluster, 300, revocable=True)
    cluster.advance(100)
    cluster.wait(cluster.operator.set_role("eng", guarantee="cpus:1"))
    cluster.advance(50)
    cluster.crash_master()
    cluster.advance(500)
    [total] = cluster.wait(cluster.operator.usage())
    assert total.hours["cpus"] * HOUR == pytest.approx(300, abs=0.1)
    assert total.borrowed_hours["cpus"] * HOUR == pytest.approx(100, abs=2)
    assert total.attempts == 1


def set_clock(cluster, seconds):
    cluster._master.clock.ahead_seconds += seconds


@pytest.mark.parametrize("step", [-HOUR, HOUR])
@pytest.mark.parametrize("seconds", [300, 2 * HOUR])
def test_a_clock_that_is_set_changes_no_bill(cluster, seconds, step):
    cluster.wait(cluster.operator.set_role("eng", burst_revocable=True))
    run(cluster, 20, seconds, revocable=True)
    cluster.advance(100)
    set_clock(cluster, step)
    cluster.wait(cluster.operator.set_role("eng", guarantee="cpus:1"))
    cluster.advance(100)
    assert cpu_seconds(cluster) == {"eng": 20 + 200}
    cluster.crash_master()
    cluster.advance(50)
    assert cpu_seconds(cluster) == {"eng": 20 + 250}
    cluster.advance(seconds)
    [total] = cluster.wait(cluster.operator.usage())
    assert total.hours["cpus"] * HOUR == pytest.approx(20 + seconds, abs=0.1)
    assert total.borrowed_hours["cpus"] * HOUR == pytest.approx(20 + 100, abs=2)


def set_clock_while_down(cluster, step):
    """It takes 100 s."""
    cluster.crash_master(90)
    set_clock(cluster, step)
    cluster.advance(100)


def run_in_own_executor(cluster, monkeypatch, seconds):
    """The executor and its one task hold a CPU each, and end together."""

    def in_executor(*arguments):
        info = task_to_wire(*arguments)
        info.executor.executor_id.value = "executor"
        info.executor.command.CopyFrom(info.command)
        info.executor.resources.extend(resources_to_wire(parse_resources("cpus:1"), "eng"))
        info.ClearField("command")
        return info

    monkeypatch.setattr("prorata_sdk.offer.task_to_wire", in_executor)
    task = Task(f"sleep {seconds}", resources="cpus:1")
    cluster.start(Recorder(task, demand=Demand("cpus:2", role="eng"), roles="eng"))


@pytest.mark.parametrize("step", [-HOUR, HOUR])
@pytest.mark.parametrize("seconds", [20, 150])
def test_a_clock_that_is_set_while_the_master_is_down_changes_no_bill(cluster, seconds, step):
    run(cluster, seconds)
    cluster.advance(100)
    set_clock_while_down(cluster, step)
    assert cpu_seconds(cluster) == {"eng": seconds}


@pytest.mark.parametrize("step", [-HOUR, HOUR])
@pytest.mark.parametrize("stored", [True, False])
def test_nor_does_it_shift_what_still_runs_or_its_phases_or_its_estimate(cluster, stored, step):
    cluster.wait(cluster.operator.set_role("eng", burst_revocable=True))
    run(cluster, 9 * HOUR, revocable=True)
    cluster.advance_until(lambda: cluster.running)
    began = cluster.now
    if stored:
        cluster.advance(100)
    assert bool(cluster._master.core.state.ledger.stored) == stored
    set_clock_while_down(cluster, step)
    borrowed = cluster.now - began
    assert cpu_seconds(cluster) == {"eng": round(borrowed)}
    cluster.wait(cluster.operator.set_role("eng", guarantee="cpus:1"))
    cluster.advance(70)
    cluster.crash_master(100)
    cluster.kill_node("a", confirm_seconds=200)
    cluster.advance(300)
    assert [attempt.outcome for attempt in attempts(cluster)] == ["lost"]
    [total] = cluster.wait(cluster.operator.usage())
    assert total.borrowed_hours["cpus"] * HOUR == pytest.approx(borrowed, abs=2)
    assert total.hours["cpus"] * HOUR == pytest.approx(borrowed + 60, abs=2)


@pytest.mark.parametrize("step", [-HOUR, 10, HOUR])
@pytest.mark.parametrize("down", [True, False])
def test_a_clock_that_is_set_changes_no_bill_of_an_executor(cluster, monkeypatch, down, step):
    run_in_own_executor(cluster, monkeypatch, 300)
    cluster.advance(100)
    (set_clock_while_down if down else set_clock)(cluster, step)
    cluster.advance(300)
    assert [round(each.ended_at - each.launched_at) for each in attempts(cluster)] == [300, 300]


def test_an_executor_that_ends_unheard_is_estimated_and_its_task_is_timed(cluster, monkeypatch):
    run_in_own_executor(cluster, monkeypatch, 300)
    cluster.advance(100)
    cluster.cut_off("a", 400)
    cluster.crash_agent("a", 350)
    cluster.advance(500)
    found = {(a.estimated, round(a.ended_at - a.launched_at)) for a in attempts(cluster)}
    assert found == {(True, 100), (False, 300)}


def test_a_long_wait_behind_other_agents_is_not_taken_for_a_step():
    world = World()
    *crowd, last = (world.agent(name=f"a{number}") for number in range(12))
    launch_id = "launch"
    executor = {"executor_id": {"value": "e"}, "framework_id": {"value": "f"}}
    last.executors[launch_id] = Executor(
        info=executor, launch_id=launch_id, role="eng", launched_at=world.now
    )
    last.register()
    world.advance(100)
    world.restart()
    for agent in crowd:
        agent.register()
        world.advance(4)
    last.register(held_seconds={launch_id: 100})
    assert not world.master.state.ledger.open[last.id][launch_id].clock_set_seconds


@pytest.mark.parametrize("step", [-HOUR, HOUR])
def test_a_clock_that_is_set_changes_no_estimate(cluster, step):
    run(cluster, 9 * HOUR)
    cluster.advance(100)
    set_clock(cluster, step)
    cluster.advance(200)
    cluster.kill_node("a", confirm_seconds=1000)
    cluster.advance(100)
    set_clock(cluster, step)
    cluster.advance(2000)
    assert [attempt.outcome for attempt in attempts(cluster)] == ["lost"]
    assert cpu_seconds(cluster) == {"eng": 300}


def test_pages_add_up_to_the_whole(cluster, monkeypatch):
    run(cluster, *[10] * 40, 1000)
    cluster.advance(200)
    until = cluster.now
    whole = cpu_seconds(cluster, until=until), attempts(cluster, until=until)
    monkeypatch.setattr(reading, "PAGE_ATTEMPTS", 3)
    assert (cpu_seconds(cluster, until=until), attempts(cluster, until=until)) == whole
    assert len(whole[1]) == 41


def test_reports_that_differ_on_a_followers_turn_are_filed_together():
    reports = [Attempt(launch_id="L", prefetched_at=10, launched_at=at) for at in (10, 10.2)]
    assert rows.keys(reports[0], "w", 11) == rows.keys(reports[1], "w", 11)


def test_a_window_finds_long_attempts_without_reading_the_short_ones_before_it():
    day, stored, read_rows = 86_400, [], []
    spans = [(0, 40), (30, 36), (31, 31.01), (34.99, 35.01), (35.5, 35.51), (37, 38)]
    for number, (start, end) in enumerate(spans):
        attempt = Attempt(launch_id=str(number), launched_at=start * day, ended_at=end * day)
        stored += [(kind, attempt) for kind, _ in rows.keys(attempt, "w", attempt.ended_at)]

    def read(series, low, high):
        found = [a for kind, a in stored if kind.endswith(series) and low <= a.launched_at < high]
        read_rows.extend(found)
        return [rows.Row("", rows.encode(attempt)) for attempt in found]

    assert [a.launch_id for a in rows.scan(read, 35 * day, 36 * day, 0)] == ["0", "1", "3", "4"]
    assert len(read_rows) == 4


@pytest.mark.parametrize(
    ("query", "error"),
    [
        ({"since": math.nan}, Invalid),
        ({"since": 9, "until": 8}, Invalid),
        ({"by": "node"}, Invalid),
        ({"by": "job", "step_seconds": 1e9}, Invalid),
        ({"step_seconds": 1}, OverLimit),
    ],
)
def test_a_bad_query_is_refused(cluster, query, error):
    with pytest.raises(error):
        cluster.wait(cluster.operator.usage(**query))


def test_the_ledger_becomes_a_workload_with_its_gangs(cluster):
    run(cluster, 10, 20, gang=2)
    run(cluster, 30, role="sales")
    cluster.advance(60)
    jobs = read_ledger(attempts(cluster)).jobs
    replayed = [(job.role, job.tasks, round(job.duration_seconds)) for job in jobs]
    assert replayed == [("eng", 2, 20), ("sales", 1, 30)]


@pytest.mark.parametrize(("idle_seconds", "heavy_gets"), [(0, 1), (6000, 2)])
def test_past_use_lowers_a_rank_through_a_restart_and_then_fades(cluster, idle_seconds, heavy_gets):
    for role in "heavy", "light":
        cluster.wait(cluster.operator.set_role(role, usage_half_life_seconds=600))
    run(cluster, *[3000] * 4, role="heavy")
    cluster.advance(3001)
    cluster.crash_master()
    cluster.advance(5 + idle_seconds)
    assert cpus_of_heavy_against_light(cluster) == heavy_gets


def test_time_in_which_the_cluster_was_down_is_not_past_use(cluster):
    for role in "heavy", "light":
        cluster.wait(cluster.operator.set_role(role, usage_half_life_seconds=600))
    cluster.crash_master(6000)
    cluster.advance(6001)
    run(cluster, *[40] * 4, role="heavy")
    cluster.advance(45)
    assert cpus_of_heavy_against_light(cluster) == 2


def cpus_of_heavy_against_light(cluster):
    cluster.wait(cluster.operator.drain("a"))
    heavy = run(cluster, *[100] * 4, role="heavy")
    run(cluster, *[100] * 4, role="light")
    cluster.wait(cluster.operator.resume("a"))
    cluster.advance(5)
    assert len(cluster.running) == 4
    return 4 - len(heavy.waiting)
