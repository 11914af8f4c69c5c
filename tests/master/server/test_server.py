"""The master's shell, over real gRPC and a real store."""

import asyncio
import contextlib
import socket

import grpc
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from prorata_core import limits, rpc
from prorata_core.endpoint import Endpoint
from prorata_core.errors import (
    Conflict,
    Invalid,
    OverLimit,
    ProrataError,
    StorageError,
    Unauthenticated,
    Unavailable,
)
from prorata_core.settings import parse_settings
from prorata_core.store import RecordStore
from prorata_core.wire import agent_link_pb2_grpc, master_pb2, scheduler_pb2, scheduler_pb2_grpc
from prorata_core.wire.master_pb2 import Call
from prorata_master.protocol import STORE_VERSION
from prorata_master.protocol.views import role_views
from prorata_master.server.server import STORE_FILE
from tests.live_master import LiveMaster

SUBSCRIBE = scheduler_pb2.Call(
    type="SUBSCRIBE", subscribe={"framework_info": {"user": "", "name": "f"}}
)


async def execute(endpoint, call):
    async with rpc.open_channel(endpoint) as channel:
        method = channel.unary_unary("/prorata.v1.master.Operator/Execute")
        request = call if isinstance(call, bytes) else call.SerializePartialToString()
        try:
            return master_pb2.Response.FromString(await method(request, metadata=endpoint.metadata))
        except grpc.aio.AioRpcError as failure:
            raise rpc.error_from(failure) from None


def set_weights(*roles):
    infos = [{"role": role, "weight": 2} for role in roles]
    return Call(type="UPDATE_WEIGHTS", update_weights={"weight_infos": infos})


async def weighted_roles(master):
    response = await execute(master.endpoint, Call(type="GET_WEIGHTS"))
    return [info.role for info in response.get_weights.weight_infos]


async def connected_frameworks(master):
    response = await execute(master.endpoint, Call(type="GET_FRAMEWORKS"))
    return sum(framework.connected for framework in response.get_frameworks.frameworks)


@contextlib.asynccontextmanager
async def subscribed(master):
    async with rpc.open_channel(master.endpoint) as channel:
        stream = scheduler_pb2_grpc.SchedulerStub(channel).Connect(
            metadata=master.endpoint.metadata
        )
        await stream.write(scheduler_pb2.Calls(calls=[SUBSCRIBE]))
        assert (await stream.read()).events[0].type == scheduler_pb2.Event.SUBSCRIBED
        yield stream


async def end_of(stream):
    with pytest.raises(grpc.aio.AioRpcError) as failure:  # noqa: PT012
        while await stream.read() is not grpc.aio.EOF:
            pass
    return rpc.error_from(failure.value)


async def test_health_and_reflection_answer(master):
    async with rpc.open_channel(Endpoint(master.address)) as channel:
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        question = reflection_pb2.ServerReflectionRequest(list_services="")
        stream = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([question])
        listed = (await stream.read()).list_services_response.service
    assert health.status == health.SERVING
    assert "prorata.v1.scheduler.Scheduler" in [service.name for service in listed]


@pytest.mark.parametrize("token", ["", "a-guess"])
async def test_every_service_needs_a_credential(master, token):
    stranger = Endpoint(master.address, token)
    with pytest.raises(Unauthenticated, match="PRORATA_TOKEN"):
        await execute(stranger, Call(type="GET_HEALTH"))
    async with rpc.open_channel(stranger) as channel:
        for stream in (
            scheduler_pb2_grpc.SchedulerStub(channel).Connect(metadata=stranger.metadata),
            agent_link_pb2_grpc.AgentLinkStub(channel).Connect(metadata=stranger.metadata),
            channel.unary_stream("/prorata.v1.jobs.Jobs/List")(b"", metadata=stranger.metadata),
        ):
            assert isinstance(await end_of(stream), Unauthenticated)


async def test_tls_serves_those_who_use_it_and_no_others(tmp_path):
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(tmp_path / "cert.pem")
    certificate.private_key_pem.write_to_path(tmp_path / "key.pem")
    tls = {"cert": "cert.pem", "key": "key.pem", "ca": "ca.pem"}
    master = LiveMaster(
        parse_settings({"http_port": 0, "grpc_port": 0, "tls": tls}, tmp_path), tmp_path
    )
    await master.start()
    try:
        assert (await execute(master.endpoint, Call(type="GET_HEALTH"))).get_health.healthy
        for ca in (None, trustme.CA().cert_pem.bytes()):
            with pytest.raises(Unavailable):
                await execute(Endpoint(master.address, master.endpoint.token, ca), Call())
    finally:
        await master.stop()


