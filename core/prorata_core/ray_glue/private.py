"""Ray's private calls, but for those in `private_node`. Its version is bounded for their sake."""

import logging
import os
from collections.abc import Mapping
from typing import Any

from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray._common.utils import get_system_memory
from ray._private import accelerators, ray_constants, state, worker
from ray._private.authentication.authentication_utils import is_token_auth_enabled
from ray._private.authentication_test_utils import reset_auth_token_state
from ray.core.generated.common_pb2 import NodeDeathInfo  # type: ignore[attr-defined]

from prorata_core.ray_glue import DEPLOYMENT_KEY, NAMESPACE


def adopt_environment(variables: Mapping[str, str]) -> None:
    """Set variables that Ray has already read, on import or for an earlier connection."""
    os.environ.update(variables)
    if "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER" in variables:
        ray_constants.ENABLE_RAY_CLUSTER = variables["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] != "0"
    reset_auth_token_state()


def wants_token() -> bool:
    return is_token_auth_enabled()


def own_paths() -> list[str]:
    """The session directory of this process's node, and the file that its token may be in."""
    token_file = os.environ.get("RAY_AUTH_TOKEN_PATH") or os.path.expanduser("~/.ray/auth_token")
    return [worker.global_worker.node.get_session_dir_path(), token_file]  # type: ignore[union-attr]


def mute_notices() -> None:
    """Keep Ray from printing news of dead nodes and workers, until this driver disconnects."""
    # It would also log a traceback on finding an actor whose class another version has moved.
    logging.getLogger("ray._private.function_manager").disabled = True
    driver = worker.global_worker
    driver.threads_stopped.set()
    driver.gcs_error_subscriber.close()  # type: ignore[attr-defined]


def deployment() -> str:
    """What is stored under `DEPLOYMENT_KEY`, if anything."""
    return str((_gcs().internal_kv_get(DEPLOYMENT_KEY, NAMESPACE.encode()) or b"").decode())


def set_deployment(value: str) -> None:
    _gcs().internal_kv_put(DEPLOYMENT_KEY, value.encode(), True, NAMESPACE.encode())


def draining_nodes() -> dict[str, float | None]:
    """The nodes that Ray is draining, each with the time at which it will end, if there is one."""
    return {
        node_id: deadline_ms / 1000 if deadline_ms else None
        for node_id, deadline_ms in state.state.get_draining_nodes().items()
    }


def drain_node(node_id: str, deadline: float) -> None:
    """Give notice that the node ends at `deadline`, as a cloud does for a spot machine."""
    preemption = 2
    _gcs().drain_node(node_id, preemption, b"drained by prorata", round(deadline * 1000))


def available_resources(node_id: str) -> dict[str, float]:
    """What no task, actor or placement group holds of a node, as of a moment ago."""
    return dict(state.state.available_resources_per_node().get(node_id, {}))  # type: ignore[no-untyped-call]


def requestable_accelerators(bundle: Mapping[str, float]) -> dict[str, float]:
    """The bundle's accelerators, GPUs aside, whose amounts an actor may ask for: not 3 TPUs."""
    return {
        name: amount
        for name, amount in bundle.items()
        if name in accelerators.get_all_accelerator_resource_names() - {"GPU"}
        and _accelerator(name).validate_resource_request_quantity(amount)[0]
    }


def machine_memory_bytes() -> int:
    """The memory of this machine, or of the container that this process is in."""
    return int(get_system_memory())


def machine_was_ended(node: Mapping[str, Any]) -> bool:
    """Whether a dead entry of `ray.nodes()` was scaled away, or preempted after a notice.

    Any other death says only that its raylet has stopped or is out of reach.
    """
    ended = (NodeDeathInfo.AUTOSCALER_DRAIN_IDLE, NodeDeathInfo.AUTOSCALER_DRAIN_PREEMPTED)
    return node["DeathReason"] in ended


def is_head(node: Mapping[str, Any]) -> bool:
    """Whether an entry of `ray.nodes()` is the head."""
    return HEAD_NODE_RESOURCE_NAME in node["Resources"]


def _accelerator(name: str) -> Any:
    return accelerators.get_accelerator_manager_for_resource(name)


def _gcs() -> Any:
    return worker.global_worker.gcs_client  # type: ignore[attr-defined]
