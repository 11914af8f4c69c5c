"""Pipelines, reruns and control through the client, with a real master, agent and queue."""

import asyncio
import time

import pytest

from prorata_core import limits
from prorata_core.errors import Conflict, Denied, Invalid, NotFound
from prorata_jobs.service import storage
from prorata_sdk.jobs import JobRequest, State


def step(name, script="true", cpus=1, **options):
    return JobRequest(["sh", "-c", script], {"cpus": cpus}, name=name, **options)


def archives(cluster):
    return len(list((cluster.state_dir / "working-dirs").iterdir()))


@pytest.fixture
def code(tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/word").write_text("hi")
    return tmp_path / "code"


async def test_a_pipeline_runs_in_order_and_is_submitted_once(cluster, code):
    steps = [
        step("last", after_any=["fails"], after=["first"]),
        step("first", "cat word", working_dir=code),
        step("fails", "cat word; exit 3", after=["first"], working_dir=code),
        step("never", after=["fails"]),
    ]
    ids = {job.spec.name: job.id for job in await cluster.jobs.submit_all(steps, key="k")}
    assert ids == {"first": "1", "fails": "2", "last": "3", "never": "4"}
    await cluster.restart_queue()
    assert [job.id for job in await cluster.jobs.submit_all(steps, key="k")] == [*ids.values()]
    await cluster.add_agents()
    first, fails, last, never = [await cluster.jobs.wait(id) for id in ids.values()]
    assert [job.exit_code for job in (first, fails, last, never)] == [0, 3, 0, 125]
    assert first.ended_at <= fails.started_at <= fails.ended_at <= last.started_at
    assert (await cluster.output("2"), archives(cluster)) == (b"hi", 1)


async def test_one_bad_job_leaves_nothing_of_its_pipeline(cluster, code):
    theirs = await cluster.sh("true", role="sales")
    client, good = await cluster.client_of("ads-team"), step("a", role="eng", working_dir=code)
    for bad, error, problem in [
        (step("b", role="sales"), Denied, "job 'b': ads-team may not use"),
        (step("b", role="eng", after=["b"]), Invalid, "cycle"),
        (step("b", role="eng", after=["77"]), NotFound, "no job '77' to wait for"),
        (step("b", role="eng", after=[theirs]), NotFound, "no job '1' to wait for"),
        (step("b", role="eng", gang=True, max_parallel=1), Invalid, "drop --max-parallel"),
    ]:
        for dry_run in False, True:
            with pytest.raises(error, match=problem):
                await client.submit_all([good, bad], dry_run=dry_run)
    with pytest.raises(Invalid, match="bad hour"):
        await client.submit_all([good], schedule="0 24 * * *")
    assert (await cluster.sh("true"), archives(cluster)) == ("2", 0)


async def test_a_dry_run_says_when_each_would_start(cluster):
    await cluster.add_agents()
    busy = await cluster.sh("sleep 600", "cpus:1", time_limit_seconds=1000)
    began = (await cluster.until(busy, lambda job: job.running)).started_at
    steps = [
        step("small", time_limit_seconds=100),
        step("waves", after=["small"], replicas=3, max_parallel=1, time_limit_seconds=50),
        step("then", after=["waves"], time_limit_seconds=10),
        step("behind", after=[busy], time_limit_seconds=500),
        step("large", cpus=2),
        step("unknown", after=["large"]),
        step("huge", cpus=64, after=["small"]),
    ]
    roles = await cluster.operator.roles()
    said = {job.spec.name: job for job in await cluster.jobs.submit_all(steps, dry_run=True)}
    starts = {name: job.expected_start - began for name, job in said.items() if job.expected_start}
    expected = {"small": 0, "waves": 100, "then": 250, "behind": 1000, "large": 1500}
    assert starts == pytest.approx(expected, abs=20)
    codes = [said[name].reason_code for name in ("small", "then", "large", "huge")]
    assert codes == ["now", "dependency", "no_room", "never_fits"]
    assert (await cluster.operator.roles(), await cluster.sh("true")) == (roles, "2")


async def test_a_rerun_has_the_working_directory_for_as_long_as_there_is_room(
    cluster, code, monkeypatch
):
    await cluster.add_agents()
    script = "cat word; test $PRORATA_RANK != 1 -o -e $T/mended"
    first = await cluster.sh(script, replicas=3, working_dir=code, role="eng")
    assert (await cluster.jobs.wait(first)).exit_code == 1
    (code / "word").write_text("changed")
    (cluster.directory / "mended").touch()
    await cluster.restart_queue()
    with pytest.raises(Denied):
        await (await cluster.client_of("ads-team")).rerun(first)
    again = await cluster.jobs.rerun(first, failed=True)
    assert await cluster.output(again.id) == b"hi"
    again = await cluster.jobs.get(again.id)
    assert (again.exit_code, again.rerun_of, [x.rank for x in again.launches]) == (0, first, [1])

    [kept] = (cluster.state_dir / "working-dirs").iterdir()
    monkeypatch.setattr(limits, "FINISHED_WORKING_DIRS_BYTES", kept.stat().st_size + 20)
    newer = await cluster.jobs.wait(await cluster.sh("true", working_dir=code, role="eng"))
    with pytest.raises(NotFound, match="no longer kept"):
        await cluster.jobs.rerun(first)
    await cluster.jobs.wait((await cluster.jobs.rerun(newer.id)).id)
    monkeypatch.setattr(limits, "FINISHED_REPLICAS", 1)
    await cluster.jobs.wait(await cluster.sh("true", role="eng"))
    assert archives(cluster) == 0


async def test_a_running_jobs_limit_is_raised_and_lowered_across_restarts(cluster):
    await cluster.add_agents()
    await cluster.operator.set_role("eng", max_time_limit_seconds=3600)
    job = await cluster.sh("sleep 600", "cpus:2", role="eng", time_limit_seconds=4)
    began = (await cluster.until(job, lambda job: job.running)).started_at
    await cluster.jobs.update(job, time_limit_seconds=3000)
    with pytest.raises(Conflict, match="allows at most 1h"):
        await cluster.jobs.update(job, time_limit_seconds=3601)
    waiting = await cluster.sh("true")
    await cluster.until(waiting, lambda job: abs(job.expected_start - began - 3000) < 30)
    await asyncio.sleep(began + 5 - time.time())
    await cluster.master.restart()
    await cluster.restart_queue()
    await cluster.until(waiting, lambda job: abs(job.expected_start - began - 3000) < 30)
    await cluster.jobs.update(job, time_limit_seconds=1)
    ended = await cluster.jobs.wait(job)
    assert (ended.exit_code, ended.restarts) == (124, 0)


async def test_hold_and_requeue_take_a_job_off_its_node_until_it_is_released(cluster):
    await cluster.add_agents()
    job = await cluster.sh("test $PRORATA_ATTEMPT = 2 || sleep 600", name="x")
    await cluster.until(job, lambda job: job.running)
    await cluster.jobs.hold(name="x")
    assert (await cluster.jobs.requeue(states=[State.RUNNING])).job_ids == [job]
    await cluster.until(job, lambda job: job.state == State.WAITING and job.held_by == "admin")
    await cluster.jobs.release(owner="admin")
    assert (await cluster.jobs.wait(job)).exit_code == 0


async def test_a_schedule_fires_with_its_working_directory_after_a_restart(
    cluster, code, monkeypatch
):
    monkeypatch.setattr("prorata_jobs.core.schedules.next_time", lambda _, after: after + 0.5)
    steps = [step("a"), step("b", "cat word", after=["a"], working_dir=code)]
    [made] = await cluster.jobs.submit_all(steps, schedule="@daily", name="nightly")
    await cluster.restart_queue()
    await cluster.add_agents()
    await cluster.until(made.id, lambda job: job.schedule.runs >= 2)
    assert [job.spec.name for job in await cluster.jobs.schedules()] == ["nightly"]
    assert (await cluster.jobs.kill(made.id)).state == State.KILLED
    assert [await cluster.output(id) for id in "35"] == [b"hi", b"hi"]
    assert not await cluster.jobs.schedules()


async def test_a_long_pipeline_enters_in_slices_and_is_answered_whole(cluster, monkeypatch):
    monkeypatch.setattr(storage, "JOBS_AT_A_TIME", 2)
    chain = [JobRequest(["true"], name=f"j{n}", after=[f"j{n - 1}"] * bool(n)) for n in range(99)]
    queue, sizes = cluster.queue._storage.queue, set()
    submitting = asyncio.ensure_future(cluster.jobs.submit_all(chain, key="k"))
    repeated = None
    while not submitting.done():
        sizes.add(len(queue.jobs))
        if queue.jobs and not repeated:
            repeated = asyncio.ensure_future(cluster.jobs.submit_all(chain, key="k"))
        await asyncio.sleep(0)
    assert len(sizes) > 10
    assert len(await submitting) == len(await repeated) == len(queue.jobs) == 99
    queue.validate()
