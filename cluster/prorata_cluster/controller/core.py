"""What the controller does about Ray's nodes and the master's agents. Pure: no Ray, no clock.

Its times are on the controller's monotonic clock.
"""

from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from prorata_cluster.controller.demand import Demand
from prorata_core.resources import Quantities
from prorata_core.settings.cluster import AutoscalerSettings

START_AGAIN_SECONDS = 10.0

_SERVING_STATES = frozenset({"active", "quarantined"})
CONNECTED_STATES = _SERVING_STATES | {"deactivated", "draining", "drained"}


@dataclass(frozen=True, slots=True)
class Node:
    """A living node."""

    id: str
    head: bool = False
    """Ray's head, or a node with a master. It is never retired."""
    draining: bool = False
    drain_deadline: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Agent:
    id: str
    node_id: str
    state: str
    idle_since: float | None = None
    """When its last task ended. It is None while the agent has tasks."""
    total: Quantities = field(default_factory=Quantities)
    allocated: Quantities = field(default_factory=Quantities)
    process_id: int | None = None
    retired: bool = False


@dataclass(slots=True)
class History:
    """What was done to each node, and when. Losing it only makes agents start again."""

    started: dict[str, float] = field(default_factory=dict)
    retired: dict[str, tuple[float, Quantities]] = field(default_factory=dict)
    """When each node's agent was retired, and the resources that it had."""
    spared_until: dict[str, float] = field(default_factory=dict)
    idle: dict[tuple[str, float], float] = field(default_factory=dict)
    """When each spell of idleness was first seen, by its agent's id and the master's timestamp."""


@dataclass(frozen=True, slots=True)
class Start:
    node_id: str
    spare_seconds: float = 0.0
    gone_process_id: int | None = None
    """If the node still has this agent, it must be replaced: the master never takes it back."""


@dataclass(frozen=True, slots=True)
class MarkGone:
    agent: Agent
    confirmed: bool = True
    """Otherwise its tasks may be running, and the master gives it up only if it has none."""


@dataclass(frozen=True, slots=True)
class Drain:
    agent: Agent
    grace_seconds: float | None
    """If this is None, the agent's tasks may finish."""


@dataclass(frozen=True, slots=True)
class Retire:
    agent: Agent
    even_if_needed: bool = False
    """Stop it though the master wants to keep it."""


Action = Start | MarkGone | Drain | Retire


def time_idleness(agents: Sequence[Agent], history: History, now: float) -> list[Agent]:
    """Replace the master's `idle_since`, which is on a wall clock, by when it was first seen."""
    spells = [(agent.id, agent.idle_since) for agent in agents if agent.idle_since is not None]
    history.idle = {spell: history.idle.get(spell, now) for spell in spells}
    since = {agent_id: seen_at for (agent_id, _), seen_at in history.idle.items()}
    return [replace(agent, idle_since=since.get(agent.id)) for agent in agents]


def decide(
    nodes: Sequence[Node],
    dead_nodes: Mapping[str, bool],
    agents: Sequence[Agent] | None,
    demand: Demand,
    history: History,
    scaling: AutoscalerSettings | None,
    now: float,
) -> list[Action]:
    """`agents` is None while the master is away, and must have been read before `nodes`.

    `dead_nodes` says of each whether its machine has been ended. The others are only unreachable.
    """
    if agents is None:
        known = history.started.keys() | history.retired.keys()
        return [Start(node.id) for node in nodes if node.id not in known and not node.draining]
    living = {node.id for node in nodes}
    actions: list[Action] = [
        MarkGone(agent, confirmed=dead_nodes.get(agent.node_id, False))
        for agent in agents
        if _is_lost(agent, living, dead_nodes)
    ]
    connected = {agent.node_id: agent for agent in agents if agent.state in CONNECTED_STATES}
    # A retirement is cut short if the master's answer is lost, or if the controller dies.
    gone = {agent.node_id: agent for agent in agents if agent.retired}
    for node in nodes:
        agent, former = connected.get(node.id), gone.get(node.id)
        if node.draining and agent:
            actions += _follow_drain(node, agent, now)
        elif node.draining:
            actions += [Retire(former)] if former and node.id not in history.retired else []
        elif agent is None or node.id in history.retired:
            start = Start(node.id, gone_process_id=former.process_id if former else None)
            actions += _bring_agent(start, node, demand, history, scaling, now)
        elif scaling and _is_surplus(node, agent, demand, history, scaling, now):
            actions.append(Retire(agent))
    return actions


def _is_lost(agent: Agent, living: Container[str], dead: Container[str]) -> bool:
    if not agent.node_id or agent.node_id in living or agent.state in {"gone", *CONNECTED_STATES}:
        return False
    # After `down` and `up` it is on its way to a new node. Giving up on it would drop bookings.
    return agent.state != "recovered" or agent.node_id in dead


def _follow_drain(node: Node, agent: Agent, now: float) -> Iterator[Action]:
    if agent.state not in _SERVING_STATES and agent.idle_since is not None:
        # Ray finishes draining a node only once no actor is left on it.
        yield Retire(agent, even_if_needed=True)
    elif node.drain_deadline is not None and agent.state in (*_SERVING_STATES, "deactivated"):
        yield Drain(agent, max(0.0, node.drain_deadline - now))
    elif agent.state in _SERVING_STATES:
        yield Drain(agent, None)


def _bring_agent(
    start: Start,
    node: Node,
    demand: Demand,
    history: History,
    scaling: AutoscalerSettings | None,
    now: float,
) -> Iterator[Action]:
    if start.node_id not in history.retired:
        if now >= history.started.get(start.node_id, float("-inf")) + START_AGAIN_SECONDS:
            yield start
        return
    since, total = history.retired[start.node_id]
    if scaling is None or demand.fits(total, node.labels):
        yield start
    elif now >= since + scaling.return_after:
        # Ray means to keep it, as one of its `min_workers`, so let it be of use.
        yield replace(start, spare_seconds=scaling.return_after)


def _is_surplus(
    node: Node,
    agent: Agent,
    demand: Demand,
    history: History,
    scaling: AutoscalerSettings,
    now: float,
) -> bool:
    return (
        not node.head
        and agent.state in _SERVING_STATES
        and agent.idle_since is not None
        and now >= agent.idle_since + scaling.retire_after
        and now >= history.spared_until.get(node.id, 0.0)
        and not demand.fits(agent.total, node.labels)
    )
