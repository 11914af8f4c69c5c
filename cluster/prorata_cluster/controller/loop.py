"""The loop that keeps agents in step with Ray's nodes. It knows Ray only as a `RayCluster`."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Protocol

from google.protobuf.duration_pb2 import Duration

from prorata_cluster.controller import core
from prorata_cluster.controller.demand import Demand
from prorata_cluster.controller.scaler import RayAutoscaler, Scaler
from prorata_core.errors import Conflict, ProrataError, StorageError, Unavailable
from prorata_core.resources.messages import resources_from_wire
from prorata_core.runtime import Clock
from prorata_core.settings.cluster import AutoscalerSettings
from prorata_core.wire.common_pb2 import AgentID
from prorata_core.wire.master_pb2 import Call, Response
from prorata_sdk import Operator

_log = logging.getLogger("prorata.keeper")

_POLL_SECONDS = 0.25
# Listing agents costs the master something, so it waits for this long unless a node changes.
_REVIEW_SECONDS = 5.0
_SCALING_REVIEW_SECONDS = 1.0
# A review costs the master time for each agent. A change in Ray's nodes is still reviewed at once.
_REVIEW_SECONDS_PER_AGENT = 0.002


class RayCluster(RayAutoscaler, Protocol):
    def living_nodes(self) -> list[core.Node]:
        """With drains' deadlines on the wall clock."""

    def dead_nodes(self) -> Mapping[str, bool]:
        """By id, whether the autoscaler or the cloud has ended its machine."""

    async def start_agent(self, node_id: str) -> int | None:
        """Unless the node has one. Returns its process's id when ready, or None if it retired."""

    async def retire_agent(self, node_id: str) -> bool:
        """Unless it has tasks. Returns whether the node is rid of it."""


class Controller:
    def __init__(
        self, ray: RayCluster, operator: Operator, settings: AutoscalerSettings, clock: Clock
    ) -> None:
        self.failures: dict[str, str] = {}
        """Why agents have not started, by node id."""
        self.ready: set[str] = set()
        """The nodes on which an agent's actor has started."""
        self._ray = ray
        self._operator = operator
        self._settings = settings
        self._clock = clock
        self._history = core.History()
        self._tasks = asyncio.TaskGroup()
        self._stopping: set[str] = set()
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._scaler = Scaler(ray, operator, settings, clock)

    async def run(self) -> None:
        seen: list[core.Node] | None = None
        review_at = 0.0
        async with self._tasks:
            while True:
                try:
                    nodes = self._ray.living_nodes()
                    if seen is None:
                        self._start_everywhere(nodes)
                    if nodes != seen or self._clock.steady() >= review_at:
                        seen, review_at = nodes, self._clock.steady() + await self._review()
                except Exception:
                    _log.exception("could not review the cluster; trying again")
                    await asyncio.sleep(_REVIEW_SECONDS)
                await asyncio.sleep(_POLL_SECONDS)

    def lift_floor(self) -> None:
        self._scaler.lift_floor()

    async def _review(self) -> float:
        """Act on the cluster as it is. Returns how long the next review can wait."""
        on, history = self._scaler.is_on(), self._history
        try:
            agents = core.time_idleness(
                await _agents(self._operator), history, self._clock.steady()
            )
            demand = await self._scaler.demand() if on else Demand()
        except (Unavailable, StorageError):
            agents, demand = None, Demand()
        nodes = [self._on_steady_clock(node) for node in self._ray.living_nodes()]
        self._forget_all_but({node.id for node in nodes})
        changing = any(node.draining or node.id in self._stopping for node in nodes)
        dead, scaling = (
            self._ray.dead_nodes(),
            self._settings if on else None,
        )
        now = self._clock.steady()
        for action in core.decide(nodes, dead, agents, demand, history, scaling, now):
            try:
                await self._carry_out(action)
            except ProrataError as error:
                _log.warning("could not %s: %s", action, error)
        if on and agents is not None:
            self._scaler.review(agents, demand)
        if agents is None or changing:
            return 0.0
        least = _SCALING_REVIEW_SECONDS if on else _REVIEW_SECONDS
        return max(least, _REVIEW_SECONDS_PER_AGENT * len(agents))

    async def _carry_out(self, action: core.Action) -> None:
        match action:
            case core.Start(node_id) if node_id not in self._stopping:
                self._start(action)
            case core.MarkGone(agent, confirmed):
                await mark_gone(self._operator, agent.id, agent.node_id, confirmed=confirmed)
            case core.Drain(agent, grace_seconds):
                _log.info("Ray is draining node %s; draining agent %s", agent.node_id, agent.id)
                await self._operator.execute(_drain_call(agent, grace_seconds))
            case core.Retire(agent) if agent.node_id not in self._stopping:
                await self._retire(action)

    def _start_everywhere(self, nodes: list[core.Node]) -> None:
        """A node's agent may be connected as a plain process, so that does not show an actor."""
        for node in nodes:
            if not node.draining:
                self._start(core.Start(node.id))

    def _start(self, start: core.Start) -> None:
        node_id, now = start.node_id, self._clock.steady()
        self._history.started[node_id] = now
        self._history.spared_until[node_id] = now + start.spare_seconds
        self._history.retired.pop(node_id, None)
        if earlier := self._starting.get(node_id):
            earlier.cancel()
        _log.info("starting the agent of node %s", node_id)
        self._starting[node_id] = self._tasks.create_task(self._start_and_watch(start))

    async def _start_and_watch(self, start: core.Start) -> None:
        node_id = start.node_id
        try:
            if await self._ray.start_agent(node_id) in (None, start.gone_process_id):
                _log.info("node %s still has the agent that is gone; replacing it", node_id)
                self._stop(node_id)
            self.failures.pop(node_id, None)
            self.ready.add(node_id)
        except Exception as error:
            _log.exception("the agent of node %s did not start", node_id)
            if isinstance(cause := getattr(error, "cause", error), ProrataError):
                self.failures[node_id] = str(cause)

    async def _retire(self, action: core.Retire) -> None:
        agent, now = action.agent, self._clock.steady()
        retire = Call.RetireAgent(agent_id=_id(agent))
        try:
            await self._operator.execute(Call(type=Call.RETIRE_AGENT, retire_agent=retire))
        except Conflict:
            if not action.even_if_needed:
                self._history.spared_until[agent.node_id] = now + self._settings.retire_after
                return
        _log.info("retiring agent %s of node %s", agent.id, agent.node_id)
        self._history.retired[agent.node_id] = now, agent.total
        self._stop(agent.node_id)

    def _stop(self, node_id: str) -> None:
        if node_id not in self._stopping:
            self._stopping.add(node_id)
            self._tasks.create_task(self._stop_and_watch(node_id))

    async def _stop_and_watch(self, node_id: str) -> None:
        try:
            if not await self._ray.retire_agent(node_id):
                self._history.retired.pop(node_id, None)
        except Exception:
            _log.exception("could not stop the agent of node %s", node_id)
        finally:
            self._stopping.remove(node_id)

    def _forget_all_but(self, living: set[str]) -> None:
        history = self._history
        self.ready &= living
        for node_id in sorted((history.started.keys() | history.retired.keys()) - living):
            for by_node in (history.started, history.retired, history.spared_until, self.failures):
                by_node.pop(node_id, None)
            if starting := self._starting.pop(node_id, None):
                starting.cancel()
            self._stop(node_id)  # Its placement group would wait for the node for ever.

    def _on_steady_clock(self, node: core.Node) -> core.Node:
        if node.drain_deadline is None:
            return node
        seconds = node.drain_deadline - self._clock.now()
        return replace(node, drain_deadline=self._clock.steady() + seconds)


