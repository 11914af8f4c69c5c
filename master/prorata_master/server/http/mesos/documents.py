"""The JSON of the GET endpoints. It is older than the v1 messages, and flatter."""

import math
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from google.protobuf.message import Message

from prorata_core.mesos_http import to_json
from prorata_core.presenters import Json
from prorata_core.resources import Quantities, Ranges
from prorata_core.resources.messages import quantities_from_wire, resources_from_wire
from prorata_core.roles import lineage
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Response
from prorata_master.server.http.mesos.dialect import as_mesos

_Agent = Response.GetAgents.Agent
_Framework = Response.GetFrameworks.Framework

_AGENT_CAPABILITIES = ["MULTI_ROLE", "HIERARCHICAL_ROLE", "RESERVATION_REFINEMENT"]
_TASK_LISTS = ("tasks", "unreachable_tasks", "completed_tasks")


def state(master: Response.GetMaster, whole: Response.GetState) -> Json:
    info, agents = master.master_info, whole.get_agents
    active = sum(agent.active for agent in agents.agents)
    return {
        "id": info.id,
        "pid": info.pid,
        "hostname": info.hostname,
        "start_time": master.start_time,
        "elected_time": master.elected_time,
        "capabilities": [each.Type.Name(each.type) for each in info.capabilities],
        "leader": info.pid,
        "leader_info": {key: getattr(info, key) for key in ("id", "pid", "port", "hostname")},
        "flags": {},
        "activated_slaves": active,
        "deactivated_slaves": len(agents.agents) - active,
        "unreachable_slaves": sum(agent.state == "unreachable" for agent in agents.lost_agents),
        "slaves": [_agent(as_mesos(agent)) for agent in agents.agents],
        "recovered_slaves": [_agent_info(each) for each in agents.recovered_agents],
        "orphan_tasks": [],
        **frameworks(whole, None),
    }


def slaves(agents: Response.GetAgents, agent_id: str | None) -> Json:
    chosen = [as_mesos(a) for a in agents.agents if agent_id in (None, a.agent_info.id.value)]
    return {
        "slaves": [_agent(agent) | _agents_resources_in_full(agent) for agent in chosen],
        "recovered_slaves": [
            _agent_info(info)
            for info in agents.recovered_agents
            if agent_id in (None, info.id.value)
        ],
    }


def frameworks(whole: Response.GetState, framework_id: str | None) -> Json:
    owned: dict[str, Json] = defaultdict(lambda: {key: [] for key in (*_TASK_LISTS, "executors")})
    for key in _TASK_LISTS:
        for task in getattr(whole.get_tasks, key):
            owned[task.framework_id.value][key].append(_task(task))
    for executor in whole.get_executors.executors:
        owned[executor.executor_info.framework_id.value]["executors"].append(_executor(executor))

    def listed(views: Iterable[_Framework]) -> list[Json]:
        return [
            _framework(as_mesos(view)) | owned[view.framework_info.id.value]
            for view in views
            if framework_id in (None, view.framework_info.id.value)
        ]

    return {
        "frameworks": listed(whole.get_frameworks.frameworks),
        "completed_frameworks": listed(whole.get_frameworks.completed_frameworks),
        "unregistered_frameworks": [],
    }


def tasks(known: Response.GetTasks, query: Mapping[str, str], page: slice) -> Json:
    framework_id, task_id = query.get("framework_id"), query.get("task_id")
    chosen = [
        task
        for key in _TASK_LISTS
        for task in getattr(known, key)
        if framework_id in (None, task.framework_id.value) and task_id in (None, task.task_id.value)
    ]
    chosen.sort(key=lambda task: task.launched_at)
    ordered = chosen if query.get("order") == "asc" else chosen[::-1]
    return {"tasks": [_task(task) for task in ordered[page]]}


