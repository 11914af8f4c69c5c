"""Agents, roles, providers, volumes, frameworks and tasks."""

from collections.abc import Iterable

from prorata_core.presenters import Json
from prorata_core.ray_glue import NODE_LABEL
from prorata_core.resources import Quantities, format_resources
from prorata_core.resources.messages import quantities_from_wire, resources_from_wire
from prorata_core.units import MILLI
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Response, RoleConfig

Agent = Response.GetAgents.Agent


def scalars(resources: Iterable[pb.Resource]) -> Quantities:
    return resources_from_wire(resources).scalars


def agent_name(agent: Agent) -> str:
    return node_name(agent.agent_info)


def node_name(info: pb.AgentInfo) -> str:
    return _labels(info).get(NODE_LABEL, info.hostname)


def _labels(info: pb.AgentInfo) -> dict[str, str]:
    return {a.name: a.text.value for a in info.attributes if a.HasField("text")}


def agent_json(agent: Agent) -> Json:
    info = agent.agent_info
    return {
        "id": info.id.value,
        "pid": info.process_id,
        "version": agent.version or None,
        "state": agent.state,
        "quarantines": [
            {
                "owner": each.owner or None,
                "reason": each.reason,
                "trial_at": each.trial_at or None,
                "suspected": each.suspected,
            }
            for each in agent.quarantines
        ],
        "name": agent_name(agent),
        "hostname": info.hostname,
        "ip": info.ip,
        "node_id": info.node_id,
        "labels": _labels(info),
        "isolation": info.isolation,
        "confinement": info.confinement,
        "tasks": agent.task_count,
        "resources": format_resources(resources_from_wire(agent.total_resources)),
        "total": scalars(agent.total_resources).to_floats(),
        "allocated": scalars(agent.allocated_resources).to_floats(),
        "offered": scalars(agent.offered_resources).to_floats(),
    }


def role_tree_json(tree: Response.GetRoleTree) -> Json:
    return {
        "roles": [role_json(role) for role in tree.roles],
        "total": _amounts(tree.total),
        "required_headroom": _amounts(tree.required_headroom),
        "available_headroom": _amounts(tree.available_headroom),
        "shortfall": _amounts(tree.shortfall),
    }


def role_json(role: Response.GetRoleTree.Role) -> Json:
    return config_json(role.config) | {
        "effective_guarantee": _amounts(role.guarantee),
        "effective_burst": "revocable" if role.bursts else "firm",
        "share": role.share,
        "due": role.due,
        "allocated": _amounts(role.allocated),
        "consumed": _amounts(role.consumed),
        "need": _amounts(role.need),
        "frameworks": [framework.value for framework in role.frameworks],
    }


def config_json(config: RoleConfig) -> Json:
    caps = config.booking_caps
    return {
        "role": config.role,
        "weight": config.weight,
        "guarantee": _amounts(config.guarantee),
        "limit": _amounts(config.limit),
        "burst": "revocable" if config.burst_revocable else "firm",
        "usage_half_life_seconds": config.usage_half_life_seconds or None,
        "min_run_seconds": config.min_run_seconds or None,
        "default_time_limit_seconds": config.default_time_limit_seconds or None,
        "max_time_limit_seconds": config.max_time_limit_seconds or None,
        "job_defaults": _amounts(config.job_defaults),
        "bookable": config.bookable,
        "on_expiry": RoleConfig.OnExpiry.Name(config.on_expiry).lower(),
        "booking_caps": {
            "at_once": caps.at_once,
            "average": caps.average,
            "window_seconds": caps.window_seconds,
        },
    }


def provider_json(provider: Response.GetProviders.Provider) -> Json:
    return {
        "name": provider.info.name,
        "type": provider.info.type,
        "scope": "external" if provider.info.external else "local",
        "state": "up" if provider.agent_ids else "down",
        "agent_id": provider.pool_id.value,
        "agents": sorted(agent.value for agent in provider.agent_ids),
        "total": resources_from_wire(provider.total_resources).quantities.to_floats(),
        "allocated": resources_from_wire(provider.allocated_resources).quantities.to_floats(),
        "smallest_unit": quantities_from_wire(provider.info.smallest_unit).to_floats(),
    }


def volume_json(volume: Response.GetVolumes.Volume) -> Json:
    (kind,) = resources_from_wire([volume.resource])
    return {
        "id": volume.resource.disk.persistence.id,
        "role": kind.role,
        "size": kind.size / MILLI,
        "shared": kind.shared,
        "provider": kind.provider or None,
        "agent_id": volume.agent_id.value,
        "users": volume.users,
        "available": volume.available,
    }


def framework_json(framework: Response.GetFrameworks.Framework, *, ended: bool = False) -> Json:
    info = framework.framework_info
    multi_role = any(c.type == c.MULTI_ROLE for c in info.capabilities)
    return {
        "id": info.id.value,
        "name": info.name,
        "principal": info.principal,
        "state": "ended" if ended else "connected" if framework.connected else "disconnected",
        "roles": list(info.roles) if multi_role else [info.role],
        "allocated": scalars(framework.allocated_resources).to_floats(),
        "offered": scalars(framework.offered_resources).to_floats(),
    }


def task_json(task: pb.Task) -> Json:
    resources = resources_from_wire(task.resources)
    last = task.statuses[-1] if task.statuses else pb.TaskStatus()
    return {
        "id": task.task_id.value,
        "name": task.name,
        "framework": task.framework_id.value,
        "role": task.role,
        "agent": task.agent_id.value,
        "state": pb.TaskState.Name(task.state).removeprefix("TASK_").lower(),
        "exit_code": last.exit_code if last.HasField("exit_code") else None,
        "message": last.message,
        "launched_at": task.launched_at,
        "revocable": any(kind.revocable for kind in resources),
        "resources": format_resources(resources),
    }


def _amounts(amounts: pb.Quantities) -> dict[str, float]:
    return dict(sorted(amounts.amounts.items()))