async def mark_gone(
    operator: Operator, agent_id: str, dead_node_id: str, *, confirmed: bool = True
) -> None:
    gone = Call.MarkAgentGone(
        agent_id=AgentID(value=agent_id), dead_node_id=dead_node_id, unconfirmed=not confirmed
    )
    await operator.execute(Call(type=Call.MARK_AGENT_GONE, mark_agent_gone=gone))


async def _agents(operator: Operator) -> list[core.Agent]:
    listing = (await operator.execute(Call(type=Call.GET_AGENTS))).get_agents
    awaited = [
        core.Agent(info.id.value, info.node_id, "recovered") for info in listing.recovered_agents
    ]
    return [*map(_agent, [*listing.agents, *listing.lost_agents]), *awaited]


def _agent(agent: Response.GetAgents.Agent) -> core.Agent:
    return core.Agent(
        id=agent.agent_info.id.value,
        node_id=agent.agent_info.node_id,
        state=agent.state,
        idle_since=agent.idle_since if agent.HasField("idle_since") else None,
        process_id=agent.agent_info.process_id,
        retired=agent.retired,
        total=resources_from_wire(agent.total_resources).quantities,
        allocated=resources_from_wire(agent.allocated_resources).quantities,
    )


def _drain_call(agent: core.Agent, grace_seconds: float | None) -> Call:
    if grace_seconds is None:
        deactivate = Call.DeactivateAgent(agent_id=_id(agent), for_node=True)
        return Call(type=Call.DEACTIVATE_AGENT, deactivate_agent=deactivate)
    grace = Duration(seconds=int(grace_seconds))
    drain = Call.DrainAgent(agent_id=_id(agent), max_grace_period=grace, for_node=True)
    return Call(type=Call.DRAIN_AGENT, drain_agent=drain)


def _id(agent: core.Agent) -> AgentID:
    return AgentID(value=agent.id)
