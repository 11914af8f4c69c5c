"""Ann takes all that she can of the queue, and Bob carries on. No agent runs their jobs."""

import asyncio
import contextlib
import random

import pytest

from prorata_core import limits
from prorata_core.errors import OverLimit
from prorata_sdk.jobs import State


@pytest.fixture
def master_settings():
    return {"principals": {"ann": {"roles": ["eng"]}, "bob": {"roles": ["eng/ads"]}}}


@pytest.fixture
async def ann(cluster):
    return await cluster.client_of("ann")


@pytest.fixture
async def bob(cluster):
    return await cluster.client_of("bob")


async def test_replicas_sent_at_once_stay_within_the_part_also_after_a_restart(
    cluster, ann, bob, monkeypatch
):
    monkeypatch.setattr(limits, "UNFINISHED_REPLICAS", 200)
    flood = (ann.submit(["true"], replicas=10) for _ in range(20))
    answers = await asyncio.gather(*flood, return_exceptions=True)
    assert sum(isinstance(answer, OverLimit) for answer in answers) == 10
    await cluster.restart_queue()
    with pytest.raises(OverLimit, match=r"ann would have 101, and its part of the 200 .* is 100"):
        await ann.submit(["true"])
    await bob.submit(["true"], replicas=50)


async def test_roles(ann, bob, monkeypatch):
    monkeypatch.setattr(limits, "ROLES_WITH_JOBS", 6)
    jobs = [await ann.submit(["true"], role=f"eng/{number}") for number in range(3)]
    with pytest.raises(OverLimit, match="too many roles with jobs: ann"):
        await ann.submit(["true"], role="eng/more")
    await ann.kill(jobs[0].id)
    await ann.submit(["true"], role="eng/more")
    await bob.submit(["true"])
    await ann.submit(["true"], role="eng/1")


async def test_killing_large_jobs_erases_neither_anothers_history_nor_keys(ann, bob, monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_REPLICAS", 20)
    earlier = [await bob.submit(["true"], key=f"night-{number}") for number in range(3)]
    for job in earlier:
        await bob.kill(job.id)
    for replicas in (10, 10, 19, 20):
        await ann.kill((await ann.submit(["true"], replicas=replicas)).id)
    again = [await bob.submit(["true"], key=f"night-{number}") for number in range(3)]
    assert [(job.id, job.state) for job in again] == [(job.id, State.KILLED) for job in earlier]


async def test_working_directories(cluster, ann, bob, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "WORKING_DIRS_BYTES", 500_000)
    (code := tmp_path / "code").mkdir()

    async def upload(client, seed):
        (code / "data").write_bytes(random.Random(seed).randbytes(100_000))
        return await client.submit(["true"], working_dir=code)

    first, _ = await upload(ann, 1), await upload(ann, 2)
    await cluster.restart_queue()
    with pytest.raises(OverLimit, match="too many working directories: ann"):
        await upload(ann, 3)
    await ann.kill(first.id)
    await upload(ann, 3)
    await upload(bob, 4)


async def test_streams(ann, bob, monkeypatch):
    job = await ann.submit(["true"])
    monkeypatch.setattr(limits, "STREAMS", 9)
    async with contextlib.AsyncExitStack() as stack:
        with pytest.raises(OverLimit, match="too many open streams and calls: ann"):  # noqa: PT012
            for _ in range(5):
                await anext(await stack.enter_async_context(contextlib.aclosing(ann.watch(job.id))))
        await bob.submit(["true"])


async def test_uploads_under_way(ann, bob, monkeypatch):
    monkeypatch.setattr(limits, "RELAYED_BYTES", 10_000)
    with pytest.raises(OverLimit, match="too many uploads under way: ann"):
        await ann.submit(["echo", "x" * 6_000])
    for _ in range(3):
        await bob.submit(["echo", "x" * 3_000])


async def test_whoever_has_filled_its_part_of_the_audit_log_can_still_kill(ann, bob, monkeypatch):
    monkeypatch.setattr(limits, "AUDIT_ENTRIES_PER_DAY", 6)
    job = await ann.submit(["true"])
    await ann.hold(job.id)
    await ann.release(job.id)
    for call in (ann.hold(job.id), ann.submit(["true"])):
        with pytest.raises(OverLimit, match="today's audit log: ann"):
            await call
    await ann.kill(job.id)
    await bob.submit(["true"])


async def test_made_up_sub_roles_take_no_cpus_from_another(cluster, ann, bob):
    small, sleep = "cpus:0.5;mem:64", ["sleep", "600"]
    await cluster.add_agents(2)
    blocker = await cluster.jobs.submit(sleep, "cpus:2;mem:64", replicas=2)
    await cluster.until(blocker.id, lambda job: job.running == 2)
    anns = [await ann.submit(sleep, small, replicas=8, role=f"eng/x{n}") for n in range(18)]
    bobs = await bob.submit(sleep, small, replicas=8)
    await cluster.jobs.kill(blocker.id)
    async with asyncio.timeout(60):
        while True:
            running = {job.id: job.running for job in (await cluster.jobs.list()).jobs}
            held = sum(running[job.id] for job in anns), running[bobs.id]
            if sum(held) == 8:
                break
            await asyncio.sleep(0.05)
    assert held == (4, 4)
