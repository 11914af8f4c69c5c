"""The top of Overview: what the cluster has, what is out of service, and what that has cost."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from aiohttp import web

from prorata_core import limits
from prorata_core.presenters import Json
from prorata_core.presenters.cluster import Agent, agent_name
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call
from prorata_master.plan.model import Booking
from prorata_master.protocol.state.state import State
from prorata_master.server.http.dashboard.agent_data import agent_row, is_out_of_service
from prorata_master.server.http.dashboard.task_data import TaskView
from prorata_master.server.http.site import Site

_OUTAGES_SHOWN = 5
_ONE_LOSS_SECONDS = 60
_LIVE_STATES = ("staging", "starting", "running", "killing")


async def summary(site: Site, request: web.Request) -> Json:
    # Until its agents are back, a cluster seems too small for any guarantee.
    recovering = site.engine.core.state.recovering
    tree = (await site.ask(request, Call.GET_ROLE_TREE)).get_role_tree
    metrics = (await site.ask(request, Call.GET_METRICS)).get_metrics.metrics
    view = (await site.ask(request, Call.GET_AGENTS)).get_agents
    values = {metric.name.removeprefix("master/"): metric.value for metric in metrics}
    out = [agent for agent in (*view.agents, *view.lost_agents) if is_out_of_service(agent.state)]
    out.sort(key=lambda agent: (not agent.HasField("drain_info"), agent_name(agent)))
    state, shown = site.engine.core.state, out[:_OUTAGES_SHOWN]
    drained = {agent.agent_info.id.value for agent in shown if agent.HasField("drain_info")}
    viewer = site.principal(request)
    costs = _drain_costs(state, TaskView(state, viewer), drained) if drained else {}
    drops = _latest_drops(site.engine.core.diary(viewer).bookings) if shown else {}
    return {
        "recovering": recovering,
        "agents": values["slaves_connected"],
        "frameworks": values["frameworks_connected"],
        "tasks": sum(values[f"tasks_{name}"] for name in _LIVE_STATES),
        "total": dict(tree.total.amounts),
        "used": {name: values.get(f"{name}_used", 0) for name in tree.total.amounts},
        "required_headroom": dict(tree.required_headroom.amounts),
        "shortfall": {} if recovering else dict(tree.shortfall.amounts),
        "out_of_service": {
            "count": len(out),
            "total": _total(out),
            "rows": [
                row | {"cost": costs.get(row["id"]), "dropped": drops.get(row["id"])}
                for row in map(agent_row, shown)
            ],
        },
    }


def _total(agents: Collection[Agent]) -> dict[str, float]:
    """An external provider's resources do not leave with an agent."""
    total: defaultdict[str, float] = defaultdict(float)
    for agent in agents:
        for resource in agent.agent_info.resources:
            total[resource.name] += resource.scalar.value
    return {name: amount for name, amount in total.items() if amount}


def _latest_drops(bookings: Iterable[Booking]) -> dict[str, Json]:
    """For each agent, how many bookings were dropped when a plan last lost it, and when."""
    times = defaultdict(list)
    for booking in bookings:
        for drop in booking.drops:
            for agent_id in drop.agent_ids:
                times[agent_id].append(drop.notice.time)
    latest = {agent_id: max(some) for agent_id, some in times.items()}
    # Each plan is made to fit in a turn of its own.
    return {
        agent_id: {"at": at, "bookings": sum(at - t < _ONE_LOSS_SECONDS for t in times[agent_id])}
        for agent_id, at in latest.items()
    }


def _drain_costs(state: State, view: TaskView, agent_ids: Collection[str]) -> dict[str, Json]:
    """For each agent, the tasks that its latest drain has stopped, among those the viewer sees."""
    ended = defaultdict(list)
    for task in state.completed_tasks:
        if (agent_id := task.record.agent_id.value) in agent_ids:
            ended[agent_id].append(task)
    costs = {}
    for agent_id, tasks in ended.items():
        # Nothing is launched during a drain, so what ended before a launch was an earlier one's.
        since = max(task.record.launched_at for task in tasks)
        stops = [
            (task.record.launched_at, last.timestamp)
            for task in tasks
            for last in task.record.statuses[-1:]
            if last.reason == pb.TaskStatus.REASON_AGENT_DRAINING
            and last.timestamp >= since
            and view.is_visible(task)
        ]
        if stops:
            costs[agent_id] = {
                "tasks": len(stops),
                "run_seconds": sum(end - start for start, end in stops),
                "at": max(end for _, end in stops),
                "at_least": state.completed_tasks.total >= limits.COMPLETED_TASKS,
            }
    return costs
