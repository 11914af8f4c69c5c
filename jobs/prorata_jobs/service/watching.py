"""How often those who follow a job look at it."""

import asyncio
import contextlib

from prorata_jobs.core.model import Job

_GATHER_SECONDS = 0.25


async def let_changes_gather(job: Job, changed: asyncio.Event) -> None:
    """A sweep changes with every replica, and a look costs more than a launch. Its end is news."""
    if job.spec.replicas > 1 and not job.spec.gang:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_GATHER_SECONDS):
                while not job.result:
                    changed.clear()
                    await changed.wait()
