"""The raylets on this machine, and the options of `ray start` that would make each again."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import psutil

from prorata_core.ray_glue import NODE_LABEL
from prorata_core.ray_glue.processes import ProcessId

STARTED_BY = "PRORATA_NANNY_COMMAND"
"""A raylet that a nanny started has this variable, which names the command."""

# A raylet's flags, and the options of `ray start` that set them. A port of 0 was not asked for.
_OPTIONS = {
    "gcs-address": "address",
    "node_ip_address": "node-ip-address",
    "node-name": "node-name",
    "node_manager_port": "node-manager-port",
    "object_manager_port": "object-manager-port",
    "worker_port_list": "worker-port-list",
    "metrics-agent-port": "dashboard-agent-grpc-port",
    "listen-port": "dashboard-agent-listen-port",
    "metrics_export_port": "metrics-export-port",
    "runtime_env_agent_port": "runtime-env-agent-port",
    "object_store_memory": "object-store-memory",
    "plasma_directory": "plasma-directory",
    "temp_dir": "temp-dir",
    "cgroup-path": "cgroup-path",
    "system-reserved-memory-bytes": "system-reserved-memory",
}
_RESOURCE_OPTIONS = {"CPU": "num-cpus", "GPU": "num-gpus", "memory": "memory"}
_RAYS_OWN_RESOURCES = ("node:", "object_store_memory")


@dataclass(frozen=True, slots=True)
class Raylet:
    process: ProcessId
    flags: Mapping[str, str]
    environment: Mapping[str, str]

    @staticmethod
    def of(pid: int) -> Raylet:
        process = psutil.Process(pid)
        return Raylet(ProcessId.of(pid), read_flags(process.cmdline()), process.environ())

    @property
    def is_head(self) -> bool:
        return "head" in self.flags

    @property
    def place(self) -> list[str]:
        """Raylets that agree in this stand for the same machine in the same cluster."""
        name = json.loads(self.flags.get("labels") or "{}").get(NODE_LABEL, "")
        return [self.flags["gcs-address"], self.flags["node_ip_address"], name]

    def helper(self) -> ProcessId | None:
        """Its child that serves runtime environments, which may outlive it and keep the port."""
        port, children = self.flags.get("runtime_env_agent_port"), []
        with contextlib.suppress(psutil.Error):
            children = psutil.Process(self.process.pid).children()
        for child in children:
            with contextlib.suppress(psutil.Error):
                listening = (c for c in child.net_connections("tcp") if not c.raddr)
                if any(str(connection.laddr.port) == port for connection in listening):
                    return ProcessId.of(child.pid)
        return None

    def start_options(self, labels: Mapping[str, str]) -> list[str]:
        """`labels` are its node's, which it may have had from a file or the environment."""
        flags = self.flags
        options = {o: flags[f] for f, o in _OPTIONS.items() if flags.get(f, "") not in ("", "0")}
        options["min-worker-port"] = flags["min_worker_port"]
        options["max-worker-port"] = flags["max_worker_port"]
        listed = flags["static_resource_list"].split(",")
        amounts = dict(zip(listed[::2], map(float, listed[1::2]), strict=True))
        for name, option in _RESOURCE_OPTIONS.items():
            options[option] = str(int(amounts.pop(name, 0)))
        custom = {
            name: n for name, n in amounts.items() if not name.startswith(_RAYS_OWN_RESOURCES)
        }
        options["resources"] = json.dumps(custom)
        if own := [f"{key}={value}" for key, value in labels.items() if key != "ray.io/node-id"]:
            options["labels"] = ",".join(own)
        switches = ["--enable-resource-isolation"] * ("enable-resource-isolation" in flags)
        return [*(f"--{option}={value}" for option, value in options.items()), *switches]

    def start_environment(self) -> dict[str, str]:
        """Its own, less the allocator that `ray start` preloads into it."""
        environment = dict(self.environment)
        libraries = environment.pop("LD_PRELOAD", "").split(":")
        if kept := ":".join(path for path in libraries if "/ray/core/libjemalloc" not in path):
            environment["LD_PRELOAD"] = kept
        return environment


def read_flags(argv: list[str]) -> dict[str, str]:
    """A raylet's flags, and the one port that only its dashboard agent is told."""

    def parse(words: list[str]) -> dict[str, str]:
        return dict(word[2:].partition("=")[::2] for word in words if word.startswith("--"))

    flags = parse(argv)
    helper = parse(shlex.split(flags.get("dashboard_agent_command", ""), posix=False))
    return flags | {"listen-port": helper.get("listen-port", "")}


def living_raylets() -> Iterator[Raylet]:
    """Those of this user."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            ours = process.name() == "raylet" and process.uids().real == os.getuid()
            if ours and (raylet := Raylet.of(process.pid)).process.alive:
                yield raylet
