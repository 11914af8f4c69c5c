"""The production queue, master and agents on a virtual clock, with nodes on which commands fail."""

import asyncio
import random
from collections import Counter, defaultdict

import pytest

from prorata_agent.core.events import ProcessEnded, ProcessStarted
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core import views
from prorata_jobs.core.spec import checked_spec
from prorata_sim import Cluster
from tests.simulated_queue import SimulatedQueue

pytestmark = pytest.mark.simulation

TEAMS = ("ads", "build", "ml", "sales")
HOUR = 3600
WEEK = 168 * HOUR


class Site:
    """Each node has 2 CPUs. On those in `bad`, every command exits at once."""

    def __init__(self, cluster):
        self.cluster, self.service, self.bad = cluster, SimulatedQueue(cluster), set()
        cluster.wait(self.service.start())
        self.queue = self.service.queue
        self.failure_seconds = 0.01
        cluster.on_process = self._on_process

    def add_nodes(self, count, bad=0, gpus=0):
        resources = f"cpus:2;gpus:{gpus};mem:2048;ports:[1-9]"
        nodes = [self.cluster.add_agent(resources) for _ in range(count)]
        self.bad = set(nodes[:bad])

    def fail_launches(self, agent_id):
        node, fault = self.cluster._nodes[agent_id], {"error": "the disk is full"}
        node._start = lambda s: node._soon(
            ProcessEnded(s.launch_id, None, **fault, node_fault=True)
        )

    def fail_rays(self, agent_id, after_seconds):
        """As a replica does whose Ray did not come up, the task itself blames the node."""

        def start(order):
            node._soon(ProcessStarted(order.launch_id, pid=1))
            ended = ProcessEnded(order.launch_id, 125, error="no Ray", node_fault=True)
            node._loop.call_later(after_seconds, node._handle, ended)

        node = self.cluster._nodes[agent_id]
        node._start = start

    def submit(self, *scripts, owner="admin", cpus=1, gpus=0, **fields):
        def submission(script):
            resources = {"amounts": {"cpus": cpus, "gpus": gpus}}
            spec = Spec(command=["sh", "-c", script], role=owner, resources=resources, **fields)
            return self.service.submit(checked_spec(spec), owner)

        async def submit_together():
            return await asyncio.gather(*map(submission, scripts))

        return self.cluster.wait(submit_together())

    def finish(self, jobs, within_seconds):
        """Returns how many replicas failed for good. `seen` gets each state of each agent."""
        self.seen, deadline = set(), self.cluster.now + within_seconds
        while not all(job.result for job in jobs):
            assert self.cluster.now < deadline
            self.cluster.advance(within_seconds / 200)
            self.seen |= {(id, agent.state) for id, agent in self.agents().items()}
        self.queue.validate()
        return sum(bool(group.result.exit_code) for job in jobs for group in job.groups)

    def ever_quarantined(self):
        return {agent_id for agent_id, state in self.seen if state == "quarantined"}

    def agents(self):
        listing = self.cluster.wait(self.cluster.operator.agents())
        return {agent.agent_info.id.value: agent for agent in listing.agents}

    def shown(self, agent_id):
        return [each.reason for each in self.agents()[agent_id].quarantines]

    def fill(self, nodes, owner="ml", **fields):
        """Trainings that have long been running take the first nodes."""
        jobs = self.submit(*[f"sleep {WEEK}"] * nodes, owner=owner, cpus=2, **fields)
        self.cluster.advance(100)
        return jobs

    def why(self, job):
        said = self.cluster.wait(self.cluster.operator.explain())
        master_view = views.MasterView(self.cluster.now, {(x.role, x.demand_id): x for x in said})
        return views.summary(self.queue, job, master_view)

    def ran_on(self, job):
        return [launch.agent_id for launch in views.launches(job)]

    def _on_process(self, process):
        if process.agent_id in self.bad:
            process.exit(127, after_seconds=self.failure_seconds)


