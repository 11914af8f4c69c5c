"""The private calls by which Ray's autoscaler, of either version, is seen and asked."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from ray._private import ray_constants, worker
from ray.autoscaler._private import commands
from ray.autoscaler.v2.sdk import request_cluster_resources
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2

# Without an autoscaler, Ray's monitor still reports, and makes up a node type for each node.
# The launcher's `local` provider has one, but its machines are there whether used or not.
_FIXED_NODE_TYPES = ("node_", "local.cluster.node")
_TIMEOUT_SECONDS = 10


def is_v2() -> bool:
    return bool(is_autoscaler_v2())


def is_running() -> bool:
    if is_v2():
        status = _status()
        has_reported = status.autoscaling_state.last_seen_cluster_resource_state_version > 0
        types = list(_node_types(status).values()) if has_reported else []
    else:
        report = _gcs().internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None)
        types = json.loads(report or "{}").get("autoscaler_report", {}).get("active_nodes", [])
    return any(not name.startswith(_FIXED_NODE_TYPES) for name in types)


def node_types() -> dict[str, str]:
    """The type of each node that v2 has started, and of the head, by node id."""
    return _node_types(_status())


def request(bundles: Sequence[tuple[dict[str, float], Mapping[str, str]]]) -> int:
    """Replace the cluster's floor by these amounts, each with its label selector.

    Returns the ticket for `was_granted`. Version 1 knows nothing of labels, and gives no answer.
    """
    if not is_v2():
        # In Ray 2.55 the public call takes no fractions.
        commands.request_resources(bundles=[amounts for amounts, _ in bundles])
        return 0
    asked = [{"resources": amounts, "label_selector": selector} for amounts, selector in bundles]
    request_cluster_resources(_gcs().address, asked, _TIMEOUT_SECONDS)
    return int(_status().cluster_resource_state.cluster_resource_state_version)


def was_granted(ticket: int) -> bool | None:
    """Whether the node types allow the whole request, or None if v2 has yet to look at it."""
    state = _status().autoscaling_state
    if state.last_seen_cluster_resource_state_version <= ticket:
        return None
    return not state.infeasible_cluster_resource_constraints


def _node_types(status: Any) -> dict[str, str]:
    nodes = status.cluster_resource_state.node_states
    return {node.node_id.hex(): node.ray_node_type_name for node in nodes if node.instance_id}


def _status() -> Any:
    reply = _gcs().get_cluster_status(timeout_s=_TIMEOUT_SECONDS)
    return autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]


def _gcs() -> Any:
    return worker.global_worker.gcs_client  # type: ignore[attr-defined]
