"""Output outlives its node, and whatever is missing of it is said."""

import asyncio
import os
import shutil
import signal

import pytest

from prorata_agent.sandboxes import reading
from prorata_core import limits
from prorata_core.errors import NotFound
from prorata_core.settings.logs import LogSettings
from prorata_core.stream_log import StreamLog
from prorata_sdk.jobs import LogChunk
from tests.agent.scripted import until
from tests.postgres import sql, with_stores


async def read(cluster, job_id, **options):
    """The output, and the problems."""
    chunks = [chunk async for chunk in cluster.jobs.logs(job_id, **options)]
    return b"".join(chunk.data for chunk in chunks), [c.problem for c in chunks if c.problem]


async def run(cluster, script, **options):
    job_id = await cluster.sh(script, **options)
    await cluster.jobs.wait(job_id)
    return job_id


async def lose_agent(cluster, **how):
    await cluster.agents[0].stop(**how)
    shutil.rmtree(cluster.directory / "agent-0" / "output")


@pytest.fixture(params=["files", "postgresql"])
def queue_store(request):
    if request.param == "postgresql":
        return with_stores(request.getfixturevalue("store_url"), "jobs")
    return None


def archived(cluster):
    """The size of each piece that is kept."""
    if cluster.store:
        return [n for (n,) in sql(cluster.store, "SELECT length(data) FROM prorata_log_chunks")]
    segments = cluster.directory.glob("job-logs/*/[0-9]*/*/*")
    return [n for path in segments if (n := path.stat().st_size)]


async def set_logs(cluster, **settings):
    master = cluster.master
    master.settings = master.settings.model_copy(update={"logs": LogSettings(**settings)})
    await cluster.restart_queue()


async def test_every_attempts_output_outlives_its_node_and_a_restart(cluster):
    await cluster.add_agents()
    script = "echo attempt $PRORATA_ATTEMPT; [ $PRORATA_ATTEMPT = 2 ] && seq 500000 >&2"
    job_id, silent = await run(cluster, script, retries=1), await run(cluster, "true")
    await lose_agent(cluster)
    await cluster.restart_queue()

    numbers = b"".join(b"%d\n" % n for n in range(1, 500_001))
    assert await read(cluster, job_id) == (b"attempt 1\nattempt 2\n" + numbers, [])
    assert await read(cluster, job_id, tail_bytes=7) == (b"empt 1\nempt 2\n500000\n", [])
    assert await read(cluster, silent) == (b"", [])


async def test_a_prefetched_sweeps_output_is_whole_and_mostly_comes_with_its_ends(
    cluster, monkeypatch
):
    """Its agent returns the replicas behind the one that fails."""
    monkeypatch.setattr(limits, "PREFETCH_SECONDS", 60)  # On a busy machine nothing is brief.
    await cluster.add_agents()
    answer, asked = reading.answer, set()
    monkeypatch.setattr(reading, "answer", lambda q, s: asked.add(q.task_id) or answer(q, s))
    script = 'r=$PRORATA_RANK; echo "out $r"; echo "err $r" >&2; [ $r != 20 ]'
    job_id = await cluster.sh(script, replicas=60)
    written = {}
    async for chunk in cluster.jobs.logs(job_id, follow=True):
        assert not chunk.problem
        place = chunk.rank, chunk.attempt, chunk.stream
        written[place] = written.get(place, b"") + chunk.data
    streams = {LogChunk.STDOUT: b"out %d\n", LogChunk.STDERR: b"err %d\n"}
    assert written == {(r, 1, s): line % r for r in range(60) for s, line in streams.items()}
    assert len(asked) < 40

    await cluster.jobs.wait(job_id)
    await lose_agent(cluster)
    await cluster.restart_queue()
    assert await read(cluster, job_id, rank=30) == (b"out 30\nerr 30\n", [])


async def test_attempts_that_the_job_no_longer_lists_keep_their_output(cluster, monkeypatch):
    monkeypatch.setattr("prorata_jobs.core.queue._ATTEMPTS_KEPT", 1)
    await cluster.add_agents()
    job_id = await run(cluster, "echo $PRORATA_ATTEMPT; false", retries=2)
    assert await read(cluster, job_id) == (b"1\n2\n3\n", [])


async def test_of_a_running_job_whose_node_is_lost_what_was_copied_is_not_passed_off_as_all(
    cluster,
):
    await cluster.add_agents()
    job_id = await cluster.sh("echo epoch 1; sleep 600")
    await until(lambda: archived(cluster))
    await cluster.agents[0].stop(keep_tasks=True)

    output, problems = await read(cluster, job_id)
    assert output == b"epoch 1\n"
    assert problems[0].startswith("its end may be missing: ")

    await cluster.add_agents()
    await cluster.jobs.kill(job_id)
    await cluster.jobs.wait(job_id)
    assert await read(cluster, job_id) == (b"epoch 1\n", [])


async def test_an_attempt_that_was_lost_with_its_supervisor_may_lack_its_end(cluster):
    await cluster.add_agents()
    job_id = await cluster.sh("echo try $PRORATA_ATTEMPT; [ $PRORATA_ATTEMPT = 2 ] || sleep 600")
    await until(lambda: archived(cluster))
    os.kill(cluster.agents[0].supervisor_pid, signal.SIGKILL)
    await cluster.jobs.wait(job_id)
    output, problems = await read(cluster, job_id)
    assert (output, "its end may be missing" in problems[0]) == (b"try 1\ntry 2\n", True)


