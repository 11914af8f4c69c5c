"""Holding the jobs of those who have left a role, or the cluster: no more of them starts."""

import asyncio
import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from prorata_core.access import ADMIN, Principal
from prorata_core.errors import ProrataError
from prorata_core.wire.jobs_pb2 import Change, Selector
from prorata_jobs.core.model import FINAL_STATES, Job
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.service import controls
from prorata_jobs.service.storage import Storage
from prorata_sdk import Operator

_POLL_SECONDS = 1.0
_USES_AT_A_TIME = 1_000


class _Use(NamedTuple):
    owner: str
    role: str
    jobs: Collection[Job]


async def hold_their_jobs(
    operator: Operator, storage: Storage, pass_on_orders: Callable[[], None]
) -> None:
    unchecked: list[_Use] = []
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        unchecked = unchecked or _uses(storage.queue)
        some, unchecked = unchecked[:_USES_AT_A_TIME], unchecked[_USES_AT_A_TIME:]
        with contextlib.suppress(ProrataError):
            forbidden = await _forbidden(operator, some) if some else ()
            if job_ids := [job.id for use in forbidden for job in use.jobs if _could_start(job)]:
                hold = Change(action=Change.HOLD, selector=Selector(job_ids=job_ids))
                await controls.carry_out(hold, ADMIN, {}, storage, pass_on_orders)


def _uses(queue: JobQueue) -> list[_Use]:
    """A schedule uses the role of each of its steps."""
    categories = queue.catalog.by_category.items()
    uses = [_Use(c.owner, c.role, jobs) for c, jobs in categories if c.state not in FINAL_STATES]
    for job in queue.schedules:
        uses += (_Use(job.owner, role, [job]) for role in {spec.role for spec in job.specs})
    return uses


async def _forbidden(operator: Operator, uses: Sequence[_Use]) -> list[_Use]:
    """The built-in principals have no account, and never lose a right."""
    accounts = await operator.principals(*{use.owner for use in uses})
    removed = {each.principal.name for each in accounts if each.removed_at}
    owners = {each.principal.name: Principal.from_wire(each.principal) for each in accounts}
    return [u for u in uses if u.owner in removed or not owners.get(u.owner, ADMIN).may_use(u.role)]


def _could_start(job: Job) -> bool:
    """Its owner's own hold does not count, since they could lift it."""
    return not (job.result or job.killed_by) and job.held_by in ("", job.owner)
