"""A link's events as a RecordIO response."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

from aiohttp import web

from prorata_core.errors import ProrataError
from prorata_core.mesos_http import RecordStream, is_ours
from prorata_master.server.engine import Link
from prorata_master.server.http.mesos.dialect import as_mesos

LAST_WORDS_SECONDS = 5.0


async def opening(batches: AsyncIterator[list[Any]]) -> list[Any]:
    """SUBSCRIBED, a heartbeat as in Mesos, and what came with them. Raises the refusal."""
    subscribed, *rest = await anext(batches)
    return [subscribed, type(subscribed)(type=subscribed.HEARTBEAT), *rest]


async def relay(
    request: web.Request,
    stream: RecordStream,
    link: Link,
    first: list[Any],
    batches: AsyncIterator[list[Any]],
) -> web.StreamResponse:
    """Until either side ends the link.

    Why we ended it goes untold. Mesos has only ERROR to say it with, which means "do not come
    back", and the master has sent that itself wherever it is true.
    """

    async def send(events: list[Any]) -> None:
        await stream.send(as_mesos(event) for event in events if not is_ours(event.type))

    watchdog = asyncio.create_task(_hang_up_once_ended(request, link))
    try:
        with suppress(ConnectionError):
            await stream.send_large(partial(as_mesos, first[0]))  # It may have the whole state.
            await send(first[1:])
            with suppress(ProrataError):
                async for batch in batches:
                    await send(batch)
            await stream.response.write_eof()
    finally:
        watchdog.cancel()
    return stream.response


def hang_up(request: web.Request) -> None:
    if request.transport:
        request.transport.abort()


async def _hang_up_once_ended(request: web.Request, link: Link) -> None:
    """The engine ends a link that is not read, but a write to it would wait for ever."""
    await link.ended.wait()
    await asyncio.sleep(LAST_WORDS_SECONDS)
    hang_up(request)
