"""People come and go, and share roles, on a real master, agent and queue."""

import asyncio
import contextlib
import json
import sys

import pytest

from prorata_agent.drivers import namespace
from prorata_agent.drivers.interface import Fingerprint
from prorata_cli.main import run
from prorata_core.access import ONE_USER_ISOLATION
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Denied, Unauthenticated, Unsupported
from prorata_sdk import Demand, Driver, Framework, Operator
from prorata_sdk.jobs import JobClient, JobRequest, State
from prorata_sdk.testing import Service
from tests.mesos_client import Client

SMALL = "cpus:0.1;mem:256"
SLEEP = ["sh", "-c", "echo started; exec sleep 600"]


@pytest.fixture
def master_settings():
    team = {"ann": {"roles": ["eng/ads"]}, "bob": {"roles": ["eng/ads"]}}
    return {"principals": team | {"lee": {"roles": ["eng"], "lead": True}}}


async def drain(stream):
    async for _ in stream:
        pass


async def running(cluster, client, command=SLEEP, **options):
    job = await client.submit(command, SMALL, **options)
    # A job also counts as running while the master has yet to take its launch in.
    return await cluster.until(job.id, lambda job: [x.state for x in job.launches] == ["running"])


async def test_a_job_that_an_operator_reruns_is_still_its_owners(cluster):
    await cluster.add_agents()
    ann = await cluster.client_of("ann")
    first = await ann.submit([sys.executable, "-m", "prorata_cli", "whoami", "--json"], SMALL)
    await ann.wait(first.id)
    again, same = [await cluster.jobs.rerun(first.id, key="once") for _ in range(2)]
    assert (again.owner, again.id) == ("ann", same.id)
    assert b'"ann"' in await cluster.output(again.id)
    assert [total.name for total in await cluster.jobs.usage("owner")] == ["ann"]


async def test_a_teammate_sees_a_job_and_a_lead_manages_it_but_neither_opens_it(cluster):
    ann, bob, lee = [await cluster.client_of(name) for name in ("ann", "bob", "lee")]
    job = await ann.submit(["true"], env={"KEY": "hush"})
    assert (job.spec.role, job.spec.environment["KEY"]) == ("eng/ads", "hush")
    for other in bob, lee:
        seen = [
            await other.get(job.id),
            *(await other.list()).jobs,
            await anext(other.watch(job.id)),
        ]
        assert [(each.id, "hush" in str(each)) for each in seen] == [(job.id, False)] * 3
        for call in (other.rerun, lambda id, other=other: anext(other.logs(id))):
            with pytest.raises(Denied):
                await call(job.id)
    for call in (bob.kill, bob.hold):
        with pytest.raises(Denied, match="ann's"):
            await call(job.id)
    assert not (await bob.kill_all(role="eng/ads")).job_ids
    await lee.update(job.id, priority=3)
    killed = await lee.kill(job.id)
    assert (killed.reason, "hush" in str(killed)) == ("killed by lee", False)

    await cluster.master.restart()
    await cluster.restart_queue()
    what = f"id={job.id} owner=ann role=eng/ads"
    assert [(c.principal, c.action, c.detail) for c in await cluster.operator.audit(limit=3)] == [
        ("lee", "kill job", what),
        ("lee", "update job", f"{what} priority=3"),
        ("ann", "submit job", what),
    ]


