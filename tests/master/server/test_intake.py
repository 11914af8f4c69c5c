import asyncio
import gc

from prorata_core import rpc
from prorata_core.endpoint import Endpoint
from prorata_core.wire import agent_link_pb2_grpc
from prorata_master.server import intake


class Door(agent_link_pb2_grpc.AgentLinkServicer):
    def __init__(self):
        self.streams = asyncio.Queue()

    async def Connect(self, batches, context):
        self.streams.put_nowait(context)
        await asyncio.Future()


async def serve():
    server, door = intake.new_server(), Door()
    agent_link_pb2_grpc.add_AgentLinkServicer_to_server(door, server)
    port = rpc.listen(server, "127.0.0.1", 0)
    await server.start()
    return server, door, rpc.open_channel(Endpoint(f"127.0.0.1:{port}"))


async def test_many_streams_are_asked_for_at_once_and_each_arrives(monkeypatch):
    monkeypatch.setattr(intake, "_MOST_AT_ONCE", 8)
    server, door, channel = await serve()
    async with channel:
        calls = [agent_link_pb2_grpc.AgentLinkStub(channel).Connect() for _ in range(20)]
        for _ in calls:
            await door.streams.get()
        # This fails if a new gRPC no longer calls the private method.
        assert max(len(line.asked) for line in server._server.lines.values()) in (7, 8)
    await server.stop(0)


async def test_a_server_stops_though_streams_have_come_that_it_has_not_handed_over(caplog):
    server, door, channel = await serve()
    async with channel:
        calls = [agent_link_pb2_grpc.AgentLinkStub(channel).Connect() for _ in range(200)]
        lines = server._server.lines.values()
        while door.streams.qsize() < len(calls) and all(x.answered.qsize() < 2 for x in lines):
            await asyncio.sleep(0)
        await asyncio.wait_for(server.stop(0), 30)
        for call in calls:
            await call.code()
    del server, lines
    gc.collect()
    assert "never retrieved" not in caplog.text
