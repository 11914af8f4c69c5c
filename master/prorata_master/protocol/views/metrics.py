"""Counts and gauges, under Mesos's names where it has them."""

from collections import Counter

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


def metrics(state: State) -> Response.GetMetrics:
    values = {f"master/{name}": value for name, value in _mesos_metrics(state).items()}
    values |= {f"prorata/{name}": state.counters[name] for name in _OWN_COUNTERS}
    values["prorata/unsettled_cycles"] = state.allocator.unsettled_cycles
    return Response.GetMetrics(
        metrics=[pb.Metric(name=n, value=v) for n, v in sorted(values.items())]
    )


def _mesos_metrics(state: State) -> dict[str, float]:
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
        **_tasks(state),
        **_resources(state),
    }


def _tasks(state: State) -> dict[str, float]:
    """Ended tasks are counted since the master started, and the others as they are now."""
    live = Counter(task.record.state for a in state.agents.values() for task in a.tasks.values())
    return {
        name.lower().replace("task_", "tasks_"): (
            state.counters[name.lower()] if number in TERMINAL_TASK_STATES else live[number]
        )
        for name, number in pb.TaskState.items()
        if number != pb.TASK_UNKNOWN
    }


def _resources(state: State) -> dict[str, float]:
    total = state.allocator.report().total
    # Summed pool by pool, so that a shared volume counts once.
    held = (Resources.sum(g.resources for g in pool.holders) for pool in state.pools.values())
    used = Quantities.sum(resources.scalars for resources in held)
    values = {}
    for name in {*_ALWAYS_REPORTED, *total}:
        values[f"{name}_total"] = total[name] / MILLI
        values[f"{name}_used"] = used[name] / MILLI
        values[f"{name}_percent"] = used[name] / total[name] if total[name] else 0.0
    return values
