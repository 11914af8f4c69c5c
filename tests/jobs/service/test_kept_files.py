"""Outputs and checkpoints, which outlive their node."""

import asyncio
import os
import time

import pytest

from prorata_agent import keeping
from prorata_agent.sandboxes import packing
from prorata_core.errors import StorageError, Unavailable
from prorata_jobs.service.blobs import FileBlobs
from prorata_sdk.jobs import Job, State

SMALL = "cpus:0.2;mem:128"
COUNT = 'cd "$PRORATA_CHECKPOINT_DIR"; echo $PRORATA_ATTEMPT >>seen; echo $(cat seen)'


@pytest.fixture
def master_settings(master_settings):
    limits = {"files_size": "6MiB", "files_total_size": "12MiB", "checkpoint_interval": 0.2}
    return master_settings | {"logs": limits, "agent": {"kill_grace": 5}}


def pieces_of(cluster):
    return list((cluster.state_dir / "kept-files").iterdir())


async def check_outputs_and_checkpoints_outlive_their_node(cluster):
    await cluster.add_agents(2)
    ann = await cluster.client_of("ads-team")
    script = f"""mkdir out; head -c 5M /dev/urandom >out/model; sum=$(cksum <out/model)
        echo $sum >out/sum; touch other; ({COUNT}); [ $PRORATA_ATTEMPT = 3 ]"""
    job = await ann.submit(["sh", "-c", script], SMALL, retries=2, outputs=["out/", "out/sum"])
    assert (await ann.wait(job.id)).state == State.SUCCEEDED
    assert (await cluster.output(job.id)).splitlines()[-1] == b"1 2 3"
    assert len({launch.agent_id for launch in (await ann.get(job.id)).launches}) == 2

    await asyncio.gather(*(agent.stop() for agent in cluster.agents.values()))
    await cluster.restart_queue()
    out = await ann.copy(job.id, "out", cluster.directory)
    summing = await asyncio.create_subprocess_shell("cksum <model | cmp - sum", cwd=out)
    assert await summing.wait() == 0
    assert (await ann.copy(job.id, "out/sum", out / "again")).read_text().endswith(" 5242880\n")
    for path in "other", ".":
        with pytest.raises(Unavailable, match="keeps only 'out'"):
            await ann.copy(job.id, path, out)


async def test_outputs_and_checkpoints_outlive_their_node(cluster):
    await check_outputs_and_checkpoints_outlive_their_node(cluster)


async def test_what_is_saved_on_sigterm_is_found_again_by_each_replica(cluster):
    await cluster.add_agents()
    script = """cd "$PRORATA_CHECKPOINT_DIR"; cat saved 2>/dev/null && exit
        trap 'echo saved $PRORATA_RANK >saved; exit' TERM; touch $T/up$PRORATA_RANK
        while :; do sleep 0.1; done 2>/dev/null"""
    job = await cluster.sh(script, SMALL, replicas=2, gang=True)
    await cluster.until(job, lambda _: len(list(cluster.directory.glob("up?"))) == 2)
    await cluster.jobs.requeue(job)
    assert sorted((await cluster.output(job)).splitlines()) == [b"saved 0", b"saved 1"]
    await cluster.until(job, lambda job: not job.kept and not pieces_of(cluster))


async def test_a_running_replicas_checkpoint_is_copied_once_it_is_quiet(cluster, monkeypatch):
    monkeypatch.setattr(keeping, "QUIET_SECONDS", 0.5)
    await cluster.add_agents(2)
    job = await cluster.sh(f"{COUNT}; [ $PRORATA_ATTEMPT = 2 ] || sleep 600", SMALL)
    [first] = (await cluster.until(job, lambda job: job.kept)).launches
    saved = await cluster.jobs.copy(job, "seen", cluster.directory, checkpoint=True)
    assert saved.read_text() == "1\n"

    # Its end is never heard of, as when the machine dies.
    [agent] = [each for each in cluster.agents.values() if each.info.id.value == first.agent_id]
    await agent.stop(keep_tasks=True)
    try:
        await cluster.operator.mark_gone(first.agent_id)
        assert (await cluster.output(job)).splitlines()[-1] == b"1 2"
    finally:
        os.kill(agent.supervisor_pid, 15)


async def test_a_checkpoint_with_a_log_beside_it_is_copied_though_never_quiet(cluster, monkeypatch):
    monkeypatch.setattr(keeping, "PATIENCE_SECONDS", 0.5)
    await cluster.add_agents()
    script = f"{COUNT}; head -c 4M /dev/urandom >model; while echo >>log; do sleep 0.005; done"
    job = await cluster.sh(script, SMALL)
    await cluster.until(job, lambda job: job.kept and job.kept[0].size > 4 << 20)
    saved = await cluster.jobs.copy(job, "seen", cluster.directory, checkpoint=True)
    assert saved.read_text() == "1\n"


def test_a_copy_may_miss_what_is_appended_but_no_other_change(tmp_path):
    (tmp_path / "log").write_text("ab")
    (tmp_path / "model").write_text("old")
    before = packing.survey(str(tmp_path), ["."])
    (tmp_path / "log").write_text("abc")
    assert packing.survey(str(tmp_path), ["."]).has_only_grown(before)
    while packing.survey(str(tmp_path), ["model"])["model"] == before["model"]:
        (tmp_path / "model").write_text("new")
    assert not packing.survey(str(tmp_path), ["."]).has_only_grown(before)


