import asyncio
from contextlib import closing

from prorata_core.rpc import Outbox
from prorata_core.wire.common_pb2 import TaskID
from prorata_sim.clock import VirtualLoop


def writes_of(script):
    """Each batch with its time, when `script` of (seconds, text, can_wait) is put and closed."""

    async def play():
        outbox, loop = Outbox(), asyncio.get_running_loop()
        began = loop.time()
        for seconds, text, can_wait in script:
            loop.call_later(
                seconds, lambda t=text, w=can_wait: outbox.put(TaskID(value=t), can_wait=w)
            )
        loop.call_later(1, outbox.close)
        return [
            (round(loop.time() - began, 3), "".join(message.value for message in batch))
            async for batch in outbox.batches()
        ]

    with closing(VirtualLoop()) as loop:
        return loop.run(play())


def test_a_message_that_can_wait_goes_with_the_next_and_in_order():
    assert writes_of([(0, "a", True), (0.01, "b", False)]) == [(0.01, "ab")]


def test_alone_it_goes_after_a_moment_each_time():
    assert writes_of([(0, "a", True), (0.5, "b", True)]) == [(0.1, "a"), (0.6, "b")]


def test_closing_sends_what_was_waiting():
    assert writes_of([(0.99, "a", True)]) == [(1, "a")]
