import asyncio
import random
import time
from datetime import UTC, datetime, timedelta

import pytest

from prorata_core.endpoint import Endpoint
from prorata_core.errors import Conflict, Denied, NotFound, Unauthenticated
from prorata_sdk.bookings import Bookings, define, stage
from prorata_sdk.jobs import JobClient, LogChunk, State

UNTIL_RELEASED = "until [ -e $T/go ]; do sleep 0.02; done"


async def test_a_job_gets_its_arguments_files_and_limits_and_reports_back(cluster, tmp_path):
    await cluster.add_agents()
    (tmp_path / "code").mkdir()
    (tmp_path / "code/run").write_text('#!/bin/sh\nprintf "%s|\\377" "$1"; echo $A >&2; exit 3\n')
    (tmp_path / "code/run").chmod(0o755)
    options = {"env": {"A": "b c"}, "working_dir": tmp_path / "code", "retries": 1}
    job = await cluster.jobs.submit(["./run", "$HOME; *"], **options)
    chunks = [chunk async for chunk in cluster.jobs.logs(job.id, follow=True)]
    for stream, data in {LogChunk.STDOUT: b"$HOME; *|\xff", LogChunk.STDERR: b"b c\n"}.items():
        assert b"".join(c.data for c in chunks if c.stream == stream) == 2 * data
    job = await cluster.jobs.get(job.id)
    assert (job.state, job.exit_code, job.reason, job.restarts) == (State.FAILED, 3, "", 1)
    assert await cluster.output(job.id, tail_bytes=2) == 2 * b"|\xffc\n"
    assert len(list((cluster.state_dir / "working-dirs").iterdir())) == 1  # kept for `rerun`

    slow = await cluster.sh("sleep 60", time_limit_seconds=0.1)
    missing = await cluster.jobs.wait((await cluster.jobs.submit(["no-such-program"])).id)
    assert (missing.exit_code, "command not found" in missing.reason) == (127, True)
    assert (await cluster.jobs.wait(slow)).exit_code == 124


async def test_jobs_and_their_output_come_once_through_restarts_of_queue_and_master(cluster):
    await cluster.add_agents()
    script = f"echo $PRORATA_JOB_ID >> $T/ran; echo before; {UNTIL_RELEASED}; echo after"
    ids = [await cluster.sh(script, key=f"key-{n}") for n in range(6)]
    output = cluster.jobs.logs(ids[0], follow=True)
    assert (await anext(output)).data == b"before\n"
    waits = [asyncio.create_task(cluster.jobs.wait(id)) for id in ids]
    await cluster.restart_queue()
    await cluster.master.restart()
    assert await cluster.sh(script, key="key-2") == ids[2]
    await cluster.queue.stop()
    (cluster.directory / "go").touch()
    await cluster.restart_queue()
    await cluster.master.restart()
    assert [job.state for job in await asyncio.gather(*waits)] == 6 * [State.SUCCEEDED]
    assert sorted((cluster.directory / "ran").read_text().split()) == ids
    assert [chunk.data async for chunk in output] == [b"after\n"]


async def test_a_node_that_can_make_no_sandbox_costs_no_job_and_is_quarantined(cluster):
    await cluster.add_agents(2)
    sandboxes = cluster.directory / "agent-0/sandboxes"
    sandboxes.rmdir()
    sandboxes.touch()
    ids = [await cluster.sh("sleep 0.1") for _ in range(30)]
    jobs = [await cluster.jobs.wait(id) for id in ids]
    assert [job.exit_code for job in jobs] == [0] * 30
    assert any(job.restart_reason.startswith("it could not start on") for job in jobs)
    assert await cluster.output(next(job.id for job in jobs if job.restarts)) == b""
    agents = (await cluster.operator.agents()).agents
    [bad] = [agent for agent in agents if agent.state == "quarantined"]
    assert bad.agent_info.node_id == "node-0"
    assert bad.quarantines[0].reason.startswith("every launch fails")


async def test_tearing_down_the_queues_framework_ends_tasks_and_not_jobs(cluster):
    await cluster.add_agents()
    job = await cluster.sh("echo $PRORATA_ATTEMPT; [ $PRORATA_ATTEMPT = 2 ] || sleep 60")
    await anext(cluster.jobs.logs(job, follow=True))
    [framework] = (await cluster.operator.frameworks()).frameworks
    await cluster.operator.teardown(framework.framework_info.id.value)
    assert (await cluster.jobs.wait(job)).exit_code == 0


async def test_replicas_whose_files_would_not_fit_in_one_message_all_start(cluster, tmp_path):
    await cluster.add_agents()
    (tmp_path / "code").mkdir()
    (tmp_path / "code/blob").write_bytes(random.Random(0).randbytes(9 << 20))
    options = {"replicas": 8, "working_dir": tmp_path / "code"}
    apart = await cluster.sh("test -s blob", "cpus:0.1", **options)
    assert ((job := await cluster.jobs.wait(apart)).exit_code, job.restarts) == (0, 0)
    gang = await cluster.jobs.wait(await cluster.sh("true", "cpus:0.1", gang=True, **options))
    assert (gang.exit_code, "use --exclude" in gang.reason) == (125, True)


_TEAMS = {"ads-team": {"roles": ["eng/ads"]}, "build-team": {"roles": ["eng/build"]}}