def lost(jobs):
    return sum(bool(job.result and job.result.exit_code) for job in jobs)


@pytest.fixture
def site():
    with Cluster({"principals": {team: {"roles": [team]} for team in TEAMS}}) as cluster:
        yield Site(cluster)


@pytest.mark.parametrize("as_replicas", [False, True])
@pytest.mark.parametrize(("retries", "seconds", "most_lost"), [(0, 0.1, 4), (0, 20, 8), (3, 20, 0)])
def test_a_bad_node_of_two_eats_few_of_200(site, as_replicas, retries, seconds, most_lost):
    site.add_nodes(2, bad=1)
    scripts = [f"sleep {seconds}"] * (1 if as_replicas else 200)
    jobs = site.submit(*scripts, replicas=200 if as_replicas else 1, retries=retries)
    assert site.finish(jobs, 120 * seconds + 10) <= most_lost
    assert site.ever_quarantined() == {"agent-1"}
    [quarantine, _] = site.agents()["agent-1"].quarantines
    assert quarantine.reason == "jobs of admin fail there and not elsewhere (exit code 127)"


@pytest.mark.parametrize(("retries", "most_lost"), [(0, 6), (1, 0)])
def test_one_node_of_ten_that_fails_every_command_eats_few_of_200(site, retries, most_lost):
    site.add_nodes(10, bad=1)
    assert site.finish(site.submit(*["sleep 10"] * 200, retries=retries), 150) <= most_lost
    assert site.ever_quarantined() == {"agent-1"}


def test_one_node_of_ten_that_fails_every_launch_costs_none_of_200(site):
    site.add_nodes(10)
    site.fail_launches("agent-1")
    assert site.finish(site.submit(*["sleep 10"] * 200), 150) == 0
    assert site.ever_quarantined() == {"agent-1"}
    assert site.shown("agent-1") == ["every launch fails (the disk is full)"]


@pytest.mark.parametrize(("seconds", "most_lost"), [(0.01, 12), (65, 12), (540, 8)])
def test_a_bad_node_is_held_off_before_any_long_job_has_ended(site, seconds, most_lost):
    site.add_nodes(2, bad=1)
    site.failure_seconds = seconds
    jobs = site.submit(*[f"sleep {HOUR}"] * 100)
    site.cluster.advance(HOUR - 60)
    assert lost(jobs) <= most_lost
    assert site.shown("agent-1") == ["the last jobs of admin there have failed (exit code 127)"]
    site.cluster.advance(HOUR)
    assert site.agents()["agent-1"].state == "quarantined"
    assert site.why(jobs[50]).reason.startswith("agent-1 has room, but is quarantined: jobs of")


def test_a_node_on_which_ray_keeps_failing_to_start_is_quarantined(site):
    site.add_nodes(2)
    site.fail_rays("agent-1", after_seconds=540)
    assert site.finish(site.submit(*["sleep 300"] * 60), 3 * HOUR) == 0
    assert site.shown("agent-1")[0].endswith("fail there and not elsewhere (it could not be run)")


def test_a_broken_gpu_is_found_though_other_jobs_pass_there_and_they_go_on(site):
    def break_trainings(process):
        if process.agent_id == "agent-1" and "300" in process.command:
            process.exit(1, after_seconds=1)

    site.add_nodes(2, gpus=2)
    site.cluster.on_process = break_trainings
    trainings = []
    for _ in range(40):
        trainings += site.submit("sleep 300", "sleep 300", gpus=1, owner="ads")
        site.submit("sleep 1", owner="ads")
    site.cluster.advance(1000)
    assert lost(trainings) <= 12
    assert site.shown("agent-1")[0].startswith("accelerator jobs of ads fail there and not")
    [helper] = site.submit("sleep 1", owner="ads")
    assert (site.finish([helper], 2), site.ran_on(helper)) == (0, ["agent-1"])


