import asyncio

from prorata_master.server import pacing
from prorata_master.server.pacing import Turnstile


async def test_a_few_streams_pass_at_once_and_a_crowd_in_batches(monkeypatch):
    monkeypatch.setattr(pacing, "_CROWD", 4)
    monkeypatch.setattr(pacing, "_BATCH", 5)
    turnstile = Turnstile()
    streams = [asyncio.create_task(turnstile.wait()) for _ in range(3 + 5 + 2)]
    for _ in range(3):
        await asyncio.sleep(0)
    assert [stream.done() for stream in streams] == [True] * 8 + [False] * 2
    await asyncio.wait_for(asyncio.gather(*streams), 30)
