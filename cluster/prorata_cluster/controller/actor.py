"""The actor that keeps agents in step with Ray's nodes. Nothing else knows Ray's membership."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from google.protobuf.duration_pb2 import Duration
from ray.autoscaler.sdk import request_resources

from prorata_agent.actor import start_agent, stop_agent
from prorata_cluster.controller import core
from prorata_cluster.machine import Share
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Conflict, ProrataError, Unavailable
from prorata_core.logs import log_to
from prorata_core.ray_glue import NODE_LABEL, driver, private
from prorata_core.resources import Quantities
from prorata_core.resources.messages import quantities_from_wire, resources_from_wire
from prorata_core.settings import Settings
from prorata_core.wire.common_pb2 import AgentID
from prorata_core.wire.master_pb2 import Call, Response
from prorata_sdk import Operator

_log = logging.getLogger("prorata.keeper")

_POLL_SECONDS = 0.25
# Listing agents costs the master something, so it waits for this long unless a node changes.
_REVIEW_SECONDS = 5.0
_SCALING_REVIEW_SECONDS = 1.0
_RAY_NAMES = {"cpus": "CPU", "gpus": "GPU"}


@dataclass(frozen=True, slots=True)
class AgentPlan:
    """What every agent is started with."""

    settings: Settings
    endpoint: Endpoint
    work_root: Path
    task_environment: Mapping[str, str]
    share: Share | None
    """Where all nodes are on one machine."""

    def start(self, node: dict[str, Any]) -> Any:
        settings = self.settings
        if self.share:
            settings = self.share.agent_settings(settings, node["Labels"].get(NODE_LABEL, ""))
        return start_agent(node, settings, self.endpoint, self.work_root, self.task_environment)


class Keeper:
    def __init__(self, plan: AgentPlan, endpoint: Endpoint, log_file: Path) -> None:
        log_to(log_file)
        self._plan = plan
        self._memory = core.Memory()
        self._stopping: dict[str, asyncio.Task[None]] = {}
        self._starting: dict[str, asyncio.Task[None]] = {}
        self._failures: dict[str, str] = {}
        self._floor: list[Quantities] | None = None
        self._running = asyncio.create_task(self._run(endpoint))

    async def failures(self) -> dict[str, str]:
        """Why agents have not started, by node id."""
        return self._failures

    async def stop(self) -> None:
        self._running.cancel()
        if self._floor:
            request_resources(bundles=[])

    async def _run(self, endpoint: Endpoint) -> None:
        seen: list[core.Node] | None = None
        review_at = 0.0
        async with Operator(endpoint, patience_seconds=0) as operator:
            while True:
                try:
                    nodes, _ = _look_at_ray()
                    if nodes != seen or time.monotonic() >= review_at:
                        seen, review_at = nodes, time.monotonic() + await self._review(operator)
                except Exception:
                    _log.exception("could not review the cluster; trying again")
                    await asyncio.sleep(_REVIEW_SECONDS)
                await asyncio.sleep(_POLL_SECONDS)

    async def _review(self, operator: Operator) -> float:
        """Act on the cluster as it is. Returns how long the next review can wait."""
        autoscaler = self._plan.settings.autoscaler
        on = private.autoscaler_is_running() if autoscaler.enabled is None else autoscaler.enabled
        try:
            agents = core.time_idleness(await _agents(operator), self._memory, time.monotonic())
            demand = await _demand(operator) if on else core.Demand()
        except Unavailable:
            agents, demand = None, core.Demand()
        nodes, entries = _look_at_ray()
        self._forget_all_but(entries)
        settled = [node.id not in self._stopping for node in nodes]
        scaling = autoscaler if on else None
        dead = {node["NodeID"] for node in driver.all_nodes() if not node["Alive"]}
        nodes, now = [*map(_on_monotonic_clock, nodes)], time.monotonic()
        for action in core.decide(nodes, dead, agents, demand, self._memory, scaling, now):
            try:
                await self._carry_out(action, operator, entries)
            except ProrataError as error:
                _log.warning("could not %s: %s", action, error)
        if on and agents is not None:
            self._set_floor(core.floor(agents, demand))
        if agents is None or not all(settled) or any(node.draining for node in nodes):
            return 0.0
        return _SCALING_REVIEW_SECONDS if on else _REVIEW_SECONDS

    async def _carry_out(
        self, action: core.Action, operator: Operator, entries: Mapping[str, dict[str, Any]]
    ) -> None:
        match action:
            case core.Start(node_id) if node_id not in self._stopping:
                self._start(entries[node_id], action.spare_seconds)
            case core.MarkGone(agent):
                _log.info("node %s is dead; agent %s is gone", agent.node_id, agent.id)
                await mark_gone(operator, agent.id, agent.node_id)
            case core.Drain(agent, grace_seconds):
                _log.info("Ray is draining node %s; draining agent %s", agent.node_id, agent.id)
                await operator.execute(_drain_call(agent, grace_seconds))
            case core.Retire(agent) if agent.node_id not in self._stopping:
                await self._retire(action, operator)

    def _start(self, node: dict[str, Any], spare_seconds: float) -> None:
        node_id, now = node["NodeID"], time.monotonic()
        self._memory.started[node_id] = now
        self._memory.spared_until[node_id] = now + spare_seconds
        self._memory.retired.pop(node_id, None)
        if earlier := self._starting.get(node_id):
            earlier.cancel()
        _log.info("starting the agent of node %s", node_id)
        self._starting[node_id] = asyncio.create_task(self._start_and_watch(node))

    async def _start_and_watch(self, node: dict[str, Any]) -> None:
        try:
            agent = await asyncio.to_thread(self._plan.start, node)
            await agent.ready.remote()
            self._failures.pop(node["NodeID"], None)
        except Exception as error:
            _log.exception("the agent of node %s did not start", node["NodeID"])
            if isinstance(cause := getattr(error, "cause", error), ProrataError):
                self._failures[node["NodeID"]] = str(cause)

    async def _retire(self, action: core.Retire, operator: Operator) -> None:
        agent, now = action.agent, time.monotonic()
        retire = Call.RetireAgent(agent_id=_id(agent))
        try:
            await operator.execute(Call(type=Call.RETIRE_AGENT, retire_agent=retire))
        except Conflict:
            if not action.even_if_needed:
                wait_seconds = self._plan.settings.autoscaler.retire_after
                self._memory.spared_until[agent.node_id] = now + wait_seconds
                return
        _log.info("retiring agent %s of node %s", agent.id, agent.node_id)
        self._memory.retired[agent.node_id] = now, agent.total
        self._stopping[agent.node_id] = asyncio.create_task(self._stop(agent.node_id))

    async def _stop(self, node_id: str) -> None:
        try:
            await asyncio.to_thread(stop_agent, node_id)
        except Exception:
            _log.exception("could not stop the agent of node %s", node_id)
        finally:
            del self._stopping[node_id]

    def _set_floor(self, bundles: list[Quantities]) -> None:
        if bundles != self._floor:
            _log.info("asking Ray's autoscaler for %s", Quantities.sum(bundles) or "nothing")
            request_resources(bundles=[_ray_bundle(bundle) for bundle in bundles])
            self._floor = bundles

    def _forget_all_but(self, living: Mapping[str, object]) -> None:
        memory = self._memory
        for node_id in (memory.started.keys() | memory.retired.keys()) - living.keys():
            for by_node in (memory.started, memory.retired, memory.spared_until, self._failures):
                by_node.pop(node_id, None)
            if starting := self._starting.pop(node_id, None):
                starting.cancel()
            # Its placement group would wait for the node for ever.
            if node_id not in self._stopping:
                self._stopping[node_id] = asyncio.create_task(self._stop(node_id))


async def mark_gone(operator: Operator, agent_id: str, dead_node_id: str) -> None:
    gone = Call.MarkAgentGone(agent_id=AgentID(value=agent_id), dead_node_id=dead_node_id)
    await operator.execute(Call(type=Call.MARK_AGENT_GONE, mark_agent_gone=gone))


def _look_at_ray() -> tuple[list[core.Node], dict[str, dict[str, Any]]]:
    """The living nodes, and Ray's entry for each by id."""
    entries = {node["NodeID"]: node for node in driver.living_nodes()}
    draining = private.draining_nodes()
    return [
        core.Node(node_id, private.is_head(node), node_id in draining, draining.get(node_id))
        for node_id, node in sorted(entries.items())
    ], entries