@pytest.mark.parametrize("revoke", [Operator.remove_principal, Operator.rotate_token])
async def test_a_revoked_token_loses_every_open_stream_and_others_keep_theirs(cluster, revoke):
    await cluster.add_agents()
    ann, bob = await cluster.client_of("ann"), await cluster.client_of("bob")
    job = await running(cluster, ann)
    endpoint = cluster.master.endpoint_of("ann")
    async with Operator(endpoint) as operator, Client(cluster.master) as http:
        streams = [ann.watch(job.id), ann.logs(job.id, follow=True), operator.events()]
        kept = bob.watch(job.id)
        for stream in (*streams, kept):
            await anext(stream)
        over_http = [await http.watch(principal="ann"), await http.subscribe("ann", role="eng/ads")]
        driving = asyncio.create_task(
            Driver(Service("true", shape="cpus:64", role="eng/ads"), endpoint).run()
        )
        while len((await operator.frameworks()).frameworks) < 2:
            assert not driving.done(), driving.result()

        await revoke(cluster.operator, "ann")

        async with asyncio.timeout(60):
            for ending in (*map(drain, streams), driving):
                with pytest.raises(Unauthenticated):
                    await ending
            for stream in over_http:
                await stream.rest()
        assert (await http.request("GET", "/dashboard/api/jobs", principal="ann")).status == 401
    assert (await bob.get(job.id)).state == State.RUNNING
    await cluster.jobs.kill(job.id)
    assert [each.state async for each in kept][-1] == State.KILLED


async def test_new_rights_reach_a_framework_without_cutting_it_off(cluster):
    async with Client(cluster.master) as http:
        framework = await http.subscribe("ann", role="eng/ads")
        await cluster.operator.set_principal("ann", roles=["eng/ads", "ml"])
        assert (await framework.call("REVIVE")).status == 202
        await cluster.operator.set_principal("ann", roles=["ml"])
        await framework.rest()


async def test_what_a_removed_principal_runs_goes_on_and_nothing_more_starts(cluster):
    await cluster.add_agents()
    ann, bob = await cluster.client_of("ann"), await cluster.client_of("bob")
    first, in_the_way = await running(cluster, ann), await running(cluster, bob)
    second = await ann.submit(["true"], "cpus:1.9;mem:64")
    await cluster.operator.remove_principal("ann")
    await cluster.until(second.id, lambda job: job.held_by == "admin")
    await bob.kill(in_the_way.id)
    await bob.wait(in_the_way.id)
    await bob.wait((await bob.submit(["true"], "cpus:1.9;mem:64")).id)
    assert [(await bob.get(job.id)).state for job in (first, second)] == [
        State.RUNNING,
        State.WAITING,
    ]


async def test_nothing_more_starts_in_a_role_that_its_owner_has_lost(cluster):
    lee = await cluster.client_of("lee")
    steps = [JobRequest(["true"], SMALL, role=role) for role in ("eng/ads", "eng")]
    kept, lost = await lee.submit_all(steps)
    [nightly] = await lee.submit_all(steps, schedule="@daily")
    await cluster.operator.set_principal("lee", roles=["eng/ads"])
    for each in lost, nightly:
        await cluster.until(each.id, lambda job: job.held_by == "admin")
    assert not (await lee.get(kept.id)).held_by


async def test_a_job_calls_prorata_as_its_submitter(cluster):
    await cluster.add_agents()
    ann = await cluster.client_of("ann")
    prorata = f"{sys.executable} -m prorata_cli"
    script = f"{prorata} whoami --json >&2; {prorata} run --detach --cpus 0.1 -- true; env"
    job = await ann.wait((await ann.submit(["sh", "-c", script], "cpus:1;mem:1024")).id)
    chunks = [chunk async for chunk in ann.logs(job.id)]
    said = b"".join(chunk.data for chunk in chunks if chunk.stream == chunk.STDERR).decode()
    caller = json.JSONDecoder().raw_decode(said)[0]
    assert (caller["name"], caller["operator"]) == ("ann", False)
    assert not any(b"task/" in chunk.data for chunk in chunks)
    [submitted] = await cluster.operator.audit(limit=1)
    assert (submitted.principal, submitted.task_id) == ("ann", caller["task_id"])