async def test_an_attempt_that_never_began_lacks_nothing(cluster):
    await cluster.add_agents()
    os.kill(supervisor := cluster.agents[0].supervisor_pid, signal.SIGSTOP)
    job_id = await cluster.sh("echo try $PRORATA_ATTEMPT")
    await until(lambda: list(cluster.directory.glob("agent-0/sandboxes/*")))
    os.kill(supervisor, signal.SIGKILL)
    await cluster.jobs.wait(job_id)
    assert await read(cluster, job_id) == (b"try 2\n", [])


async def test_what_was_written_while_the_queue_was_down_is_copied_when_it_returns(cluster):
    await cluster.add_agents()
    job_id = await cluster.sh('until [ -e "$T/go" ]; do sleep 0.01; done; echo late; sleep 600')
    await cluster.until(job_id, lambda job: job.launches and job.launches[0].state == "running")
    await cluster.queue.stop()
    (cluster.directory / "go").touch()
    await until(lambda: list(cluster.directory.glob("agent-0/output/*/*")))
    await cluster.restart_queue()
    await until(lambda: archived(cluster))


async def test_a_cut_is_marked_where_it_is_and_reported(cluster):
    await set_logs(cluster, stream_size="64KiB")
    await cluster.add_agents()
    job_id = await run(cluster, "seq 1000000")
    await lose_agent(cluster)

    output, [problem] = await read(cluster, job_id)
    assert output.startswith(b"1\n2\n")
    assert output.endswith(b"\n1000000\n")
    skipped = problem.split()[0]
    assert (
        output.count(f"\n[prorata: {skipped} bytes of output were not kept here]\n".encode()) == 1
    )
    assert await read(cluster, job_id, tail_bytes=8) == (b"1000000\n", [])


async def test_a_middle_that_was_copied_while_it_was_the_end_is_cut_too(cluster):
    await set_logs(cluster, stream_size="64KiB")
    await cluster.add_agents()
    wait = 'until [ -e "$T/go" ]; do sleep 0.01; done'
    job_id = await cluster.sh(f"head -c 17000 /dev/zero; {wait}; head -c 1000000 /dev/zero")
    await until(lambda: sum(archived(cluster)) == 17_000)
    # The queue sees nothing of the rest until the node has cut it.
    await cluster.queue.stop()
    (cluster.directory / "go").touch()
    [on_node] = cluster.directory.glob("agent-0/output/*")
    await until(lambda: StreamLog(str(on_node), "stdout").size == 1_017_000)
    cut_bytes = 1_017_000 - StreamLog(str(on_node), "stdout").kept_bytes
    await cluster.restart_queue()
    await cluster.jobs.wait(job_id)
    await lose_agent(cluster)

    _, [problem] = await read(cluster, job_id)
    assert problem.startswith(f"{cut_bytes:,} bytes of its stdout are missing")


async def test_a_flood_of_output_pushes_out_only_its_own_teams(cluster):
    await set_logs(cluster, total_size="1MiB")
    await cluster.add_agents()
    quiet = await run(cluster, "echo result", role="eng/ads")
    flood = await run(cluster, "head -c 200K /dev/zero", role="eng/build", replicas=10)
    await lose_agent(cluster)

    assert sum(archived(cluster)) <= 1 << 20
    assert await read(cluster, quiet) == (b"result\n", [])
    _, problems = await read(cluster, flood)
    assert len(problems) >= 5
    assert all(
        problem.startswith("204,800 bytes of its stdout are missing") for problem in problems
    )


async def test_a_running_jobs_output_is_the_last_to_go(cluster):
    await set_logs(cluster, total_size="1MiB")
    await cluster.add_agents()
    training = await cluster.sh("echo epoch 1; sleep 600")
    await until(lambda: archived(cluster))
    await run(cluster, "head -c 200K /dev/zero", replicas=10)
    await cluster.jobs.kill(training)
    await cluster.jobs.wait(training)
    await lose_agent(cluster)
    assert await read(cluster, training) == (b"epoch 1\n", [])


async def test_output_that_waits_for_room_on_its_node_is_said_to_be_missing(cluster):
    await cluster.add_agents()
    script = 'echo a; until [ -e "$T/go" ]; do sleep 0.01; done; echo b; sleep 600'
    job_id = await cluster.sh(script)
    await until(lambda: archived(cluster))
    [segment] = cluster.directory.glob("agent-0/output/*/stdout.0")
    segment.unlink()
    segment.symlink_to("/dev/full")
    (cluster.directory / "go").touch()
    async with asyncio.timeout(60):
        while not (problems := (await read(cluster, job_id))[1]):
            await asyncio.sleep(0.02)
    assert problems == ["2 bytes of its stdout are missing: the disk of its node was full"]


async def test_a_flood_of_jobs_pushes_out_only_its_own_teams(cluster, monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_REPLICAS", 5)
    await cluster.add_agents()
    quiet = await run(cluster, "echo result", role="eng/ads")
    flood = [await run(cluster, "echo", role="eng/build", replicas=2) for _ in range(3)]
    assert await read(cluster, quiet) == (b"result\n", [])
    with pytest.raises(NotFound):
        await read(cluster, flood[0])

    await cluster.restart_queue()
    assert await read(cluster, quiet) == (b"result\n", [])


async def test_output_goes_when_it_is_old_and_that_is_said(cluster):
    await cluster.add_agents()
    job_id = await run(cluster, "echo result")
    await lose_agent(cluster)
    await set_logs(cluster, keep_for=0)
    await until(lambda: not archived(cluster))
    output, [problem] = await read(cluster, job_id)
    assert output == b"[prorata: 7 bytes of output were not kept here]\n"
    assert problem.startswith("7 bytes of its stdout are missing")
