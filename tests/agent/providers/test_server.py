"""The provider protocol as one written in another language meets it."""

import asyncio
import stat

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from prorata_core import rpc
from prorata_core.errors import Conflict, Invalid, Unauthenticated
from prorata_core.provider_link import ENDPOINT_FILE, read_endpoint
from prorata_core.resources import parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.resource_provider_pb2 import Call, Event
from prorata_core.wire.resource_provider_pb2_grpc import ResourceProvidersStub
from tests.agent.providers.rig import capacities, create_disk, raw_disk, until

SERVICE = "prorata.v1.resource_provider.ResourceProviders"


def subscribe(name="ips", **fields):
    info = pb.ResourceProviderInfo(type="test", name=name, **fields)
    return Call(type=Call.SUBSCRIBE, subscribe=Call.Subscribe(resource_provider_info=info))


def state(resources):
    update = Call.UpdateState(
        resources=resources_to_wire(parse_resources(resources)),
        resource_version_uuid=pb.UUID(value=b"its own"),
    )
    return Call(type=Call.UPDATE_STATE, update_state=update)


@pytest.fixture
async def hub(rig):
    return await rig.hub({"name": "solver", "type": "pool", "resources": {"seats": 1}})


@pytest.fixture
async def channel(rig, hub):
    async with rpc.open_channel(read_endpoint(rig.root / "a")) as channel:
        yield channel


@pytest.fixture
def connect(rig, channel):
    def connect(*calls, token=None):
        token = read_endpoint(rig.root / "a").token if token is None else token
        metadata = [("authorization", f"Bearer {token}")]
        return channel.stream_stream(
            f"/{SERVICE}/Connect", Call.SerializePartialToString, Event.FromString
        )(_and_stay(calls), metadata=metadata)

    return connect


async def _and_stay(calls):
    for call in calls:
        yield call
    await asyncio.Event().wait()


async def refusal_of(stream):
    with pytest.raises(grpc.aio.AioRpcError) as raised:
        async for _ in stream:
            pass
    return rpc.error_from(raised.value)


async def test_it_listens_on_loopback_and_only_its_user_can_read_the_token(rig, hub):
    assert read_endpoint(rig.root / "a").address.startswith("127.0.0.1:")
    assert stat.S_IMODE((rig.root / "a" / ENDPOINT_FILE).stat().st_mode) == 0o600


async def test_health_and_reflection(channel):
    health = await health_pb2_grpc.HealthStub(channel).Check(
        health_pb2.HealthCheckRequest(service=SERVICE)
    )
    assert health.status == health.SERVING
    question = reflection_pb2.ServerReflectionRequest(file_containing_symbol=SERVICE)
    answers = reflection_pb2_grpc.ServerReflectionStub(channel).ServerReflectionInfo([question])
    assert [answer.HasField("file_descriptor_response") async for answer in answers] == [True]


@pytest.mark.parametrize("token", ["", "wrong"])
async def test_it_needs_the_token(connect, token):
    assert isinstance(await refusal_of(connect(subscribe(), token=token)), Unauthenticated)


async def test_a_provider_is_there_for_as_long_as_its_stream(hub, connect):
    stream = connect(subscribe(), state("ips:{a,b};ports:[1-2]"))
    assert (await stream.read()).subscribed.provider_id.value == "ips"
    await until(lambda: capacities(hub) == ["ips@ips:{a,b};ports@ips:[1-2]", "seats@solver:1"])
    assert isinstance(await refusal_of(connect(subscribe())), Conflict)
    assert len(hub.providers) == 2
    stream.cancel()
    await until(lambda: len(hub.providers) == 1)


@pytest.mark.parametrize(
    ("calls", "kind", "reason"),
    [
        ([state("ips:1")], Invalid, "the first call must be SUBSCRIBE"),
        ([Call(type=Call.SUBSCRIBE, subscribe={})], Invalid, "lacks subscribe.resource_provider"),
        ([subscribe("../x")], Invalid, "is not a provider's name"),
        ([subscribe("solver")], Conflict, "already a provider named solver"),
        ([subscribe(smallest_unit={"amounts": {"ips": -1}})], Invalid, "ips is -1"),
        ([subscribe(), state("ips:1"), subscribe()], Invalid, "out of place"),
        ([subscribe(), Call(type=Call.UPDATE_STATE)], Invalid, "lacks its body"),
        ([subscribe(), state("ips(eng):1")], Invalid, "is not plain capacity"),
        ([subscribe(), state("disk[v]:1")], Invalid, "is not plain capacity"),
        ([subscribe(numbered=True), state("ips:1.5")], Invalid, "tokens are whole"),
        ([subscribe(numbered=True), state("ips:{a}")], Invalid, "only scalars"),
    ],
)
async def test_a_bad_call_ends_the_stream_with_the_reason(hub, connect, calls, kind, reason):
    refusal = await refusal_of(connect(*calls))
    assert isinstance(refusal, kind)
    assert reason in str(refusal)
    assert capacities(hub) == ["seats@solver:1"]


async def test_an_operation_ends_with_the_first_status_that_is_final(rig, hub, channel):
    stream = ResourceProvidersStub(channel).Connect(metadata=read_endpoint(rig.root / "a").metadata)
    for call in (subscribe("san"), state("disk:10")):
        await stream.write(call)
    order = create_disk(raw_disk("san"))
    twice = asyncio.gather(hub.apply(order), hub.apply(order))
    await stream.read()
    request = (await stream.read()).apply_operation
    assert (request.info, request.resource_version_uuid.value) == (order.operation, b"its own")

    for outcome in (pb.OPERATION_PENDING, pb.OPERATION_FAILED, pb.OPERATION_FINISHED):
        status = pb.OperationStatus(state=outcome, message="out of\nLUNs")
        update = Call.UpdateOperationStatus(status=status, operation_uuid=request.operation_uuid)
        await stream.write(Call(type=Call.UPDATE_OPERATION_STATUS, update_operation_status=update))
    failed = pb.OperationStatus(state=pb.OPERATION_FAILED, message="provider san: out of LUNs")
    assert await twice == [failed, failed]
    await stream.done_writing()
    assert await stream.read() is grpc.aio.EOF


async def test_text_that_is_not_utf_8_gets_an_ordinary_refusal(connect):
    garbled = Call.FromString(subscribe("caf?").SerializeToString().replace(b"?", b"\xe9"))
    assert "is not a provider's name" in str(await refusal_of(connect(garbled)))
