"""What a framework has started, and the calls that keep its view and the master's the same."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from prorata_core.demands import check_duration
from prorata_core.errors import Conflict, quoted
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call
from prorata_sdk.task import agent_id_to_wire, to_nanoseconds
from prorata_sdk.updates import OperationState, OperationUpdate, TaskState, Update

K = TypeVar("K", bound=Hashable)

# How far back a repeated update is recognised.
_REMEMBERED = 20_000
# The master says nothing when it has listed a framework's tasks, but it answers in order. It calls
# a task that it has never heard of unknown only when no agent is left to bring news of it.
_END_OF_LIST = "prorata.io-end-of-reconciliation"


class RecentSet(Generic[K]):
    """A set that forgets its oldest members."""

    def __init__(self) -> None:
        self._members: OrderedDict[K, None] = OrderedDict()

    def add(self, member: K) -> None:
        self._members[member] = None
        if len(self._members) > _REMEMBERED:
            self._members.popitem(last=False)

    def discard(self, member: K) -> None:
        self._members.pop(member, None)

    def __contains__(self, member: K) -> bool:
        return member in self._members


@dataclass(slots=True)
class _Placement:
    agent_id: str
    role: str = ""


class Tracker:
    """The live tasks and operations. It reconciles and kills them until the master answers."""

    def __init__(self) -> None:
        self.tasks: dict[str, TaskState] = {}
        """The state of each task that has not ended."""
        self._placements: dict[str, _Placement] = {}
        self._operations: dict[str, tuple[str, OperationState]] = {}
        self._ended_tasks = RecentSet[str]()
        self._ended_operations = RecentSet[str]()
        self._kills: dict[str, int | None] = {}
        """The grace period of each kill that is under way, in nanoseconds."""
        self._time_limits: dict[str, int] = {}
        """The limits that have been changed since the launch, in nanoseconds."""

        # What the master is asked about until it answers. Dicts, to keep their order.
        self._unreconciled_tasks: dict[str, None] = {}
        self._unreconciled_operations: dict[str, None] = {}
        self._listing = False

        self._new_kills: dict[str, None] = {}
        self._new_time_limits: dict[str, None] = {}
        self._reconcile_due = False

    @property
    def unsettled(self) -> bool:
        """Whether `repeat` would have anything to send."""
        return bool(
            self._listing
            or self._unreconciled_tasks
            or self._unreconciled_operations
            or self._kills
        )

    def role_of(self, task_id: str) -> str:
        placement = self._placements.get(task_id)
        return placement.role if placement else ""

    def launched(self, task_id: str, agent_id: str, role: str) -> None:
        if task_id in self.tasks:
            raise Conflict(f"task {quoted(task_id)} has not ended; give the new one another id")
        self._ended_tasks.discard(task_id)
        self.tasks[task_id] = TaskState.STAGING
        self._placements[task_id] = _Placement(agent_id, role)

    def applied(self, operation_id: str, pool_id: str) -> None:
        self._operations[operation_id] = (pool_id, OperationState.PENDING)

    def adopt(self, task_id: str, agent_id: str) -> None:
        if task_id not in self.tasks and task_id not in self._ended_tasks:
            self.launched(task_id, agent_id, "")
            self._unreconciled_tasks[task_id] = None
            self._reconcile_due = True

    def adopt_operation(self, operation_id: str, pool_id: str) -> None:
        if operation_id not in self._operations and operation_id not in self._ended_operations:
            self.applied(operation_id, pool_id)
            self._unreconciled_operations[operation_id] = None
            self._reconcile_due = True

    def kill(self, task_id: str, grace_seconds: float | None) -> None:
        grace = None if grace_seconds is None else to_nanoseconds(grace_seconds)
        self.adopt(task_id, "")
        if task_id in self.tasks:
            self._kills[task_id] = grace
            self._new_kills[task_id] = None

    def set_time_limit(self, task_id: str, seconds: float) -> None:
        check_duration(seconds, "the time limit")
        self.adopt(task_id, "")
        if task_id in self.tasks:
            self._time_limits[task_id] = to_nanoseconds(seconds)
            self._new_time_limits[task_id] = None

    def reconcile_all(self) -> None:
        """Ask about everything again, since any launch, update or kill may have been lost."""
        self._unreconciled_tasks = dict.fromkeys(self.tasks)
        self._unreconciled_operations = dict.fromkeys(self._operations)
        self.repeat()

    def start_listing(self) -> None:
        """Ask the master also for the tasks that this tracker does not know of."""
        self._listing = self._reconcile_due = True

    def repeat(self) -> None:
        self._reconcile_due = True
        self._new_kills = dict.fromkeys(self._kills)

    def is_marker(self, status: pb.TaskStatus) -> bool:
        return status.task_id.value == _END_OF_LIST

    def end_listing(self) -> bool:
        """Note the end-of-list marker, and say whether it is this connection's first."""
        was_listing, self._listing = self._listing, False
        return was_listing

    def record(self, update: Update) -> bool:
        """Record an update, and say whether it is news. Reconciliation mostly repeats things."""
        task_id, state = update.task_id, update.state
        if task_id in self._ended_tasks:
            return False
        asked = task_id in self._unreconciled_tasks or task_id in self._kills
        if state is TaskState.UNKNOWN and not asked:
            return False  # it is about an earlier task of this id
        known = self.tasks.get(task_id)
        self._unreconciled_tasks.pop(task_id, None)
        if update.ended:
            for table in (self.tasks, self._placements, self._kills, self._new_kills):
                table.pop(task_id, None)
            self._time_limits.pop(task_id, None)
            self._ended_tasks.add(task_id)
            return True
        if task_id in self._time_limits:
            # The master knows the task now, and may not have when it was last told.
            self._new_time_limits[task_id] = None
        self.tasks[task_id] = state
        if known is None or not self._placements[task_id].agent_id:
            self._placements[task_id] = _Placement(update.agent_id)
        if state is TaskState.UNREACHABLE:
            # A master that restarts does not know whom to tell when the agent is gone for good.
            self._unreconciled_tasks[task_id] = None
        return state is not known or bool(update.status.uuid)

    def record_operation(self, update: OperationUpdate) -> bool:
        operation_id, state = update.operation_id, update.state
        if operation_id in self._ended_operations:
            return False
        pool_id, known = self._operations.pop(operation_id, (update.agent_id, None))
        self._unreconciled_operations.pop(operation_id, None)
        if update.ended:
            self._ended_operations.add(operation_id)
            return True
        self._operations[operation_id] = (pool_id, state)
        if state is not OperationState.PENDING:
            self._unreconciled_operations[operation_id] = None
        return state is not known

    def take_calls(self) -> list[Call]:
        calls = [self._kill_call(task_id) for task_id in self._new_kills]
        for task_id in self._new_time_limits:
            if limit := self._time_limits.get(task_id):
                calls.append(_time_limit_call(task_id, limit))
        self._new_time_limits = {}
        if self._reconcile_due:
            calls += self._reconcile_calls()
        self._new_kills, self._reconcile_due = {}, False
        return calls

    def _kill_call(self, task_id: str) -> Call:
        agent_id = agent_id_to_wire(self._placements[task_id].agent_id)
        kill = Call.Kill(task_id=pb.TaskID(value=task_id), agent_id=agent_id)
        if (grace := self._kills[task_id]) is not None:
            kill.kill_policy.grace_period.nanoseconds = grace
        return Call(type=Call.KILL, kill=kill)

    def _reconcile_calls(self) -> list[Call]:
        calls = []
        if self._unreconciled_tasks:  # These come first, so that a listing can leave them out.
            calls.append(call := Call(type=Call.RECONCILE))
            for id in self._unreconciled_tasks:
                task = call.reconcile.tasks.add()
                task.task_id.value = id
                if agent_id := self._placements[id].agent_id:
                    task.agent_id.value = agent_id
        if self._listing:
            marker = Call.Reconcile.Task(task_id=pb.TaskID(value=_END_OF_LIST))
            calls.append(Call(type=Call.RECONCILE, reconcile=Call.Reconcile()))
            calls.append(Call(type=Call.RECONCILE, reconcile=Call.Reconcile(tasks=[marker])))
        if self._unreconciled_operations:
            asked = Call.ReconcileOperations()
            for id in self._unreconciled_operations:
                asked.operations.add(
                    operation_id=pb.OperationID(value=id),
                    agent_id=agent_id_to_wire(self._operations[id][0]),
                )
            calls.append(Call(type=Call.RECONCILE_OPERATIONS, reconcile_operations=asked))
        return calls


def _time_limit_call(task_id: str, nanoseconds: int) -> Call:
    limit = pb.DurationInfo(nanoseconds=nanoseconds)
    update = Call.UpdateTask(task_id=pb.TaskID(value=task_id), max_completion_time=limit)
    return Call(type=Call.UPDATE_TASK, update_task=update)