async def test_a_tasks_token_outlasts_the_master_and_its_streams_end_with_the_task(cluster):
    await cluster.add_agents()
    ann = await cluster.client_of("ann")
    job = await running(cluster, ann, ["sh", "-c", 'cat "$PRORATA_TOKEN_FILE"; exec sleep 600'])
    token = (await anext(ann.logs(job.id, follow=True))).data.decode()
    await cluster.master.restart()
    async with JobClient(Endpoint(cluster.master.address, token)) as inside:
        watching = inside.watch((await inside.submit(["true"], "cpus:64")).id)
        assert (await anext(watching)).owner == "ann"
        await ann.kill(job.id)
        with pytest.raises(Unauthenticated, match="has ended"):
            await asyncio.wait_for(drain(watching), 60)


async def test_a_members_jobs_go_only_to_nodes_that_isolate_and_are_refused_if_none_does(
    cluster, monkeypatch
):
    ann = await cluster.client_of("ann")
    with monkeypatch.context() as forbidding:
        forbidding.setattr(namespace, "_obstacle", lambda _: "clone3: Operation not permitted")
        await cluster.add_agents()
    await cluster.until(await cluster.sh("true"), lambda job: job.state == State.SUCCEEDED)
    with pytest.raises(Unsupported, match=r"no node can run ann's jobs.*clone3.*allow_unisolated"):
        await ann.submit(["true"])

    await cluster._add_agent(1)
    job = None
    while job is None:  # The queue remembers the agents for a second.
        with contextlib.suppress(Unsupported):
            job = await ann.submit(["true"], "cpus:2;mem:256", replicas=4)
    await cluster.until(job.id, lambda job: job.state in (State.SUCCEEDED, State.FAILED))
    assert (await ann.get(job.id)).state == State.SUCCEEDED


async def test_a_framework_that_names_no_role_runs_in_its_principals_only_one(cluster):
    class Once(Framework):
        async def on_start(self):
            self.driver.declare(Demand(SMALL, 1))

        async def on_offers(self, offers):
            self.offered_in = offers[0].role
            self.driver.teardown()

    await cluster.add_agents()
    async with asyncio.timeout(60):
        await Driver(once := Once(), cluster.master.endpoint_of("ann")).run()
    assert (once.offered_in, once.driver.roles) == ("eng/ads", ("eng/ads",))
    await cluster.operator.set_principal("ann", roles=["eng/ads", "ml"])
    with pytest.raises(Denied, match="its roles are eng/ads, ml"):
        await Driver(Once(), cluster.master.endpoint_of("ann")).run()


async def test_a_framework_with_a_wrong_token_is_always_told_so(cluster):
    for _ in range(100):
        with pytest.raises(Unauthenticated):
            await Driver(Framework(), Endpoint(cluster.master.address, "wrong")).run()


async def test_the_commands_say_what_a_removal_leaves_and_where_a_unix_user_is_ignored(
    cluster, monkeypatch, capsys
):
    async def prorata(line):
        assert await asyncio.to_thread(run, line.split()) == 0
        return capsys.readouterr().err

    monkeypatch.setenv("PRORATA_MASTER", cluster.master.address)
    monkeypatch.setenv("PRORATA_TOKEN", cluster.master.token("admin"))
    await cluster.add_agents()
    ann = await cluster.client_of("ann")
    job = await running(cluster, ann)
    await ann.submit(["true"], "cpus:2;mem:64")
    told = await prorata("principal remove ann")
    assert "1 job running, and 1 held; end them with `prorata kill --owner ann`" in told
    await prorata("kill --owner ann")
    await cluster.until(job.id, lambda job: job.state == State.KILLED)

    monkeypatch.setattr(namespace.NamespaceDriver, "fingerprint", as_an_ordinary_users)
    await cluster._add_agent(1)
    for line in "principal add cy --user daemon", "principal set cy --user bin", "status":
        assert "the Unix user of cy is ignored" in await prorata(line)


async def as_an_ordinary_users(_):
    return Fingerprint(ONE_USER_ISOLATION)
