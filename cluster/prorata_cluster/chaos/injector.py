"""The faults that can be injected into a scratch cluster under load."""

import asyncio
import contextlib
import inspect
import os
import random
import signal
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import psutil

from prorata_agent.supervisor import shepherd
from prorata_cluster.chaos import checker, load
from prorata_cluster.chaos.event_log import EventLog
from prorata_cluster.chaos.frameworks import Frameworks
from prorata_cluster.scratch import ScratchCluster
from prorata_core.errors import Unavailable
from prorata_core.ray_glue import NODE_LABEL
from prorata_core.wire.master_pb2 import Response
from prorata_sdk import Operator

CPUS_PER_NODE = 3
HEAD_NODE = "node-1"
WORKER_NODES = ("node-2", "node-3")

ROLES = {"eng": {"weight": 2, "limit": {"cpus": 8}}, "sales": {"guarantee": {"cpus": 2}}}
PATIENCE_SECONDS = 90.0
_POLL_SECONDS = 0.05

Agent = Response.GetAgents.Agent


@dataclass(frozen=True, slots=True)
class Recovery:
    noticed_seconds: float
    recovered_seconds: float


class FaultInjector:
    """Each fault returns once the cluster has recovered, or raises `Unavailable`."""

    def __init__(self, cluster: ScratchCluster, operator: Operator, seed: int) -> None:
        self.rng = random.Random(seed)
        self.event_log = EventLog(cluster.directory / "evidence")
        self._cluster, self._operator = cluster, operator
        self.frameworks = Frameworks(cluster, ROLES, self.event_log.path, seed)
        self.faults: dict[str, Callable[[str], Awaitable[Recovery]]] = {
            "master killed": self.kill_master,
            "agent killed": self.kill_agent,
            "supervisor killed": self.kill_supervisor,
            "agent frozen": self.freeze_agent,
            "node killed": self.kill_node,
            "node frozen": self.freeze_node,
            "raylet killed": self.kill_raylet,
            "head killed": self.kill_head,
            "framework killed": self.kill_framework,
            "provider killed": self.kill_provider,
        }

    def schedule(self) -> Iterator[tuple[str, str]]:
        """Faults and their nodes, for ever. Each kind comes once before any comes again."""
        while True:
            for name in self.rng.sample(list(self.faults), len(self.faults)):
                yield name, self.rng.choice(WORKER_NODES)

    async def kill_master(self, _node: str) -> Recovery:
        """Noticed when a framework loses its stream, and recovered when offers flow again."""
        injected_at = _kill((await self._operator.master()).master_info.process_id)
        noticed = await self._seen(injected_at, "disconnected")
        back = await self._seen(noticed, "connected")
        return Recovery(noticed - injected_at, await self._seen(back, "offered") - injected_at)

    async def kill_agent(self, node: str) -> Recovery:
        info = (await self._agent(node)).agent_info
        injected_at = _kill(info.process_id)
        noticed = await self._agent_is(node, lambda a: not a.active or a.agent_info != info)
        back = await self._agent_is(node, lambda a: a.active and a.agent_info != info)
        return Recovery(
            noticed - injected_at, await self._offered_again(info.id.value, back) - injected_at
        )

    async def kill_supervisor(self, node: str) -> Recovery:
        agent_id = (await self._agent(node)).agent_info.id.value
        supervisor = await self._process(node, "prorata_agent.supervisor")
        injected_at = _kill(supervisor)
        noticed = await until(
            lambda: self._find(node, "prorata_agent.supervisor") not in (None, supervisor),
            "a new supervisor",
        )
        return Recovery(
            noticed - injected_at, await self._seen(noticed, "started", agent_id) - injected_at
        )

    async def freeze_agent(self, node: str) -> Recovery:
        """It stays frozen until its tasks are unreachable. Recovery is timed from the thaw."""
        info = (await self._agent(node)).agent_info
        injected_at = _kill(info.process_id, signal.SIGSTOP)
        try:
            noticed = await self._agent_is(node, lambda agent: not agent.active)
            await self._agent_is(node, lambda agent: agent.state == "unreachable")
        finally:
            thawed = _kill(info.process_id, signal.SIGCONT)
        return Recovery(
            noticed - injected_at, await self._offered_again(info.id.value, thawed) - thawed
        )

    async def kill_node(self, node: str) -> Recovery:
        """Recovery is timed from the start of its replacement."""
        agent_id = (await self._agent(node)).agent_info.id.value
        injected_at = time.time()
        await asyncio.to_thread(self._cluster.kill_node, node)
        noticed = await self._agent_is(node, lambda agent: not agent.active)
        await asyncio.to_thread(self._cluster.add_node, node)
        # A slow framework may only now write down an offer that is older than the fault.
        await self._agent_is(node, lambda agent: agent.active)
        return Recovery(
            noticed - injected_at, await self._offered_again(agent_id, noticed) - noticed
        )

    async def freeze_node(self, node: str) -> Recovery:
        """It stays frozen until Ray has given it up. Recovery is timed from the thaw."""
        info = (await self._agent(node)).agent_info
        async with self._no_task_dies(info.id.value):
            injected_at = time.time()
            await asyncio.to_thread(self._cluster.freeze_node, node)
            try:
                noticed = await self._agent_is(node, lambda agent: not agent.active)
                await until(lambda: info.node_id not in _living_node_ids(), "Ray's verdict")
            finally:
                thawed = time.time()
                self._cluster.thaw_node(node)
            back = await self._offered_again(info.id.value, thawed)
            await self._rejoin(node, info.node_id)
        return Recovery(noticed - injected_at, back - thawed)

    async def kill_raylet(self, node: str) -> Recovery:
        """Recovered when its agent is offered again, as a plain process."""
        info = (await self._agent(node)).agent_info
        async with self._no_task_dies(info.id.value):
            injected_at = time.time()
            self._cluster.kill_ray(node)
            noticed = await self._agent_is(node, lambda a: not a.active or a.agent_info != info)
            active = await self._agent_is(node, lambda a: a.active and a.agent_info != info)
            back = await self._offered_again(info.id.value, active)
            await self._rejoin(node, info.node_id)
        return Recovery(noticed - injected_at, back - injected_at)

    async def kill_head(self, node: str) -> Recovery:
        """Ray's head dies with the master, and `up` is run at once. Nobody is there to notice."""
        async with self._no_task_dies((await self._agent(node)).agent_info.id.value):
            self.frameworks.leave()
            injected_at = time.time()
            self._cluster.kill_ray(HEAD_NODE)
            await until(lambda: not self._cluster.record.nodes[HEAD_NODE].alive, "the head's end")
            await asyncio.to_thread(self._cluster.up)
            restarted = time.time()
            self.frameworks.join()
            back = await self._seen(restarted, "offered")
        return Recovery(0.0, back - injected_at)

    async def kill_framework(self, _node: str) -> Recovery:
        role = self.rng.choice(list(self.frameworks))

        async def subscription() -> tuple[bool, int]:
            listed = (await self._operator.frameworks()).frameworks
            found = next(each for each in listed if each.framework_info.name == role)
            return found.connected, found.reregistered_time.nanoseconds

        async def changed() -> bool:
            return await subscription() != before

        before = await subscription()
        injected_at = _kill(await asyncio.to_thread(self.frameworks[role].call, "pid"))
        noticed = await until(changed, "the framework's disconnection")
        back = await self._seen(injected_at, "connected", role)
        return Recovery(
            noticed - injected_at, await self._seen(back, "offered", role) - injected_at
        )

    async def kill_provider(self, node: str) -> Recovery:
        agent_id = (await self._agent(node)).agent_info.id

        async def is_reported(wanted: bool) -> bool:
            (seats,) = await self._operator.providers()
            return (agent_id in seats.agent_ids) == wanted

        async def is_missed() -> bool:
            if await is_reported(False):
                return True
            # Its successor may have come between two looks.
            if successor := self._find(node, load.__name__):
                with contextlib.suppress(ProcessLookupError):
                    _kill(successor)
            return False

        await until(lambda: is_reported(True), "the provider")
        injected_at = _kill(await self._process(node, load.__name__))
        noticed = await until(is_missed, "the provider's absence")
        back = await until(lambda: is_reported(True), "the provider's return")
        return Recovery(noticed - injected_at, back - injected_at)

    async def await_steady_state(self) -> None:
        """Wait until every agent has started a task and every framework has had an offer."""
        since = time.time()
        for node in (HEAD_NODE, *WORKER_NODES):
            await self._seen(since, "started", (await self._agent(node)).agent_info.id.value)
        for role in self.frameworks:
            await self._seen(since, "offered", role)

    async def finish(self) -> list[str]:
        """Stop the load, let it end, and list every promise that was broken."""

        async def all_ended() -> bool:
            workers = self.frameworks.values()
            return not any([await asyncio.to_thread(w.call, "unfinished") for w in workers])

        async def all_free() -> bool:
            return not any(role.allocated.amounts for role in (await self._operator.roles()).roles)

        for worker in self.frameworks.values():
            await asyncio.to_thread(worker.call, "go_quiet")
        broken = []
        for condition, what in [
            (all_ended, "the end of every task"),
            (all_free, "all resources to be free"),
            (lambda: not self._task_processes(), "the end of every task's processes"),
        ]:
            try:
                await until(condition, what)
            except Unavailable as error:
                broken.append(str(error))
        return broken + checker.violations(self.event_log.entries(), CPUS_PER_NODE)

    @contextlib.asynccontextmanager
    async def _no_task_dies(self, agent_id: str) -> AsyncIterator[None]:
        """The block begins as a task starts on the agent. That and all later ones must end well."""
        since = time.time()
        await self._seen(since, "started", agent_id)
        yield
        entries = [entry for entry in self.event_log.entries() if entry.time > since]
        for task_id in [
            e.details[0] for e in entries if e.what == "started" and agent_id in e.details
        ]:
            await self._seen(since, "exited", task_id)

    async def _rejoin(self, node: str, last_node_id: str) -> None:
        """Do what the nanny does on a machine of its own, and wait for the agent's new actor."""
        await asyncio.to_thread(self._cluster.add_node, node)
        await self._agent_is(node, lambda a: a.active and a.agent_info.node_id != last_node_id)

    def _task_processes(self) -> list[int]:
        """The pids of this run's tasks anywhere on the machine, whoever their parent is by now."""
        mine = str(self.event_log.path)
        everyone = psutil.process_iter(["environ"])
        return [p.pid for p in everyone if (p.info["environ"] or {}).get(load.MARK) == mine]

    def _find(self, node: str, module: str) -> int | None:
        for process in self._cluster.processes(node):
            with contextlib.suppress(psutil.Error):
                arguments = psutil.Process(process.pid).cmdline()
                # A provider's shell and the supervisor's shepherds repeat their arguments.
                if module in arguments and "-c" not in arguments and not _is_shepherd(process.pid):
                    return process.pid
        return None

    async def _process(self, node: str, module: str) -> int:
        await until(lambda: self._find(node, module), f"{module} on {node}")
        return self._find(node, module) or await self._process(node, module)

    async def _agent(self, node: str) -> Agent:
        view = await self._operator.agents()
        for agent in (*view.agents, *view.lost_agents):
            if (NODE_LABEL, node) in [(a.name, a.text.value) for a in agent.agent_info.attributes]:
                return agent
        return Agent()

    async def _agent_is(self, node: str, wanted: Callable[[Agent], bool]) -> float:
        async def holds() -> bool:
            return wanted(await self._agent(node))

        return await until(holds, f"a change in the agent of {node}")

    async def _offered_again(self, agent_id: str, since: float) -> float:
        """The offer may come just before `since`, which is only when a poll saw the agent back."""
        return await self._seen(since - 2 * _POLL_SECONDS, "offered", agent_id)

    async def _seen(self, since: float, what: str, *details: str) -> float:
        await until(lambda: self.event_log.first(since, what, *details), " ".join([*details, what]))
        return self.event_log.first(since, what, *details) or since


def _living_node_ids() -> list[str]:
    from prorata_core.ray_glue.driver import living_nodes

    return [node["NodeID"] for node in living_nodes()]


def _is_shepherd(pid: int) -> bool:
    """A shepherd that has just been forked has yet to take its name."""
    process = psutil.Process(pid)
    parent = process.parent()
    return process.name() == shepherd.NAME or bool(parent and parent.cmdline() == process.cmdline())


def _kill(pid: int, number: signal.Signals = signal.SIGKILL) -> float:
    assert pid > 0, "0 would mean this whole process group"
    injected_at = time.time()
    os.kill(pid, number)
    return injected_at


async def until(condition: Callable[[], Any], what: str) -> float:
    """Returns the time at which it was first seen to hold."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        outcome = condition()
        if await outcome if inspect.isawaitable(outcome) else outcome:
            return time.time()
        await asyncio.sleep(_POLL_SECONDS)
    raise Unavailable(f"waited {PATIENCE_SECONDS:g} s in vain for: {what}")