def roles(tree: Response.GetRoleTree, agents: Response.GetAgents) -> Json:
    offered = _by_subtree(
        (resource.allocation_info.role, resource)
        for agent in agents.agents
        for resource in agent.offered_resources
    )
    reserved = _by_subtree(
        (resource.reservations[-1].role, resource)
        for agent in agents.agents
        for resource in agent.total_resources
        if resource.reservations
    )
    return {
        "roles": [
            _role(role, offered[role.config.role], reserved[role.config.role])
            for role in tree.roles
        ]
    }


def _role(role: Response.GetRoleTree.Role, offered: Quantities, reserved: Quantities) -> Json:
    config = role.config
    return {
        "name": config.role,
        "weight": config.weight,
        "quota": {
            "role": config.role,
            "guarantee": dict(role.guarantee.amounts),
            "limit": dict(config.limit.amounts),
            "consumed": dict(role.consumed.amounts),
        },
        "resources": dict(role.allocated.amounts),
        "allocated": (quantities_from_wire(role.allocated) - offered).to_floats(),
        "offered": offered.to_floats(),
        "reserved": reserved.to_floats(),
        "frameworks": [framework_id.value for framework_id in role.frameworks],
    }


def _by_subtree(owned: Iterable[tuple[str, pb.Resource]]) -> Mapping[str, Quantities]:
    totals: dict[str, Quantities] = defaultdict(Quantities)
    for role, resource in owned:
        scalars = resources_from_wire([resource]).scalars
        for ancestor in lineage(role):
            totals[ancestor] += scalars
    return totals


def _agent_info(info: pb.AgentInfo) -> Json:
    return {
        "id": info.id.value,
        "hostname": info.hostname,
        "port": info.port,
        "attributes": {attribute.name: attribute.text.value for attribute in info.attributes},
    }


def _agent(agent: _Agent) -> Json:
    reserved = _by_reservation(agent.total_resources)
    unreserved = reserved.pop(None, [])
    document = _agent_info(agent.agent_info) | {
        "pid": agent.pid,
        "registered_time": _seconds(agent.registered_time),
        "resources": _totals(agent.total_resources),
        "used_resources": _totals(agent.allocated_resources),
        "offered_resources": _totals(agent.offered_resources),
        "reserved_resources": {role: _totals(part) for role, part in reserved.items()},
        "unreserved_resources": _totals(unreserved),
        "active": agent.active,
        "deactivated": agent.deactivated,
        "version": agent.version,
        "capabilities": _AGENT_CAPABILITIES,
    }
    return document | _if_set(agent, reregistered_time=_seconds, drain_info=to_json)


def _agents_resources_in_full(agent: _Agent) -> Json:
    reserved = _by_reservation(agent.total_resources)
    unreserved = reserved.pop(None, [])
    return {
        "reserved_resources_full": {role: _each(part) for role, part in reserved.items()},
        "unreserved_resources_full": _each(unreserved),
        "used_resources_full": _each(agent.allocated_resources),
        "offered_resources_full": _each(agent.offered_resources),
    }


def _by_reservation(resources: Iterable[pb.Resource]) -> dict[str | None, list[pb.Resource]]:
    parts = defaultdict(list)
    for resource in resources:
        parts[resource.reservations[-1].role if resource.reservations else None].append(resource)
    return parts


def _framework(view: _Framework) -> Json:
    info = view.framework_info
    capabilities = [each.Type.Name(each.type) for each in info.capabilities]
    return {
        "id": info.id.value,
        "name": info.name,
        "user": info.user,
        "principal": info.principal,
        "hostname": info.hostname,
        "webui_url": info.webui_url,
        "failover_timeout": _finite(info.failover_timeout),
        "checkpoint": info.checkpoint,
        "capabilities": capabilities,
        **({"roles": list(info.roles)} if "MULTI_ROLE" in capabilities else {"role": info.role}),
        "active": view.active,
        "connected": view.connected,
        "recovered": view.recovered,
        "registered_time": _seconds(view.registered_time),
        "unregistered_time": _seconds(view.unregistered_time),
        "resources": _totals([*view.allocated_resources, *view.offered_resources]),
        "used_resources": _totals(view.allocated_resources),
        "offered_resources": _totals(view.offered_resources),
        "offers": [_offer(offer) for offer in view.offers],
        **_if_set(info, labels=_labels),
        **_if_set(view, reregistered_time=_seconds, offer_constraints=to_json),
    }


