"""The queue on stored state that has been damaged or put back, and what the master says of it."""

import asyncio
import shutil

import aiohttp
import pytest

from prorata_core.errors import StorageError
from tests.jobs.service.test_unwritable_store import failing_writes


async def until_problems(cluster, condition):
    """Returns the status of `/health` then."""
    async with asyncio.timeout(30):
        while not condition("".join((await cluster.operator.master()).problems)):
            await asyncio.sleep(0.02)
    url = f"http://127.0.0.1:{cluster.master.http_port}/health"
    async with aiohttp.request("GET", url) as response:
        return response.status


async def test_health_follows_the_queue_and_its_store(cluster):
    job = await cluster.sh("true")
    assert await until_problems(cluster, lambda said: not said) == 200
    with failing_writes():
        with pytest.raises(StorageError, match="the kill is under way"):
            await cluster.jobs.kill(job)
        assert await until_problems(cluster, lambda said: "queue: the disk is full" in said) == 503
    assert await until_problems(cluster, lambda said: not said) == 200
    await cluster.queue.stop()
    assert await until_problems(cluster, lambda said: "queue is not serving" in said) == 503
    await cluster.master.restart()
    assert await until_problems(cluster, lambda said: "queue is not serving" in said) == 503
    await cluster.restart_queue()
    assert await until_problems(cluster, lambda said: not said) == 200


async def test_a_damaged_working_directory_is_not_run_and_a_new_submission_mends_it(cluster):
    (code := cluster.directory / "code").mkdir()
    (code / "input").write_text("shipped")

    async def submit_and_damage(**options):
        job = await cluster.sh("cat input", working_dir=code, **options)
        [archive] = (cluster.state_dir / "working-dirs").iterdir()
        archive.write_bytes(archive.read_bytes()[:-1])
        return job, archive

    _, archive = await submit_and_damage(constraints=["zone=none"])
    spoiled, _ = await submit_and_damage()
    await cluster.add_agents()
    job = await cluster.jobs.wait(spoiled)
    assert (job.exit_code, f"{archive} is damaged" in job.reason) == (125, True)
    assert await cluster.output(await cluster.sh("cat input", working_dir=code)) == b"shipped"


async def test_stores_that_are_copied_back_by_hand_run_and_use_no_id_again(cluster):
    directories = [cluster.state_dir, cluster.master.state_dir]
    first = await cluster.sh("echo ran >> $T/ran")
    for directory in directories:
        shutil.copytree(directory, f"{directory}.copy")
    await cluster.add_agents()
    await cluster.jobs.wait(first)  # or a restart could lose its launch, and it would have two
    for _ in range(2):
        await cluster.master.restart()
        await cluster.jobs.wait(await cluster.sh("true"))
    [earlier] = (await cluster.jobs.get(first)).launches

    await cluster.queue.stop()
    await cluster.master.stop()
    for directory in directories:
        shutil.rmtree(directory)
        shutil.move(f"{directory}.copy", directory)
    await cluster.master.start()
    await cluster.restart_queue()
    async with asyncio.timeout(30):
        assert (await cluster.jobs.wait(first)).exit_code == 0
    assert (await cluster.jobs.get(first)).launches[-1].task_id != earlier.task_id
    assert await cluster.sh("true") == "4"