def test_a_few_broken_jobs_on_the_good_node_send_nothing_to_one_that_is_proven_bad(site):
    site.add_nodes(2, bad=1)
    site.submit("sleep 20", replicas=40, owner="ads")
    site.cluster.advance(600)
    jobs = site.submit(*["sleep 1; exit 1"] * 4, *["sleep 600"] * 100, owner="ads")
    site.cluster.advance(100)
    assert lost(jobs[4:]) <= 1


def test_the_only_node_with_room_is_set_aside_when_every_team_fails_there(site):
    site.add_nodes(3)
    site.fill(2)
    site.bad, jobs = {"agent-3"}, []
    for number in range(40):
        jobs += site.submit("sleep 600", owner=TEAMS[number % 4])
        site.cluster.advance(120)
    assert lost(jobs) <= 17
    assert site.agents()["agent-3"].state == "quarantined"
    assert site.shown("agent-3")[0] == "jobs of several owners keep failing there (exit code 127)"


@pytest.mark.parametrize("trainer", ["ml", "ads"])
@pytest.mark.parametrize("seconds", [1, 70])
def test_a_doomed_sweep_idles_the_one_free_node_for_five_minutes_at_most(site, trainer, seconds):
    site.add_nodes(2)
    site.fill(1, trainer)
    doomed = site.submit(*[f"sleep {seconds}; exit 1"] * 40, owner="ads")
    assert site.finish(doomed, 300 + 21 * seconds + 5) == 40
    assert not site.ever_quarantined()
    [warning] = site.agents()["agent-2"].quarantines
    assert (warning.suspected, warning.HasField("trial_at")) == (True, False)


@pytest.mark.parametrize("cpus", [1, 0.5])
def test_good_jobs_behind_the_broken_middle_of_a_sweep_are_hardly_delayed(site, cpus):
    site.add_nodes(4)
    site.submit(*[f"sleep {WEEK}"] * 6)
    site.submit(*["sleep 2; exit 1"] * 12)
    good = site.submit(*["sleep 600"] * 20, cpus=cpus)
    assert site.finish(good, 20 * 600 * cpus / 2 + 900) == 0
    assert not site.ever_quarantined()


@pytest.mark.parametrize(("teams", "seconds"), [(2, 10), (3, 610)])
def test_teams_with_broken_sweeps_keep_another_off_the_free_node_briefly(site, teams, seconds):
    site.add_nodes(teams + 1)
    for team in TEAMS[:teams]:
        site.submit(*[f"sleep {WEEK}"] * 2, owner=team)
    for team in TEAMS[:teams]:
        site.submit("sleep 1; exit 1", owner=team, replicas=100)
    site.cluster.advance(400)
    assert site.finish(site.submit("sleep 5", owner="sales"), seconds) == 0


@pytest.mark.parametrize(("jobs", "retries"), [(1, 3), (5, 0)])
def test_nobody_is_preempted_for_failing_jobs_that_have_room(site, jobs, retries):
    site.add_nodes(4)
    trainings = site.fill(3, preemptible=True)
    doomed = []
    for _ in range(jobs):
        doomed += site.submit("sleep 3; exit 1", owner="ads", retries=retries)
        site.cluster.advance(4)
    assert site.finish(doomed, 700) == jobs
    assert [job.restarts for job in trainings] == [0, 0, 0]


def test_a_guarantee_is_still_reclaimed_beyond_the_room_that_is_avoided(site):
    site.add_nodes(4)
    site.cluster.wait(site.cluster.operator.set_role("ads", guarantee="cpus:4"))
    trainings = site.fill(3, preemptible=True)
    site.bad = {"agent-4"}
    for _ in range(3):
        site.finish(site.submit("sleep 1", owner="ads", cpus=2), 1)
    site.submit("sleep 999", owner="ads", cpus=2, replicas=9)
    site.cluster.advance(10)
    assert sum(job.restarts for job in trainings) == 1


