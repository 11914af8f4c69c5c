"""Holds the ledger against what the simulated processes really did."""

from collections import Counter
from collections.abc import Mapping, Sequence

import pytest

from prorata_master.protocol.accounting.ledger import BATCH_SECONDS, CONTACT_SECONDS
from prorata_sim import Cluster, Process
from tests.chaos.simulation.checker import require
from tests.chaos.simulation.ray_cluster import KEEPALIVE_SECONDS

Spans = Sequence[tuple[float, float]]

# A launch is dated when the master grants it, and the network may delay it.
_TRANSIT_SECONDS = 6.0
# A machine that dies is charged until the master notices that its stream has ended.
_NOTICE_SECONDS = 6.0
# A slow or a full disk holds up a batch for this long.
_UNSTORED_SECONDS = BATCH_SECONDS + 6.0


def check_ledger(
    cluster: Cluster,
    node_deaths: Mapping[str, Sequence[float]],
    stalls: Mapping[str, Spans] | None = None,
) -> Counter[str]:
    """Call it once every process has ended. Returns the kinds of end that it has seen."""

    async def read():
        return [each async for each in cluster.operator.attempts()], await cluster.operator.usage()

    attempts, totals = cluster.wait(read())
    by_launch = {attempt.launch_id: attempt for attempt in attempts}
    require(len(by_launch) == len(attempts), "no attempt is counted twice", attempts)
    seen = Counter[str]()
    for process in cluster.processes:
        deaths = node_deaths.get(process.agent_id, ())
        attempt = by_launch.pop(process.launch_id, None)
        if attempt is None or attempt.outcome == "dropped":
            died_at_once = any(0 <= t - process.started_at <= _UNSTORED_SECONDS for t in deaths)
            require(died_at_once, "the ledger has every attempt", process)
        else:
            died = any(t >= process.ended_at for t in deaths)
            _check_attempt(process, attempt, died, (stalls or {}).get(process.agent_id, ()))
            seen["estimated end" if attempt.estimated else "measured end"] += 1
            seen["change of terms"] += len(attempt.phases) > 1
    for attempt in by_launch.values():
        require(attempt.outcome not in ("finished", "running"), "the ledger is true", attempt)
    held = sum(a.resources.get("cpus", 0) * (a.ended_at - a.launched_at) for a in attempts)
    billed = sum(total.hours.get("cpus", 0) for total in totals) * 3600
    require(billed == pytest.approx(held), "the totals are the attempts' sum", (billed, held))
    return seen


def _check_attempt(process: Process, attempt, node_died_since: bool, stalls: Spans) -> None:
    detail = process, process.started_at, process.ended_at, attempt
    same = dict(attempt.resources) == process.resources.scalars.to_floats()
    arrived_by = attempt.launched_at + _TRANSIT_SECONDS
    for since, until in stalls:  # A launch waits these out on its way.
        if since <= arrived_by:
            arrived_by = max(arrived_by, until + _TRANSIT_SECONDS)
    began = attempt.launched_at - 1e-3 <= process.started_at <= arrived_by
    require(same and began and attempt.agent_id == process.agent_id, "the ledger is true", detail)
    job = process.env.get("PRORATA_JOB_ID")
    require(job in (None, attempt.job), "the ledger is true", detail)
    require(attempt.outcome != "running", "the ledger has every end", detail)
    if not attempt.estimated:
        ran = process.ended_at - process.started_at
        exact = attempt.launched_at + ran - 1e-3 <= attempt.ended_at <= process.ended_at + 1e-3
        require(exact and attempt.exit_code == process.exit_code, "the ledger is true", detail)
        return
    require(node_died_since, "the ledger has every end", detail)
    was_cut_off = any(since <= process.ended_at <= until for since, until in stalls)
    notice_seconds = _NOTICE_SECONDS + was_cut_off * KEEPALIVE_SECONDS
    close = -CONTACT_SECONDS <= attempt.ended_at - process.ended_at <= notice_seconds
    require(close, "the ledger is true", detail)
