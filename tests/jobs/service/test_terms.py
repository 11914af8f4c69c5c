"""Time limits and borrowing as a `JobClient` sees them, with a real master, agent and queue."""

import pytest

from prorata_core.errors import Conflict, Invalid


async def test_a_job_gets_the_nearest_default_within_the_least_maximum(cluster):
    await cluster.operator.set_role(
        "eng", default_time_limit_seconds=60, max_time_limit_seconds=600
    )
    await cluster.operator.set_role("eng/ads", default_time_limit_seconds=120)
    await cluster.operator.set_role("eng/long", default_time_limit_seconds=9000)
    await cluster.operator.set_role("ml", max_time_limit_seconds=30)
    limits = {"eng/x": 60, "eng/ads/x": 120, "eng/long": 600, "ml": 30, "*": 0}
    for role, limit in limits.items():
        assert (await cluster.jobs.submit(["true"], role=role)).spec.time_limit_seconds == limit
    job = await cluster.jobs.submit(["true"], role="eng", time_limit_seconds=600)
    assert job.spec.time_limit_seconds == 600
    await cluster.operator.set_role("eng/long", max_time_limit_seconds=9000)
    with pytest.raises(Conflict, match="eng allows at most 10m"):
        await cluster.jobs.submit(["true"], role="eng/long", time_limit_seconds=601)


@pytest.mark.parametrize(
    "times",
    [
        {"min_run_seconds": -1},
        {"max_time_limit_seconds": float("nan")},
        {"default_time_limit_seconds": float("inf")},
        {"default_time_limit_seconds": 61, "max_time_limit_seconds": 60},
    ],
)
async def test_a_role_with_a_bad_time_is_refused_and_not_set(cluster, times):
    with pytest.raises(Invalid, match="time"):
        await cluster.operator.set_role("eng", **times)
    assert not [role for role in (await cluster.operator.roles()).roles if role.is_set]


async def test_a_job_is_shown_as_borrowed_until_it_is_promoted(cluster):
    await cluster.add_agents(1)
    await cluster.operator.set_role("eng", guarantee="cpus:1", burst_revocable=True)
    job_id = await cluster.sh("sleep 600", role="eng", replicas=2)
    job = await cluster.until(job_id, lambda job: job.running == 2 and job.borrowed)
    assert (job.borrowed, job.reason_code, job.spec.preemptible) == (1, "borrowing", False)
    await cluster.restart_queue()
    await cluster.until(job_id, lambda job: job.borrowed == 1)
    await cluster.operator.set_role("eng", guarantee="cpus:2")
    job = await cluster.until(job_id, lambda job: not job.borrowed)
    assert (job.running, job.restarts, job.reason) == (2, 0, "")
