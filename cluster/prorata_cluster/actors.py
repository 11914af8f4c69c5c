"""Our actors on a Ray that this process has joined: placing them, and taking them off."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError, RayTaskError

from prorata_agent.actor import find_agent, stop_agent
from prorata_cluster.controller.actor import AgentPlan, ControllerActor
from prorata_cluster.controller.core import CONNECTED_STATES
from prorata_cluster.controller.loop import mark_gone
from prorata_cluster.credentials import Credentials
from prorata_cluster.masters import placing
from prorata_core.endpoint import Endpoint
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.home import Home
from prorata_core.ray_glue import DOWN, NAMESPACE, NODE_LABEL, driver, private
from prorata_core.ray_glue.driver import living_nodes
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.releases import FIRST
from prorata_jobs.service.actor import QueueActor
from prorata_master.server.actor import MasterActor
from prorata_sdk import Operator

T = TypeVar("T")

_MASTER = "master"
_QUEUE = "jobs"
# `down` must find the controller of an earlier release by this name.
_CONTROLLER = "keeper"
_POLL_SECONDS = 0.1
_START_TIMEOUT_SECONDS = 120.0
_STOP_TIMEOUT_SECONDS = 10.0


@dataclass(frozen=True, slots=True)
class Actors:
    master: Any
    """With `masters` in the settings, neither this nor the queue is an actor."""
    controller: Any
    queue: Any
    home: Home
    admin: Endpoint

    async def master_ready(self) -> None:
        if self.master:
            await self._answer("master", self.master.ready.remote())

    async def queue_ready(self) -> None:
        if self.queue:
            await self._answer("job queue", self.queue.ready.remote())
        else:
            await placing.queue_ready(self.home, self.admin)

    async def absent_agents(self, operator: Operator, patience_seconds: float) -> list[str]:
        """Wait for an agent on every node. Returns the nodes that have none in time."""
        deadline = time.monotonic() + patience_seconds
        while True:
            failures = await self._answer("node controller", self.controller.failures.remote())
            # Until a node's actor is ready, its nanny may run an agent with the earlier settings.
            ready = await self._answer("node controller", self.controller.ready_nodes.remote())
            listing = await operator.agents()
            present = {a.agent_info.node_id for a in listing.agents if a.state in CONNECTED_STATES}
            excused = (present & ready) | private.draining_nodes().keys()
            absent = {n["NodeID"]: name_of(n) for n in living_nodes() if n["NodeID"] not in excused}
            for node_id in absent.keys() & failures.keys():
                raise Unavailable(f"no agent on {absent[node_id]}: {failures[node_id]}")
            if not absent or time.monotonic() > deadline:
                return sorted(absent.values())
            await asyncio.sleep(_POLL_SECONDS)

    async def _answer(self, part: str, call: Awaitable[T]) -> T:
        try:
            return await asyncio.wait_for(call, _START_TIMEOUT_SECONDS)
        except (RayError, TimeoutError) as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, ProrataError):
                raise error.cause from None
            cause = (str(error).strip() or "it gave no answer").splitlines()[-1]
            raise Unavailable(f"the {part} did not start: {cause}; see {self.home.logs}") from None


async def stop_awaiting_agents(operator: Operator) -> None:
    """Once every node is there, those of the last run that have not come back never will."""
    for info in (await operator.agents()).recovered_agents:
        if info.node_id:
            await mark_gone(operator, info.id.value, info.node_id)


def node_ips() -> list[str]:
    return [node["NodeManagerAddress"] for node in living_nodes()]


def head_node() -> dict[str, Any]:
    if head := next(filter(private.is_head, living_nodes()), None):
        return head
    raise Unavailable("the raylet of Ray's head has died; stop Ray there, and start it again")


def ray_address() -> str:
    return str(ray.get_runtime_context().gcs_address)


def are_placed() -> bool:
    """A Ray that stores its state still lists the actors that died with its last head node."""
    placed = any(_find(name) is not None for name in (_MASTER, _CONTROLLER))
    return placed and private.deployment() in ("", DOWN, head_node()["NodeID"])


def place(
    home: Home, plan: AgentPlan, credentials: Credentials, admin: Endpoint, host: str
) -> Actors:
    """They all start at once: those that need the master keep trying until it answers."""
    settings, head_id = plan.settings, head_node()["NodeID"]
    private.set_deployment(head_id)
    # The store's password is for the masters alone.
    plan = replace(plan, settings=settings.model_copy(update={"store": None}))
    controller = _on_node(ControllerActor, _CONTROLLER, head_id).remote(
        plan, admin, home.logs / "keeper.log"
    )
    placing.start(home, settings, credentials.tokens, admin)
    if settings.masters:
        return Actors(None, controller, None, home, admin)
    master = _on_node(MasterActor, _MASTER, head_id).remote(
        settings, credentials.keyring, home.state, home.logs / "master.log", host
    )
    queue = _on_node(QueueActor, _QUEUE, head_id, get_if_exists=True, max_task_retries=-1).remote(
        admin, home, settings.logs, settings.store
    )
    return Actors(master, controller, queue, home, admin)


def kill_outdated(record: ClusterRecord, spare: Collection[str]) -> None:
    """Kill the actors that may be of release 0.1.0, which cannot hand their tasks over."""
    node_ids = set(record.behind)
    names = [_CONTROLLER] if node_ids else []
    if record.release == FIRST:
        node_ids, names = (
            {node["NodeID"] for node in living_nodes()},
            [_CONTROLLER, _QUEUE, _MASTER],
        )
    for actor in (*map(_find, names), *map(find_agent, node_ids - {*spare})):
        if actor:
            ray.kill(actor)


def remove(*, keep_tasks: bool = False, spare: Collection[str] = ()) -> set[str]:
    """End every actor of ours, and the agents' tasks unless the next actors are to adopt them.

    The agents of the nodes in `spare` stay. Returns the ids of the nodes that are known
    to have no task left.
    """
    alive = are_placed()
    if not keep_tasks:
        private.set_deployment(DOWN)
    _stop(_CONTROLLER, alive)
    # Before the agents, so that it does not take the end of its tasks for their own failure.
    _stop(_QUEUE, alive)
    node_ids = [node["NodeID"] for node in driver.all_nodes() if node["NodeID"] not in spare]
    with ThreadPoolExecutor(max_workers=64) as threads:
        emptied = list(threads.map(partial(stop_agent, keep_tasks=keep_tasks), node_ids))
    _stop(_MASTER, alive)
    return set(compress(node_ids, emptied))


@contextlib.contextmanager
def joined(home: Home, record: ClusterRecord) -> Iterator[None]:
    # Ray has workers import from the driver's directory, and the user's may hold a `queue.py`.
    with contextlib.chdir(home.path), driver.connected(record):
        yield


def _on_node(cls: type, name: str, node_id: str, **more: Any) -> Any:
    return ray.remote(cls).options(
        name=name,
        namespace=NAMESPACE,
        lifetime="detached",
        max_restarts=-1,
        num_cpus=0,
        label_selector={"ray.io/node-id": node_id},
        **more,
    )


def _find(name: str) -> Any:
    try:
        return ray.get_actor(name, NAMESPACE)
    except ValueError:
        return None


def _stop(name: str, alive: bool) -> None:
    if actor := _find(name):
        with contextlib.suppress(RayError):
            ray.get(actor.stop.remote(), timeout=_STOP_TIMEOUT_SECONDS * alive)
        ray.kill(actor)


def name_of(node: dict[str, Any]) -> str:
    return str(node["Labels"].get(NODE_LABEL) or node["NodeManagerAddress"])
