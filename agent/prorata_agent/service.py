"""An agent without Ray: the core, joined to the master, the supervisor and the disk."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import psutil

from prorata_agent.checkpoint import Checkpoint
from prorata_agent.core import AgentConfig, effects, events
from prorata_agent.core.devices import devices_in_use
from prorata_agent.core.runs import Task
from prorata_agent.drivers.choice import Drivers
from prorata_agent.drivers.environment import base_environment
from prorata_agent.drivers.execs import Execs
from prorata_agent.http import server
from prorata_agent.http.executor_api import ExecutorApi
from prorata_agent.http.operator_api import OperatorApi
from prorata_agent.keeping import Keeper
from prorata_agent.launcher import Launcher
from prorata_agent.master_link import MasterLink
from prorata_agent.node import Node, machine_id
from prorata_agent.outcomes import read_outcome, with_little_output
from prorata_agent.probes import Prober
from prorata_agent.providers import ProviderHub
from prorata_agent.runner import AgentRunner
from prorata_agent.sandboxes import reading
from prorata_agent.sandboxes.disk_watch import DiskWatch
from prorata_agent.sandboxes.layout import Sandboxes
from prorata_agent.sandboxes.private import PrivateDirectories
from prorata_agent.sandboxes.removal import Remover
from prorata_agent.supervisor import messages
from prorata_agent.supervisor.group import Supervisors
from prorata_agent.tunnels.hub import TunnelHub
from prorata_agent.work_directory import Identity, WorkDirectory
from prorata_core import rpc
from prorata_core.disk import boot_id
from prorata_core.endpoint import Endpoint
from prorata_core.resources.messages import resources_to_wire
from prorata_core.runtime import Clock
from prorata_core.settings import Settings
from prorata_core.stream_log import STREAMS, StreamLog
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

log = logging.getLogger("prorata.agent")

_SIGKILL_SECONDS = 10.0
_LAST_UPDATES_SECONDS = 1.0
# No stream takes more of a small disk than this part.
_STREAM_PART_OF_THE_DISK = 32

Reserve = Callable[[Mapping[str, set[str]]], Awaitable[Node]]
"""Given the devices that running tasks use, it takes hold of the node, and says how far it got."""


class AgentService:
    """`info` and `supervisor_pid` are there once `start` has returned."""

    info: pb.AgentInfo
    supervisor_pid: int

    def __init__(
        self,
        settings: Settings,
        endpoint: Endpoint,
        work_dir: Path,
        node: Node | None = None,
        task_environment: Mapping[str, str] | None = None,
    ) -> None:
        """`task_environment` is laid over the variables that tasks inherit."""
        self._settings = settings
        self._endpoint = endpoint
        self._directory = WorkDirectory(work_dir)
        self._node = node or Node()
        self._added_environment = {**(task_environment or {}), **settings.agent.environment}
        self._checkpoint = Checkpoint(self._directory.checkpoint)
        self._sandboxes = Sandboxes(self._directory.path)
        self._remover = Remover(self._sandboxes)
        self._private = PrivateDirectories(endpoint)
        self._parts = AsyncExitStack()
        self._devices: dict[str, list[str]] = {}
        self._errands: set[asyncio.Task[None]] = set()
        self._running = self._end_supervisor = self._end_idle_supervisor = False

    async def start(self, reserve: Reserve | None = None) -> None:
        """Returns once it has taken over what was running. The master need not be up."""
        try:
            await self._start_parts(reserve)
        except BaseException:
            await self._parts.aclose()
            raise

    @property
    def is_busy(self) -> bool:
        return self._core.has_processes

    def offer(self, node: Node) -> None:
        """Offer what is now held of the node."""
        self._describe(node)
        if self._master.connected:
            self._report(link.Report(total=link.Report.Total(resources=self.info.resources)))
        else:
            self._master.hang_up("a registration that is under way would be out of date")

    async def stop(self, *, keep_tasks: bool = False) -> None:
        """End the tasks, gracefully, and the supervisor; or leave both to the next agent."""
        if self._running and not keep_tasks:
            self._handle(events.StopRequested())
            patience_seconds = self._settings.agent.kill_grace + _SIGKILL_SECONDS
            # Files that the queue is not there to take are handed over by the next agent.
            await _until(
                lambda: self._core.launches_with_processes() <= self._keeper.held_up,
                patience_seconds,
            )
            await _until(
                lambda: not (self._master.connected and self._core.has_unacknowledged),
                _LAST_UPDATES_SECONDS,
            )
            self._end_supervisor = True
        await self._parts.aclose()

    async def hand_over(self) -> bool:
        """Stop, and end no task. Returns whether any runs; if not, the supervisor has ended too."""
        self._end_idle_supervisor = True
        await self._parts.aclose()
        return self._core.has_processes

    async def _leave_supervisor(self) -> None:
        needless = self._end_idle_supervisor and not self._core.has_processes
        await self._supervisor.stop(end_supervisor=self._end_supervisor or needless)

    async def _start_parts(self, reserve: Reserve | None) -> None:
        directory, parts, settings = self._directory, self._parts, self._settings
        await directory.acquire()
        parts.callback(directory.release)
        identity = directory.read_identity()
        records = self._checkpoint.load()
        in_use = devices_in_use(records.values())
        parts.callback(self._checkpoint.close)
        self._sandboxes.prepare()
        listener = parts.enter_context(server.bind(identity.http_port))
        port = listener.getsockname()[1]
        if port != identity.http_port:
            directory.write_identity(Identity(identity.agent_id, port))
        config = self._config(identity.agent_id, port)
        self._runner = AgentRunner(
            config, self._checkpoint, records, Clock(), self._carry_out, self._send
        )
        self._core, self._handle = self._runner.core, self._runner.handle
        self._master = MasterLink(self._endpoint, self._on_link)
        self._disk = DiskWatch(self._sandboxes, self._core, self._remover, self._handle)

        environment = base_environment(os.environ, self._added_environment)
        stream_bytes = min(
            settings.logs.stream_bytes, self._disk.space.total // _STREAM_PART_OF_THE_DISK
        )
        configuration = messages.Configure(environment, settings.agent.cpu_cap, stream_bytes)
        self._supervisor = Supervisors(
            directory.path,
            identity.agent_id,
            settings.agent,
            configuration,
            self._on_supervisor,
            self._measure_output,
        )
        self._hub = ProviderHub(
            settings,
            directory.path,
            self._node.labels,
            lambda providers: self._handle(events.ProvidersChanged(providers)),
            self._added_environment,
        )
        drivers = Drivers(settings, directory.path, self._node, environment)
        await drivers.fingerprint()
        self.info.confinement = drivers.isolation
        self._label(drivers.labels)
        self._execs = Execs(self._supervisor, directory.path)
        # Copies and terminals have a connection of their own, so the link never waits for them.
        bulk = await parts.enter_async_context(rpc.open_channel(self._endpoint))
        self._keeper = Keeper(bulk, self._endpoint, self._sandboxes)
        self._tunnels = TunnelHub(bulk, self._endpoint, self._sandboxes, self._execs, self._core)
        self._launcher = Launcher(
            self._sandboxes,
            self._supervisor,
            self._hub,
            drivers,
            self._execs,
            self._keeper,
            self._private,
            self._handle,
        )
        self._prober = Prober(self._execs)
        self._executors = ExecutorApi(self._core, self._handle, self._runner.step)
        operators = OperatorApi(self._core, self._sandboxes, self._endpoint)

        self._running = True
        parts.push_async_callback(self._leave_supervisor)
        parts.callback(self._halt)
        await self._supervisor.start()
        parts.push_async_callback(self._hub.stop)
        await self._hub.start()
        runner = await server.serve(listener, self._executors, operators)
        parts.push_async_callback(runner.cleanup)
        for stray in self._sandboxes.names() - self._core.sandboxes():
            self._remover.remove(stray)
        for ended in self._core.ended_sandboxes():
            self._remove_scratch(ended)
        self._start_errand(self._disk.run())
        interval_seconds = settings.logs.checkpoint_interval
        self._start_errand(
            self._keeper.copy_checkpoints(self._core.running_tasks, interval_seconds)
        )
        self._start_errand(drivers.collect_garbage())
        if reserve:
            self._describe(await reserve(in_use))
        self._master.start()
        parts.push_async_callback(self._master.stop)
        mechanisms = f"{self.info.isolation}; {self.info.confinement}; {drivers.images}"
        log.info("agent %s started in %s; %s", identity.agent_id, directory.path, mechanisms)

    def _config(self, agent_id: str, port: int) -> AgentConfig:
        node = self._node
        self.info = pb.AgentInfo(
            id=pb.AgentID(value=agent_id),
            hostname=node.hostname,
            port=port,
            node_id=node.id or None,
            ip=node.ip,
            process_id=os.getpid(),
            machine_id=machine_id(),
            boot_id=boot_id(),
        )
        self._describe(node)
        self.info.whole_units.extend(sorted({"gpus", *self._devices}))
        self._label(node.labels)
        user = psutil.Process().username()
        return AgentConfig(self.info, self._settings.agent, user, self._devices)

    def _label(self, labels: Mapping[str, str]) -> None:
        for name, value in sorted(labels.items()):
            self.info.attributes.add(name=name, type=pb.Value.TEXT).text.value = value

    def _describe(self, node: Node) -> None:
        """The core shares `info` and the devices, and so sees the change."""
        offered = node.offered(self._settings.agent, self._directory.path)
        self.info.ClearField("resources")
        self.info.resources.extend(resources_to_wire(offered))
        self._devices.update(node.devices(offered))

    def _halt(self) -> None:
        self._runner.step()
        self._runner.halt()
        self._running = False
        self._launcher.stop()
        self._tunnels.hang_up()
        self._remover.stop()
        for errand in self._errands:
            errand.cancel()

    # In

    def _on_link(self, event: events.Event) -> None:
        """Neither a tunnel nor a measurement changes anything that the core knows of."""
        if isinstance(event, events.OrderReceived) and event.order.HasField("open_tunnel"):
            self._tunnels.obey(event.order.open_tunnel)
            return
        if isinstance(event, events.OrderReceived) and event.order.HasField("measure"):
            self._supervisor.send(messages.Measure(event.order.measure.launch_id))
            self._supervisor.flush()
            return
        if isinstance(event, events.Disconnected):
            self._tunnels.hang_up()
        self._handle(event)

    def _on_supervisor(self, received: list[messages.Message]) -> None:
        for message in received:
            if isinstance(message, messages.Started):
                self._execs.note_start(message)
                self._handle(events.ProcessStarted(message.id, message.pid))
            elif isinstance(message, messages.Ended) and not self._execs.claim(message):
                self._on_ended(message)
            elif isinstance(message, messages.Wrote):
                self._handle(events.ProcessWrote(*message))
            elif isinstance(message, messages.Measured):
                self._on_measured(message)
            elif isinstance(message, messages.Greeting):
                self.supervisor_pid, self.info.isolation = message.pid, message.isolation
                self._on_greeting(message)

    def _on_greeting(self, greeting: messages.Greeting) -> None:
        """After `prorata down`, what its tasks saved as they were stopped is still to be kept.

        What any other lost task has left may have been cut short by a crash of the machine.
        """
        stopped = [
            (task, ended)
            for task in self._core.running_tasks()
            if task.ending and task.launch_id not in greeting.pids
            if (ended := self._keeper.noted_end(task))
        ]
        pids = greeting.pids | {task.launch_id: 0 for task, _ in stopped}
        self._handle(
            events.SupervisorMet(greeting.supervisor_id, pids, greeting.kept, greeting.lost)
        )
        for task, ended in stopped:
            self._start_errand(self._handle_once_kept(task, ended))

    def _on_ended(self, ended: messages.Ended) -> None:
        name = self._core.sandbox_of_launch(ended.id)
        if name is None:
            return
        if not ended.on_host:
            self._remove_scratch(name)
        outcome = read_outcome(ended, self._sandboxes[name], self._core.result_file(ended.id))
        task = self._core.task_of_launch(ended.id)
        if task and not task.ended and ended.on_host and ended.handed_on:
            self._private.recycle(self._sandboxes[name], checkpoint=task.kept_outputs is not None)
        if task and task.message.brief and task.kept_outputs is not None:
            outcome = with_little_output(outcome, self._sandboxes[name])
        if task and not (ended.handed_on or task.waits) and self._keeper.has_files(task):
            self._start_errand(self._handle_once_kept(task, outcome))
        elif ended.exit_code and not ended.signalled and self._disk.space.is_critical:
            self._start_errand(self._handle_once_measured(outcome))
        else:
            self._handle(outcome)

    def _on_measured(self, measured: messages.Measured) -> None:
        report = link.Report.Measured(launch_id=measured.id)
        if measured.used:
            report.used.run_seconds, report.used.cpu_seconds, peak_bytes = measured.used
            report.used.peak_memory_bytes = int(peak_bytes)
        self._report(link.Report(measured=report))

    def _measure_output(self, launch_id: str) -> list[int]:
        name = self._core.sandbox_of_launch(launch_id)
        return [StreamLog(self._sandboxes[name].output, s).size for s in STREAMS] if name else []

    def _remove_scratch(self, name: str) -> None:
        sandbox = self._sandboxes[name]
        if os.path.exists(sandbox.temporary) or os.path.exists(sandbox.layer):
            self._remover.remove_scratch(name)

    async def _handle_once_kept(self, task: Task, ended: events.ProcessEnded) -> None:
        """Whoever hears of a job's end, or starts its next attempt, thus finds its files."""
        if ended.exit_code and not ended.signalled and self._disk.space.is_critical:
            await self._disk.measure()
        if outcome := await self._keeper.keep(task, ended):
            self._handle(outcome)

    async def _handle_once_measured(self, ended: events.ProcessEnded) -> None:
        """It may have failed of a full disk, and the core is to know who filled it."""
        await self._disk.measure()
        self._handle(ended)

    # Out

    def _send(self, reports: list[link.Report], urgent: bool) -> None:
        self._supervisor.flush()
        self._master.send(reports, can_wait=not urgent)

    def _carry_out(self, instruction: effects.Instruction) -> None:
        match instruction:
            case effects.Start():
                self._launcher.start(instruction)
            case effects.Forget(launch_id):
                self._launcher.forget(launch_id)
            case effects.Release(launch_id):
                self._launcher.release(launch_id)
            case effects.RemoveSandbox(sandbox, keep_output):
                self._private.discard(self._sandboxes[sandbox])
                self._disk.remove(sandbox, keep_output=keep_output)
            case effects.Signal() | effects.Recall():
                self._launcher.end(instruction)
            case effects.Lease(launch_id, seconds, at):
                self._supervisor.send(messages.Lease(launch_id, seconds, at))
            case effects.Renew(at, released):
                self._supervisor.send(messages.Renew(at, list(released)))
            case effects.Keep(data):
                self._supervisor.send(messages.Keep(data))
            case effects.Resize():
                self._launcher.resize(instruction)
            case effects.TellExecutor():
                self._executors.tell(instruction)
            case effects.HangUp(reason):
                self._master.hang_up(reason)
            case _:
                self._start_errand(self._run_errand(instruction))

    def _start_errand(self, errand: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(errand)
        self._errands.add(task)
        task.add_done_callback(self._errands.discard)

    async def _run_errand(
        self, instruction: effects.Probe | effects.Publish | effects.Apply | effects.AnswerFile
    ) -> None:
        match instruction:
            case effects.Probe(launch_id, check):
                self._handle(events.Probed(launch_id, await self._prober.probe(launch_id, check)))
            case effects.Publish():
                await self._launcher.publish(instruction)
            case effects.Apply(order):
                status = await self._hub.apply(order)
                ended = link.Report.OperationEnded(uuid=order.uuid, status=status)
                self._report(link.Report(operation_ended=ended))
            case effects.AnswerFile(question, sandbox):
                found = self._sandboxes[sandbox] if sandbox else None
                answer = await asyncio.to_thread(reading.answer, question, found)
                self._report(link.Report(file_answer=answer))

    def _report(self, report: link.Report) -> None:
        if self._master.connected:  # or it could overtake the registration
            self._master.send([report])


async def _until(condition: Callable[[], bool], timeout_seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            while not condition():
                await asyncio.sleep(0.01)
