"""The one way in: each event goes to the rule that it concerns."""

import math
from collections.abc import Mapping, Sequence

from prorata_agent.core import commands, disk, events, executors, history, launching, prefetch
from prorata_agent.core.effects import (
    AnswerFile,
    Apply,
    Effects,
    Forget,
    HangUp,
    Renew,
    Resize,
    Signal,
)
from prorata_agent.core.history import Subject
from prorata_agent.core.runs import Executor, Task, TerminalStatus
from prorata_agent.core.state import AgentConfig, AgentState, Status, held_by, subject
from prorata_core import __version__
from prorata_core.errors import NotFound
from prorata_core.records import Record, RecordKey
from prorata_core.wire import agent_link_pb2 as link
from prorata_core.wire import common_pb2 as pb

_MASTER_RECORD = ("master", "")

_STOPPED = TerminalStatus(pb.TASK_GONE, "the agent was stopped", Status.REASON_AGENT_REMOVED)
_SHUT_DOWN = TerminalStatus(
    pb.TASK_KILLED, "its executor was shut down", Status.REASON_EXECUTOR_TERMINATED
)
_NEVER_STARTED = TerminalStatus(
    pb.TASK_DROPPED,
    "the agent or its supervisor restarted before it could start",
    Status.REASON_AGENT_RESTARTED,
)
_UNSUPERVISED = TerminalStatus(
    pb.TASK_GONE,
    "its supervisor or its node died, and what was left of it has been killed",
    Status.REASON_EXECUTOR_TERMINATED,
)


