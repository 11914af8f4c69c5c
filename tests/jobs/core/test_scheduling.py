"""What users ask of the scheduler, through the production queue, master and agents."""

import asyncio
import contextlib

import pytest

from prorata_core import limits
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core import views
from prorata_jobs.core.spec import checked_spec
from prorata_master.allocator.allocator import Allocator
from prorata_sim import Cluster
from tests.simulated_queue import SimulatedQueue

HOUR = 3600


class Site:
    def __init__(self, cluster):
        self.cluster, self.service = cluster, SimulatedQueue(cluster)
        cluster.wait(self.service.start())

    def submit(self, seconds=10 * HOUR, *, owner="admin", role="eng", cpus=1, gpus=0, **fields):
        [job] = self.submit_all([spec(seconds, role, cpus, gpus, **fields)], owner)
        return job

    def submit_all(self, specs, owner="admin"):
        async def together():
            return await asyncio.gather(*(self.service.submit(each, owner) for each in specs))

        jobs = self.cluster.wait(together())
        self.cluster.advance(0.5)
        return jobs

    def shown(self, job):
        said = self.cluster.wait(self.cluster.operator.explain())
        master_view = views.MasterView(self.cluster.now, {(x.role, x.demand_id): x for x in said})
        return views.summary(self.service.queue, job, master_view)

    def borrowed(self, job):
        tasks = self.cluster.wait(self.cluster.operator.tasks(completed=False)).tasks
        own = [task for task in tasks if task.task_id.value.startswith(f"job-{job.id}.")]
        return sum(task.resources[0].HasField("revocable") for task in own)

    def racks(self, job):
        """An agent's id is its rack and a number."""
        return sorted(process.agent_id[0] for process in self.processes(job))

    def devices(self, job):
        return sorted(process.env["CUDA_VISIBLE_DEVICES"] for process in self.processes(job))

    def processes(self, job):
        return [p for p in self.cluster.running if p.task_id.startswith(f"job-{job.id}.")]


def spec(seconds, role, cpus, gpus=0, **fields):
    resources = {"amounts": {"cpus": cpus, "gpus": gpus}}
    command = ["sh", "-c", f"sleep {seconds}"]
    return checked_spec(Spec(command=command, role=role, resources=resources, **fields))


def unrunnable(kinds, role="eng"):
    return [spec(1, role, cpus=100 + number) for number in range(kinds)]


@pytest.fixture
def site_with():
    """Each node is its resources, or those and its rack."""
    with contextlib.ExitStack() as stack:

        def build(*nodes, **settings):
            cluster = stack.enter_context(Cluster(settings))
            for number, node in enumerate(nodes):
                resources, _, rack = node.partition("@")
                labels = {"rack": rack} if rack else {}
                resources += ";mem:65536;ports:[1-99]"
                cluster.add_agent(resources, id=f"{rack or 'n'}{number}", labels=labels)
            return Site(cluster)

        yield build


# No runnable job is hidden.


def test_a_job_starts_at_once_behind_many_kinds_that_cannot_run(site_with):
    site = site_with("cpus:8")
    site.submit_all(unrunnable(300))
    assert site.submit().running


def test_behind_very_many_kinds_a_stream_of_jobs_is_declared_in_batches(site_with, monkeypatch):
    site = site_with("cpus:8")
    site.submit_all(unrunnable(1001))
    site.cluster.advance(1)
    declare, sizes = Allocator.declare, []

    def counted(allocator, framework_id, role, demands):
        sizes.append(len(demands))
        declare(allocator, framework_id, role, demands)

    async def one_by_one(too_large):
        for cpus in too_large:
            await site.service.submit(spec(1, "eng", cpus), "admin")
        return await site.service.submit(spec(HOUR, "eng", cpus=1), "admin")

    monkeypatch.setattr(Allocator, "declare", counted)
    job = site.cluster.wait(one_by_one(range(9, 19)))
    site.cluster.advance(1)
    assert job.running
    assert sizes[:2] == [1002, 1012]
    alone_in_its_batch = site.cluster.wait(one_by_one([19]))
    site.cluster.advance(1)
    assert alone_in_its_batch.running


