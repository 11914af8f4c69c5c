"""The agent's state, and the few ways in which it changes that tasks and executors share."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from prorata_agent.core.devices import choose_devices, device_counts
from prorata_agent.core.effects import Effects, Forget, Instruction, Signal
from prorata_agent.core.events import ProcessEnded
from prorata_agent.core.history import EndedLaunch, History, Subject
from prorata_agent.core.runs import Executor, Run, Task, TerminalStatus
from prorata_core.errors import quoted
from prorata_core.resources import Resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.settings.agent import AgentSettings
from prorata_core.states import Reporter, lease_expiry_message, transition
from prorata_core.units import format_size, size_in_bytes
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

Status = pb.TaskStatus

_LIMITED_RESOURCES = {
    Status.REASON_CONTAINER_LIMITATION_MEMORY: "mem",
    Status.REASON_CONTAINER_LIMITATION_DISK: "disk",
}


@dataclass(frozen=True, slots=True)
class AgentConfig:
    """What an agent is told about itself."""

    info: pb.AgentInfo
    settings: AgentSettings
    user: str = ""
    devices: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The ids that are offered, for each kind of accelerator that the node has."""


class AgentState:
    def __init__(self, config: AgentConfig, now: float) -> None:
        self.config = config
        self.now = now
        self.tasks: dict[str, Task] = {}
        """Those that are running, or have updates that are not acknowledged."""
        self.executors: dict[str, Executor] = {}
        self.history = History(config.settings.keep_sandboxes, config.settings.keep_sandboxes_for)
        self.supervisor = ""
        self.connected = False
        self.disk_overrun_at = -math.inf
        """When a task was last found to have filled the disk."""
        self.excess_before_shortage: Mapping[str, int] | None = None
        """The disk that each launch held beyond its grant, when there was last enough."""
        self.effects = Effects()
        self.due: dict[str, float] = {}
        self._changed: dict[str, Task | Executor] = {}

    def find(self, launch_id: str) -> Task | Executor | None:
        return self.tasks.get(launch_id) or self.executors.get(launch_id)

    def runs(self) -> list[Task | Executor]:
        return [*self.executors.values(), *self.tasks.values()]

    def knows(self, launch_id: str) -> bool:
        return launch_id in self.history or self.find(launch_id) is not None

    def add(self, run: Task | Executor) -> None:
        if isinstance(run, Executor):
            self.executors[run.launch_id] = run
        else:
            self.tasks[run.launch_id] = run
            if run.ended:
                return
            if run.executor in self.executors:
                self.executors[run.executor].tasks[run.launch_id] = run
        self.history.begin(run.launch_id, subject(run), run.sandbox)
        self.changed(run)

    def changed(self, run: Task | Executor) -> None:
        """Its record and its deadlines are brought up to date at the end of the step."""
        self._changed[run.launch_id] = run

    def instruct(self, instruction: Instruction) -> None:
        self.effects.instructions.append(instruction)

    def report(self, report: link.Report, *, can_wait: bool = False) -> None:
        """With no stream it is dropped: the next registration says all that must arrive."""
        if self.connected:
            self.effects.reports.append(report)
            self.effects.urgent |= not can_wait

    def log(self, run: Task | Executor, what: str) -> None:
        framework_id, name, _ = subject(run)
        self.effects.log.append(
            f"{run.KIND} {quoted(name, 255)} of framework {quoted(framework_id)} "
            f"(launch {run.launch_id}) {what}"
        )

    def take_effects(self) -> Effects:
        for launch_id, run in self._changed.items():
            kept = self.find(launch_id) is run
            self.effects.writes[run.KIND, launch_id] = run.to_record() if kept else None
            deadlines = [time for time in run.deadlines() if time is not None]
            if kept and deadlines:
                self.due[launch_id] = min(deadlines)
            else:
                self.due.pop(launch_id, None)
        self._changed.clear()
        effects, self.effects = self.effects, Effects()
        return effects

    # Updates

    def update(self, task: Task, status: Status, by: Reporter = Reporter.AGENT) -> None:
        """Complete `status`, and send it as the task's next."""
        transition(task.message, status.state, by)
        task.sequence += 1
        status.task_id.value = task.message.task_id.value
        status.agent_id.value = self.config.info.id.value
        if task.message.HasField("executor_id"):
            status.executor_id.value = task.message.executor_id.value
        status.timestamp = status.timestamp or self.now + self.history.wall_clock_ahead
        if by is Reporter.EXECUTOR:  # An executor has no say in what its task is charged.
            status.ClearField("used")
        if task.ended and not status.used.ended_at:
            status.used.CopyFrom(self.timed_end(task, self.now))
        status.uuid = status.uuid or _uuid(task)
        if status.state in (pb.TASK_STARTING, pb.TASK_RUNNING):
            self._locate(task, status.container_status)
        update = link.Update(launch_id=task.launch_id, sequence=task.sequence, status=status)
        task.unacknowledged.append(update)
        self.changed(task)
        # No resources come free, so nobody waits for the news.
        self.report(link.Report(update=update), can_wait=task.follower is not None)
        if task.ended:
            self._retire(task, status)

    def timed_end(self, task: Task, at: float) -> Status.Used:
        ended_at = at + self.history.wall_clock_ahead
        return Status.Used(ended_at=ended_at, held_seconds=task.held_seconds(at))

    def conclude(self, task: Task, ending: TerminalStatus, status: Status | None = None) -> None:
        """Send the terminal update, with whatever more `status` holds."""
        status = Status(source=Status.SOURCE_AGENT) if status is None else status
        status.state, status.message = ending.state, ending.message
        if ending.reason is not None:
            status.reason = ending.reason
        if limited := _LIMITED_RESOURCES.get(status.reason):
            status.limitation.resources.extend(
                r for r in task.message.resources if r.name == limited
            )
        self.update(task, status)

    def acknowledge(self, task: Task, sequence: int) -> None:
        if task.unacknowledged and task.unacknowledged[0].sequence <= sequence:
            task.unacknowledged = [u for u in task.unacknowledged if u.sequence > sequence]
            if task.ended and not task.unacknowledged:
                del self.tasks[task.launch_id]
            self.changed(task)

    def remember(self, run: Task | Executor) -> None:
        """Once it has ended."""
        wrote = isinstance(run, Task) and any(run.output_sizes)
        owner = run.message.principal
        past = EndedLaunch(
            run.launch_id, subject(run), run.sandbox, self.now, wrote, run.overran_disk, owner
        )
        self.history.end(past, self.effects)

    def _locate(self, task: Task, container: pb.ContainerStatus) -> None:
        executor = self.executors.get(task.executor)
        run = executor if executor and executor.custom else task
        container.executor_pid = run.pid
        container.container_id.value = run.launch_id
        if not container.network_infos:
            container.network_infos.add().ip_addresses.add(ip_address=self.config.info.ip)

    def _retire(self, task: Task, status: Status) -> None:
        task.undelivered = None
        if task.executor in self.executors:
            del self.executors[task.executor].tasks[task.launch_id]
        self.remember(task)
        self.log(task, f"ended {pb.TaskState.Name(status.state)}: {quoted(status.message, 300)}")

    # Processes

    def claim_process(self, run: Run, resources: Resources) -> None:
        run.supervisor = self.supervisor
        for name, count in device_counts(resources).items():
            in_use = (device for other in self.runs() for device in other.devices.get(name, ()))
            ids = self.config.devices.get(name, ())
            shared = self._gpu_in_slot_of(run) if name == "gpus" else []
            run.devices[name] = shared or choose_devices(ids, in_use, count)

    def _gpu_in_slot_of(self, run: Run) -> list[str]:
        """The master puts each fraction of a GPU in a slot, whose first task picks the device."""
        if run.gpu_slot is None:
            return []
        sharers = (other for other in self.runs() if other.gpu_slot == run.gpu_slot)
        return next((list(ids) for other in sharers if (ids := other.devices.get("gpus"))), [])

    def release_process(self, run: Run) -> None:
        run.supervisor, run.devices = None, {}
        self.instruct(Forget(run.launch_id))

    def schedule_kill(
        self, run: Task | Executor, ending: TerminalStatus, grace_seconds: float
    ) -> bool:
        """Set the time of SIGKILL, or bring it forward. Returns whether this is the first call."""
        force_at = self.now + grace_seconds
        first = run.ending is None
        if first:
            run.ending, run.force_at = ending, force_at
        elif run.force_at is not None:
            run.force_at = min(run.force_at, force_at)
        self.changed(run)
        return first

    def force_if_due(self, run: Task | Executor) -> None:
        if self.is_due(run.force_at):
            run.force_at = None
            self.instruct(Signal(run.launch_id, force=True))

    def is_due(self, time: float | None) -> bool:
        return time is not None and time <= self.now


