"""What every call of the queue's services begins with."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import grpc

from prorata_core import rpc
from prorata_core.access import Principal
from prorata_core.errors import ProrataError
from prorata_core.queue_link import vouched_caller

Context = grpc.aio.ServicerContext[Any, Any]


@asynccontextmanager
async def relayed(context: Context, relay_key: str) -> AsyncIterator[Principal]:
    """Says who is calling, and turns a refusal into the call's status."""
    try:
        yield vouched_caller(context.invocation_metadata() or (), relay_key)
    except ProrataError as error:
        await context.abort(rpc.status_code(error), str(error))
