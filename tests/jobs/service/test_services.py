"""Jobs that are restarted, checked and found by name."""

import asyncio
import sys

import aiohttp
import pytest

from prorata_core.errors import Conflict, Invalid, NotFound
from prorata_sdk.jobs import State

SMALL = "cpus:0.2;mem:128"
SERVE = 'echo $0 $PRORATA_ATTEMPT >who; exec "$1" -m http.server -b 127.0.0.1 $PORT'
CHECKED = {"restart": "always", "health_check": "http:/who", "health_interval_seconds": 0.1}


async def serve(client, who, **options):
    command = ["sh", "-c", SERVE, who, sys.executable]
    return (await client.submit(command, SMALL, name="web", **CHECKED | options)).id


async def get(address):
    async with aiohttp.request("GET", f"http://{address}/who") as response:
        return (await response.text()).strip()


async def ready(client, count=1):
    async with asyncio.timeout(60):
        while len(addresses := await client.find_service("web")) < count:
            await asyncio.sleep(0.05)
    return addresses


async def test_each_owner_finds_its_own_and_a_sick_replica_is_replaced(cluster):
    await cluster.add_agents()
    ann, bob = await cluster.client_of("ads-team"), await cluster.client_of("build-team")
    job = await serve(ann, "ann", role="eng")
    assert await ready(bob) == await ready(ann)
    await serve(bob, "bob", replicas=2)
    assert [await get(each) for each in await ready(bob, 2)] == ["bob 1", "bob 1"]
    assert [await get(each) for each in await ready(ann)] == ["ann 1"]
    with pytest.raises(Conflict, match="several jobs are named 'web'"):
        await cluster.jobs.find_service("web")

    async with ann.forward("web") as port:
        assert await get(f"127.0.0.1:{port}") == "ann 1"
        async with ann.exec("web", ["rm", "who"]) as process:
            await process.communicate()
        restarted = await cluster.until(job, lambda job: job.restarts)
        assert "it failed: 3 health checks in a row failed" in restarted.restart_reason
        await cluster.restart_queue()
        await ready(ann)
        assert await get(f"127.0.0.1:{port}") == "ann 2"

    await ann.kill(job)
    assert (await ann.wait(job)).state == State.KILLED
    with pytest.raises(Conflict, match="has ended"):
        await ann.find_service(job)
    with pytest.raises(NotFound):
        await ann.find_service("other")


async def test_a_replica_is_not_found_until_it_has_passed_a_check(cluster):
    await cluster.add_agents()
    checked = CHECKED | {"health_check": "cmd:touch $T/checked; test -e $T/well"}
    job = await cluster.sh("sleep 600", SMALL, name="web", **checked)
    await cluster.jobs.wait_until_running(job)
    await cluster.until(job, lambda _: (cluster.directory / "checked").exists())
    assert await cluster.jobs.find_service("web") == []
    (cluster.directory / "well").touch()
    assert await ready(cluster.jobs) == [(await cluster.jobs.get(job)).launches[0].address]


async def test_even_a_clean_exit_is_followed_by_a_restart_ever_later(cluster):
    await cluster.add_agents()
    job = await cluster.sh("true", SMALL, restart="always")
    found = await cluster.until(job, lambda job: len(job.launches) >= 4)
    assert found.restart_reason == "it failed: it exited with code 0"
    assert found.launches[3].started_at - found.launches[2].ended_at >= 1


async def test_without_restarts_a_failed_check_fails_the_job(cluster):
    await cluster.add_agents()
    options = {"health_check": "tcp", "health_interval_seconds": 0.1, "health_grace_seconds": 0}
    job = await cluster.jobs.wait(await cluster.sh("sleep 600", SMALL, **options))
    assert (job.state, job.restarts) == (State.FAILED, 0)
    assert "health checks in a row failed" in job.reason


async def test_bad_options_are_refused(cluster):
    refused = {
        "use always or never": {"restart": "often"},
        "has no end": {"restart": "always", "retries": 1},
        "is not a health check": {"health_check": "http://elsewhere/"},
        "add --health-check": {"health_interval_seconds": 1},
        "add --ray": {"dashboard": True},
        "leave the sandbox": {"outputs": ["../x"]},
        "is on a volume": {"outputs": ["data/x"], "volumes": {"data": ""}},
    }
    for message, options in refused.items():
        with pytest.raises(Invalid, match=message):
            await cluster.jobs.submit(["true"], **options)
