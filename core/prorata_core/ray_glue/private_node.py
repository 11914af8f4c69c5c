"""Starting a Ray node, for which Ray has no public call."""

# mypy: disable-error-code="no-untyped-call,attr-defined,comparison-overlap"

import os
import socket
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ray import _raylet
from ray._common.network_utils import build_address
from ray._private import accelerators, ray_constants, services
from ray._private.accelerators import tpu
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._private.utils import get_dashboard_dependency_error

from prorata_core.ray_glue import DEPLOYMENT_KEY, NAMESPACE

_VITAL_PROCESSES = (ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET)
_STATE_API_KEY = (ray_constants.DASHBOARD_ADDRESS.encode(), ray_constants.KV_NAMESPACE_DASHBOARD)
_UNUSED_PORT = -1
_HELPERS_SECONDS = 150.0
_POLL_SECONDS = 0.05
_ASK_SECONDS = 30


class StartedNode(NamedTuple):
    cluster_address: str
    id: str
    daemon_pids: list[int]
    helper_pids: list[int]
    """The node lives on without these, such as the log monitor."""


class _Node(Node):
    """It has no dashboard unless it is given a port for one, and its helpers may be slow."""

    def __init__(self, parameters: RayParams, *, head: bool, state_api: bool) -> None:
        self._state_api = state_api
        client_port, parameters.ray_client_server_port = parameters.ray_client_server_port, None
        super().__init__(parameters, head=head, shutdown_at_exit=False, spawn_reaper=False)
        self._await(self._helpers_listen)
        # These come last, or on few CPUs they would hold up the helpers that the raylet waits for.
        if client_port:
            parameters.ray_client_server_port = client_port
            self._start_client_server()
        if parameters.dashboard_port:
            self._start_dashboard()
        if state_api:
            self._await(lambda: self.get_gcs_client().internal_kv_get(*_STATE_API_KEY))

    def start_api_server(self, **_: Any) -> None:
        """Ray's own would start ten processes for a dashboard, or else one for the usage report."""
        if self._state_api and not self._ray_params.dashboard_port:
            self._start_dashboard()

    def _start_client_server(self) -> None:
        """It forks for each client, and gRPC's fork handlers can abort the child."""
        start = services.start_ray_process
        no_handlers: dict[str, Any] = {"env_updates": {"GRPC_ENABLE_FORK_SUPPORT": "0"}}
        services.start_ray_process = lambda *a, **k: start(*a, **k | no_handlers)
        try:
            self.start_ray_client_server()
        finally:
            services.start_ray_process = start

    def _start_dashboard(self) -> None:
        whole = self._ray_params.dashboard_port
        if whole and get_dashboard_dependency_error():
            raise RuntimeError("--dashboard needs `pip install 'ray[default]'` in the job's Python")
        if get_dashboard_dependency_error():
            # With no address, callers wait for 40 s. Refused, they are told what to install.
            address = build_address(self.node_ip_address, self._hold_port(for_helper=False))
            key, namespace = _STATE_API_KEY
            self.get_gcs_client().internal_kv_put(key, address.encode(), True, namespace)
            return
        options = {
            "host": self.node_ip_address,
            "port": whole or 0,
            "node-ip-address": self.node_ip_address,
            "gcs-address": self.gcs_address,
            "cluster-id-hex": self.cluster_id.hex(),
            "temp-dir": self.temp_dir,
            "session-dir": self.get_session_dir_path(),
            "log-dir": self.get_logs_dir_path(),
        }
        if not whole:
            options["modules-to-load"] = "StateHead,JobHead"
        program = [sys.executable, f"{services.RAY_PATH}/dashboard/dashboard.py"]
        flags = [f"--{name}={value}" for name, value in options.items()]
        kind, any_port = ray_constants.PROCESS_TYPE_DASHBOARD, {"DASHBOARD_METRIC_PORT": "0"}
        self.all_processes[kind] = [
            services.start_ray_process([*program, *flags], kind, False, env_updates=any_port)
        ]

    def start_raylet(self, *arguments: Any, **keywords: Any) -> None:
        """A raylet gives its helpers 15 s to report their ports, unless it is told them."""
        minimal, parameters = get_dashboard_dependency_error(), self._ray_params
        parameters.runtime_env_agent_port = self._hold_port()
        for name in "metrics_agent_port", "metrics_export_port", "dashboard_agent_listen_port":
            setattr(parameters, name, _UNUSED_PORT if minimal else self._hold_port())
        # Ray tells the raylet every port but this one, whose helper is slow with `ray[default]`.
        port_flag = f"--dashboard_agent_listen_port={parameters.dashboard_agent_listen_port}"
        start, added = services.start_ray_process, [] if minimal else [port_flag]
        services.start_ray_process = lambda command, *a, **k: start([*command, *added], *a, **k)
        try:
            super().start_raylet(*arguments, **keywords)
        finally:
            services.start_ray_process = start

    def _hold_port(self, *, for_helper: bool = True) -> int:
        """While this process lives, the kernel hands the port to nobody who has not named it."""
        family = socket.AF_INET6 if ":" in self.node_ip_address else socket.AF_INET
        holder = socket.socket(family)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, for_helper)
        holder.bind((self.node_ip_address, 0))
        port: int = holder.getsockname()[1]
        os.set_inheritable(holder.detach(), True)  # `node_process` goes on as another program.
        return port

    def _helpers_listen(self) -> bool:
        names = _raylet.RUNTIME_ENV_AGENT_PORT_NAME, _raylet.DASHBOARD_AGENT_LISTEN_PORT_NAME
        files = (_raylet.get_port_filename(self.node_id, name) for name in names)
        return all(Path(self.get_session_dir_path(), file).exists() for file in files)

    def _await(self, condition: Callable[[], object]) -> None:
        give_up_at = time.monotonic() + _HELPERS_SECONDS
        while not condition():
            for kind, _ in self.dead_processes():
                raise RuntimeError(f"its {kind} ended")
            if time.monotonic() > give_up_at:
                raise TimeoutError(f"its helpers took more than {_HELPERS_SECONDS:g} s")
            time.sleep(_POLL_SECONDS)


