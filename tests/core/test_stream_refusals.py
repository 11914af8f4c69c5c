"""A refusal reaches a client that is still writing, though gRPC would hide it."""

import grpc
import pytest

from prorata_core import rpc
from prorata_core.endpoint import Endpoint


async def test_a_write_that_loses_to_a_refusal_does_not_replace_it():
    async def refuse(requests, context):
        await anext(requests)
        await context.abort(grpc.StatusCode.UNAUTHENTICATED, "not you")

    async def endless():
        while True:
            yield bytes(100_000)

    server, methods = rpc.new_server(), {"Talk": grpc.stream_stream_rpc_method_handler(refuse)}
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("Test", methods)])
    endpoint = Endpoint(f"127.0.0.1:{rpc.listen(server, '127.0.0.1', 0)}")
    await server.start()
    told = set()
    async with rpc.open_channel(endpoint) as channel:
        for _ in range(100):
            with pytest.raises(grpc.aio.AioRpcError) as failure:
                await channel.stream_stream("/Test/Talk")(endless()).read()
            told.add(repr(rpc.error_from(failure.value)))
    await server.stop(None)
    assert told == {"Unauthenticated('not you')"}
