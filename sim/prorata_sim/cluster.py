"""A whole cluster in this process, on a clock that moves only when it is told to."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from prorata_core.access import ADMIN, Principal
from prorata_core.errors import Conflict, NotFound, StorageError, quoted
from prorata_core.resources import parse_resources
from prorata_core.settings import Settings, parse_settings
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call
from prorata_sdk import Driver, Framework, Operator
from prorata_sim.clients import SimulatedOperator, SimulatedTransport
from prorata_sim.clock import VirtualLoop
from prorata_sim.master import RESTART_SECONDS, SimulatedMaster
from prorata_sim.network import Faults
from prorata_sim.node import Node
from prorata_sim.process import Process

T = TypeVar("T")
F = TypeVar("F", bound=Framework)

_DEFAULT_RESOURCES = "cpus:4;mem:8GiB;disk:100GiB;ports:[31000-31999]"
# Time enough for a message, its answer and all that follows from them.
_SETTLE_SECONDS = 0.05
_POLL_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class _Run:
    task: asyncio.Task[None]
    transport: SimulatedTransport


class Cluster:
    """The production master and agents, with no Ray, no sockets and make-believe processes.

    Whatever a framework raises, in a handler or from its run, is raised from the call that was
    advancing the clock. Leaving a `with` block validates all state.
    """

    def __init__(
        self,
        settings: Settings | Mapping[str, object] | None = None,
        *,
        faults: Faults | None = None,
    ) -> None:
        """`settings` has the keys of `prorata.yaml`."""
        self.settings = (
            settings if isinstance(settings, Settings) else parse_settings(settings or {})
        )
        self.processes: list[Process] = []
        """Every one that was started, oldest first."""
        self.on_process: Callable[[Process], None] = lambda process: None
        """Set it to decide the fate of each new process, with `Process.exit`."""
        self.raise_handler_errors = True
        """Clear it to let handlers raise as they would in production."""
        self._faults = faults or Faults()
        self._loop = VirtualLoop(self._faults.commit_seconds)
        self._loop.set_exception_handler(self._on_loop_error)
        self._errors: list[BaseException] = []
        self._interrupt: asyncio.Future[None] = self._loop.create_future()
        """Done at the first error, so that the clock stops there."""
        self._master = SimulatedMaster(self._loop, self._faults, self.settings)
        self._nodes: dict[str, Node] = {}
        self._runs: dict[Framework, _Run] = {}
        self._confirmations: set[asyncio.Task[None]] = set()
        self.operator: Operator = SimulatedOperator(self._master, ADMIN)
        """From a test, call it through `wait`."""
        if roles := [own.to_wire(role) for role, own in self.settings.roles.items()]:
            self.wait(self.operator.update_roles(*roles))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                self.validate()
        finally:
            self._close()

    # Time

    @property
    def now(self) -> float:
        """In seconds since the epoch."""
        return self._loop.now

    def advance(self, seconds: float = _SETTLE_SECONDS) -> None:
        """By default, just long enough for the messages in flight to be answered."""
        self.wait(asyncio.sleep(seconds), math.inf)

    def advance_until(self, condition: Callable[[], object], timeout_seconds: float = 600) -> None:
        async def poll() -> None:
            began = self.now
            while not condition():
                await asyncio.sleep(max(_POLL_SECONDS, (self.now - began) / 1000))

        self.wait(poll(), timeout_seconds)

    def wait(self, work: Awaitable[T], timeout_seconds: float = 600) -> T:
        """Advance until `work`, such as a call of `operator`, is done."""
        task = asyncio.ensure_future(work, loop=self._loop)
        self._interrupt = self._loop.create_future()
        if not self._errors:
            either: list[asyncio.Future[Any]] = [task, self._interrupt]
            first = asyncio.wait(
                either,
                timeout=timeout_seconds if timeout_seconds < math.inf else None,
                return_when=asyncio.FIRST_COMPLETED,
            )
            self._loop.run(first)
        late = task.cancel()
        self._raise_errors()
        if late:
            raise TimeoutError(f"still waiting after {timeout_seconds:g} simulated seconds")
        return task.result()

    # Members

    def add_agent(
        self,
        resources: str = _DEFAULT_RESOURCES,
        *,
        id: str | None = None,
        labels: Mapping[str, str] | None = None,
    ) -> str:
        """Returns its id, which is also its hostname."""
        agent_id = id or f"agent-{len(self._nodes) + 1}"
        if agent_id in self._nodes:
            raise Conflict(f"there is already an agent {quoted(agent_id)}; use another id")
        self._nodes[agent_id] = Node(
            self._loop,
            self._faults,
            self._master,
            self.settings,
            agent_id,
            parse_resources(resources),
            labels or {},
            self._started,
        )
        self._settle()
        return agent_id

    def start(self, framework: F, *, principal: str = ADMIN.name) -> F:
        """Run it until it stops. A `principal` other than the admin is one of the settings."""
        transport = SimulatedTransport(self._master, self._principal(principal))
        driver = Driver(framework, patience_seconds=math.inf, transport=transport)
        own_handler = framework.on_error

        async def on_error(error: Exception) -> None:
            if self.raise_handler_errors:
                self._fail(error)
            await own_handler(error)

        framework.on_error = on_error  # type: ignore[method-assign]
        task = self._loop.create_task(driver.run())
        task.add_done_callback(self._on_done)
        self._runs[framework] = _Run(task, transport)
        self._settle()
        return framework

    def run(self, framework: F, timeout_seconds: float = 86_400) -> F:
        """Start it unless it has been, and advance until it stops."""
        if framework not in self._runs:
            self.start(framework)
        self.wait(asyncio.wait([self._runs[framework].task]), timeout_seconds)
        return framework

    @property
    def running(self) -> list[Process]:
        return [process for process in self.processes if process.running]

    # Faults

    def crash_master(self, down_seconds: float = RESTART_SECONDS) -> None:
        self._master.crash(down_seconds)

    def crash_agent(self, agent_id: str, down_seconds: float = RESTART_SECONDS) -> None:
        """Its tasks go on, and it adopts them when it is back."""
        self._node(agent_id).crash_agent(down_seconds)

    def crash_framework(self, framework: Framework) -> None:
        """As by SIGKILL: no more of its code runs. Start a new one to take over."""
        run = self._runs.pop(framework)
        run.transport.cut_off(math.inf)
        framework.on_stop = lambda: asyncio.sleep(0)  # type: ignore[method-assign]
        run.task.cancel()

    def cut_off(self, who: str | Framework, seconds: float) -> None:
        """Keep an agent, by its id, or a framework from the master for a time."""
        if isinstance(who, str):
            self._node(who).cut_off(seconds)
        else:
            self._runs[who].transport.cut_off(self._loop.time() + seconds)

    def kill_node(self, agent_id: str, confirm_seconds: float = 15) -> None:
        """Its agent and tasks die. After `confirm_seconds`, Ray tells the master so."""
        node = self._node(agent_id)
        node.die()
        task = self._loop.create_task(self._confirm(agent_id, node.node_id, confirm_seconds))
        self._confirmations.add(task)
        task.add_done_callback(self._confirmations.discard)
        task.add_done_callback(self._on_done)

    def restore_node(self, agent_id: str) -> None:
        """The machine comes back, with its disk and so with its agent's id."""
        self._node(agent_id).boot()

    def validate(self) -> None:
        """Recompute every total of the master and the agents, and assert that each was right."""
        self._raise_errors()
        for core in self._master.core, *(node.core for node in self._nodes.values()):
            if core:
                core.validate()

    async def _confirm(self, agent_id: str, node_id: str, after_seconds: float) -> None:
        await asyncio.sleep(after_seconds)
        gone = Call.MarkAgentGone(agent_id=pb.AgentID(value=agent_id), dead_node_id=node_id)
        operator = SimulatedOperator(self._master, ADMIN, patience_seconds=math.inf)
        with contextlib.suppress(NotFound):  # it died before it had registered
            while True:
                with contextlib.suppress(StorageError):
                    await operator.execute(Call(type=Call.MARK_AGENT_GONE, mark_agent_gone=gone))
                    return
                await asyncio.sleep(RESTART_SECONDS)

    def _settle(self) -> None:
        if not self._loop.is_running():
            self.advance()

    def _started(self, process: Process) -> None:
        self.processes.append(process)
        self.on_process(process)

    def _node(self, agent_id: str) -> Node:
        if agent_id not in self._nodes:
            raise NotFound(f"no agent {quoted(agent_id)}; use an id that add_agent returned")
        return self._nodes[agent_id]

    def _principal(self, name: str) -> Principal:
        if name == ADMIN.name:
            return ADMIN
        if name not in self.settings.principals:
            raise NotFound(f"no principal {quoted(name)}; add it to the settings' principals")
        granted = self.settings.principals[name]
        return Principal(name, granted.roles, granted.operator)

    def _on_done(self, task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            self._fail(error)

    def _on_loop_error(self, loop: object, context: Mapping[str, object]) -> None:
        error = context.get("exception")
        self._fail(error if isinstance(error, BaseException) else RuntimeError(context["message"]))

    def _fail(self, error: BaseException) -> None:
        self._errors.append(error)
        if not self._interrupt.done():
            self._interrupt.set_result(None)

    def _raise_errors(self) -> None:
        errors, self._errors = self._errors, []
        if errors:
            raise errors[0]

    def _close(self) -> None:
        while tasks := asyncio.all_tasks(self._loop):
            # Oldest first, so that a run's last lines of log are always in the same order.
            for task in sorted(tasks, key=lambda task: (len(task.get_name()), task.get_name())):
                task.cancel()
            self._loop.run(asyncio.wait(tasks))
        self._loop.run(self._loop.shutdown_asyncgens())
        self._loop.close()