def test_a_retry_that_has_room_holds_none_elsewhere(site):
    site.add_nodes(2)
    site.submit(f"sleep {WEEK}", owner="ml", constraints=["hostname=agent-2"])
    site.submit("sleep 5; exit 1", owner="ads", retries=3, cpus=2)
    site.cluster.advance(10)
    others = site.submit("sleep 10", owner="build", replicas=9, constraints=["hostname=agent-2"])
    assert site.finish(others, 95) == 0


def test_a_job_waits_for_another_node_once_and_not_for_each_retry(site):
    site.add_nodes(2)
    site.fill(1)
    assert site.finish(site.submit("sleep 90; exit 1", retries=3), 600 + 4 * 90 + 10) == 1


def test_a_job_that_passed_its_own_limit_waits_for_no_other_node(site):
    site.add_nodes(2)
    site.fill(1)
    assert site.finish(site.submit("sleep 99", retries=3, time_limit_seconds=5), 25) == 1


def test_half_of_the_nodes_being_bad_loses_no_job_that_has_retries(site):
    site.add_nodes(6, bad=3)
    assert site.finish(site.submit("sleep 5", replicas=200, retries=3), 400) == 0
    assert site.ever_quarantined() == site.bad


def test_a_mended_node_is_tried_with_one_job_and_then_gets_its_fill(site):
    site.add_nodes(2, bad=1)
    site.submit("sleep 10", replicas=200)
    site.cluster.advance(24)
    assert site.agents()["agent-1"].state == "quarantined"
    site.bad.clear()

    def running_there():
        return sum(process.agent_id == "agent-1" for process in site.cluster.running)

    site.cluster.advance_until(running_there)
    site.cluster.advance(9)
    assert running_there() == 1
    site.cluster.advance(2)
    assert (running_there(), site.agents()["agent-1"].state) == (2, "active")


def test_a_quarantine_outlives_the_master_and_an_operator_ends_it_at_once(site):
    site.add_nodes(2, bad=1)
    site.submit("sleep 10", replicas=200)
    site.cluster.advance(120)
    before = site.agents()["agent-1"].quarantines
    site.cluster.crash_master()
    site.cluster.advance(20)
    assert site.agents()["agent-1"].quarantines == before
    assert site.agents()["agent-1"].state == "quarantined"
    site.bad.clear()
    site.cluster.wait(site.cluster.operator.resume("agent-1"))
    site.cluster.advance(0.5)
    assert Counter(process.agent_id for process in site.cluster.running)["agent-1"] == 2


@pytest.mark.parametrize("nodes", [1, 2, 10])
@pytest.mark.parametrize("retries", [0, 3])
def test_a_sweep_that_fails_everywhere_is_not_slowed_and_blames_no_node(site, nodes, retries):
    site.add_nodes(nodes)
    assert site.finish(site.submit("sleep 0.05", replicas=100), 10) == 0
    doomed = site.submit(*["sleep 0.01; exit 1"] * 100, retries=retries)
    assert site.finish(doomed, 10) == 100
    assert not site.ever_quarantined()
    assert site.finish(site.submit("sleep 1", replicas=2 * nodes), 2) == 0
    assert not any(agent.quarantines for agent in site.agents().values())


@pytest.mark.parametrize("failure_rate", [0.1, 0.5, 0.9])
@pytest.mark.parametrize("seed", range(3))
def test_a_sweep_that_fails_at_random_blames_no_node(site, seed, failure_rate):
    site.add_nodes(4)
    dice = random.Random(seed)
    doomed = [dice.random() < failure_rate for _ in range(150)]
    jobs = site.submit(*["sleep 0.1; exit 1" if fails else "sleep 5" for fails in doomed])
    assert site.finish(jobs, 200) == sum(doomed)
    assert not site.ever_quarantined()


def test_somebody_who_is_mending_a_script_is_never_kept_waiting_long(site):
    site.add_nodes(2)
    site.submit("sleep 99999", cpus=2)
    for _ in range(12):
        assert site.finish(site.submit("exit 1"), 17) == 1
        assert not site.ever_quarantined()


