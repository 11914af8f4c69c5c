"""Single faults that a storm seldom lines up, with the production queue, master and agents."""

import pytest

from prorata_agent.supervisor.leases import Leases
from prorata_core.wire import jobs_pb2
from prorata_jobs.core import views
from prorata_jobs.core.spec import checked_spec
from prorata_master.protocol.state.state import State
from prorata_sim import Cluster
from tests.simulated_queue import SimulatedQueue


class Site:
    """Two machines of one CPU."""

    def __init__(self, cluster):
        self.cluster, self.service = cluster, SimulatedQueue(cluster)
        for name in "ab":
            cluster.add_agent("cpus:1;mem:4GiB;ports:[100-109]", id=name)
        cluster.wait(self.service.start())

    def run(self, **options):
        spec = jobs_pb2.Spec(
            command=["train"], role="*", resources={"amounts": {"cpus": 1}}, **options
        )
        self.job = self.cluster.wait(self.service.submit(checked_spec(spec)))
        self.cluster.advance(5)
        return self.cluster.running[0]

    def restart_master_and_queue(self):
        self.cluster.crash_master()
        self.cluster.crash_framework(self.service.scheduler)
        self.service.storage.halt()
        self.cluster.wait(self.service.start())

    @property
    def summary(self):
        return views.summary(self.service.queue, self.job, views.MasterView(self.cluster.now))


@pytest.fixture
def site():
    with Cluster() as cluster:
        yield Site(cluster)


def overlap(processes):
    first, second = processes
    return first.running or first.ended_at > second.started_at


@pytest.mark.parametrize("restart", [True, False])
def test_a_job_outlives_a_cut_of_hours_and_ends_as_it_truly_did(site, restart):
    process, cluster = site.run(), site.cluster
    cluster.cut_off(process.agent_id, 7_200)
    if restart:
        site.restart_master_and_queue()
    process.exit(7, after_seconds=600)
    cluster.advance(7_300)
    assert (cluster.processes, site.service.queue.jobs["1"].result.exit_code) == ([process], 7)


def test_a_kill_waits_for_the_node_and_says_so(site):
    process, cluster = site.run(), site.cluster
    cluster.cut_off(process.agent_id, 100)
    cluster.advance(40)
    site.service.queue.kill(site.job, "admin", cluster.now)
    site.service.scheduler.pass_on_orders()
    cluster.advance(40)
    assert site.summary.state == jobs_pb2.STOPPING
    assert site.summary.reason.startswith(f"killed by admin, but {process.agent_id} is unreachable")
    assert f"`prorata agents gone {process.agent_id}`" in site.summary.remedy
    cluster.advance(40)
    assert (site.summary.state, process.running) == (jobs_pb2.KILLED, False)


def test_a_gang_starts_again_only_once_its_unreachable_member_has_ended(site):
    cut, cluster = site.run(replicas=2, gang=True, retries=1, rerun_after_seconds=60), site.cluster
    cluster.add_agent("cpus:1;mem:4GiB;ports:[100-109]")
    cluster.cut_off(cut.agent_id, 1000)
    cluster.processes[1].exit(1)
    cluster.advance(50)
    assert len(cluster.processes) == 2
    assert site.summary.reason.endswith("its lease releases it in 16s")
    cluster.advance(50)
    assert len(cluster.running) == 2
    assert cut.ended_at < cluster.running[0].started_at


def test_restarts_of_the_master_and_the_agent_cost_no_lease(site):
    process, cluster = site.run(rerun_after_seconds=10), site.cluster
    for _ in range(5):
        cluster.crash_master(3)
        cluster.advance(6)
        cluster.crash_agent(process.agent_id, 3)
        cluster.advance(6)
    assert cluster.processes == cluster.running == [process]


def test_a_master_that_never_met_the_node_gives_its_lease_up(site):
    process, cluster = site.run(rerun_after_seconds=60), site.cluster
    cluster.cut_off(process.agent_id, 1000)
    site.restart_master_and_queue()
    cluster.advance(70)
    assert not overlap(cluster.processes)


def replaced_master_keeps_the_agent(site):
    node = site.cluster._nodes[site.run(rerun_after_seconds=10).agent_id]
    for link in site.cluster._master.fail_over(takeover_seconds=1, frozen_seconds=2):
        if link is node._link:
            node._cut_off_until = site.cluster.now + 1000
        else:
            link.up.stall(1000)
            link.down.time_out()


def renewals_arrive_late(site):
    link = site.cluster._nodes[site.run(rerun_after_seconds=30).agent_id]._link
    link.down.stall(25)
    site.cluster.advance(4)
    link.down._closed = True  # The agent hears no more, and not that the stream has ended either.
    link.up.time_out()


def renew_without_a_commit(patch):
    patch(State, "fence", lambda state: None)


def renew_from_the_time_of_arrival(patch):
    renew = Leases.renew
    patch(Leases, "renew", lambda self, at, released, now: renew(self, now, released, now))


@pytest.mark.parametrize("planted", [False, True])
@pytest.mark.parametrize(
    ("fault", "bug"),
    [
        (replaced_master_keeps_the_agent, renew_without_a_commit),
        (renewals_arrive_late, renew_from_the_time_of_arrival),
    ],
)
def test_attempts_overlap_only_with_a_planted_bug(site, monkeypatch, fault, bug, planted):
    if planted:
        bug(monkeypatch.setattr)
    fault(site)
    site.cluster.advance_until(lambda: len(site.cluster.processes) == 2)
    assert overlap(site.cluster.processes) == planted
