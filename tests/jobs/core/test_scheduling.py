"""What users ask of the scheduler, through the production queue, master and agents."""

import asyncio
import contextlib

import pytest

from prorata_core import limits
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core.spec import checked_spec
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
            for node in nodes:
                resources, _, rack = node.partition("@")
                labels = {"rack": rack} if rack else {}
                cluster.add_agent(f"{resources};mem:65536;ports:[1-99]", labels=labels)
            return Site(cluster)

        yield build


# No runnable job is hidden.


def test_a_job_starts_at_once_behind_many_kinds_that_cannot_run(site_with):
    site = site_with("cpus:8")
    site.submit_all(unrunnable(300))
    assert site.submit().running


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
