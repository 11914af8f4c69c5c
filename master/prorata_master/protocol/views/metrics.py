"""Counts and gauges, under Mesos's names where it has them."""

from collections import Counter

from prorata_core.pieces import Pieces
from prorata_core.resources import Quantities, Resources
from prorata_core.states import TERMINAL_TASK_STATES
from prorata_core.units import MILLI
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Response
from prorata_master.protocol.state.entities import Presence
from prorata_master.protocol.state.state import State

_ALWAYS_REPORTED = ("cpus", "mem", "disk", "gpus")
_OWN_COUNTERS = (
    "offers_made",
    "offers_declined",
    "offers_rescinded",
    "tasks_launched",
    "tasks_preempted",
    "calls_refused",
)


def metrics(state: State, view: Response.GetMetrics) -> Pieces[None]:
    mesos = _counts(state) | (yield from _tasks(state)) | (yield from _resources(state))
    values = {f"master/{name}": value for name, value in mesos.items()}
    values |= {f"prorata/{name}": state.counters[name] for name in _OWN_COUNTERS}
    values["prorata/unsettled_cycles"] = state.allocator.unsettled_cycles
    view.metrics.extend(pb.Metric(name=n, value=v) for n, v in sorted(values.items()))


def _counts(state: State) -> dict[str, float]:
    agents = state.agents.values()
    presences = Counter(agent.presence for agent in agents)
    active = sum(agent.active for agent in agents)
    absent = len(state.frameworks) - len(state.framework_links)
    return {
        "elected": 1,
        "uptime_secs": state.steady - state.started_at,
        "outstanding_offers": len(state.offers),
        "slaves_active": active,
        "slaves_inactive": sum(agent.counted for agent in agents) - active,
        "slaves_connected": presences[Presence.CONNECTED],
        "slaves_disconnected": presences[Presence.DISCONNECTED],
        "slaves_unreachable": presences[Presence.UNREACHABLE],
        "slave_removals": state.counters["agent_removals"],
        "frameworks_active": len(state.framework_links),
        "frameworks_connected": len(state.framework_links),
        "frameworks_inactive": absent,
        "frameworks_disconnected": absent,
    }


def _tasks(state: State) -> Pieces[dict[str, float]]:
    """Ended tasks are counted since the master started, and the others as they are now."""
    live = Counter[int]()
    for agent in [*state.agents.values()]:
        for task in agent.tasks.values():
            live[task.record.state] += 1
        yield
    return {
        name.lower().replace("task_", "tasks_"): (
            state.counters[name.lower()] if number in TERMINAL_TASK_STATES else live[number]
        )
        for name, number in pb.TaskState.items()
        if number != pb.TASK_UNKNOWN
    }


def _resources(state: State) -> Pieces[dict[str, float]]:
    used = Quantities()
    for pool in [*state.pools.values()]:
        if pool.holders:  # It is summed pool by pool, so that a shared volume counts once.
            used += Resources.sum(grant.resources for grant in pool.holders).scalars
            yield
    total = state.allocator.cluster_total()
    values = {}
    for name in {*_ALWAYS_REPORTED, *total}:
        values[f"{name}_total"] = total[name] / MILLI
        values[f"{name}_used"] = used[name] / MILLI
        values[f"{name}_percent"] = used[name] / total[name] if total[name] else 0.0
    return values
