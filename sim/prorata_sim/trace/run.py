"""One replay: the production master, scripted agents, and a queue for each role."""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count

from prorata_core.access import ADMIN, AGENT
from prorata_core.errors import ProrataError
from prorata_core.refusals import refusal_from_wire
from prorata_core.resources import Kind, Quantities, Resources
from prorata_core.resources.messages import (
    quantities_to_wire,
    resources_from_wire,
    resources_to_wire,
)
from prorata_core.roles import lineage
from prorata_core.settings import Settings
from prorata_core.wire import agent_link_pb2, master_pb2
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call, Demand, Event, RoleDemand
from prorata_master.protocol import Master, master_id
from prorata_master.protocol.state.events import (
    AgentReported,
    Close,
    FrameworkCalled,
    OperatorCalled,
    Output,
    Reply,
)
from prorata_sim.trace.history import History
from prorata_sim.trace.workload import Job

_Capability = pb.FrameworkInfo.Capability
_CAPABILITIES = (_Capability.MULTI_ROLE, _Capability.GPU_RESOURCES, _Capability.REVOCABLE_RESOURCES)
_NEVER_SECONDS = 1e12
_PATIENCE_SECONDS = 3600.0


@dataclass(slots=True)
class _Line:
    """One role's waiting jobs of one size, oldest first."""

    demand: Demand
    shape: Quantities
    jobs: deque[int] = field(default_factory=deque)
    tasks_launched: int = 0
    """Of the first job, whose gang may come in several offers."""


@dataclass(slots=True)
class _Queue:
    role: str
    link: int
    borrows: bool
    lines: dict[tuple[Quantities, int], _Line] = field(default_factory=dict)
    by_demand: dict[str, _Line] = field(default_factory=dict)