@pytest.mark.parametrize("master_settings", [{"principals": _TEAMS}])
async def test_a_job_has_its_submitters_rights_and_is_hidden_from_other_teams(cluster):
    ads, build = await cluster.client_of("ads-team"), await cluster.client_of("build-team")
    with pytest.raises(Denied, match="may not use the role sales"):
        await ads.submit(["true"], role="sales")
    job = await ads.submit(["true"], role="eng/ads", key="same")
    assert (await build.submit(["true"], key="same")).id != job.id
    for call in (build.get, build.kill, build.wait, lambda id: anext(build.logs(id))):
        with pytest.raises(NotFound):
            await call(job.id)
    assert [job.owner for job in (await build.list()).jobs] == ["build-team"]
    async with JobClient(Endpoint(cluster.master.address, "wrong")) as stranger:
        with pytest.raises(Unauthenticated):
            await stranger.list()
    assert (await cluster.jobs.kill(job.id)).reason == "killed by admin"


async def test_once_any_role_is_set_one_that_nobody_has_named_is_refused(cluster):
    await cluster.sh("true", role="anything")
    await cluster.operator.set_role("sales", weight=1)
    await cluster.operator.set_role("research/vision", weight=2)
    await cluster.master.restart()
    for role in ("*", "sales", "sales/x", "research", "research/speech", "eng/granted"):
        await cluster.sh("true", role=role)
    slips = {"Sales": "sales", "egn": "eng", "reserch/x": "research/x", "vision": "research/vision"}
    for typed, meant in slips.items():
        with pytest.raises(NotFound, match=f"did you mean {meant}\\?"):
            await cluster.sh("true", role=typed)
    with pytest.raises(NotFound, match="there is no role anything"):
        await cluster.sh("true", role="anything")


async def test_a_job_is_refused_if_a_limit_rules_it_out_and_otherwise_says_why_it_waits(cluster):
    await cluster.add_agents()
    await cluster.operator.set_role("eng", limit="cpus:1")
    with pytest.raises(Conflict, match="needs 2 cpus at once, and eng has a limit of 1 cpus"):
        await cluster.sh("true", role="eng/ads", replicas=2, gang=True)
    limited = await cluster.sh(UNTIL_RELEASED, role="eng/ads", replicas=2)
    behind, huge = await cluster.sh("true", role="eng/ads"), await cluster.sh("true", "cpus:8")
    await cluster.until(limited, lambda job: job.reason == "eng is at its limit of 1 cpus")
    await cluster.until(behind, lambda job: job.reason.endswith("1 replica like it is ahead"))
    await cluster.until(huge, lambda job: "has 2 of the 8 cpus needed" in job.reason)
    await cluster.jobs.kill(limited)
    assert (await cluster.jobs.wait(limited)).state == State.KILLED
    assert (await cluster.jobs.wait(behind)).state == State.SUCCEEDED


async def test_gangs_constraints_seats_and_volumes_place_jobs(cluster):
    await cluster.add_agents(2)
    gang = await cluster.sh("echo $PRORATA_PEERS $PORT0", "cpus:2", replicas=2, gang=True)
    (peers, first), (same, second) = [
        (await cluster.output(gang, rank=rank)).decode().split() for rank in (0, 1)
    ]
    assert peers == same == f"127.0.0.1:{first},127.0.0.1:{second}"
    zones = [await cluster.sh("echo $PRORATA_AGENT_ID", constraints=[f"zone={z}"]) for z in "aba"]
    a, b, again = [await cluster.output(job) for job in zones]
    assert a == again != b
    seated = await cluster.sh("mkdir $T/seat && sleep 0.05 && rmdir $T/seat", "seats:1", replicas=3)
    assert (await cluster.jobs.wait(seated)).exit_code == 0

    await cluster.operator.create_volume("data", "eng", 10)
    with pytest.raises(Denied, match="--role eng"):
        await cluster.sh("true", volumes={"data": ""})
    await cluster.jobs.wait(
        await cluster.sh("echo kept > in/f", role="eng", volumes={"data": "in"})
    )
    reader = await cluster.sh("cat data/f", role="eng/ads", volumes={"data": ""})
    assert await cluster.output(reader) == b"kept\n"


async def test_a_booked_job_waits_for_its_booking_and_displaces_one_borrower(cluster):
    await cluster.add_agents()
    await cluster.operator.set_role("eng", guarantee="cpus:2", bookable=True)
    borrower = await cluster.sh(UNTIL_RELEASED, replicas=2, preemptible=True)
    # Not `running`, which also counts launches that the master has yet to take in.
    await cluster.until(borrower, lambda job: [a.state for a in job.launches] == ["running"] * 2)
    bookings, one_cpu = Bookings(cluster.operator), stage("cpus:1", timedelta(minutes=5))
    start = int(time.time()) + 2
    for name, at in {"soon": start, "later": start + 3600}.items():
        await bookings.create(
            define(name, one_cpu, role="eng", start=datetime.fromtimestamp(at, UTC))
        )
    booked, never = (
        await cluster.sh("true", booking="soon"),
        await cluster.sh("true", booking="later"),
    )

    ads = await cluster.client_of("ads-team")
    for way in ({"booking": "later"}, {"role": "eng/later"}):
        with pytest.raises(Denied, match="booking later is not ads-team's"):
            await ads.submit(["true"], **way)
    with pytest.raises(Conflict, match="holds 1 cpus"):
        await cluster.sh("true", "cpus:2", booking="later")
    assert (await cluster.jobs.get(never)).reason.startswith("booking later starts in")
    await bookings.cancel("later")
    assert (await cluster.jobs.wait(never)).reason == "booking later was cancelled"

    job = await cluster.jobs.wait(booked)
    assert (job.exit_code, job.started_at >= start) == (0, True)
    (cluster.directory / "go").touch()
    await bookings.cancel("soon")
    job = await cluster.jobs.wait(borrower)
    assert (job.exit_code, job.restarts) == (0, 1)