def test_another_teams_many_roles_hide_no_job(site_with):
    site = site_with("cpus:8")
    site.submit_all([spec(1, f"wide/{number}", cpus=100) for number in range(1160)])
    site.submit_all(unrunnable(20))
    assert site.submit().running


def test_past_the_limit_on_demands_a_new_kind_is_declared_at_once(site_with, monkeypatch):
    monkeypatch.setattr(limits, "DEMANDS_PER_FRAMEWORK", 16)
    site = site_with("cpus:8")
    site.submit_all([*unrunnable(50), *unrunnable(50, "ml"), *unrunnable(2, "small")])
    assert all(site.submit(role=role).running for role in ("eng", "ml", "small", "new"))


@pytest.mark.parametrize("limit", [1, 2, 16])
def test_past_the_limit_every_kind_has_its_turn(site_with, monkeypatch, limit):
    monkeypatch.setattr(limits, "DEMANDS_PER_FRAMEWORK", limit)
    site = site_with()
    kinds = unrunnable(40)
    jobs = site.submit_all([*kinds[:20], spec(HOUR, "eng", cpus=1), *kinds[20:]])
    site.cluster.advance(7)
    site.cluster.add_agent("cpus:8;mem:1024")
    site.cluster.advance_until(lambda: jobs[20].running, 100)


# Time limits


def test_a_time_limit_reaches_the_master_as_a_duration(site_with):
    site = site_with("cpus:8")
    job = site.submit(time_limit_seconds=90.5, owner="ana")
    [task] = site.cluster.wait(site.cluster.operator.tasks()).tasks
    assert (task.duration_seconds, task.owner) == (90.5, "ana")
    site.cluster.advance(91)
    assert job.result.exit_code == 124


def test_a_short_job_fills_the_gap_before_a_large_one_and_a_long_one_does_not(site_with):
    site = site_with("cpus:8")
    first = site.submit(2 * HOUR - 1, cpus=6, time_limit_seconds=2 * HOUR)
    large = site.submit(cpus=8, time_limit_seconds=20 * HOUR)
    assert site.shown(large).expected_start == pytest.approx(first.started_at + 2 * HOUR, abs=5)
    long = site.submit(cpus=2, time_limit_seconds=20 * HOUR)
    short = site.submit(200, cpus=2, time_limit_seconds=300)
    assert (short.running, long.running) == (1, 0)
    site.cluster.advance(2 * HOUR)
    assert (large.running, long.running) == (1, 0)


def test_short_jobs_do_not_wait_behind_a_gang_that_cannot_start(site_with):
    site = site_with("cpus:8")
    site.submit(HOUR, time_limit_seconds=HOUR)
    site.submit(replicas=8, gang=True)
    jobs = site.submit_all([spec(1, "eng", cpus=1, time_limit_seconds=5) for _ in range(10)])
    site.cluster.advance(3)
    assert all(job.result for job in jobs)


def test_each_of_several_like_jobs_has_its_own_expected_start(site_with):
    site = site_with("cpus:2")
    first = site.submit(HOUR - 1, cpus=2, time_limit_seconds=HOUR)
    jobs = [site.submit(cpus=2, time_limit_seconds=n * HOUR) for n in (1, 1, 1, 2, 1, 1)]
    hours = [(site.shown(job).expected_start - first.started_at) / HOUR for job in jobs]
    assert hours == pytest.approx([1, 2, 3, 4, 6, 7], abs=0.01)


def test_no_start_is_promised_where_time_limits_give_none(site_with):
    site = site_with("cpus:1")
    site.submit()
    assert not site.shown(site.submit()).HasField("expected_start")


# Owners


@pytest.mark.parametrize("cpus", [1, 0.5])
def test_a_second_owner_takes_the_next_free_cpu(site_with, cpus):
    site = site_with("cpus:2")
    site.submit(100, owner="ana", replicas=40)
    late = site.submit(owner="bo", cpus=cpus)
    site.cluster.advance(101)
    assert late.running


def test_priority_comes_before_the_turns_of_owners(site_with):
    site = site_with("cpus:2")
    site.submit(100, owner="ana", replicas=40, priority=1)
    late = site.submit(owner="bo")
    site.cluster.advance(301)
    assert not late.started_at


