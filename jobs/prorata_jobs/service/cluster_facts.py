"""What the queue asks the master. However many users are calling, it asks about once."""

import asyncio
import contextlib
import math
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from prorata_core import limits
from prorata_core.access import OPERATORS_ONLY_LABEL
from prorata_core.errors import NotFound, ProrataError
from prorata_core.resources import Resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.wire.bookings_pb2 import Booking
from prorata_core.wire.common_pb2 import AgentInfo, FrameworkID
from prorata_core.wire.master_pb2 import Call, Response
from prorata_jobs.core.model import Job
from prorata_jobs.core.views import Explanations, MasterView, UsedSoFar, may_change_terms
from prorata_sdk import Operator
from prorata_sdk.bookings import Bookings

T = TypeVar("T")

# Listing the agents costs the master time for each, so a longer list is kept for longer.
_NODES_SECONDS = 1.0
_NODES_SECONDS_PER_AGENT = 0.01
# The master waits for the agents for less than this, so it counts only if the master is away.
_MEASURING_SECONDS = 1.0


class NodeTypes(NamedTuple):
    """The distinct totals of the agents."""

    present: set[Resources]
    past: set[Resources]
    """An autoscaler may bring these back."""
    usages: set[tuple[Resources, Resources]]
    """Each is the total of an active agent, and what is allocated of it."""
    lack_of_isolation: str
    """If no agent, past or present, runs other than operators' tasks, this says why."""


class _Shared(Generic[T]):
    def __init__(self, fetch: Callable[[], Awaitable[T]]) -> None:
        self._fetch = fetch
        self._fetching = asyncio.Lock()
        self._asked_at = -math.inf

    async def get(self, age_seconds: float = 0) -> T:
        """An answer to a question that was put at most this long before the call."""
        earliest = time.monotonic() - age_seconds
        async with self._fetching:
            if self._asked_at < earliest:
                asked_at = time.monotonic()
                self._answer = await self._fetch()
                self._asked_at = asked_at
            return self._answer


class ClusterFacts:
    def __init__(self, operator: Operator, framework_id: Callable[[], str | None]) -> None:
        self.awaited_bookings: dict[str, Booking] = {}
        """The bookings that jobs wait for, as last seen, by the role in which the jobs run."""
        self.volumes = _Shared(operator.volumes)
        self.role_tree = _Shared(self._read_role_tree)
        """Its settings and its total are current. What the roles hold may be long out of date."""
        self._role_tree = Response.GetRoleTree()
        self._operator = operator
        self._framework_id = framework_id
        self._explanations = _Shared(self._explain)
        self._borrowers = _Shared(self._list_borrowers)
        self._node_types = _Shared(self._list_node_types)
        self._node_types_seconds = 0.0

    async def booking(self, name: str) -> Booking | None:
        try:
            return await Bookings(self._operator).get(name)
        except NotFound:
            return None

    async def what_if(
        self, work: Sequence[Call.Explain.WhatIf]
    ) -> Sequence[Response.Explain.Explanation]:
        call = Call(type=Call.EXPLAIN, explain=Call.Explain(what_if=work))
        return (await self._operator.execute(call)).explain.explanations

    async def node_types(self) -> NodeTypes:
        return await self._node_types.get(self._node_types_seconds)

    async def master_view(self, jobs: Sequence[Job], age_seconds: float) -> MasterView:
        """The master is asked only for what these jobs need, and they can be shown without it."""
        explanations: Explanations = {}
        borrowers: Mapping[str, str] = {}
        with contextlib.suppress(ProrataError):
            if any(job.waiting for job in jobs):
                explanations = await self._explanations.get(age_seconds)
            if any(map(may_change_terms, jobs)):
                borrowers = await self._borrowers.get(age_seconds)
        return MasterView(time.time(), explanations, self.awaited_bookings, borrowers)

    async def used_so_far(self, job: Job) -> UsedSoFar:
        """Of its first running launches. The job can be shown without it."""
        live = job.live_launches
        running = (launch.task_id for launch in live if launch.state == "running")
        if job.running and (task_ids := list(islice(running, limits.MEASURED_TASKS))):
            framework_id = FrameworkID(value=self._framework_id() or "")
            which = Call.MeasureTasks(framework_id=framework_id, task_ids=task_ids)
            call = Call(type=Call.MEASURE_TASKS, measure_tasks=which)
            with contextlib.suppress(ProrataError, TimeoutError):
                async with asyncio.timeout(_MEASURING_SECONDS):
                    return dict((await self._operator.execute(call)).measure_tasks.used)
        return {}

    async def _read_role_tree(self) -> Response.GetRoleTree:
        known = Call.GetRoleTree(known_settings_version=self._role_tree.settings_version)
        said = await self._operator.execute(Call(type=Call.GET_ROLE_TREE, get_role_tree=known))
        if said.get_role_tree.settings_version == known.known_settings_version:
            self._role_tree.total.CopyFrom(said.get_role_tree.total)
        else:
            self._role_tree = said.get_role_tree
        return self._role_tree

    async def _list_borrowers(self) -> Mapping[str, str]:
        said = await self._operator.tasks(self._framework_id(), completed=False)
        return {
            task.task_id.value: task.role
            for task in (*said.tasks, *said.unreachable_tasks)
            if any(resource.HasField("revocable") for resource in task.resources)
        }

    async def _list_node_types(self) -> NodeTypes:
        said = await self._operator.agents()
        present = {resources_from_wire(info.resources) for info in said.recovered_agents}
        past = {resources_from_wire(agent.agent_info.resources) for agent in said.lost_agents}
        usages = set()
        for agent in said.agents:
            # Unlike its info, its total has the reservations that were made since it started.
            total = resources_from_wire(agent.total_resources)
            present.add(total)
            if agent.state == "active":
                usages.add((total, resources_from_wire(agent.allocated_resources)))
        seconds = _NODES_SECONDS + _NODES_SECONDS_PER_AGENT * len(said.agents)
        self._node_types_seconds = seconds if present else 0.0
        infos = [*said.recovered_agents, *(a.agent_info for a in (*said.agents, *said.lost_agents))]
        lack = infos[0].confinement if infos and all(map(_is_for_operators, infos)) else ""
        return NodeTypes(present, past, usages, lack)

    async def _explain(self) -> Explanations:
        said = await self._operator.explain(framework_id=self._framework_id())
        return {(each.role, each.demand_id): each for each in said}


def _is_for_operators(agent: AgentInfo) -> bool:
    return any(attribute.name == OPERATORS_ONLY_LABEL for attribute in agent.attributes)