def start_node(
    directory: Path, head_address: str | None, parameters: Mapping[str, Any], *, state_api: bool
) -> StartedNode:
    """Start a head, or a node that joins one, as children of this process that outlive it.

    `parameters` are those of `RayParams`, such as `num_cpus` and `labels`. `directory` must be
    short, because sockets go in it. With `state_api`, a head answers `ray.util.state`.
    """
    head = head_address is None
    defaults = {
        "temp_dir": str(directory),
        "gcs_address": head_address,
        "session_name": "session" if head else None,
        "no_monitor": True,
        "include_log_monitor": head,
        "node_manager_port": 0,
        "min_worker_port": 0,
        "max_worker_port": 0,
        "dashboard_agent_listen_port": 0,
        "dashboard_port": 0,
    }
    # Ray would ask a cloud's metadata address what the node's TPUs are called.
    tpu._get_tpu_metadata = lambda key: None
    is_amd = (
        accelerators.get_accelerator_manager_for_resource("GPU")
        is accelerators.AMDGPUAcceleratorManager
    )
    if is_amd and os.environ.get("HIP_VISIBLE_DEVICES"):
        # ROCm reads NVIDIA's variable too, and Ray narrows only AMD's for each worker.
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    given = RayParams(**defaults | dict(parameters))  # type: ignore[arg-type]
    node = _Node(given, head=head, state_api=state_api)
    started = StartedNode(node.gcs_address, node.node_id, [], [])
    for kind, infos in node.all_processes.items():
        pids = started.daemon_pids if kind in _VITAL_PROCESSES else started.helper_pids
        pids += [info.process.pid for info in infos]
    return started


def await_nodes(cluster_address: str, labels: Mapping[str, str], count: int) -> None:
    """Wait until `count` living nodes have these labels. This needs no driver."""
    gcs = _raylet.GcsClient(address=cluster_address)
    while count > sum(
        node.state == node.ALIVE and labels.items() <= dict(node.labels).items()
        for node in gcs.get_all_node_info().values()
    ):
        time.sleep(_POLL_SECONDS)


def ask_head(cluster_address: str, node_id: str) -> tuple[str, bool]:
    """What it holds under `DEPLOYMENT_KEY`, and whether it saw the node stopped or drained."""
    gcs = _raylet.GcsClient(address=cluster_address)
    deployment = gcs.internal_kv_get(DEPLOYMENT_KEY, NAMESPACE.encode(), _ASK_SECONDS) or b""
    nodes = gcs.get_all_node_info(_ASK_SECONDS).values()
    deaths = [node.death_info for node in nodes if node.node_id.hex() == node_id]
    on_purpose = any(d.reason not in (d.UNSPECIFIED, d.UNEXPECTED_TERMINATION) for d in deaths)
    return deployment.decode(), on_purpose
