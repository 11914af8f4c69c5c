"""The agents of a replay, which stand in for the real ones so that a year of jobs takes seconds."""

import heapq
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from prorata_agent.node import PORTS
from prorata_core.resources import Kind, Quantities, Resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Report, Update

# A limit travels as whole nanoseconds.
_ROUNDING_SECONDS = 1e-6


@dataclass(slots=True)
class _Run:
    link: int
    status: pb.TaskStatus
    """What will be reported at `ends_at`."""
    ends_at: float = math.inf


def registration(name: str, node: Quantities) -> Report:
    """Like a real agent, it has the ports on which the replicas of a gang meet."""
    amounts = {Kind("ports"): PORTS} | {Kind(resource): n for resource, n in node.items()}
    resources = resources_to_wire(Resources(amounts))
    info = pb.AgentInfo(hostname=name, id=pb.AgentID(value=name), resources=resources)
    return Report(register=Report.Register(agent_info=info))


class ScriptedAgents:
    """A task lasts as long as its job did, or until its time limit.

    One that is killed uses as much grace as it can.
    """

    def __init__(self, duration_of: Callable[[str], float], kill_grace_seconds: float) -> None:
        """`duration_of` is given a task's id."""
        self._duration_of = duration_of
        self._kill_grace_seconds = kill_grace_seconds
        self._runs: dict[str, _Run] = {}
        # A heap of times, tie-breakers and launch ids. A kill adds an earlier entry.
        self._ends: list[tuple[float, int, str]] = []
        self._serials = count()

    def obey(self, link: int, order: Order, now: float) -> None:
        for item in order.launch.items:
            task = item.task
            status = pb.TaskStatus(task_id=task.task_id, agent_id=task.agent_id)
            status.state, status.uuid = pb.TASK_FINISHED, task.launch_id.encode()
            self._runs[task.launch_id] = _Run(link, status)
            seconds = self._duration_of(task.task_id.value)
            limit_seconds = item.info.max_completion_time.nanoseconds / 1e9 or math.inf
            if seconds > limit_seconds + _ROUNDING_SECONDS:
                seconds, status.state = limit_seconds, pb.TASK_FAILED
                status.reason = pb.TaskStatus.REASON_MAX_COMPLETION_TIME_REACHED
            self._end_by(task.launch_id, now + seconds)
        if run := self._runs.get((kill := order.kill).launch_id):
            run.status.state = pb.TASK_KILLED
            if kill.HasField("reason"):
                run.status.reason = kill.reason
            stated = kill.HasField("grace_seconds")
            grace_seconds = kill.grace_seconds if stated else self._kill_grace_seconds
            self._end_by(kill.launch_id, now + grace_seconds)

    def next_end(self) -> float:
        while self._ends and self._ends[0][2] not in self._runs:
            heapq.heappop(self._ends)
        return self._ends[0][0] if self._ends else math.inf

    def take_ends(self, now: float) -> Iterator[tuple[int, Report]]:
        """The report of each task that has ended by `now`, with its agent's link."""
        while self.next_end() <= now:
            _, _, launch_id = heapq.heappop(self._ends)
            run = self._runs.pop(launch_id)
            update = Update(launch_id=launch_id, sequence=1, status=run.status)
            yield run.link, Report(update=update)

    def _end_by(self, launch_id: str, time: float) -> None:
        if time < (run := self._runs[launch_id]).ends_at:
            run.ends_at = time
            heapq.heappush(self._ends, (time, next(self._serials), launch_id))
