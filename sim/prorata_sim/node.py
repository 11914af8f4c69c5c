"""A simulated machine: the production agent core, its checkpoints, and make-believe processes."""

import logging
from collections.abc import Callable, Mapping, Sequence

from prorata_agent.core import Agent, AgentConfig, effects, events
from prorata_agent.providers.pool import Pool
from prorata_agent.providers.roster import Roster, describe
from prorata_agent.runner import AgentRunner
from prorata_agent.supervisor.followers import Followers
from prorata_agent.supervisor.leases import Leases
from prorata_core import accelerators, provider_link
from prorata_core.access import AGENT
from prorata_core.errors import ProrataError, Unsupported
from prorata_core.refusals import refusal_to_wire
from prorata_core.resources import Kind, Resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.runtime import Alarm
from prorata_core.settings import Settings
from prorata_core.units import MILLI
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Provider, Report
from prorata_sim.clock import VirtualClock, VirtualLoop
from prorata_sim.master import RESTART_SECONDS, SimulatedMaster
from prorata_sim.network import Faults, FaultyStore, Link
from prorata_sim.process import Process

_log = logging.getLogger("prorata.sim.agent")

_RECONNECT_SECONDS = 0.5


class Node:
    def __init__(
        self,
        loop: VirtualLoop,
        faults: Faults,
        master: SimulatedMaster,
        settings: Settings,
        agent_id: str,
        resources: Resources,
        labels: Mapping[str, str],
        on_process: Callable[[Process], None],
    ) -> None:
        self.agent_id = agent_id
        self.resources = resources
        self.alive = False
        self._loop = loop
        self._faults = faults
        self._master = master
        self._settings = settings
        self._labels = labels
        self._on_process = on_process
        self._providers = _reports_of_providers(settings, labels)
        self._store = FaultyStore(faults, agent_id, self._dies)
        self._runner: AgentRunner | None = None
        self._boots = 0
        self._supervised: dict[str, Process] = {}
        self._followers = Followers[effects.Start]()
        self._handed_on: set[str] = set()
        self._leases = Leases()
        self._kept = b""
        self._lease_alarm = Alarm(VirtualClock(loop), self._expire_leases)
        self._link: Link[Report, Order] | None = None
        self._cut_off_until = 0.0
        self.boot()

    @property
    def core(self) -> Agent | None:
        """None while the agent is down."""
        return self._runner.core if self._runner else None

    @property
    def node_id(self) -> str:
        """As in Ray, a machine that comes back is a new node."""
        return f"{self.agent_id}-boot{self._boots}"

    def boot(self) -> None:
        if not self.alive:
            self.alive = True
            self._boots += 1
            self._start_agent()

    def die(self) -> None:
        """The agent and every process end at once. The disk stays."""
        self._end_agent()
        self.alive = False
        supervised, self._supervised = self._supervised, {}
        self._leases, self._kept = Leases(), b""
        for process in supervised.values():
            process.signal(force=True)

    def crash_agent(self, down_seconds: float = RESTART_SECONDS) -> None:
        if self.core:
            self._end_agent()
            self._loop.call_later(down_seconds, self._start_agent)

    def cut_off(self, seconds: float) -> None:
        self._cut_off_until = self._loop.now + seconds
        if self._link:
            self._link.cut()

    def _start_agent(self) -> None:
        if not self.alive or self.core:
            return
        _log.info("%s started on %s", self.agent_id, self.node_id)
        store, clock = self._store, VirtualClock(self._loop)
        self._runner = AgentRunner(
            self._config(), store, store.load(), clock, self._carry_out, self._send
        )
        self._handle(
            events.SupervisorMet(
                f"boot{self._boots}", dict.fromkeys(self._supervised, 1), self._kept
            ),
            *(self._ended(process) for process in self._supervised.values() if not process.running),
            events.ProvidersChanged(self._providers),
        )
        self._connect()

    def _end_agent(self) -> None:
        _log.info("%s died", self.agent_id)
        if self._runner:
            self._runner.halt()
        self._runner = None
        self._followers.clear()
        self._hang_up()

    def _config(self) -> AgentConfig:
        devices = {
            name: [str(number) for number in range(count)]
            for name in accelerators.NAMES
            if (count := self.resources.scalars[name] // MILLI)
        }
        info = pb.AgentInfo(
            id=pb.AgentID(value=self.agent_id),
            hostname=self.agent_id,
            ip="127.0.0.1",
            node_id=self.node_id,
            resources=resources_to_wire(self.resources),
            whole_units=sorted({"gpus", *devices}),
        )
        for name, value in self._labels.items():
            info.attributes.add(name=name, type=pb.Value.TEXT, text=pb.Value.Text(value=value))
        return AgentConfig(info, self._settings.agent, devices=devices)

    # The stream to the master

    def _connect(self) -> None:
        if self.core is None or self._link:
            return
        if self._loop.now < self._cut_off_until:
            self._loop.call_later(_RECONNECT_SECONDS, self._connect)
            return
        self._link = self._master.connect(AGENT)
        self._link.down.listen(self._on_orders, self._on_broken)
        self._handle(events.Connected())

    def _on_orders(self, orders: Sequence[Order]) -> None:
        self._handle(*map(events.OrderReceived, orders))

    def _on_broken(self, error: ProrataError | None) -> None:
        _log.info("%s lost the master: %s", self.agent_id, error)
        self._hang_up()
        self._loop.call_later(_RECONNECT_SECONDS, self._connect)
        self._handle(events.Disconnected())

    def _hang_up(self) -> None:
        if self._link:
            self._link.hang_up()
            self._link = None

    # Steps

    def _handle(self, *happened: events.Event) -> None:
        if self._runner:
            for event in happened:
                self._runner.handle(event)

    def _soon(self, event: events.Event) -> None:
        """Only for the agent that is running now. Its successor hears from the supervisor."""
        core = self.core
        self._loop.call_soon(lambda: self._handle(event) if self.core is core else None)

    def _send(self, reports: list[Report], _urgent: bool) -> None:
        if not self._dies("before the reports") and self._link:
            self._link.up.send(reports)

    def _dies(self, point: str) -> bool:
        if self.core and self._faults.crashes(self.agent_id, point):
            self.crash_agent()
        return self.core is None

    def _carry_out(self, instruction: effects.Instruction) -> None:
        if self._dies("before an instruction"):
            return
        match instruction:
            case effects.Probe() | effects.Publish():
                answer = (
                    events.Probed if isinstance(instruction, effects.Probe) else events.Published
                )
                self._soon(answer(instruction.launch_id))
            case effects.Apply(order):
                status = provider_link.finished(order.operation, order.uuid)
                ended = Report.OperationEnded(uuid=order.uuid, status=status)
                self._report(Report(operation_ended=ended))
            case effects.AnswerFile(question):
                refusal = refusal_to_wire(Unsupported("a simulated task has no files"))
                refused = Report.FileAnswer(request=question.request, refusal=refusal)
                self._report(Report(file_answer=refused))
            case effects.HangUp() if self._link:
                self._link.cut()
            case _:
                self._supervise(instruction)

    def _supervise(self, instruction: effects.Instruction) -> None:
        match instruction:
            case effects.Lease(launch_id, seconds, at):
                self._leases.grant(launch_id, seconds, at, self._loop.time())
                self._expire_leases()
            case effects.Renew(at, released):
                self._leases.renew(at, released, self._loop.time())
            case effects.Start(launch_id) if self._leases.has_expired(launch_id):
                self._soon(events.ProcessEnded(launch_id, None, signalled=True, lease_expired=True))
            case effects.Start(launch_id) if instruction.follows:
                leader, start_by = instruction.follows, instruction.start_by
                self._followers.hold(launch_id, instruction, leader, start_by)
            case effects.Start():
                self._start(instruction)
            case effects.Release(launch_id) if start := self._followers.take(launch_id):
                self._start(start)
            case effects.Recall(name) | effects.Signal(name) if self._followers.take(name):
                self._soon(events.ProcessEnded(name, None, signalled=True))
            case effects.Signal() if instruction.launch_id in self._supervised:
                self._supervised[instruction.launch_id].signal(force=instruction.force)
            case effects.Forget() if instruction.launch_id in self._supervised:
                self._leases.forget(instruction.launch_id)
                self._handed_on.discard(instruction.launch_id)
                self._supervised.pop(instruction.launch_id).signal(force=True)
            case effects.Forget(launch_id) if self._followers.take(launch_id):
                self._leases.forget(launch_id)
            case effects.Keep(data):
                self._kept = data

    def _report(self, report: Report) -> None:
        if self._link:
            self._link.up.send([report])

    def _start(self, start: effects.Start) -> None:
        process = self._supervised[start.launch_id] = Process(self._loop, start, self._on_end)
        self._soon(events.ProcessStarted(start.launch_id, pid=1))
        self._on_process(process)

    def _on_end(self, process: Process) -> None:
        if self._supervised.get(process.launch_id) is not process:
            return
        now, follower = self._loop.time(), None
        succeeded = process.exit_code == 0 and not process.signalled
        name = self._followers.next_after(process.launch_id, now)
        if succeeded and name and now < self._leases.due_at:
            follower = self._followers.take(name)
            self._handed_on.add(process.launch_id)
        self._soon(self._ended(process))
        if follower:
            self._start(follower)

    def _ended(self, process: Process) -> events.ProcessEnded:
        ended_at = process.ended_at or self._loop.now
        seconds = ended_at - process.started_at
        return events.ProcessEnded(
            process.launch_id,
            process.exit_code,
            process.signalled,
            result=process.result,
            used=(self._loop.time() - (self._loop.now - ended_at), seconds, 0.0, 0),
            lease_expired=process.signalled and self._leases.has_expired(process.launch_id),
            handed_on=process.launch_id in self._handed_on,
        )

    def _expire_leases(self) -> None:
        """As the supervisor does, whether or not the agent is up."""
        for launch_id in self._leases.expire(self._loop.time()):
            if process := self._supervised.get(launch_id):
                process.signal(force=True)
            elif self._followers.take(launch_id):
                self._soon(events.ProcessEnded(launch_id, None, signalled=True))
        self._lease_alarm.ring_by(self._leases.due_at)


def _reports_of_providers(settings: Settings, labels: Mapping[str, str]) -> list[Provider]:
    roster = Roster(lambda reports: None)
    for provider in settings.providers:
        if provider.type == "command":
            raise Unsupported(f"the provider {provider.name} is a command; simulate it as a pool")
        if not provider.runs_on(labels):
            continue
        pool = Pool(provider)
        if provider.type == "pool":
            pool.join(roster)
        else:  # only its report is used, so any provider can stand behind it
            roster.report(pool, describe(provider), Resources({Kind("disk"): provider.capacity}))
    return roster.reports