@pytest.mark.parametrize("key", ["http_port", "grpc_port"])
async def test_a_busy_port_is_named_and_leaves_the_store_free(tmp_path, key):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        settings = parse_settings({"http_port": 0, "grpc_port": 0, key: port})
        with pytest.raises(Conflict, match=f"127.0.0.1:{port}"):
            await LiveMaster(settings, tmp_path).start()
    RecordStore(tmp_path / STORE_FILE, STORE_VERSION).close()


async def test_what_was_answered_is_in_the_store(master):
    await asyncio.gather(*(execute(master.endpoint, set_weights(f"r{n}")) for n in range(20)))
    assert len(master.engine._store.load()) == 20
    await master.restart()
    assert len(await weighted_roles(master)) == 20


async def test_a_stop_is_not_taken_for_frameworks_leaving(master):
    async with subscribed(master):
        await master.restart()
    response = await execute(master.endpoint, Call(type="GET_FRAMEWORKS"))
    assert [framework.recovered for framework in response.get_frameworks.frameworks] == [True]


async def test_a_write_that_fails_is_refused_and_a_later_one_is_taken(master):
    await execute(master.endpoint, set_weights("kept"))
    database = master.engine._store._db
    database.execute("PRAGMA query_only = ON")
    with pytest.raises(StorageError, match="cannot write"):
        await execute(master.endpoint, set_weights("refused"))
    assert await weighted_roles(master) == ["kept"]
    database.execute("PRAGMA query_only = OFF")
    while not (await execute(master.endpoint, Call(type="GET_HEALTH"))).get_health.healthy:
        await asyncio.sleep(0.05)
    await execute(master.endpoint, set_weights("later"))
    await master.restart()
    assert await weighted_roles(master) == ["kept", "later"]


async def test_a_master_whose_store_was_taken_over_steps_down(master):
    path = master.state_dir / STORE_FILE
    path.with_suffix(".lock").unlink()
    with contextlib.closing(RecordStore(path, STORE_VERSION)) as successor:
        with pytest.raises(Unavailable, match="replaced"):
            await execute(master.endpoint, set_weights("late"))
        assert successor.load() == {}


@pytest.mark.parametrize(
    ("call", "error", "complaint"),
    [
        (set_weights("role").SerializeToString().replace(b"role", b"\xff\xfele"), Invalid, "UTF-8"),
        (Call(type="TEARDOWN", teardown={}), Invalid, "teardown.framework_id"),
        (Call(type="TEARDOWN"), Invalid, "needs the field teardown"),
        (b"\x08\x63", Invalid, "no type"),
        (
            Call(type="GET_HEALTH", request_id="x" * limits.MESSAGE_BYTES),
            OverLimit,
            "larger than max",
        ),
    ],
    ids=["text", "required", "body", "type", "size"],
)
async def test_a_malformed_call_is_refused_with_the_cause(master, call, error, complaint):
    with pytest.raises(error, match=complaint):
        await execute(master.endpoint, call)


async def test_a_refused_call_is_an_event_and_the_stream_goes_on(master):
    async with subscribed(master) as stream:
        revive = scheduler_pb2.Call(type="REVIVE", revive={"roles": ["other"]})
        await stream.write(scheduler_pb2.Calls(calls=[revive]))
        refused = (await stream.read()).events[0].refused
        assert (refused.call, refused.refusal.kind) == (revive.type, "Invalid")
        assert await connected_frameworks(master) == 1


async def test_a_bug_in_one_call_restarts_the_master_once(master, monkeypatch):
    monkeypatch.setattr(role_views, "weights", lambda state: 1 / 0)
    async with subscribed(master) as stream:
        with pytest.raises(ProrataError, match="internal error"):
            await weighted_roles(master)
        assert isinstance(await end_of(stream), Unavailable)
    async with subscribed(master):
        with pytest.raises(ProrataError, match="internal error"):
            await weighted_roles(master)
        assert await connected_frameworks(master) == 1


async def test_a_client_that_floods_is_cut_off(master, monkeypatch):
    monkeypatch.setattr(limits, "CALL_BURST", 1000)
    monkeypatch.setattr(limits, "CALLS_PER_SECOND", 100)
    async with subscribed(master), subscribed(master) as flooder:
        await flooder.write(scheduler_pb2.Calls(calls=[scheduler_pb2.Call(type="REVIVE")] * 50_000))
        assert isinstance(await end_of(flooder), OverLimit)
        assert await connected_frameworks(master) == 1


async def test_a_client_that_never_reads_is_cut_off(master, monkeypatch):
    monkeypatch.setattr(limits, "BACKLOG_BYTES", 4 << 20)
    tasks = [{"task_id": {"value": "t" * 10_000}}] * 100
    question = scheduler_pb2.Calls(calls=[{"type": "RECONCILE", "reconcile": {"tasks": tasks}}])
    async with subscribed(master), subscribed(master) as deaf:
        for _ in range(200):
            await deaf.write(question)
            if await connected_frameworks(master) == 1:
                return
        pytest.fail("200 MB of answers were kept for a client that read none")
