"""How the nodes of an embedded Ray divide one machine between them."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from prorata_core.resources import Kind, Ranges, Resources
from prorata_core.settings import Settings
from prorata_core.units import MILLI

MOST_NODES = 64

_NAME_PREFIX = "node-"
_MIB = 1 << 20
# The first node has an agent's usual ports, and the others have blocks below those.
_USUAL_FIRST_PORT = 31_000
_PORTS_PER_NODE = 300
# Only our actors run on this Ray, and they pass no objects. This is about the least it accepts.
_OBJECT_STORE_BYTES = 80 * _MIB


def node_name(number: int) -> str:
    """Counted from 1, which is the head."""
    return f"{_NAME_PREFIX}{number}"


def with_resources(settings: Settings, resources: Resources) -> Settings:
    """Each name in `resources` replaces what the settings give agents for it."""
    agent = settings.agent.model_copy(
        update={"resources": _overlay(settings.agent.resources, resources)}
    )
    return settings.model_copy(update={"agent": agent})


@dataclass(frozen=True, slots=True)
class Share:
    """What each node has of the machine, where the settings name nothing else."""

    resources: Resources

    @staticmethod
    def measure(nodes: int, disk: Path) -> "Share":
        """A single node has it all, and its agent finds out how much that is."""
        if nodes == 1:
            return Share(Resources())
        whole = {
            "cpus": len(os.sched_getaffinity(0)),
            "mem": psutil.virtual_memory().total * 3 // 4 // _MIB,
            "disk": shutil.disk_usage(disk).total * 3 // 4 // _MIB,
        }
        return Share(Resources({Kind(k): max(1, n // nodes) * MILLI for k, n in whole.items()}))

    def agent_settings(self, settings: Settings, name: str) -> Settings:
        number = name.removeprefix(_NAME_PREFIX)
        own = self.resources
        if number.isdecimal() and int(number) > 1:
            first = _USUAL_FIRST_PORT - (int(number) - 1) * _PORTS_PER_NODE
            own += Resources({Kind("ports"): Ranges([(first, first + _PORTS_PER_NODE - 1)])})
        return with_resources(settings, _overlay(own, settings.agent.resources))

    def ray_parameters(self, settings: Settings, name: str) -> dict[str, Any]:
        """Ray's own count for the node, which has to cover what its agent offers."""
        offered = self.agent_settings(settings, name).agent.resources
        amounts = offered.where(lambda kind: not kind.revocable).scalars
        whole = {resource: math.ceil(milli / MILLI) for resource, milli in amounts.items()}
        return {
            "num_cpus": whole.get("cpus"),
            # The machine's GPUs all go to the head, so that none is offered twice.
            "num_gpus": whole.get("gpus", None if name == node_name(1) else 0),
            "object_store_memory": _OBJECT_STORE_BYTES,
        }


def _overlay(under: Resources, over: Resources) -> Resources:
    names = {kind.name for kind in over}
    return under.where(lambda kind: kind.name not in names) + over