@pytest.mark.parametrize("constraints", [[], ["hostname=agent-1"]])
def test_a_team_that_fails_on_purpose_takes_no_node_from_another(site, constraints):
    site.add_nodes(2)
    site.cluster.on_process = lambda process: process.exit(
        int(process.agent_id == "agent-1"), after_seconds=0.5 if "spite" in process.command else 99
    )
    site.submit("spite", owner="ads", replicas=300)
    site.submit("spite", owner="ads", replicas=300, constraints=constraints)
    site.cluster.advance(30)
    [job] = site.submit("sleep 1", owner="build", replicas=40)
    assert site.finish([job], 45) == 0
    assert not site.ever_quarantined()
    assert Counter(site.ran_on(job))["agent-1"] >= 15


def test_a_node_on_which_several_teams_fail_is_kept_from_all(site):
    site.add_nodes(2, bad=1)
    for team in TEAMS[:2]:
        site.submit("sleep 1", owner=team, replicas=30)
    site.cluster.advance(5)
    shared = site.agents()["agent-1"].quarantines[0]
    assert (shared.owner, shared.reason.startswith("jobs of several owners")) == ("", True)
    assert site.finish(site.submit("sleep 1", owner="ml", replicas=3), 9) == 0


def test_a_job_that_fits_only_a_quarantined_node_still_runs_there(site):
    site.add_nodes(2, bad=1)
    site.submit("sleep 5", replicas=200)
    site.cluster.advance(100)
    assert site.finish(site.submit("sleep 1", constraints=["hostname=agent-1"]), 1) == 1


def test_a_retry_waits_for_a_busy_node_but_not_for_ever(site):
    site.add_nodes(2, bad=1)
    site.submit("sleep 100", cpus=2, constraints=["hostname=agent-2"])
    [job] = site.submit("sleep 1", retries=1)
    site.cluster.advance(50)
    assert site.why(job).reason == "it failed on agent-1, and the other agents are busy"
    assert (site.finish([job], 60), site.ran_on(job)) == (0, ["agent-1", "agent-2"])

    site.submit("sleep 99999", cpus=2, constraints=["hostname=agent-2"])
    [job] = site.submit("sleep 1", retries=1)
    assert (site.finish([job], 620), site.ran_on(job)) == (1, ["agent-1", "agent-1"])


@pytest.mark.parametrize("how", ["too small", "drained later", "ruled out"])
def test_a_retry_does_not_wait_for_a_node_that_cannot_have_it(site, how):
    site.add_nodes(1, bad=1)
    other = site.cluster.add_agent("cpus:1;mem:2048" if how == "too small" else "cpus:2;mem:2048")
    site.submit("sleep 99999", constraints=[f"hostname={other}"])
    constraints = [f"hostname!={other}"] * (how == "ruled out")
    [job] = site.submit("sleep 1", cpus=2, retries=1, constraints=constraints)
    if how == "drained later":
        site.cluster.advance(5)
        assert not job.result
        site.cluster.wait(site.cluster.operator.deactivate(other))
    assert (site.finish([job], 1), site.ran_on(job)) == (1, ["agent-1", "agent-1"])


def test_gangs_blame_the_node_that_failed_first_and_not_those_that_crashed_after_it(site):
    site.add_nodes(3)

    def crash_with_peers(process):
        gang = gangs[process.env["PRORATA_JOB_ID"], process.env["PRORATA_ATTEMPT"]]
        gang.append(process)
        if any(member.agent_id == "agent-1" for member in gang):
            for member in gang:
                member.signal = lambda force: None
                member.exit(1, after_seconds=0.1 if member.agent_id == "agent-1" else 0.2)

    gangs = defaultdict(list)
    site.cluster.on_process = crash_with_peers
    jobs = site.submit(*["sleep 3"] * 30, cpus=2, replicas=2, gang=True, retries=1)
    assert site.finish(jobs, 150) == 0
    assert [id for id, agent in site.agents().items() if agent.quarantines] == ["agent-1"]
    assert sum(job.restarts for job in jobs) <= 8