class Replay:
    """Launches, updates and acknowledgements take no time."""

    def __init__(
        self, jobs: Sequence[Job], nodes: Sequence[Quantities], settings: Settings, seed: int
    ) -> None:
        dice = random.Random(seed)
        self._jobs = sorted(dice.sample(jobs, len(jobs)), key=lambda job: job.submitted_at)
        self._now = 0.0
        self._numbers = count(1)
        self._next_job = 0
        self._ends: list[tuple[float, int, int, bool]] = []
        """Time, a tie-breaker, the job, and whether it ends by being reclaimed."""
        self._due: dict[int, int] = {}
        """Of each running job, the tie-breaker of the end that counts."""
        self._end_times: dict[int, float] = {}
        self._launches: dict[int, list[tuple[int, pb.Task]]] = {}
        self._job_of: dict[str, int] = {}
        self._changed: dict[str, None] = {}
        self._replies: dict[int, master_pb2.Response | ProrataError] = {}
        self.history = History(self._jobs, Quantities.sum(nodes))

        quiet = settings.model_copy(update={"heartbeat_interval": _NEVER_SECONDS})
        info = pb.MasterInfo(id=master_id("trace", "1"), ip=0, port=0)
        self._master = Master(quiet, info, "trace", {}, self._now)
        configs = [own.to_wire(role) for role, own in settings.roles.items()]
        update = master_pb2.Call.UpdateRoles(roles=configs)
        self._ask(master_pb2.Call(type=master_pb2.Call.UPDATE_ROLES, update_roles=update))
        self._queues: dict[str, _Queue] = {}
        self._queue_at: dict[int, _Queue] = {}
        for role in sorted({job.role for job in jobs}):
            self._subscribe(role, settings)
        for index, node in enumerate(dice.sample(nodes, len(nodes))):
            self._register(f"node-{index}", node)

    def run(self, on_progress: Callable[[int], None] = lambda finished: None) -> History:
        idle_since = 0.0
        while True:
            upcoming = self._next_event_time()
            wake = self._master.next_wake() or math.inf
            if upcoming < math.inf:
                idle_since = upcoming
            elif wake > idle_since + _PATIENCE_SECONDS:
                break
            self._sample_until(min(upcoming, wake))
            self._now = max(min(upcoming, wake), math.nextafter(self._now, math.inf))
            self._end_jobs()
            self._submit_jobs()
            self._settle()
            on_progress(self.history.completed)
        self._master.validate()
        explained = self._ask(master_pb2.Call(type=master_pb2.Call.EXPLAIN)).explain
        for each in explained.explanations:
            if line := self._queues[each.role].by_demand.get(each.demand_id):
                self.history.never_started[each.reason] += len(line.jobs)
        return self.history

    def _next_event_time(self) -> float:
        more = self._next_job < len(self._jobs)
        arrival = self._jobs[self._next_job].submitted_at if more else math.inf
        return min(arrival, self._ends[0][0] if self._ends else math.inf)

    def _sample_until(self, time: float) -> None:
        if self.history.next_sample < time:
            tree = self._ask(master_pb2.Call(type=master_pb2.Call.GET_ROLE_TREE)).get_role_tree
            waiting = {
                role: sum(len(line.jobs) for line in queue.lines.values())
                for role, queue in self._queues.items()
            }
            self.history.sample(time, tree, waiting)

    # The frameworks' side

    def _subscribe(self, role: str, settings: Settings) -> None:
        own_and_above = filter(None, map(settings.roles.get, lineage(role)))
        queue = _Queue(
            role, next(self._numbers), any(r.burst == "revocable" for r in own_and_above)
        )
        self._queues[role] = self._queue_at[queue.link] = queue
        capabilities = [_Capability(type=kind) for kind in _CAPABILITIES]
        info = pb.FrameworkInfo(user="", name=role, roles=[role], capabilities=capabilities)
        subscribe = Call.Subscribe(framework_info=info, demands=[RoleDemand(role=role)])
        self._call(queue, Call(type=Call.SUBSCRIBE, subscribe=subscribe))

    def _submit_jobs(self) -> None:
        jobs = self._jobs
        while self._next_job < len(jobs) and jobs[self._next_job].submitted_at <= self._now:
            self._line_of(jobs[self._next_job]).jobs.append(self._next_job)
            self._next_job += 1
        for role in self._changed:
            queue = self._queues[role]
            declared = RoleDemand(role=role)
            for line in sorted(
                (x for x in queue.lines.values() if x.jobs), key=lambda x: x.jobs[0]
            ):
                line.demand.count = len(line.jobs) * line.demand.gang
                declared.demands.append(line.demand)
            self._call(queue, Call(type=Call.REQUEST, request=Call.Request(demands=[declared])))
        self._changed.clear()

    def _line_of(self, job: Job) -> _Line:
        queue = self._queues[job.role]
        self._changed[job.role] = None
        if (job.shape, job.tasks) not in queue.lines:
            demand = Demand(
                id=str(len(queue.lines)),
                shape=quantities_to_wire(job.shape),
                gang=job.tasks,
                revocable=Demand.ALLOWED if queue.borrows else Demand.NEVER,
            )
            queue.lines[job.shape, job.tasks] = queue.by_demand[demand.id] = _Line(
                demand, job.shape
            )
        return queue.lines[job.shape, job.tasks]

    def _take(self, queue: _Queue, offer: pb.Offer) -> None:
        line, left = queue.by_demand[offer.demand_id], resources_from_wire(offer.resources)
        call = Call(type=Call.ACCEPT)
        call.accept.offer_ids.append(offer.id)
        launch = call.accept.operations.add(type=pb.Offer.Operation.LAUNCH).launch
        for _ in range(offer.task_count):
            part = left.take(line.shape)
            assert part, "an offer was not cut to its demand"
            left -= part
            task = launch.task_infos.add(name="", agent_id=offer.agent_id)
            task.task_id.value, task.command.value = str(next(self._numbers)), "true"
            task.resources.extend(resources_to_wire(part))
            self._job_of[task.task_id.value] = line.jobs[0]
            line.tasks_launched += 1
            if line.tasks_launched == line.demand.gang:
                line.tasks_launched = 0
                self._start(line.jobs.popleft())
        self._call(queue, call)

    def _call(self, queue: _Queue, call: Call) -> None:
        self._master.handle(FrameworkCalled(queue.link, ADMIN, call), self._now)

    # The agents' side

    def _register(self, name: str, node: Quantities) -> None:
        resources = resources_to_wire(Resources({Kind(n): amount for n, amount in node.items()}))
        info = pb.AgentInfo(hostname=name, id=pb.AgentID(value=name), resources=resources)
        report = agent_link_pb2.Report(register=agent_link_pb2.Report.Register(agent_info=info))
        self._master.handle(AgentReported(next(self._numbers), AGENT, report), self._now)

    def _start(self, job: int) -> None:
        self.history.started(job, self._now)
        self._end_at(job, self._now + self._jobs[job].duration_seconds, reclaimed=False)

    def _end_at(self, job: int, time: float, *, reclaimed: bool) -> None:
        self._due[job], self._end_times[job] = next(self._numbers), time
        heapq.heappush(self._ends, (time, self._due[job], job, reclaimed))

    def _obey(self, link: int, order: agent_link_pb2.Order) -> None:
        for item in order.launch.items:
            job = self._job_of.pop(item.task.task_id.value)
            self._job_of[item.task.launch_id] = job
            self._launches.setdefault(job, []).append((link, item.task))
        if (job := self._job_of.get(order.kill.launch_id, -1)) >= 0:
            deadline = self._now + order.kill.grace_seconds
            if deadline < self._end_times[job]:
                self._end_at(job, deadline, reclaimed=True)

    def _end_jobs(self) -> None:
        while self._ends and self._ends[0][0] <= self._now:
            _, serial, job, reclaimed = heapq.heappop(self._ends)
            if self._due.get(job) != serial:
                continue
            del self._due[job], self._end_times[job]
            for link, task in self._launches.pop(job):
                del self._job_of[task.launch_id]
                state = pb.TASK_KILLED if reclaimed else pb.TASK_FINISHED
                status = pb.TaskStatus(
                    task_id=task.task_id, agent_id=task.agent_id, state=state, uuid=b"1"
                )
                update = agent_link_pb2.Update(launch_id=task.launch_id, sequence=1, status=status)
                self._master.handle(
                    AgentReported(link, AGENT, agent_link_pb2.Report(update=update)), self._now
                )
            self.history.ended(job, self._now, completed=not reclaimed)
            if reclaimed:
                self._line_of(self._jobs[job]).jobs.appendleft(job)

    # The master's side

    def _settle(self) -> None:
        """Until nobody has anything more to say at this instant."""
        while outputs := self._master.step(self._now).outputs:
            if not sum(map(self._deliver, outputs)):
                break

    def _deliver(self, output: Output) -> bool:
        """True if it was answered."""
        if isinstance(output, Reply):
            self._replies[output.request] = output.outcome
        elif isinstance(output, Close):
            raise output.error or AssertionError("the master closed a link")
        elif isinstance(output.message, agent_link_pb2.Order):
            self._obey(output.link, output.message)
        elif isinstance(output.message, Event):
            return self._hear(self._queue_at[output.link], output.message)
        return False

    def _hear(self, queue: _Queue, event: Event) -> bool:
        if event.type == Event.OFFERS:
            for offer in event.offers.offers:
                self._take(queue, offer)
        elif event.type == Event.UPDATE:
            status = event.update.status
            assert status.uuid, f"a launch was refused: {status.message}"
            done = Call.Acknowledge(
                agent_id=status.agent_id, task_id=status.task_id, uuid=status.uuid
            )
            self._call(queue, Call(type=Call.ACKNOWLEDGE, acknowledge=done))
        elif event.type == Event.REFUSED:
            raise refusal_from_wire(event.refused.refusal)
        return event.type == Event.OFFERS

    def _ask(self, call: master_pb2.Call) -> master_pb2.Response:
        request = next(self._numbers)
        self._master.handle(OperatorCalled(request, ADMIN, call), self._now)
        self._settle()
        outcome = self._replies.pop(request)
        if isinstance(outcome, ProrataError):
            raise outcome
        return outcome
