"""Brief replicas are sent to their agent ahead of time, and every other rule still holds."""

from collections import Counter
from itertools import accumulate

import pytest

from prorata_agent.core import agent as agent_core
from prorata_core.limits import PREFETCH_SECONDS
from prorata_core.wire import jobs_pb2
from prorata_jobs.core import views
from prorata_jobs.core.spec import checked_spec
from prorata_sdk import Demand, Framework, Task, TaskState
from prorata_sdk.testing import Batch
from prorata_sim import Cluster, Faults
from tests.simulated_queue import SimulatedQueue

BRIEF = 0.002
HOP = 0.005
SLACK = 10 * HOP


class SlowNetwork(Faults):
    def delay_seconds(self):
        return HOP


class Sweeps:
    def __init__(self, cluster):
        self.cluster, self.service = cluster, SimulatedQueue(cluster)
        self.fates = {}
        """The seconds and the exit code of a rank's first attempt, if it is no brief success."""
        cluster.on_process = self.started
        cluster.add_agent("cpus:2;mem:4GiB", id="a")
        cluster.wait(self.service.start())

    def started(self, process):
        if process.command == "brief":
            seconds, code = self.fates.pop(rank(process), (BRIEF, 0))
            process.exit(code, after_seconds=seconds)

    def submit(self, replicas, command="brief", cpus=1, **fields):
        resources, fields = {"amounts": {"cpus": cpus}}, {"role": "eng"} | fields
        spec = jobs_pb2.Spec(command=[command], replicas=replicas, resources=resources, **fields)
        return self.cluster.wait(self.service.submit(checked_spec(spec)))

    def under_way(self, replicas=5_000):
        """A long sweep, some of whose replicas wait on the agent."""
        job = self.submit(replicas)
        self.cluster.advance_until(lambda: job.running > 50)
        return job

    def order(self, change, *arguments):
        async def give():
            change(*arguments, self.cluster.now)
            self.service.scheduler.pass_on_orders()

        self.cluster.wait(give())
        return self.cluster.now

    def finish(self, job):
        self.cluster.advance_until(lambda: job.result)
        self.service.queue.validate()

    def attempts(self):
        async def read():
            return [each async for each in self.cluster.operator.attempts()]

        return self.cluster.wait(read())

    def processes(self, job):
        return [p for p in self.cluster.processes if p.env["PRORATA_JOB_ID"] == job.id]


@pytest.fixture
def sweeps():
    with Cluster({"roles": {"small": {"limit": {"cpus": 1}}}}, faults=SlowNetwork()) as cluster:
        yield Sweeps(cluster)


def rank(process):
    return int(process.env["PRORATA_RANK"])


def most_at_once(processes):
    steps = sorted(
        [*((p.started_at, 1) for p in processes), *((p.ended_at, -1) for p in processes)]
    )
    return max(accumulate(step for _, step in steps))


def count_without_a_pause(processes):
    ends = {process.ended_at for process in processes}
    return sum(process.started_at in ends for process in processes)


@pytest.mark.parametrize(
    ("fields", "slots"), [({}, 2), ({"role": "small"}, 1), ({"time_limit_seconds": 60}, 2)]
)
def test_a_sweep_runs_each_replica_once_in_its_slots_and_they_seldom_idle(sweeps, fields, slots):
    job = sweeps.submit(400, **fields)
    sweeps.finish(job)
    ran = sweeps.processes(job)
    assert sorted(map(rank, ran)) == [*range(400)]
    assert most_at_once(ran) == slots
    assert count_without_a_pause(ran) > 350


def test_the_ledger_charges_a_follower_only_from_its_turn(sweeps):
    sweeps.finish(sweeps.submit(300))
    attempts = {each.launch_id: each for each in sweeps.attempts()}
    assert len(attempts) == 300
    for process in sweeps.cluster.processes:
        attempt = attempts[process.launch_id]
        assert -1e-6 <= process.started_at - attempt.launched_at <= HOP + 1e-6
        assert -1e-6 <= process.ended_at - attempt.ended_at <= HOP + 1e-6


def test_the_ledger_has_no_row_for_what_was_returned_while_the_agent_was_away(sweeps):
    job = sweeps.under_way(replicas=400)
    sweeps.cluster.cut_off("a", 1)
    sweeps.finish(job)
    assert Counter(each.outcome for each in sweeps.attempts()) == {"finished": 400}


def test_a_job_whose_only_replica_was_returned_has_not_started(sweeps):
    first = sweeps.submit(60)
    sweeps.fates = dict.fromkeys((58, 59), (30, 0))
    last = [sweeps.submit(1, "serve") for _ in range(100)]
    sweeps.cluster.advance_until(lambda: any(job.running for job in last))
    sweeps.cluster.advance(2)
    assert (first.running, len(sweeps.cluster.processes)) == (2, 60)
    assert first.started_at
    assert {job.started_at for job in last} == {None}


def test_replicas_that_wait_on_their_agent_are_shown_as_waiting(sweeps):
    job = sweeps.under_way()
    shown = views.summary(sweeps.service.queue, job, views.MasterView(sweeps.cluster.now))
    assert (shown.running, shown.waiting) == (2, job.waiting + job.running - 2)


@pytest.mark.parametrize("fate", [(30, 0), (BRIEF, 3)], ids=["long", "failed"])
def test_those_behind_a_long_or_failed_replica_come_back_as_if_never_launched(sweeps, fate):
    sweeps.fates[100] = fate
    job, began = sweeps.submit(300), sweeps.cluster.now
    sweeps.finish(job)
    ran = sweeps.processes(job)
    assert any(p.task_id.count("-") > 2 for p in ran), "none was returned"
    assert sorted(map(rank, ran)) == [*range(300)]
    assert {p.env["PRORATA_ATTEMPT"] for p in ran} == {"1"}
    assert (job.restarts, job.result.exit_code) == (0, fate[1])
    assert max(p.started_at for p in ran) < began + 3


