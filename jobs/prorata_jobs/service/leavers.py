"""Holding the jobs of principals that have been removed: what runs goes on, and no more starts."""

import asyncio
import contextlib
from collections.abc import Callable

from prorata_core.access import ADMIN
from prorata_core.errors import ProrataError
from prorata_core.wire.jobs_pb2 import Change, Selector
from prorata_jobs.service import controls
from prorata_jobs.service.storage import Storage
from prorata_sdk import Operator

_POLL_SECONDS = 1.0


async def hold_their_jobs(
    operator: Operator, storage: Storage, pass_on_orders: Callable[[], None]
) -> None:
    while True:
        with contextlib.suppress(ProrataError):
            for account in await operator.principals(only_removed=True):
                name = account.principal.name
                jobs = storage.queue.catalog.of_owner(name)
                if any(job.held_by in ("", name) and not job.killed_by for job in jobs):
                    hold = Change(action=Change.HOLD, selector=Selector(owner=name))
                    await controls.carry_out(hold, ADMIN, {}, storage, pass_on_orders)
        await asyncio.sleep(_POLL_SECONDS)