def _on_monotonic_clock(node: core.Node) -> core.Node:
    """Ray gives a drain's deadline on the wall clock."""
    if node.drain_deadline is None:
        return node
    return replace(node, drain_deadline=node.drain_deadline - time.time() + time.monotonic())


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
        total=resources_from_wire(agent.total_resources).quantities,
        allocated=resources_from_wire(agent.allocated_resources).quantities,
    )


async def _demand(operator: Operator) -> core.Demand:
    counts: dict[Quantities, int] = {}
    for waiting in (await operator.execute(Call(type=Call.GET_DEMAND))).get_demand.shapes:
        shape = quantities_from_wire(waiting.shape)
        counts[shape] = counts.get(shape, 0) + waiting.count
    if not counts:
        return core.Demand()
    tree = (await operator.execute(Call(type=Call.GET_ROLE_TREE))).get_role_tree
    required, available = tree.required_headroom, tree.available_headroom
    return core.Demand(counts, quantities_from_wire(required), quantities_from_wire(available))


def _drain_call(agent: core.Agent, grace_seconds: float | None) -> Call:
    if grace_seconds is None:
        deactivate = Call.DeactivateAgent(agent_id=_id(agent))
        return Call(type=Call.DEACTIVATE_AGENT, deactivate_agent=deactivate)
    grace = Duration(seconds=int(grace_seconds))
    drain = Call.DrainAgent(agent_id=_id(agent), max_grace_period=grace)
    return Call(type=Call.DRAIN_AGENT, drain_agent=drain)


def _id(agent: core.Agent) -> AgentID:
    return AgentID(value=agent.id)


def _ray_bundle(bundle: Quantities) -> dict[str, float]:
    return {_RAY_NAMES.get(name, name): amount for name, amount in bundle.to_floats().items()}