def _offer(offer: pb.Offer) -> Json:
    return {
        "id": offer.id.value,
        "framework_id": offer.framework_id.value,
        "slave_id": offer.agent_id.value,
        "allocation_info": to_json(offer.allocation_info),
        "resources": _totals(offer.resources),
    }


def _executor(executor: Response.GetExecutors.Executor) -> Json:
    info, command = executor.executor_info, executor.executor_info.command
    return {
        "executor_id": info.executor_id.value,
        "name": info.name,
        "framework_id": info.framework_id.value,
        "slave_id": executor.agent_id.value,
        "command": {
            "argv": list(command.arguments),
            "uris": [{"value": uri.value, "executable": uri.executable} for uri in command.uris],
            **_if_set(command, shell=bool, value=str, environment=to_json),
        },
        "resources": _totals(info.resources),
        **_if_set(info, labels=_labels, type=info.Type.Name),
    }


def _task(task: pb.Task) -> Json:
    return {
        "id": task.task_id.value,
        "name": task.name,
        "framework_id": task.framework_id.value,
        "executor_id": task.executor_id.value,
        "slave_id": task.agent_id.value,
        "state": pb.TaskState.Name(task.state),
        "role": task.role,
        "resources": _totals(task.resources),
        "statuses": [_status(status) for status in task.statuses],
        **_if_set(task, labels=_labels, discovery=to_json),
    }


def _status(status: pb.TaskStatus) -> Json:
    return {
        "state": pb.TaskState.Name(status.state),
        "timestamp": _finite(status.timestamp),
        **_if_set(status, labels=_labels, container_status=to_json, healthy=bool),
    }


def _totals(resources: Iterable[pb.Resource]) -> Json:
    """By name alone: scalars as numbers, and the others as `[1-2, 5-5]` or `{a, b}`."""
    scalars: dict[str, float] = defaultdict(float, cpus=0, gpus=0, mem=0, disk=0)
    spans: dict[str, list[tuple[int, int]]] = defaultdict(list)
    members: dict[str, set[str]] = defaultdict(set)
    for resource in resources:
        name = resource.name + ("_revocable" if resource.HasField("revocable") else "")
        if resource.type == pb.Value.SCALAR:
            scalars[name] += resource.scalar.value
        elif resource.type == pb.Value.RANGES:
            spans[name] += [(span.begin, span.end) for span in resource.ranges.range]
        else:
            members[name].update(resource.set.item)
    return {
        **{name: round(amount, 3) for name, amount in scalars.items()},
        **{name: _ranges(Ranges(each)) for name, each in spans.items()},
        **{name: "{" + ", ".join(sorted(each)) + "}" for name, each in members.items()},
    }


def _ranges(ranges: Ranges) -> str:
    return "[" + ", ".join(f"{begin}-{end}" for begin, end in ranges.spans) + "]"


def _if_set(message: Message, **writers: Callable[[Any], object]) -> Json:
    return {
        name: write(getattr(message, name))
        for name, write in writers.items()
        if message.HasField(name)
    }


def _labels(labels: pb.Labels) -> list[Json]:
    return _each(labels.labels)


def _each(messages: Iterable[Message]) -> list[Json]:
    return [to_json(message) for message in messages]


def _finite(seconds: float) -> float:
    """JSON has no other numbers, and one framework must not spoil a document for everyone."""
    return seconds if math.isfinite(seconds) else sys.float_info.max


def _seconds(time: pb.TimeInfo) -> float:
    return time.nanoseconds / 1e9
