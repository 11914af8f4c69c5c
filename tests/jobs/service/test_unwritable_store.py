"""The queue when nothing at all can be stored."""

import asyncio
import contextlib

import pytest

from prorata_core.errors import StorageError
from prorata_core.store import RecordStore
from prorata_sdk.jobs import State


@contextlib.contextmanager
def failing_writes(after=lambda kinds: True, stores=("jobs.db",)):
    """Every write to these stores fails, from the first for which `after` holds."""
    commit, refused = RecordStore.commit, []

    def fail(store, writes, **options):
        kinds = [kind for kind, _ in writes]
        if store.path.name not in stores or not (refused or after(kinds)):
            return commit(store, writes, **options)
        refused.extend(kinds)
        raise StorageError("the disk is full")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(RecordStore, "commit", fail)
        yield refused


async def test_nothing_is_promised_or_launched(cluster):
    waiting = await cluster.sh("echo ran >> $T/ran")
    with failing_writes() as refused:
        await cluster.add_agents()
        await cluster.until(waiting, lambda job: "crew" in refused and job.state == State.WAITING)
        with pytest.raises(StorageError, match="full"):
            await cluster.sh("true")
        assert not (await cluster.operator.tasks()).tasks
    assert (await cluster.jobs.wait(waiting)).exit_code == 0
    assert [job.id for job in (await cluster.jobs.list()).jobs] == [waiting]
    assert (cluster.directory / "ran").read_text() == "ran\n"


@pytest.mark.parametrize("stores", [("jobs.db",), ("jobs.db", "master.db")])
async def test_kill_ends_running_and_waiting_jobs_and_is_promised_only_once_stored(cluster, stores):
    await cluster.add_agents()
    running = await cluster.sh("echo started; sleep 600", retries=3)
    waiting = await cluster.sh("true", "cpus:8")
    await anext(cluster.jobs.logs(running, follow=True))
    with failing_writes(stores=stores):
        async with asyncio.timeout(30):
            for job in (running, waiting):
                with pytest.raises(StorageError, match=r"under way.*full"):
                    await cluster.jobs.kill(job)
                assert (await cluster.jobs.wait(job)).state == State.KILLED
        assert [job.state for job in (await cluster.jobs.list()).jobs] == 2 * [State.KILLED]
    await cluster.restart_queue()
    assert [job.state for job in (await cluster.jobs.list()).jobs] == 2 * [State.KILLED]


async def test_a_job_that_is_killed_while_its_launch_cannot_be_stored_never_starts(cluster):
    await cluster.add_agents()
    with failing_writes(after=lambda kinds: "crew" in kinds) as refused:
        job = await cluster.sh("touch $T/ran")
        await cluster.until(job, lambda _: refused)
        with pytest.raises(StorageError, match="under way"):
            await cluster.jobs.kill(job)
        async with asyncio.timeout(30):
            assert (await cluster.jobs.wait(job)).state == State.KILLED
    await cluster.jobs.wait(await cluster.sh("true"))
    assert not (cluster.directory / "ran").exists()


async def test_an_end_that_was_never_stored_is_told_to_the_next_queue(cluster):
    await cluster.add_agents()
    job = await cluster.sh("echo started; until [ -e $T/go ]; do sleep 0.02; done; exit 7")
    await anext(cluster.jobs.logs(job, follow=True))
    with failing_writes():
        (cluster.directory / "go").touch()
        await cluster.jobs.wait(job)
        await cluster.queue.stop()
    await cluster.restart_queue()
    ended = await cluster.jobs.wait(job)
    assert (ended.exit_code, ended.restarts) == (7, 0)


async def test_a_selection_is_killed_whole_but_nothing_else_is_changed(cluster):
    jobs = [await cluster.sh("true", replicas=2_000, name="x") for _ in range(2)]
    with failing_writes():
        for _ in range(2):  # The second finds them ended, but not stored as that.
            with pytest.raises(StorageError, match="kill is under way"):
                await cluster.jobs.kill_all(name="x")
        assert [(await cluster.jobs.get(job)).state for job in jobs] == 2 * [State.KILLED]
    await cluster.until(jobs[0], lambda _: not cluster.queue._storage.failure)
    job = await cluster.sh("true")
    with failing_writes():
        with pytest.raises(StorageError):
            await cluster.sh("true")
        with pytest.raises(StorageError):
            await cluster.jobs.hold(job)
        assert not (await cluster.jobs.get(job)).held_by
