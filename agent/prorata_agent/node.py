"""The machine that an agent stands for, and what of it is offered."""

import os
import re
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import psutil

from prorata_core import accelerators
from prorata_core.errors import Invalid, quoted
from prorata_core.resources import Amount, Kind, Quantities, Ranges, Resources
from prorata_core.resources.identity import check_resource_name
from prorata_core.settings.agent import AgentSettings
from prorata_core.units import MILLI

_MIB = 1 << 20
# For the system, the daemons of Ray, and our own processes.
_RAY_NODE_MEMORY_BYTES = 2 << 30
DISK_LIMIT_VARIABLE = "PRORATA_DISK_LIMIT"
"""In bytes. Kubernetes evicts a pod that passes its limit, which no file system shows."""
PORTS = Ranges([(31_000, 32_000)])
# Ray's name, ours, and how many of Ray's units make one of ours.
_BUILT_IN = (("CPU", "cpus", 1), ("GPU", "gpus", 1), ("memory", "mem", _MIB))
_RAYS_OWN = re.compile(
    r"CPU|GPU|memory|object_store_memory|(node|accelerator_type):.*|.*_group_(\d+_)?[0-9a-f]{36}"
)


def from_rays_units(amounts: Mapping[str, float]) -> Quantities:
    """Those of Ray's resources that can be offered, with memory in whole MiB."""
    return Quantities(
        {
            ours: int(round((amounts[theirs] if unit == 1 else amounts[theirs] // unit) * MILLI, 1))
            for theirs, ours, unit in _names(amounts)
        }
    )


def in_rays_units(amounts: Quantities) -> dict[str, float]:
    rays = {ours: (theirs, unit) for theirs, ours, unit in _BUILT_IN}
    named = ((*rays.get(name, (name, 1)), milli) for name, milli in amounts.items())
    return {theirs: milli * unit / MILLI for theirs, unit, milli in named}


def _this_machine() -> dict[str, float]:
    memory_bytes = _less_the_systems_part(psutil.virtual_memory().total, 1 << 30)
    return {"CPU": len(os.sched_getaffinity(0)), "memory": memory_bytes}


def machine_id() -> str:
    """It is empty in most containers."""
    with suppress(OSError):
        return Path("/etc/machine-id").read_text().strip()
    return ""


@dataclass(frozen=True, slots=True)
class Node:
    """With no arguments, this machine without Ray."""

    id: str = ""
    hostname: str = field(default_factory=socket.gethostname)
    ip: str = "127.0.0.1"
    labels: Mapping[str, str] = field(default_factory=dict)
    resources: Mapping[str, float] = field(default_factory=_this_machine)
    """In Ray's names and units."""
    device_ids: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Those that Ray has set aside for the agent, by our name for the accelerator."""
    held: Mapping[str, float] | None = None
    """What Ray has set aside for the agent, if other work may have the rest of `bundle`."""
    pid: int = field(default_factory=os.getpid)
    """Its raylet. While that lives, no other node takes its work directory."""
    ray_paths: Sequence[str] = ()
    """Where its Ray keeps its sockets, its logs and its token."""
    ray_is_open: bool = False
    """Whether its Ray takes orders without a token."""

    @staticmethod
    def from_ray(entry: Mapping[str, Any]) -> "Node":
        """From an entry of `ray.nodes()`."""
        return Node(
            id=entry["NodeID"],
            hostname=entry["NodeManagerHostname"],
            ip=entry["NodeManagerAddress"],
            labels=dict(entry["Labels"]),
            resources=dict(entry["Resources"]),
        )

    def offered(self, settings: AgentSettings, work_dir: Path) -> Resources:
        # The disk's size, not its free space, so that the total is the same after a restart.
        disk_bytes = _less_the_systems_part(shutil.disk_usage(work_dir).total, 5 << 30)
        if limit := os.environ.get(DISK_LIMIT_VARIABLE):
            disk_bytes = min(disk_bytes, _less_the_systems_part(_byte_count(limit), 5 << 30))
        whole = self._offered(settings, {"disk": disk_bytes // _MIB * MILLI, "ports": PORTS})
        return self._as_far_as_held(whole, settings)

    def offerable(self, settings: AgentSettings) -> Quantities:
        """What is offered, disk and ports aside, once the whole of `bundle` is held."""
        return self._offered(settings, {}).where(lambda kind: not kind.revocable).scalars

    def within_memory(self, usable_bytes: float) -> "Node":
        """Ray counts none of its memory for the system. Under KubeRay it counts the whole pod."""
        left = usable_bytes - self.resources.get("object_store_memory", 0)
        most = _less_the_systems_part(max(0, int(left)), _RAY_NODE_MEMORY_BYTES)
        memory = min(self.resources.get("memory", 0), most)
        return replace(self, resources={**self.resources, "memory": memory})

    def bundle(self, settings: AgentSettings) -> dict[str, float]:
        """What to hold in Ray: all that is offered, as far as the node has it."""
        firm = self.offerable(settings)
        return {
            theirs: min(self.resources[theirs], firm[ours] * unit / MILLI)
            for theirs, ours, unit in _names(self.resources)
            if firm[ours]
        }

    def devices(self, offered: Resources) -> dict[str, list[str]]:
        """One id for each accelerator that is offered. A kind that is withheld has none."""
        firm = offered.where(lambda kind: not kind.revocable).scalars
        present = {ours for _, ours, _ in _names(self.resources)} | {kind.name for kind in offered}
        return {
            name: self._ids(name, firm[name] // MILLI)
            for name in accelerators.NAMES
            if name in present
        }

    def _as_far_as_held(self, offered: Resources, settings: AgentSettings) -> Resources:
        """Unreserved resources give way first."""
        if self.held is None:
            return offered
        held = from_rays_units(self.held)
        for name, wanted in from_rays_units(self.bundle(settings)).items():
            if held[name] >= wanted:
                continue
            firm = [kind for kind in offered if kind.name == name and not kind.revocable]
            room = held[name]
            for kind in sorted(firm, key=lambda kind: kind == Kind(name)):
                milli = offered.where(kind.__eq__).scalars[name]
                offered -= Resources({kind: max(0, milli - room)})
                room = max(0, room - milli)
        return offered

    def _ids(self, name: str, count: int) -> list[str]:
        """Settings may offer more than Ray knows of."""
        known = sorted(self.device_ids.get(name, ()), key=lambda device: (len(device), device))
        numbered = (str(n) for n in range(2 * count) if str(n) not in known)
        return [*known, *numbered][:count]

    def _offered(self, settings: AgentSettings, local: Mapping[str, Amount]) -> Resources:
        detected = dict((from_rays_units(self.resources) - settings.leave_for_ray).items())
        given = {kind.name for kind in settings.resources if not kind.revocable}
        kept = {Kind(name): a for name, a in {**detected, **local}.items() if name not in given}
        offered = Resources(kept) + settings.resources
        return offered.where(lambda kind: kind.name not in settings.withhold)


def _names(amounts: Mapping[str, float]) -> list[tuple[str, str, int]]:
    names = [entry for entry in _BUILT_IN if amounts.get(entry[0])]
    taken = {"disk", "ports", *(ours for _, ours, _ in _BUILT_IN)}
    for name, amount in amounts.items():
        if amount and name not in taken and not _RAYS_OWN.fullmatch(name):
            with suppress(Invalid):  # Ray allows names that no offer could carry
                names.append((name, check_resource_name(name), 1))
    return names


def _byte_count(typed: str) -> int:
    if not typed.strip().isdecimal():
        raise Invalid(f"{DISK_LIMIT_VARIABLE} is {quoted(typed)}; give a number of bytes")
    return int(typed)


def _less_the_systems_part(total_bytes: int, part_bytes: int) -> int:
    return max(total_bytes - part_bytes, total_bytes // 2)
