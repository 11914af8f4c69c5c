"""One replay: the production master, driver and job queue, over scripted agents."""

import math
import random
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import count

from prorata_core.access import ADMIN, AGENT
from prorata_core.errors import ProrataError
from prorata_core.resources import Quantities
from prorata_core.settings import Settings
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import scheduler_pb2
from prorata_core.wire.agent_link_pb2 import Order
from prorata_core.wire.master_pb2 import Call, Response
from prorata_core.wire.scheduler_pb2 import Event
from prorata_master.protocol import Master, master_id
from prorata_master.protocol.state.events import (
    AgentReported,
    Close,
    FrameworkCalled,
    OperatorCalled,
    Reply,
    Send,
)
from prorata_sim.clock import VirtualLoop
from prorata_sim.trace.agents import ScriptedAgents, registration
from prorata_sim.trace.history import History
from prorata_sim.trace.scheduler import ReplayScheduler
from prorata_sim.trace.workload import Job

_NEVER_SECONDS = 1e12
_PATIENCE_SECONDS = 3600.0
_QUEUE_LINK = 1
_UNDECLARED = "it is behind too many kinds of job that cannot start"
_NOT_ADMITTED = "the queue is full of jobs that cannot start"


class Replay:
    """Launches, updates and acknowledgements take no time."""

    def __init__(
        self,
        jobs: Sequence[Job],
        nodes: Sequence[Quantities],
        settings: Settings,
        seed: int,
        *,
        drop_waiting: bool = False,
    ) -> None:
        """With `drop_waiting`, a job that cannot start as it arrives is withdrawn."""
        dice = random.Random(seed)
        jobs = sorted(dice.sample(jobs, len(jobs)), key=lambda job: job.submitted_at)
        # Only their order counts, and Slurm's priorities are larger than a job's can be.
        ranks = {value: rank for rank, value in enumerate(sorted({job.priority for job in jobs}))}
        jobs = [job._replace(priority=ranks[job.priority]) for job in jobs]
        self._nodes = dice.sample(nodes, len(nodes))
        self._history = History(jobs, Quantities.sum(nodes))
        self._configs = {role: own.to_wire(role) for role, own in settings.roles.items()}
        self._drop_waiting = drop_waiting
        self._now = 0.0
        self._numbers = count(_QUEUE_LINK + 1)
        self._replies: dict[int, Response | ProrataError] = {}
        quiet = settings.model_copy(update={"heartbeat_interval": _NEVER_SECONDS})
        info = pb.MasterInfo(id=master_id("trace", "1"), ip=0, port=0)
        self._master = Master(quiet, info, "trace", {}, self._now)
        self._scheduler = ReplayScheduler(self._history, self._configs)
        self._agents = ScriptedAgents(self._scheduler.duration_of, settings.agent.kill_grace)

    def run(self, on_progress: Callable[[int], None] = lambda finished: None) -> History:
        with closing(VirtualLoop()) as loop:
            loop.run(self._run(on_progress))
        return self._history

    async def _run(self, on_progress: Callable[[int], None]) -> None:
        """It never waits. It is a coroutine because a framework's handlers are."""
        await self._set_up()
        idle_since = 0.0
        while True:
            upcoming = self._next_event_time()
            wake = self._master.next_wake() or math.inf
            if upcoming < math.inf:
                idle_since = upcoming
            elif wake > idle_since + _PATIENCE_SECONDS:
                break
            await self._sample_until(min(upcoming, wake))
            self._now = max(min(upcoming, wake), math.nextafter(self._now, math.inf))
            for link, report in self._agents.take_ends(self._now):
                self._master.handle(AgentReported(link, AGENT, report), self._now)
            self._scheduler.advance(self._now)
            await self._settle()
            if self._drop_waiting:
                self._scheduler.withdraw_waiting()
                await self._settle()
            on_progress(self._history.finished)
        self._master.validate()
        self._scheduler.queue.validate()
        await self._count_never_started()

    async def _set_up(self) -> None:
        self._call(self._scheduler.driver.subscription())
        configs = self._configs.values()
        await self._ask(Call(type=Call.UPDATE_ROLES, update_roles=Call.UpdateRoles(roles=configs)))
        for index, node in enumerate(self._nodes):
            report = registration(f"node-{index}", node)
            self._master.handle(AgentReported(next(self._numbers), AGENT, report), self._now)

    def _next_event_time(self) -> float:
        jobs, submitted = self._history.jobs, self._scheduler.submitted
        arrival = jobs[submitted].submitted_at if submitted < len(jobs) else math.inf
        if arrival < self._now:
            arrival = math.inf  # It waits for room in the queue, which only an end can make.
        return min(arrival, self._agents.next_end(), self._scheduler.queue.next_wake() or math.inf)

    async def _sample_until(self, time: float) -> None:
        if self._history.next_sample < time:
            tree = (await self._ask(Call(type=Call.GET_ROLE_TREE))).get_role_tree
            queues = self._scheduler.queue.role_queues
            waiting = {role: sum(group.count for group in queue) for role, queue in queues.items()}
            self._history.sample(time, tree, waiting)

    async def _count_never_started(self) -> None:
        explained = (await self._ask(Call(type=Call.EXPLAIN))).explain.explanations
        reasons = {(each.role, each.demand_id): each.reason for each in explained}
        never_started = self._history.never_started
        for role, queue in self._scheduler.queue.role_queues.items():
            places = ((role, queue.place_of(group)[0]) for group in queue)
            never_started.update(reasons.get(place, _UNDECLARED) for place in places)
        never_started[_NOT_ADMITTED] += len(self._history.jobs) - self._scheduler.submitted

    async def _settle(self) -> None:
        """Until nobody has anything more to say at this instant."""
        events: list[Event] = []
        while True:
            calls = await self._scheduler.driver.exchange(events)
            for call in calls:
                self._call(call)
            if events and not calls:
                return
            self._scheduler.queue.take_changes()  # Nothing is stored, and they would pile up.
            if not (events := self._step_master()):
                return

    def _step_master(self) -> list[Event]:
        """Returns what it has to tell the queue."""
        events = []
        for output in self._master.step(self._now).outputs:
            if isinstance(output, Reply):
                self._replies[output.request] = output.outcome
            elif isinstance(output, Close):
                raise output.error or AssertionError("the master closed a link")
            elif isinstance(output, Send) and isinstance(output.message, Order):
                self._agents.obey(output.link, output.message, self._now)
            elif isinstance(output, Send) and isinstance(output.message, Event):
                events.append(output.message)
        return events

    def _call(self, call: scheduler_pb2.Call) -> None:
        self._master.handle(FrameworkCalled(_QUEUE_LINK, ADMIN, call), self._now)

    async def _ask(self, call: Call) -> Response:
        request = next(self._numbers)
        self._master.handle(OperatorCalled(request, ADMIN, call), self._now)
        await self._settle()
        outcome = self._replies.pop(request)
        if isinstance(outcome, ProrataError):
            raise outcome
        return outcome
