"""One run of `prorata chaos`: a scratch cluster under load, faults, and the verdict."""

import asyncio
import contextlib
import secrets
import sys
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from statistics import median
from typing import Any

from prorata_cluster.chaos import checker, injector, load
from prorata_cluster.chaos.injector import FaultInjector, Recovery
from prorata_cluster.progress import progress
from prorata_cluster.scratch import ScratchCluster
from prorata_core.errors import Unavailable
from prorata_sdk import Operator


async def run(minutes: float, seed: int, *, standby: bool = False) -> dict[str, Any]:
    """Inject faults for a time, and report how long recovery took and what was broken."""
    recoveries: dict[str, list[Recovery]] = {}
    stuck = []
    async with under_load(seed, standby=standby) as running:
        end = time.monotonic() + 60 * minutes
        for fault, node in running.schedule():
            await asyncio.sleep(running.rng.uniform(0, 2))
            try:
                recovery = await running.faults[fault](node)
                await running.await_steady_state()
            except Unavailable as error:
                stuck.append(f"no recovery from {fault}: {error}")
                break
            recoveries.setdefault(fault, []).append(recovery)
            progress.info(f"{fault}: recovered in {recovery.recovered_seconds:.1f} s")
            if time.monotonic() > end:
                break
        violations = stuck + await running.finish()
        outcomes = checker.outcomes(running.event_log.entries())
    faults = {
        fault: {
            "count": len(all_of_them),
            "noticed_seconds": _spread([each.noticed_seconds for each in all_of_them]),
            "recovered_seconds": _spread([each.recovered_seconds for each in all_of_them]),
        }
        for fault, all_of_them in sorted(recoveries.items())
    }
    return {
        "seed": seed,
        "faults": faults,
        "tasks": dict(outcomes.most_common()),
        "violations": violations,
    }


def _spread(seconds: list[float]) -> dict[str, float]:
    return {"median": round(median(seconds), 2), "longest": round(max(seconds), 2)}


@contextlib.asynccontextmanager
async def under_load(seed: int, *, standby: bool = False) -> AsyncIterator[FaultInjector]:
    command = [sys.executable, "-m", load.__name__]
    provider = {"name": "seats", "type": "command", "command": command}
    settings = {"roles": injector.ROLES, "providers": [provider], "agent_timeout": "10s"}
    resources = f"cpus:{injector.CPUS_PER_NODE};mem:1GiB;disk:1GiB"
    new_injector: Callable[[ScratchCluster, Operator, int], FaultInjector] = FaultInjector
    async with contextlib.AsyncExitStack() as stack:
        if standby:
            from prorata_cluster.chaos import failover, postgres  # psycopg is an extra

            database = stack.enter_context(postgres.ScratchPostgres(secrets.token_hex(16)))
            settings |= {"store": database.url.secret, "masters": failover.MASTERS}
            new_injector = partial(failover.FailoverInjector, postgres=database)
        nodes = 1 + len(injector.WORKER_NODES)
        cluster = stack.enter_context(ScratchCluster(settings, nodes, resources))
        operator = Operator(cluster.endpoint(), patience_seconds=injector.PATIENCE_SECONDS)
        running = new_injector(cluster, await stack.enter_async_context(operator), seed)
        stack.callback(running.frameworks.leave)
        running.frameworks.join()
        await running.await_steady_state()
        yield running