# Fractions of a GPU


def test_fractions_share_a_device_that_no_whole_job_gets(site_with):
    site = site_with("cpus:16;gpus:3")
    quarters, whole = site.submit(gpus=0.25, replicas=3), site.submit(gpus=1, replicas=3)
    assert (site.devices(quarters), site.devices(whole)) == (["0"] * 3, ["1", "2"])


def test_a_fraction_is_never_made_of_what_two_devices_have_left(site_with):
    site = site_with("cpus:16;gpus:2")
    assert site.devices(site.submit(gpus=0.6, replicas=3)) == ["0", "1"]


@pytest.mark.parametrize("crashed", ["master", "agent"])
def test_a_shared_device_is_found_again_after_a_crash(site_with, crashed):
    site = site_with("cpus:16;gpus:2")
    site.submit(10, gpus=0.75)
    first = site.submit(gpus=0.5)
    site.cluster.advance(20)
    site.cluster.crash_master() if crashed == "master" else site.cluster.crash_agent("n0")
    site.cluster.advance(20)
    second, whole = site.submit(gpus=0.5), site.submit(gpus=1)
    assert [site.devices(job) for job in (first, second, whole)] == [["1"], ["1"], ["0"]]


# Racks


def test_a_gang_waits_for_one_rack_rather_than_straddle_two(site_with):
    site = site_with("cpus:2@a", "cpus:2@b", "cpus:2@b", "cpus:8")
    jobs = [site.submit(replicas=3, gang=True, same="rack") for _ in range(2)]
    assert [site.racks(job) for job in jobs] == [["b"] * 3, []]


def test_replicas_that_start_one_by_one_keep_to_one_rack(site_with):
    site = site_with("cpus:2@a", "cpus:2@b")
    assert site.racks(site.submit(replicas=4, same="rack")) in (["a", "a"], ["b", "b"])


@pytest.mark.parametrize("label", ["rack", "hostname"])
def test_each_job_is_spread_by_itself(site_with, label):
    site = site_with("cpus:8@a", "cpus:8@b", "cpus:8@c")
    jobs = site.submit_all([spec(HOUR, "eng", 1, replicas=3, spread=label) for _ in range(2)])
    assert [site.racks(job) for job in jobs] == [["a", "b", "c"]] * 2


# Lending

LENDING = {"eng": {"guarantee": "gpus:1", "burst": "revocable"}}


def test_ordinary_replicas_borrow_above_the_guarantee_and_become_firm_in_turn(site_with):
    site = site_with("cpus:8;gpus:4", roles=LENDING)
    firm, rest = site.submit(100, gpus=1), site.submit(gpus=1, replicas=3)
    assert (site.borrowed(firm), rest.running, site.borrowed(rest)) == (0, 3, 3)
    site.cluster.advance(101)
    assert (rest.running, site.borrowed(rest), rest.restarts) == (3, 2, 0)


def test_a_job_may_decline_to_borrow(site_with):
    site = site_with("cpus:8;gpus:4", roles=LENDING)
    job = site.submit(gpus=1, replicas=4, preemptible=False)
    assert (job.running, site.borrowed(job)) == (1, 0)


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, 4),
        ({"burst": "revocable"}, 2),
        ({"burst": "revocable", "roles": {"eng": {"weight": 1}}}, 2),
        ({"burst": "revocable", "roles": {"eng": {"burst": "firm"}}}, 4),
        ({"burst": "revocable", "roles": {"eng": {"min_run_time": "1h"}}}, 4),
    ],
)
def test_one_line_of_settings_lends_and_takes_back_to_the_fair_share(site_with, settings, kept):
    site = site_with("cpus:4", **settings)
    first, second = site.submit(replicas=4), site.submit(role="ml", replicas=4)
    site.cluster.advance(60)
    assert (first.running, second.running) == (kept, 4 - kept)
    assert (first.waiting, first.result) == (4 - kept, None)


def test_a_teams_preemptible_jobs_yield_to_its_ordinary_one(site_with):
    site = site_with("cpus:4")
    site.submit(replicas=4, preemptible=True)
    job = site.submit()
    site.cluster.advance(31)
    assert job.running
