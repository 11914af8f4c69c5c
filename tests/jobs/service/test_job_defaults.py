"""A role's `job_defaults`, on a real master and queue."""

import pytest

from prorata_core.errors import Invalid


@pytest.fixture
def master_settings():
    return {"principals": {"ann": {"roles": ["eng/ads"]}}}


def size_of(job):
    return job.spec.replicas, dict(job.spec.resources.amounts)


async def test_each_amount_is_the_jobs_own_or_else_the_nearest_roles(cluster):
    await cluster.operator.set_role("eng", job_defaults="cpus:4;mem:512;gpus:1;replicas:3")
    await cluster.operator.set_role("eng/ads", job_defaults="cpus:1.5")
    ann = await cluster.client_of("ann")
    assert size_of(await ann.submit(["true"])) == (1, {"cpus": 1.5, "mem": 512, "gpus": 1})
    assert size_of(await ann.submit(["true"], "cpus:2;gpus:0")) == (1, {"cpus": 2, "mem": 512})
    for_ray = {"cpus": 2, "mem": 1024, "gpus": 1}
    assert size_of(await ann.submit(["true"], ray=True)) == (3, for_ray)
    assert size_of(await ann.submit(["true"], ray=True, replicas=1)) == (1, for_ray)
    assert size_of(await cluster.jobs.submit(["true"])) == (1, {"cpus": 1, "mem": 1024})


async def test_new_defaults_replace_the_old_and_a_rerun_keeps_its_size(cluster):
    await cluster.operator.set_role("eng", job_defaults="cpus:4")
    first = await cluster.jobs.submit(["true"], role="eng")
    await cluster.jobs.kill(first.id)
    await cluster.operator.set_role("eng", job_defaults="gpus:1")
    assert size_of(await cluster.jobs.rerun(first.id)) == (1, {"cpus": 4, "mem": 4096})
    new = await cluster.jobs.submit(["true"], role="eng")
    assert size_of(new) == (1, {"cpus": 1, "mem": 5120, "gpus": 1})


async def test_defaults_that_no_job_could_have_are_refused(cluster):
    for wrong in ("retries:3", "replicas:0", "replicas:1.5", "gpus:1.5"):
        with pytest.raises(Invalid):
            await cluster.operator.set_role("eng", job_defaults=wrong)
    assert not any(role.is_set for role in (await cluster.operator.roles()).roles)
