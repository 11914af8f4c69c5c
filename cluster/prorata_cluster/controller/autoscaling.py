"""What to ask of Ray's autoscaler. Pure: no Ray, no clock.

`request_resources` sets a floor under the size of the whole cluster. To Ray an agent's node looks
full whatever runs on it, so the floor is what runs plus what waits.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from prorata_cluster.controller.core import CONNECTED_STATES, Agent
from prorata_cluster.controller.demand import Demand, Shape
from prorata_core.resources import Quantities
from prorata_core.units import MILLI

MOST_BUNDLES = 10_000

_UNKNOWN_TO_RAY = ("disk", "ports")
# A node type may declare somewhat more memory than its nodes turn out to have.
_DECLARED_MEMORY_FACTOR = 1.25


@dataclass(frozen=True, slots=True)
class NodeSize:
    """One of the autoscaler's nodes."""

    node_type: str
    total: Quantities
    offerable: Quantities
    """What its agent offers once plain Ray work holds none of the node."""
    labels: Mapping[str, str] = field(default_factory=dict)


class Bundle(NamedTuple):
    """Room to ask for: `shape.gang` times the shape."""

    shape: Shape
    memory_optional: bool = False
    """Ray refuses memory if its node types declare none, so it is worth asking again without."""

    def without_memory(self) -> "Bundle":
        return Bundle(self.shape._replace(amounts=_without(self.shape.amounts, "mem")))


class Floor(NamedTuple):
    running: Sequence[Bundle] = ()
    waiting: Sequence[Bundle] = ()

    @property
    def bundles(self) -> list[Bundle]:
        return [*self.running, *self.waiting]


def total(bundles: Sequence[Bundle]) -> Quantities:
    return Quantities.sum(shape.amounts * shape.gang for shape, _ in bundles)


def learn_node_types(
    known: dict[str, NodeSize], agents: Sequence[Agent], sizes: Mapping[str, NodeSize]
) -> None:
    """Ray does not tell its node types, so each is known by the nodes that it has had."""
    for agent in agents:
        if agent.state in CONNECTED_STATES and (size := sizes.get(agent.node_id)):
            # Only an agent knows how much memory the system needs, and how large its disk is.
            local = Quantities({name: agent.total[name] for name in ("mem", *_UNKNOWN_TO_RAY)})
            before = known[size.node_type].offerable if size.node_type in known else Quantities()
            offerable = _without(size.offerable, "mem") | local | before
            known[size.node_type] = replace(size, offerable=offerable)


def floor(
    agents: Sequence[Agent],
    demand: Demand,
    sizes: Mapping[str, NodeSize],
    node_types: Collection[NodeSize] = (),
) -> Floor:
    """`sizes` is by node id."""
    if not demand.counts:
        return Floor()
    used = [
        _without(_used(agent, sizes[agent.node_id], demand), "mem", *_UNKNOWN_TO_RAY)
        for agent in agents
        if agent.state in CONNECTED_STATES and agent.node_id in sizes
    ]
    running = [Bundle(Shape(amounts)) for amounts in used if amounts]
    return Floor(running, list(_waiting(demand, node_types)))


def _used(agent: Agent, size: NodeSize, demand: Demand) -> Quantities:
    """A busy node with no room for what waits counts as full, whatever it is short of."""
    if agent.state != "active":
        return size.total
    if not agent.allocated:
        # Were it full, a task that fits no node would make each new one ask for the next.
        return size.offerable - agent.total
    free = agent.total - agent.allocated
    return size.total - free if demand.fits(free, size.labels) else size.total


def _waiting(demand: Demand, node_types: Collection[NodeSize]) -> Iterator[Bundle]:
    counts = dict(demand.counts)
    amounts = Quantities.sum(shape.amounts * count for shape, count in counts.items())
    if amounts <= demand.available_headroom:
        # There is room, so it is being held for guarantees, and more is needed beside it.
        for name, milli in _without(demand.required_headroom, "mem").items():
            unit = Shape(Quantities({name: MILLI}))
            counts[unit] = counts.get(unit, 0) + milli // MILLI
    most = MOST_BUNDLES // len(counts)
    for shape, count in counts.items():
        bundle = _bundle(shape, node_types)
        if bundle.without_memory().shape.amounts:
            yield from [bundle] * max(1, min(count, most) // shape.gang)


def _bundle(shape: Shape, node_types: Collection[NodeSize]) -> Bundle:
    """Ask for more than a node of any type has that Ray would think large enough, and is not."""
    amounts = _without(shape.amounts, *_UNKNOWN_TO_RAY)
    if any(shape.fits(known.offerable, known.labels) for known in node_types):
        return Bundle(shape._replace(amounts=amounts), memory_optional=True)
    counted = shape._replace(amounts=_without(amounts, "mem"))
    too_small = [known for known in node_types if counted.fits(known.total, known.labels)]
    memory_optional = True
    for known in too_small:
        for name, milli in shape.amounts.items():
            if milli <= known.offerable[name]:
                continue
            if name == "mem" or name in _UNKNOWN_TO_RAY:
                # Ray knows nothing of disks, but a type with more memory may have a larger one.
                amounts |= Quantities({"mem": int(known.total["mem"] * _DECLARED_MEMORY_FACTOR)})
                memory_optional = False
            else:
                amounts |= Quantities({name: known.total[name] + MILLI})
    return Bundle(shape._replace(amounts=amounts), memory_optional)


def _without(amounts: Quantities, *names: str) -> Quantities:
    return Quantities({name: milli for name, milli in amounts.items() if name not in names})
