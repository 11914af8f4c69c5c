"""The machine that an agent stands for, and what of it is offered."""

import os
import re
import shutil
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from prorata_core import accelerators
from prorata_core.errors import Invalid
from prorata_core.resources import Amount, Kind, Ranges, Resources
from prorata_core.resources.identity import check_resource_name
from prorata_core.settings.agent import AgentSettings
from prorata_core.units import MILLI

_MIB = 1 << 20
PORTS = Ranges([(31_000, 32_000)])
# Ray's name, ours, and how many of Ray's units make one of ours.
_BUILT_IN = (("CPU", "cpus", 1), ("GPU", "gpus", 1), ("memory", "mem", _MIB))
_RAYS_OWN = re.compile(
    r"CPU|GPU|memory|object_store_memory|(node|accelerator_type):.*|.*_group_(\d+_)?[0-9a-f]{36}"
)


def _this_machine() -> dict[str, float]:
    memory_bytes = _less_the_systems_part(psutil.virtual_memory().total, 1 << 30)
    return {"CPU": len(os.sched_getaffinity(0)), "memory": memory_bytes}


def machine_id() -> str:
    """It is empty in most containers."""
    with suppress(OSError):
        return Path("/etc/machine-id").read_text().strip()
    return ""


def boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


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
        return self._offered(settings, {"disk": disk_bytes // _MIB * MILLI, "ports": PORTS})

    def bundle(self, settings: AgentSettings) -> dict[str, float]:
        """What to hold in Ray: all that is offered, as far as the node has it."""
        firm = self._offered(settings, {}).where(lambda kind: not kind.revocable).scalars
        return {
            theirs: min(self.resources[theirs], firm[ours] * unit / MILLI)
            for theirs, ours, unit in self._names()
            if firm[ours]
        }

    def devices(self, offered: Resources) -> dict[str, list[str]]:
        """One id for each accelerator that is offered. A kind that is withheld has none."""
        firm = offered.where(lambda kind: not kind.revocable).scalars
        present = {ours for _, ours, _ in self._names()} | {kind.name for kind in offered}
        return {
            name: self._ids(name, firm[name] // MILLI)
            for name in accelerators.NAMES
            if name in present
        }

    def _ids(self, name: str, count: int) -> list[str]:
        """Settings may offer more than Ray knows of."""
        known = sorted(self.device_ids.get(name, ()), key=lambda device: (len(device), device))
        numbered = (str(n) for n in range(2 * count) if str(n) not in known)
        return [*known, *numbered][:count]

    def _offered(self, settings: AgentSettings, local: Mapping[str, Amount]) -> Resources:
        detected: dict[str, Amount] = {}
        for theirs, ours, unit in self._names():
            amount = self.resources[theirs]
            detected[ours] = round((amount if unit == 1 else amount // unit) * MILLI)
        given = {kind.name for kind in settings.resources if not kind.revocable}
        kept = {Kind(name): a for name, a in {**detected, **local}.items() if name not in given}
        offered = Resources(kept) + settings.resources
        return offered.where(lambda kind: kind.name not in settings.withhold)

    def _names(self) -> list[tuple[str, str, int]]:
        names = [entry for entry in _BUILT_IN if self.resources.get(entry[0])]
        taken = {"disk", "ports", *(ours for _, ours, _ in _BUILT_IN)}
        for name, amount in self.resources.items():
            if amount and name not in taken and not _RAYS_OWN.fullmatch(name):
                with suppress(Invalid):  # Ray allows names that no offer could carry
                    names.append((name, check_resource_name(name), 1))
        return names


def _less_the_systems_part(total_bytes: int, part_bytes: int) -> int:
    return max(total_bytes - part_bytes, total_bytes // 2)
