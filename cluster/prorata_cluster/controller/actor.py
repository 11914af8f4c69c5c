"""The actor that runs the controller on the real Ray. Nothing else knows Ray's membership."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prorata_agent.actor import find_agent, retire_agent, start_agent
from prorata_cluster.controller import core
from prorata_cluster.controller.loop import Controller
from prorata_cluster.controller.ray_autoscaler import RealAutoscaler
from prorata_cluster.machine import Share
from prorata_cluster.masters.addresses import names_node
from prorata_cluster.nanny.guardian import NannyGuardian
from prorata_core import oom
from prorata_core.endpoint import Endpoint
from prorata_core.home import Home
from prorata_core.logs import log_to
from prorata_core.ray_glue import NODE_LABEL, driver, private
from prorata_core.runtime import Clock
from prorata_core.settings import Settings
from prorata_sdk import Operator


@dataclass(frozen=True, slots=True)
class AgentPlan:
    """What every agent is started with."""

    settings: Settings
    endpoint: Endpoint
    home: Home
    task_environment: Mapping[str, str]
    share: Share | None
    """Each node's part of the machine, if all nodes are on one."""
    spared: frozenset[str] = frozenset()
    """The ids of the nodes that have another version installed, and keep the actor they have."""

    def start(self, node: dict[str, Any]) -> Any:
        settings, name = self.settings, ""
        if self.share:
            name = node["Labels"].get(NODE_LABEL, "")
            settings = self.share.agent_settings(settings, name)
        guardian = NannyGuardian(self.home, name)
        return start_agent(
            node, settings, self.endpoint, self.home.agents, self.task_environment, guardian
        )


class ControllerActor:
    def __init__(self, plan: AgentPlan, endpoint: Endpoint, log_file: Path) -> None:
        log_to(log_file)
        oom.protect()
        operator = Operator(endpoint, patience_seconds=0)
        self._controller = Controller(_Ray(plan), operator, plan.settings.autoscaler, Clock())
        self._running = asyncio.create_task(self._run(operator))

    async def failures(self) -> dict[str, str]:
        """Why agents have not started, by node id."""
        return self._controller.failures

    async def ready_nodes(self) -> set[str]:
        return self._controller.ready

    async def stop(self) -> None:
        self._running.cancel()
        self._controller.lift_floor()

    async def _run(self, operator: Operator) -> None:
        async with operator:
            await self._controller.run()


class _Ray(RealAutoscaler):
    def __init__(self, plan: AgentPlan) -> None:
        super().__init__(plan.settings.agent)
        self._plan = plan
        self._entries: dict[str, dict[str, Any]] = {}
        self._with_masters: dict[str, bool] = {}

    def living_nodes(self) -> list[core.Node]:
        self._entries = {node["NodeID"]: node for node in driver.living_nodes()}
        draining = private.draining_nodes()
        return [
            core.Node(
                node_id,
                private.is_head(node) or self._has_master(node),
                node_id in draining,
                draining.get(node_id),
                node["Labels"],
            )
            for node_id, node in sorted(self._entries.items())
        ]

    def _has_master(self, node: dict[str, Any]) -> bool:
        """Names are looked up once for each node."""
        if (node_id := node["NodeID"]) not in self._with_masters:
            hosts = self._plan.settings.masters
            self._with_masters[node_id] = any(names_node(host, node) for host in hosts)
        return self._with_masters[node_id]

    def dead_nodes(self) -> dict[str, bool]:
        dead = (node for node in driver.all_nodes() if not node["Alive"])
        return {node["NodeID"]: private.machine_was_ended(node) for node in dead}

    async def start_agent(self, node_id: str) -> int | None:
        if node_id in self._plan.spared and await asyncio.to_thread(find_agent, node_id):
            return 0
        agent = await asyncio.to_thread(self._plan.start, self._entries[node_id])
        await agent.ready.remote()
        process_id: int | None = await agent.process_id.remote()
        return process_id

    async def retire_agent(self, node_id: str) -> bool:
        return await asyncio.to_thread(retire_agent, node_id)
