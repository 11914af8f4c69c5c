"""Carrying out a change to the jobs that a user has selected."""

import asyncio
import logging
from collections.abc import Callable, Iterator, Sequence

from prorata_core import audit
from prorata_core.access import Principal
from prorata_core.wire.jobs_pb2 import Change, Changed
from prorata_jobs.core import control
from prorata_jobs.core.admission import RoleConfigs
from prorata_jobs.core.model import Job
from prorata_jobs.service.storage import Storage

_log = logging.getLogger("prorata.jobs")

# After changing this many replicas, the queue's one thread serves others.
_REPLICAS_AT_A_TIME = 2_000


async def carry_out(
    change: Change,
    caller: Principal,
    roles: RoleConfigs,
    storage: Storage,
    pass_on_orders: Callable[[], None],
) -> Changed:
    """Return once it is stored. If the queue dies first, the client asks again for the rest."""
    queue, killing = storage.queue, change.action == Change.KILL
    chosen = control.chosen_for(change, queue, caller, roles)
    if not killing:
        storage.audited.check(caller, storage.now(), len(chosen))
    # A full disk is when a kill matters most.
    if storage.failure and not killing:
        await storage.save()  # It raises, unless the store has just recovered.
    action, detail = Change.Action.Name(change.action).lower(), _new_values(change)
    changed: list[Job] = []
    for some in _slices(chosen):
        now = storage.now()
        for job in some:
            if control.apply(change, queue, job, caller.name, now):
                storage.audit(caller, f"{action} job", job, detail)
                changed.append(job)
        pass_on_orders()
        storage.step()
        await asyncio.sleep(0)
    await storage.save_change("kill" if killing else "change")
    _log.info("%s: %s of %d jobs", caller.name, action, len(changed))
    changed.reverse()
    return Changed(job_ids=[j.id for j in changed], running=[j.id for j in changed if j.running])


def _new_values(change: Change) -> str:
    values = Change.FromString(change.SerializeToString())
    for field in ("action", "selector", "key"):
        values.ClearField(field)
    return audit.describe(values)


def _slices(jobs: Sequence[Job]) -> Iterator[Sequence[Job]]:
    start = replicas = 0
    for end, job in enumerate(jobs, 1):
        replicas += job.spec.replicas
        if replicas >= _REPLICAS_AT_A_TIME or end == len(jobs):
            yield jobs[start:end]
            start, replicas = end, 0