async def test_an_end_whose_files_wait_through_down_is_told_and_billed_as_it_was(cluster):
    await cluster.add_agents()
    script = "touch $T/up$PRORATA_RANK out; until [ -e $T/go$PRORATA_RANK ]; do sleep 0.02; done"
    job = await cluster.sh(script, SMALL, replicas=2, outputs=["out"])
    await cluster.until(job, lambda _: len(list(cluster.directory.glob("up?"))) == 2)
    await cluster.queue.stop()
    (cluster.directory / "go0").touch()
    async with asyncio.timeout(60):
        while not cluster.agents[0]._keeper.held_up:
            await asyncio.sleep(0.02)
    await cluster.agents[0].stop()
    down_at = time.time()
    await cluster.master.restart()
    await cluster.add_agents()
    await cluster.restart_queue()
    (cluster.directory / "go1").touch()

    assert (await cluster.jobs.wait(job)).state == State.SUCCEEDED
    attempts = [each async for each in cluster.jobs.attempts()]
    assert sorted(each.outcome for each in attempts) == ["finished", "finished", "lost"]
    for each in attempts[:2]:
        assert (each.ended_at < down_at, each.HasField("cpu_seconds")) == (True, True)


async def test_what_is_saved_as_the_cluster_goes_down_is_found_when_it_is_up(cluster):
    await cluster.add_agents()
    script = """cd "$PRORATA_CHECKPOINT_DIR"; cat saved 2>/dev/null && exit
        trap 'echo saved >saved; exit' TERM; touch $T/up
        while :; do sleep 0.1; done 2>/dev/null"""
    job = await cluster.sh(script, SMALL)
    await cluster.until(job, lambda _: (cluster.directory / "up").exists())
    await cluster.queue.stop()
    await cluster.agents[0].stop()
    await cluster.master.restart()
    await cluster.restart_queue()
    await cluster.add_agents()
    assert await cluster.output(job) == b"saved\n"
    assert not [chunk async for chunk in cluster.jobs.logs(job) if chunk.problem]


async def test_an_emptied_checkpoint_does_not_come_back(cluster):
    await cluster.add_agents()
    script = f"{COUNT}; [ $PRORATA_ATTEMPT != 2 ] || rm seen; false"
    job = await cluster.sh(script, SMALL, retries=2)
    assert (await cluster.output(job)).splitlines() == [b"1", b"1 2", b"3"]


async def test_a_checkpoint_that_is_too_large_leaves_the_one_before_and_says_so(cluster):
    await cluster.add_agents()
    script = f"{COUNT}; [ $PRORATA_ATTEMPT = 1 ] || truncate -s 7M big; false"
    job = await cluster.sh(script, SMALL, retries=2)
    assert (await cluster.output(job)).splitlines() == [b"1", b"1 2", b"1 3"]
    [kept] = (await cluster.jobs.get(job)).kept
    assert (kept.kind, kept.attempt) == (Job.Kept.CHECKPOINT, 1)
    assert kept.problem.startswith("attempt 3: they pass logs.files_size")


@pytest.mark.parametrize(
    ("script", "why"),
    [
        ("truncate -s 7M out", "they pass logs.files_size"),
        ("touch other", "there is no 'out' in the sandbox"),
        ("ln -s /etc/passwd out", "'out' leads outside the sandbox"),
    ],
)
async def test_a_job_whose_outputs_are_not_kept_has_failed(cluster, script, why):
    await cluster.add_agents()
    job = await cluster.jobs.wait(await cluster.sh(script, SMALL, outputs=["out"]))
    assert job.state == State.FAILED
    assert job.reason.startswith(f"its outputs were not kept: {why}")
    assert not pieces_of(cluster)


async def test_outputs_wait_for_a_store_that_fails_for_a_moment(cluster, monkeypatch):
    async def fail_once(*_):
        monkeypatch.undo()
        raise StorageError("the database is restarting")

    await cluster.add_agents()
    monkeypatch.setattr(FileBlobs, "write", fail_once)
    job = await cluster.sh("echo hi >out", SMALL, outputs=["out"])
    assert (await cluster.jobs.wait(job)).state == State.SUCCEEDED
    assert (FileBlobs.write is not fail_once, len(pieces_of(cluster))) == (True, 1)


async def test_a_damaged_piece_gives_nothing(cluster):
    await cluster.add_agents()
    job = await cluster.sh("head -c 5M /dev/urandom >out", SMALL, outputs=["out"])
    await cluster.jobs.wait(job)
    min(pieces_of(cluster), key=lambda piece: piece.stat().st_size).write_bytes(b"x")
    (here := cluster.directory / "here").mkdir()
    with pytest.raises(StorageError, match="damaged"):
        await cluster.jobs.copy(job, "out", here)
    assert not os.listdir(here)


async def test_a_principal_has_a_part_and_old_files_make_room(cluster):
    await cluster.add_agents()
    ann, jobs = await cluster.client_of("ads-team"), []
    command = ["sh", "-c", "head -c 5M /dev/urandom >out"]
    for _ in range(3):
        jobs.append(await cluster.sh(command[2], SMALL, outputs=["out"]))
        assert (await cluster.jobs.wait(jobs[-1])).state == State.SUCCEEDED
    await cluster.until(jobs[0], lambda job: "make room" in job.kept[0].problem)
    await cluster.jobs.copy(jobs[0], "out", cluster.directory)  # Its node still has it.

    sweep = await ann.submit(command, SMALL, outputs=["out"], replicas=2, max_parallel=1)
    assert "its part of the 12 MiB" in (await ann.wait(sweep.id)).reason
    await cluster.agents[0].stop()
    with pytest.raises(Unavailable, match="dropped to make room"):
        await cluster.jobs.copy(jobs[0], "out", cluster.directory)