class Agent:
    """Call `handle` for each event, then `step`, and `step` again at `next_wake`.

    Times are seconds on the machine's monotonic clock, which lasts as long as any task does.
    """

    def __init__(
        self,
        config: AgentConfig,
        records: Mapping[RecordKey, Record],
        now: float,
        wall_clock_ahead: float = 0.0,
    ) -> None:
        """`records` are all that earlier steps wrote, in the order of their first writing."""
        self._state = AgentState(config, now)
        self._state.history.wall_clock_ahead = wall_clock_ahead
        self._providers: Sequence[link.Provider] = ()
        self._must_register = self._registered = False
        self._stopping = False
        self.restore(records)

    def restore(self, records: Mapping[RecordKey, Record]) -> None:
        """Start from these records instead. Only before `SupervisorMet`."""
        earlier = self._state
        self._state = state = AgentState(earlier.config, earlier.now)
        state.history.wall_clock_ahead = earlier.history.wall_clock_ahead
        self._master = records.get(_MASTER_RECORD, {"store_id": "", "epoch": 0})
        for (kind, launch_id), record in records.items():
            if kind == history.KIND:
                state.history.restore(launch_id, record)
        for cls in Executor, Task:
            for (kind, launch_id), record in records.items():
                if kind == cls.KIND:
                    state.add(cls.from_record(launch_id, record))
        for task in prefetch.waiting(state):
            state.tasks[task.message.follows].follower = task

    def handle(self, event: events.Event, now: float) -> None:
        self._state.now = now
        match event:
            case events.OrderReceived():
                self._on_order(event.order)
            case events.ProcessStarted() | events.ProcessWrote() | events.ProcessEnded():
                self._on_process(event)
            case events.DiskMeasured():
                self._on_disk(event)
            case events.WallClockSet():
                self._state.history.wall_clock_ahead = event.ahead_seconds
                self._report_clock()  # A suspend looks like this too.
            case events.SupervisorMet():
                self._on_supervisor(event)
            case events.Connected() | events.Disconnected():
                self._on_stream(opened=isinstance(event, events.Connected))
            case events.ProvidersChanged():
                self._providers = event.providers
                changed = link.Report.Providers(providers=event.providers)
                self._state.report(link.Report(providers=changed))
            case events.StopRequested():
                self._stop()
            case events.Probed() | events.Published():
                self._on_answer(event)
            case events.ExecutorCalled() | events.ExecutorLeft():
                self._on_executor(event)

    def step(self, now: float) -> Effects:
        state = self._state
        state.now = now
        for launch_id in [launch_id for launch_id, time in state.due.items() if time <= now]:
            self._on_due(launch_id)
        for executor in [e for e in state.executors.values() if not e.tasks and not e.custom]:
            executors.retire(state, executor, 0, now)
        self._register_if_ready()
        state.history.collect(now, state.effects)
        return state.take_effects()

    def next_wake(self) -> float | None:
        times = list(self._state.due.values())
        if (collection := self._state.history.next_collection()) is not None:
            times.append(collection)
        return min(times, default=None)

    def validate(self) -> None:
        state = self._state
        for task in state.tasks.values():
            waiting = [update.sequence for update in task.unacknowledged]
            assert waiting == list(range(task.sequence - len(waiting) + 1, task.sequence + 1))
            if task.ended:
                assert waiting
                assert task.supervisor is None
                assert not task.devices
            elif task.waits:
                assert task.supervisor is not None
                assert state.tasks[task.message.follows].follower is task
            else:
                assert (task.supervisor is None) == (self._custom_executor(task) is not None)
        for executor in state.executors.values():
            live = {t.launch_id for t in state.tasks.values() if not t.ended}
            own = {i for i in live if state.tasks[i].executor == executor.launch_id}
            assert set(executor.tasks) == own
        assert all(state.find(launch_id) for launch_id in state.due)

    # Questions

    @property
    def info(self) -> pb.AgentInfo:
        return self._state.config.info

    @property
    def has_processes(self) -> bool:
        return bool(self.launches_with_processes())

    @property
    def has_unacknowledged(self) -> bool:
        return any(task.unacknowledged for task in self._state.tasks.values())

    def result_file(self, launch_id: str) -> str:
        """The path in its sandbox whose content `ProcessEnded` is to carry, if there is one."""
        task = self._state.tasks.get(launch_id)
        return task.result_file if task else ""

    def launches_with_processes(self) -> set[str]:
        return {run.launch_id for run in self._state.runs() if run.supervisor is not None}

    def running_task(self, framework_id: str, task_id: str) -> Task | None:
        """Only one whose command the agent runs itself."""
        wanted = Subject(framework_id, task_id)
        return next((task for task in self.running_tasks() if subject(task) == wanted), None)

    def running_tasks(self) -> list[Task]:
        return [task for task in self._state.tasks.values() if task.pid and not task.ended]

    def task_of_launch(self, launch_id: str) -> Task | None:
        return self._state.tasks.get(launch_id)

    def executor_launch(self, framework_id: str, executor_id: str) -> str:
        for executor in self._state.executors.values():
            if executor.custom and subject(executor) == (framework_id, executor_id, True):
                return executor.launch_id
        raise NotFound("no such executor is running on this agent")

    def sandbox_of(self, framework_id: str, name: str) -> str | None:
        """That of the latest task with this id or, if there is none, of the latest executor."""
        find = self._state.history.sandbox_of
        return find(Subject(framework_id, name)) or find(Subject(framework_id, name, True))

    def sandbox_subject(self, sandbox: str) -> Subject | None:
        return self._state.history.subject_of(sandbox)

    def sandboxes(self) -> set[str]:
        """All that are in use or kept."""
        return self._state.history.kept_sandboxes() | {r.sandbox for r in self._state.runs()}

    def ended_sandboxes(self) -> set[str]:
        in_use = {run.sandbox for run in self._state.runs() if run.supervisor is not None}
        return self._state.history.kept_sandboxes() - in_use

    def executor_launches(self) -> list[str]:
        return [name for name, executor in self._state.executors.items() if executor.custom]

    def pid_of(self, launch_id: str) -> int | None:
        """0 until its process has started, and None once it is gone."""
        run = self._state.find(launch_id)
        return run.pid if run else None

    def sandbox_of_launch(self, launch_id: str) -> str | None:
        run = self._state.find(launch_id)
        return run.sandbox if run else None

    def disk_grants(self, disk_bytes: int) -> dict[str, disk.DiskGrant]:
        return disk.grants(self._state, disk_bytes)

    # The master

    def _on_stream(self, *, opened: bool) -> None:
        state = self._state
        for task in prefetch.waiting(state):
            prefetch.recall(state, task)
        state.effects.reports.clear()
        state.connected = self._registered = False
        self._must_register = opened
        self._register_if_ready()

    def _register_if_ready(self) -> None:
        """A new master knows of no chain, so each follower must first have started or not."""
        state = self._state
        if not self._must_register or prefetch.waiting(state):
            return
        state.connected, self._must_register = True, False
        register = link.Report.Register(
            agent_info=state.config.info,
            version=__version__,
            epoch=self._master["epoch"],
            store_id=self._master["store_id"],
            providers=self._providers,
            prefetches=True,
            executors=[executor.message for executor in state.executors.values()],
        )
        for task in state.tasks.values():
            register.tasks.add(
                task=task.message, unacknowledged=task.unacknowledged, sequence=task.sequence
            )
        for run in (*state.executors.values(), *(t for t in state.tasks.values() if not t.ended)):
            if (seconds := run.held_seconds(state.now)) is not None:
                register.held_seconds[run.launch_id] = seconds
        state.report(link.Report(register=register))
        for task in state.tasks.values():
            commands.report_output(state, task)

    def _on_registered(self, order: link.Order.Registered) -> None:
        state, seen = self._state, self._master["epoch"]
        if order.store_id == self._master["store_id"] and order.epoch < seen:
            self._on_stream(opened=False)
            state.instruct(HangUp(f"the master of epoch {order.epoch} was replaced by {seen}"))
        elif state.connected:
            self._registered = True
            self._master = {"store_id": order.store_id, "epoch": order.epoch}
            state.effects.writes[_MASTER_RECORD] = self._master
            state.effects.log.append(f"registered with the master of epoch {order.epoch}")

    def _on_order(self, order: link.Order) -> None:
        state, kind = self._state, order.WhichOneof("order")
        if kind == "registered":
            self._on_registered(order.registered)
        elif not self._registered:
            return
        elif kind == "acknowledge" and (task := state.tasks.get(order.acknowledge.launch_id)):
            state.acknowledge(task, order.acknowledge.sequence)
        elif kind == "launch":
            launching.launch(state, order.launch, stopping=self._stopping)
        elif kind == "kill" and (task := state.tasks.get(order.kill.launch_id)):
            self._on_kill(task, order.kill)
        elif kind == "renew":
            state.instruct(Renew(order.renew.at, list(order.renew.released)))
            self._report_clock()
        elif kind == "time_limit" and (task := state.tasks.get(order.time_limit.launch_id)):
            commands.set_time_limit(state, task, order.time_limit.seconds)
        elif kind == "apply":
            state.instruct(Apply(order.apply))
        elif kind == "file_question":
            asked = order.file_question
            state.instruct(AnswerFile(asked, self.sandbox_of(asked.framework_id, asked.task_id)))
        elif executor := state.executors.get(order.shutdown_executor.launch_id):
            self._shut_down(executor, _SHUT_DOWN)
        elif executor := state.executors.get(order.framework_message.launch_id):
            executors.pass_message(state, executor, order.framework_message.data)

    def _report_clock(self) -> None:
        """The runner reads it as the report is sent."""
        self._state.report(link.Report(clock=link.Report.Clock()))

    def _on_kill(self, task: Task, order: link.Order.Kill) -> None:
        grace = order.grace_seconds if order.HasField("grace_seconds") else task.grace_seconds
        if order.HasField("max_grace_seconds"):
            grace = min(grace, order.max_grace_seconds)
        reason = order.reason if order.HasField("reason") else None
        ending = TerminalStatus(pb.TASK_KILLED, order.message or "the task was killed", reason)
        self._kill(task, ending, max(0.0, grace))

    def _kill(self, task: Task, ending: TerminalStatus, grace_seconds: float) -> None:
        if task.ended:
            return
        if executor := self._custom_executor(task):
            executors.kill(self._state, executor, task, ending, grace_seconds)
        else:
            commands.kill(self._state, task, ending, grace_seconds)

    def _shut_down(self, executor: Executor, ending: TerminalStatus) -> None:
        if executor.custom:
            executors.shut_down(self._state, executor, ending)
            return
        executor.ending = ending
        self._state.changed(executor)
        for task in list(executor.tasks.values()):
            self._kill(task, ending, min(task.grace_seconds, executor.grace_seconds))

    def _stop(self) -> None:
        self._stopping = True
        for run in self._state.runs():
            if run.supervisor is not None:
                if isinstance(run, Executor):
                    executors.shut_down(self._state, run, _STOPPED)
                else:
                    commands.kill(self._state, run, _STOPPED, run.grace_seconds)
                self._state.schedule_kill(run, _STOPPED, self._state.config.settings.kill_grace)

    # Processes

    def _on_supervisor(self, met: events.SupervisorMet) -> None:
        state = self._state
        state.supervisor, lost = met.supervisor_id, set(met.lost)

        def may_have_run(run: Task | Executor) -> bool:
            """A supervisor forgets nothing unasked, so what its own has no word of never began."""
            return run.supervisor != met.supervisor_id or run.launch_id in lost

        for task in prefetch.waiting(state):
            if task.launch_id not in met.pids:
                prefetch.give_back(state, task, _UNSUPERVISED if may_have_run(task) else None)
        supervised = {run.launch_id: run for run in state.runs() if run.supervisor is not None}
        for launch_id in (*met.pids, *met.lost):
            if launch_id not in supervised:
                state.instruct(Forget(launch_id))
        for launch_id, run in supervised.items():
            if launch_id in met.pids:
                self._adopt(run, met.pids[launch_id])
                continue
            ending = _UNSUPERVISED if may_have_run(run) else _NEVER_STARTED
            if ending is _UNSUPERVISED:
                self._stop_timing(run)
            if isinstance(run, Task):
                commands.finish(state, run, ending)
            else:
                executors.finish(state, run, ending, None, state.now)

    def _stop_timing(self, lost: Task | Executor) -> None:
        """The machine may have rebooted, and the steady clock then began anew."""
        executor = lost if isinstance(lost, Executor) else self._state.executors.get(lost.executor)
        for run in (executor, *executor.tasks.values()) if executor else (lost,):
            run.held_since = math.inf

    def _adopt(self, run: Task | Executor, pid: int) -> None:
        """Do again whatever may have been stored but not done when the agent died."""
        state = self._state
        if run.waits:
            run.pid = pid  # It is taken up at its leader's end, which is the next news.
        elif pid:
            self._on_started(run.launch_id, pid)
        if run.ending and (run.force_at is None or isinstance(run, Task)):
            state.instruct(Signal(run.launch_id, force=run.force_at is None))
        if isinstance(run, Task):
            commands.resume_probing(state, run)
            return
        executors.await_subscription(state, run)
        state.instruct(Resize(run.launch_id, held_by(run)))
        while task := next((task for task in run.tasks.values() if task.publishing), None):
            executors.withdraw(state, run, task, _NEVER_STARTED)

    def _on_process(
        self, event: events.ProcessStarted | events.ProcessWrote | events.ProcessEnded
    ) -> None:
        if isinstance(event, events.ProcessStarted):
            self._on_started(event.launch_id, event.pid)
        elif isinstance(event, events.ProcessEnded):
            self._on_ended(event)
        elif task := self._state.tasks.get(event.launch_id):
            task.output_sizes = event.output_sizes
            commands.report_output(self._state, task)

    def _on_disk(self, measured: events.DiskMeasured) -> None:
        """There is no grace, in which they would go on writing."""
        for run, ending in disk.on_measured(self._state, measured):
            self._state.schedule_kill(run, ending, 0)
            self._state.force_if_due(run)

    def _on_started(self, launch_id: str, pid: int) -> None:
        run = self._state.find(launch_id)
        if run is None or run.supervisor is None or run.pid:
            return
        if isinstance(run, Task):
            commands.on_started(self._state, run, pid)
        else:
            executors.on_started(self._state, run, pid)

    def _on_ended(self, ended: events.ProcessEnded) -> None:
        run = self._state.find(ended.launch_id)
        if run is None or run.supervisor is None:
            return
        if isinstance(run, Task):
            commands.on_ended(self._state, run, ended)
        else:
            executors.on_ended(self._state, run, ended)

    def _on_due(self, launch_id: str) -> None:
        state = self._state
        run = state.find(launch_id)
        if run is None or (isinstance(run, Task) and run.ended):
            return
        state.changed(run)
        if isinstance(run, Executor):
            executors.on_due(state, run)
        elif executor := self._custom_executor(run):
            executors.on_task_due(state, executor, run)
        else:
            commands.on_due(state, run)

    def _on_answer(self, event: events.Probed | events.Published) -> None:
        task = self._state.tasks.get(event.launch_id)
        if task is None or task.ended:
            return
        if isinstance(event, events.Probed):
            commands.on_probed(self._state, task, event.problem)
        elif task.publishing and (executor := self._custom_executor(task)):
            executors.on_published(self._state, executor, task, event.error)

    def _on_executor(self, event: events.ExecutorCalled | events.ExecutorLeft) -> None:
        executor = self._state.executors.get(event.launch_id)
        if isinstance(event, events.ExecutorLeft):
            if executor and executor.subscribed:
                executors.await_subscription(self._state, executor)
        elif executor:
            executors.on_call(self._state, executor, event.call)
        else:
            raise NotFound("the executor has ended")

    def _custom_executor(self, task: Task) -> Executor | None:
        executor = self._state.executors.get(task.executor)
        return executor if executor and executor.custom else None
