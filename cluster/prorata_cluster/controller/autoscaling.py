"""What to ask of Ray's autoscaler. Pure: no Ray, no clock."""

from collections.abc import Sequence

from prorata_cluster.controller.core import CONNECTED_STATES, Agent
from prorata_cluster.controller.demand import Demand
from prorata_core.resources import Quantities
from prorata_core.units import MILLI

MOST_BUNDLES = 10_000
# Ray's node types do not count these as agents do, or at all.
_UNKNOWN_TO_RAY = frozenset({"mem", "disk", "ports"})


def floor(agents: Sequence[Agent], demand: Demand) -> list[Quantities]:
    """The bundles for `request_resources`, which sets a floor under the size of the whole cluster.

    To Ray an agent's node looks full whatever runs on it, so the floor is what runs plus what
    waits. Memory is left out, and stands in this: a busy agent with no room counts as all used.
    """
    if not demand.counts:
        return []
    bundles = [
        agent.allocated if demand.fits(_free(agent)) else agent.total
        for agent in agents
        if agent.state in CONNECTED_STATES and (agent.allocated or agent.state != "active")
    ]
    waiting = dict(demand.counts)
    if Quantities.sum(shape * n for shape, n in waiting.items()) <= demand.available_headroom:
        # There is room, so it is being held for guarantees, and more is needed beside it.
        for name, milli in demand.required_headroom.items():
            unit = Quantities({name: MILLI})
            waiting[unit] = waiting.get(unit, 0) + milli // MILLI
    waiting = {shape: count for shape, count in waiting.items() if _for_ray(shape)}
    for shape, count in waiting.items():
        bundles += [shape] * min(count, max(1, MOST_BUNDLES // len(waiting)))
    return [bundle for bundle in map(_for_ray, bundles) if bundle]


def _free(agent: Agent) -> Quantities:
    return agent.total - agent.allocated if agent.state == "active" else Quantities()


def _for_ray(amounts: Quantities) -> Quantities:
    return Quantities({name: n for name, n in amounts.items() if name not in _UNKNOWN_TO_RAY})
