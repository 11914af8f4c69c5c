"""Holds what processes really did against what frameworks were told. It never asks the master."""

from collections import Counter
from collections.abc import Iterable, Mapping

from prorata_core.resources import Kind, Resources, format_resources
from prorata_sdk import Offer, TaskState, Update
from prorata_sim import Process
from tests.chaos.simulation.workers import Journal

SEATS = 2


class Violation(AssertionError):
    pass


def require(condition: object, promise: str, detail: object) -> None:
    if not condition:
        raise Violation(f"{promise}: {detail}")


class Checker:
    def __init__(self, agents: Mapping[str, Resources]) -> None:
        self.agents = agents
        self.processes: dict[str, Process] = {}
        self.uuids: set[bytes] = set()
        self.node_deaths: dict[str, list[float]] = {agent_id: [] for agent_id in agents}
        self.unstored_since: dict[str, float] = {}
        """Of each agent, if its last write failed."""
        self.forgotten: set[str] = set()

    def node_died(self, agent_id: str, now: float) -> None:
        """An end that its full disk never took dies with it, and it reports that task gone."""
        self.node_deaths[agent_id].append(now)
        if (since := self.unstored_since.pop(agent_id, None)) is not None:
            own = (p for p in self.processes.values() if p.agent_id == agent_id)
            self.forgotten |= {p.task_id for p in own if not p.running and p.ended_at >= since}

    def started(self, process: Process) -> None:
        require(process.task_id not in self.processes, "no launch runs twice", process)
        self.processes[process.task_id] = process
        running = [other for other in self.processes.values() if other.running]

        beside = [other for other in running if other.agent_id == process.agent_id]
        left = self.agents[process.agent_id]
        for other in beside:
            own = _plain(other.resources)
            require(own <= left, "no agent is overcommitted", beside)
            left -= own
        devices = [d for p in beside for d in p.env["CUDA_VISIBLE_DEVICES"].split(",") if d]
        require(not _repeated(devices), "no agent is overcommitted", f"GPUs {devices}")

        seats = [seat for other in running for seat in other.units.get("seats", [])]
        paid_for = sum(other.resources.scalars["seats"] for other in running) // 1000
        fair = len(seats) == paid_for and not _repeated(seats) and max(seats, default=0) < SEATS
        require(fair, "no seat is held twice", [(p, p.units) for p in running if p.units])

        volumes = [k.volume.id for p in running for k in p.resources if k.volume and not k.shared]
        require(not _repeated(volumes), "no exclusive volume has two users", volumes)

    def sent(self, update: Update, journal: Journal) -> None:
        """Seen on the wire, since a driver hides what comes after a task's end."""
        uuid = update.status.uuid
        # A master that has restarted repeats, in order, what an agent had no acknowledgement of.
        if update.task_id in self.forgotten:
            return
        if uuid and (update.ended or uuid not in self.uuids):
            self.uuids.add(uuid)
            for _, end in journal.ends.get(update.task_id, []):
                require(update.state is end.state, "a task has one terminal state", (end, update))

    def check_journal(self, journal: Journal) -> None:
        require(not journal.open_tasks, "every task reaches a terminal state", journal.open_tasks)
        for task_id, ends in journal.ends.items():
            require(task_id in journal.launched, "only launched tasks end", ends)
            states = {update.state for _, update in ends}
            agreed = len(states) == 1 or task_id in self.forgotten
            require(agreed, "a task has one terminal state", ends)
            self._check_truth(*ends[0])
        require(not journal.open_operations, "every operation ends", journal.open_operations)
        for outcomes in journal.outcomes.values():
            require(len({o.state for o in outcomes}) == 1, "an operation ends once", outcomes)

    def check_volumes(self, journal: Journal, existing: Iterable[str]) -> None:
        """Before any has been asked to be destroyed."""
        for operation_id, outcomes in journal.outcomes.items():
            _, verb, volume_id = journal.applied[operation_id]
            if verb == "create" and outcomes[0].succeeded:
                require(volume_id in existing, "a volume that was made stays", volume_id)

    def check_no_orphans(self) -> None:
        running = [process for process in self.processes.values() if process.running]
        require(not running, "no process is orphaned", running)

    def check_all_free(self, offers: Iterable[Offer], expected: Mapping[str, Resources]) -> None:
        """`offers` are all that a lone framework is given once the work is over."""
        offered: dict[str, Resources] = {}
        for offer in offers:
            offered[offer.agent_id] = offered.get(offer.agent_id, Resources()) + offer.resources
        shown = {pool: format_resources(resources) for pool, resources in offered.items()}
        require(offered == expected, "at the end all resources are free", shown)

    def _check_truth(self, told_at: float, update: Update) -> None:
        process = self.processes.get(update.task_id)
        if process is None:
            ran = update.state in (TaskState.FINISHED, TaskState.FAILED)
            ran &= not update.message.endswith("is full")  # Nothing starts on a full disk.
            require(not ran, "what a framework is told is true", (update, "it never ran"))
            return
        over = process.ended_at is not None and process.ended_at <= told_at
        require(over, "no process is orphaned", (process, f"outlived {update}"))
        if update.task_id in self.forgotten:
            return
        # An outcome can die with its node, but in no other way.
        node_died = any(
            process.started_at <= t <= told_at for t in self.node_deaths[process.agent_id]
        )
        if node_died and update.state in (TaskState.GONE, TaskState.UNKNOWN):
            return
        state = TaskState.FAILED if process.exit_code else TaskState.FINISHED
        truth = TaskState.KILLED if process.signalled else state, process.exit_code
        told = update.state, update.exit_code
        require(told == truth, "what a framework is told is true", (update, process))


def _plain(resources: Resources) -> Resources:
    """What a task takes of its machine, however it is labelled."""
    return resources.where(lambda kind: not kind.provider).relabel(lambda kind: Kind(kind.name))


def _repeated(items: Iterable[object]) -> bool:
    return any(count > 1 for count in Counter(items).values())
