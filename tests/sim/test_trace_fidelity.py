"""A replay leaves out the agents, the store and the network. That must not change the schedule."""

import asyncio

import pytest

from prorata_core import limits
from prorata_core.resources import Quantities
from prorata_core.settings import Settings, parse_settings
from prorata_sim import Cluster
from prorata_sim.trace.run import Replay
from prorata_sim.trace.scheduler import spec_for
from prorata_sim.trace.workload import Job
from tests.simulated_queue import SimulatedQueue

NODE = "cpus:4;mem:4096"
SETTINGS = parse_settings(
    {
        "reclaim_grace": 7,
        "roles": {
            "ads": {"weight": 2},
            "build": {"burst": "revocable"},
            "ml": {"guarantee": {"cpus": 2}},
        },
    }
)


def job(at, seconds, role, cpus, tasks=1, **terms):
    return Job(at, seconds, role, Quantities.parse({"cpus": cpus, "mem": 256}), tasks, **terms)


# No two things happen at once, since a real cluster would take them in either order.
WORKLOADS = {
    "roles take turns, and a role's jobs keep their order": [
        job(3 * n, 100 + 17.3 * n, ("ads", "sales", "ads")[n % 3], (2, 1, 3, 1)[n % 4])
        for n in range(14)
    ],
    "a gang waits for both nodes": [
        job(0, 100, "ads", 3),
        job(5, 130, "sales", 3),
        job(10, 51, "ml", 4, tasks=2),
        *(job(20 + 3 * n, 43, "sales", 1) for n in range(6)),
    ],
    "limits, priorities and owners order a role's jobs": [
        job(0, 300, "ml", 3, tasks=2, time_limit_seconds=100, owner="ann"),
        job(3, 50, "ml", 4, tasks=2, time_limit_seconds=70, priority=1, owner="ann"),
        job(6, 31, "ml", 1, time_limit_seconds=40, owner="ann"),
        job(9, 207, "ml", 4, tasks=2, time_limit_seconds=250, owner="ann"),
        job(12, 23, "ml", 4, tasks=2, time_limit_seconds=250, owner="bob"),
    ],
    "a borrowing gang is reclaimed whole, and runs again": [
        job(0, 200, "build", 4, tasks=2),
        job(30, 60, "ml", 2),
        job(50, 21, "ads", 1),
    ],
}


def on_the_cluster(jobs):
    """How long each job waited, when the last ended, and how often one was run again."""
    with Cluster(SETTINGS) as cluster:
        for _ in range(2):
            cluster.add_agent(f"{NODE};ports:[31000-32000]")
        service = SimulatedQueue(cluster)
        cluster.wait(service.start())
        cluster.advance()
        began = cluster.now

        async def submit(job):
            await asyncio.sleep(job.submitted_at)
            spec = spec_for(job)
            if not job.time_limit_seconds:
                spec.command[:] = ["sh", "-c", f"trap '' TERM; {' '.join(spec.command)}"]
            return await service.submit(spec, job.owner or "admin")

        async def submit_all():
            return await asyncio.gather(*map(submit, jobs))

        queued = cluster.wait(submit_all())
        cluster.advance_until(lambda: all(job.result for job in queued), 3600)
        waits = [job.started_at - job.submitted_at for job in queued]
        return waits, max(job.ended_at for job in queued) - began, sum(j.restarts for j in queued)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_replay_gives_the_schedule_of_the_whole_simulated_cluster(name):
    jobs = WORKLOADS[name]
    waits, makespan_seconds, restarts = on_the_cluster(jobs)
    history = Replay(jobs, [Quantities.parse(NODE)] * 2, SETTINGS, seed=0).run()
    assert max(waits) > 1
    assert [history.wait_of[n] for n in range(len(jobs))] == pytest.approx(waits, abs=0.1)
    assert history.makespan_seconds == pytest.approx(makespan_seconds, abs=0.1)
    assert history.summary()["reclaimed"] == restarts == ("reclaimed" in name)


def test_a_job_that_finds_the_queue_full_is_submitted_when_there_is_room(monkeypatch):
    monkeypatch.setattr(limits, "UNFINISHED_REPLICAS", 2)
    nodes = [Quantities.parse(NODE)]
    history = Replay([job(n, 10, "ads", 1) for n in range(3)], nodes, Settings(), seed=0).run()
    assert history.waits() == pytest.approx([0, 0, 8])
    stuck = Replay([job(n, 10, "ads", 5) for n in range(3)], nodes, Settings(), seed=0).run()
    assert stuck.never_started["the queue is full of jobs that cannot start"] == 1
    assert stuck.never_started.total() == 3