def test_replicas_that_are_not_brief_are_never_sent_ahead(sweeps):
    job = sweeps.submit(20, "true")
    sweeps.finish(job)
    sweeps.cluster.advance(1)
    sweeps.fates = dict.fromkeys(range(20), (0.2, 0))
    job = sweeps.submit(20)
    while not job.result:
        assert job.running <= 2
        sweeps.cluster.advance(HOP)


@pytest.mark.parametrize(
    "rival", [{"priority": 1}, {"role": "other"}, {"role": "other", "cpus": 2}]
)
def test_a_rival_waits_for_no_more_than_one_chain(sweeps, rival):
    sweeps.under_way()
    began, job = sweeps.cluster.now, sweeps.submit(1, "serve", **rival)
    sweeps.cluster.advance_until(lambda: sweeps.processes(job))
    assert sweeps.processes(job)[0].started_at < began + PREFETCH_SECONDS + SLACK


def test_two_teams_of_brief_replicas_get_even_shares(sweeps):
    jobs = [sweeps.submit(5_000, role=role) for role in ("one", "two")]
    sweeps.cluster.advance(1.5)
    one, two = (len(sweeps.processes(job)) for job in jobs)
    assert one == pytest.approx(two, rel=0.15)


def test_a_hold_is_obeyed_within_a_moment_and_loses_nothing(sweeps):
    job = sweeps.under_way()
    held_at = sweeps.order(sweeps.service.queue.hold, job, "admin")
    sweeps.cluster.advance(5)
    assert max(p.started_at for p in sweeps.processes(job)) < held_at + PREFETCH_SECONDS + SLACK
    assert (job.running, job.waiting, job.restarts) == (0, 0, 0)
    assert len(sweeps.processes(job)) + sum(len(group.ranks) for group in job.withheld) == 5_000


def test_a_kill_stops_those_that_wait_at_once(sweeps):
    job = sweeps.under_way()
    killed_at = sweeps.order(sweeps.service.queue.kill, job, "admin")
    sweeps.finish(job)
    assert max(p.started_at for p in sweeps.processes(job)) <= killed_at + 3 * HOP
    assert job.state == jobs_pb2.KILLED


def test_a_follower_has_its_whole_time_limit(sweeps):
    sweeps.fates[100] = 30, 0
    job = sweeps.submit(200, time_limit_seconds=2)
    sweeps.finish(job)
    [slow] = [p for p in sweeps.processes(job) if rank(p) == 100]
    assert any(p.ended_at == slow.started_at for p in sweeps.processes(job))
    assert slow.ended_at - slow.started_at == pytest.approx(2, abs=1e-3)


def test_nothing_is_sent_ahead_to_an_agent_whose_output_is_far_from_copied(sweeps):
    sweeps.service.logs.is_behind = lambda agent_id: True
    sweeps.finish(sweeps.submit(50))
    assert not count_without_a_pause(sweeps.cluster.processes)


def test_an_agent_that_does_not_know_of_prefetching_is_sent_nothing_ahead(monkeypatch):
    register = agent_core.link.Report.Register
    older = staticmethod(lambda prefetches, **fields: register(**fields))
    monkeypatch.setattr(agent_core.link.Report, "Register", older)
    with Cluster(faults=SlowNetwork()) as cluster:
        sweeps = Sweeps(cluster)
        sweeps.finish(sweeps.submit(50))
        assert not count_without_a_pause(cluster.processes)


def test_a_framework_hears_only_the_end_of_a_brief_task_and_the_start_of_any_other(sweeps):
    class Listener(Batch):
        async def on_update(self, update):
            heard.setdefault(update.task_id, []).append(update.state)
            await super().on_update(update)

    def decide(process):
        number = len(sweeps.cluster.processes)
        process.exit(3 * (number == 60), after_seconds=1 if number == 120 else BRIEF)

    heard, sweeps.cluster.on_process = {}, decide
    batch = sweeps.cluster.run(Listener("serve", 200))
    assert batch.ended == {TaskState.FINISHED: 199, TaskState.FAILED: 1}
    failed, long = (heard[sweeps.cluster.processes[n - 1].task_id] for n in (60, 120))
    assert failed == [TaskState.RUNNING, TaskState.FAILED]
    assert long == [TaskState.RUNNING, TaskState.FINISHED]
    assert Counter(map(tuple, heard.values()))[TaskState.FINISHED,] > 150


def test_a_framework_that_has_not_asked_is_offered_only_what_fits(sweeps):
    class Plain(Framework):
        async def on_start(self):
            self.driver.declare(Demand("cpus:1", 50))

        async def on_offers(self, offers):
            for offer in offers:
                rooms.append(offer.room)
                while offer.room:
                    offer.launch(Task("true"))

    rooms = []
    sweeps.cluster.start(Plain())
    sweeps.cluster.advance(5)
    assert (sum(rooms), max(rooms)) == (50, 2)


def test_a_sweep_that_loses_its_working_directory_fails_what_has_not_been_launched(sweeps):
    job = sweeps.under_way()
    job.working_dir = "missing"
    sweeps.finish(job)
    assert job.result.message.startswith("its working directory cannot be read")
    ran = [r for group in job.groups if not group.result.exit_code for r in group.ranks]
    assert sorted(map(rank, sweeps.processes(job))) == ran == list(range(len(ran)))
    assert 50 < len(ran) < job.spec.replicas
