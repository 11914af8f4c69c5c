"""A job that outlives its booking."""

import asyncio
import json
from datetime import timedelta

from prorata_cli.main import run
from prorata_sdk.bookings import Bookings, define, stage
from tests.mesos_client import Client, eventually


async def test_it_is_listed_as_borrowed_everywhere_and_after_restarts(cluster, monkeypatch, capsys):
    master = cluster.master
    monkeypatch.setenv("PRORATA_HOME", str(cluster.directory / "home"))
    monkeypatch.setenv("PRORATA_TOKEN", master.token("admin"))
    await cluster.add_agents()
    await cluster.operator.set_role("eng", guarantee="cpus:2", bookable=True)
    bookings = Bookings(cluster.operator)
    await bookings.create(define("demo", stage("cpus:1", timedelta(hours=1)), role="eng"))
    job_id = await cluster.sh("sleep 600", booking="demo")
    job = await cluster.until(job_id, lambda job: [x.state for x in job.launches] == ["running"])
    assert (job.spec.role, job.reason) == ("eng/demo", "")
    await bookings.cancel("demo")

    async def listed(command):
        capsys.readouterr()
        assert await asyncio.to_thread(run, [command, "--json", "--master", master.address]) == 0
        return json.loads(capsys.readouterr().out)

    async def check():
        job = await cluster.until(job_id, lambda job: job.reason_code == "borrowing")
        assert (job.spec.role, job.spec.preemptible, job.restarts) == ("eng", True, 0)

        async def job_has_moved():
            return [job["role"] for job in await listed("jobs")] == ["eng"]

        await eventually(job_has_moved)
        (task,) = await listed("tasks")
        assert (task["role"], task["revocable"]) == ("eng", True)
        async with Client(master) as client:
            (task,) = (await client.get("/tasks"))["tasks"]
            assert (task["role"], task["resources"]["cpus_revocable"]) == ("eng", 1)
            (task,) = (await client.get("/dashboard/api/tasks"))["rows"]
            assert (task["role"], task["revocable"]) == ("eng", True)

    await check()
    await master.restart()
    await cluster.restart_queue()
    await check()
