"""What `up` has to say of sharing someone's Ray with their own work."""

from collections.abc import Iterable, Mapping
from typing import Any

from prorata_agent.node import Node, from_rays_units
from prorata_core.resources import Quantities
from prorata_core.settings.agent import AgentSettings


def notice(nodes: Iterable[Mapping[str, Any]], settings: AgentSettings) -> str:
    """`nodes` are entries of `ray.nodes()`."""
    described = [Node.from_ray(entry) for entry in nodes]
    total = Quantities.sum(from_rays_units(node.resources) for node in described)
    taken = Quantities.sum(from_rays_units(node.bundle(settings)) for node in described)
    left = (total - taken).to_floats()
    counted = {"cpus": "CPUs", "gpus": "GPUs"}
    parts = [
        f"{taken.to_floats().get(name, 0):g} of {total.to_floats()[name]:g} {word}"
        for name, word in counted.items()
        if total[name]
    ]
    what = f"{' and '.join(parts)} of this Ray, and new nodes alike" if parts else "each new node"
    rest = "can use only the rest" if "cpus" in left else "that need a CPU will wait"
    return (
        f"prorata takes {what}, as running work frees them. Plain Ray tasks and actors {rest}. "
        "To leave them some of each node, set agent.leave_for_ray, as in {cpus: 2}"
    )