def subject(run: Task | Executor) -> Subject:
    if isinstance(run, Task):
        return Subject(run.message.framework_id.value, run.message.task_id.value)
    return Subject(run.message.info.framework_id.value, run.message.info.executor_id.value, True)


def held_by(run: Task | Executor) -> Resources:
    """An executor's include those of its tasks."""
    if isinstance(run, Task):
        return resources_from_wire(run.message.resources)
    own = resources_from_wire(run.message.info.resources)
    return Resources.sum([own, *map(held_by, run.tasks.values())])


def imposed_status(run: Task | Executor, ended: ProcessEnded) -> TerminalStatus | None:
    """Why the process ended, unless it did so of its own accord."""
    # A process that fills the disk often fails of that before it can be killed.
    if run.ending and (ended.signalled or (run.overran_disk and ended.exit_code)):
        return run.ending
    if ended.lease_expired and isinstance(run, Task):
        why = lease_expiry_message(run.message.lease_seconds)
        return TerminalStatus(pb.TASK_GONE, why, Status.REASON_LEASE_EXPIRED)
    if ended.fatal_peak_bytes:
        limit = format_size(size_in_bytes(held_by(run).scalars["mem"]))
        # The supervisor of release 0.1.0 says only that it happened.
        peak_is_known = ended.fatal_peak_bytes > 1
        peak = f" at a peak of {format_size(ended.fatal_peak_bytes)}" if peak_is_known else ""
        return TerminalStatus(
            pb.TASK_FAILED,
            f"the {run.KIND} ran out of memory{peak}, with a limit of {limit}; ask for more mem",
            Status.REASON_CONTAINER_LIMITATION_MEMORY,
        )
    if not run.pid:
        return TerminalStatus(pb.TASK_FAILED, ended.error, Status.REASON_CONTAINER_LAUNCH_FAILED)
    return None


def _uuid(task: Task) -> bytes:
    return hashlib.blake2b(f"{task.launch_id}/{task.sequence}".encode(), digest_size=16).digest()
