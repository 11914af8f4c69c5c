"""How the nodes of an embedded Ray divide one machine between them."""

import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prorata_core import accelerators
from prorata_core.home import Home
from prorata_core.resources import Kind, Ranges, Resources, parse_resources
from prorata_core.settings import Settings
from prorata_core.settings.fields import names_set_to_nothing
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
    """Nodes are counted from 1, which is the head."""
    return f"{_NAME_PREFIX}{number}"


def node_names(count: int) -> list[str]:
    return [node_name(number + 1) for number in range(count)]


def with_resources(settings: Settings, typed: str) -> Settings:
    """Each name in `--resources` replaces what the settings say of it."""
    given = parse_resources(typed)
    names = {kind.name for kind in given}
    withhold = {*settings.agent.withhold, *names_set_to_nothing(typed)} - names
    resources = _overlay(settings.agent.resources, given)
    return _with_agent(settings, resources=resources, withhold=tuple(sorted(withhold)))


def with_hidden(settings: Settings, *paths: Path | str | None) -> Settings:
    """Isolated tasks see neither `paths` nor the keys that the settings name."""
    tokens = [principal.token_file for principal in settings.principals.values()]
    secrets = filter(None, (*paths, *tokens, settings.tls.key if settings.tls else None))
    hidden = (*settings.agent.hidden_paths, *(Path(path).absolute() for path in secrets))
    return _with_agent(settings, hidden_paths=hidden)


def ray_parameters(settings: Settings, name: str, nodes: int) -> dict[str, Any]:
    """Ray's own count for one of `nodes`. Its agent offers these CPUs and GPUs."""
    named = settings.agent.resources.where(lambda kind: not kind.revocable).scalars
    whole = {resource: math.ceil(milli / MILLI) for resource, milli in named.items()}
    # Given None, Ray counts for itself.
    cpus = max(1, len(os.sched_getaffinity(0)) // nodes) if nodes > 1 else None
    # The machine's accelerators all go to the head, so that none is offered twice.
    hidden = {} if name == node_name(1) else dict.fromkeys(accelerators.NAMES, 0)
    return {
        "num_cpus": whole.get("cpus", cpus),
        "num_gpus": whole.get("gpus", hidden.pop("gpus", None)),
        "resources": hidden,
        "object_store_memory": _OBJECT_STORE_BYTES,
    }


@dataclass(frozen=True, slots=True)
class Share:
    """The memory and disk of each node, where the settings name nothing else."""

    resources: Resources

    @staticmethod
    def of(nodes: int, memory_bytes: int, disk_bytes: int) -> "Share":
        """A quarter is left to the system, to Ray and to prorata itself."""
        sizes = {Kind("mem"): memory_bytes, Kind("disk"): disk_bytes}
        return Share(Resources({k: n * 3 // 4 // nodes // _MIB * MILLI for k, n in sizes.items()}))

    @staticmethod
    def of_this_machine(nodes: int, home: Home) -> "Share":
        from prorata_core.ray_glue.private import machine_memory_bytes

        return Share.of(nodes, machine_memory_bytes(), shutil.disk_usage(home.path).total)

    def agent_settings(self, settings: Settings, name: str) -> Settings:
        number = name.removeprefix(_NAME_PREFIX)
        own = self.resources
        if number.isdecimal() and int(number) > 1:
            first = _USUAL_FIRST_PORT - (int(number) - 1) * _PORTS_PER_NODE
            own += Resources({Kind("ports"): Ranges([(first, first + _PORTS_PER_NODE - 1)])})
        return _with_agent(settings, resources=_overlay(own, settings.agent.resources))


def _with_agent(settings: Settings, **changes: object) -> Settings:
    return settings.model_copy(update={"agent": settings.agent.model_copy(update=changes)})


def _overlay(under: Resources, over: Resources) -> Resources:
    names = {kind.name for kind in over if not kind.revocable}
    return under.where(lambda kind: kind.revocable or kind.name not in names) + over
