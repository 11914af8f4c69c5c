"""Between the queue and its driver: orders become calls, and offers become launches."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from prorata_core import limits
from prorata_core.endpoint import join_address
from prorata_core.errors import ProrataError
from prorata_core.resources import Ranges, Resources
from prorata_core.wire import common_pb2 as pb
from prorata_jobs.core.model import Job, Launch, Placement, ReplicaGroup
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.core.services import port_names
from prorata_jobs.core.tasks import task_for
from prorata_sdk.demand import Demand
from prorata_sdk.offer import Offer
from prorata_sdk.updates import Update

# Each task carries a copy of the working directory, and an agent's tasks go in one message.
_GANG_BYTES_PER_AGENT = limits.MESSAGE_BYTES * 3 // 4


class Calls(Protocol):
    """The part of the SDK's `Driver` that takes orders."""

    @property
    def roles(self) -> tuple[str, ...]: ...
    def update(self, *, roles: Sequence[str]) -> None: ...
    def declare_all(self, demands: Sequence[Demand], role: str) -> None: ...
    def kill(self, task_id: str) -> None: ...
    def set_time_limit(self, task_id: str, seconds: float) -> None: ...


class Dispatcher:
    def __init__(self, queue: JobQueue, read_archive: Callable[[str], bytes]) -> None:
        """`read_archive` finds a working directory by its digest, or raises `OSError`."""
        self._queue = queue
        self._read_archive = read_archive
        self._declared: Counter[str] = Counter()
        """How many demands were last declared in each role."""

    def pass_on_orders(self, driver: Calls) -> None:
        if not self._queue.has_orders:
            return
        orders, roles = self._queue.take_orders(), self._queue.role_queues
        if orders.demands and set(driver.roles) != roles.keys():
            driver.update(roles=list(roles))
        # The driver limits the demands of all roles together, so those that shrink go first.
        growth = {role: len(new) - self._declared[role] for role, new in orders.demands.items()}
        for role in sorted(growth, key=growth.__getitem__):
            if role in roles:
                driver.declare_all(orders.demands[role], role)
                self._declared[role] += growth[role]
            else:
                self._declared.pop(role, None)
        for task_id in orders.kills:
            driver.kill(task_id)
        for task_id, seconds in orders.time_limits.items():
            driver.set_time_limit(task_id, seconds)

    def fill(self, offers: Sequence[Offer], now: float, *, prefetch: bool = True) -> list[Launch]:
        """Launch on offers that were cut to one demand, a whole replica group at a time."""
        role, demand = offers[0].role, offers[0].demand
        assert demand
        launches: list[Launch] = []
        trial = any(offer.trial for offer in offers)
        while waiting := self._queue.next_for(role, demand.id, trial=trial):
            size = waiting.needs.gang
            places = [offer for offer in offers for _ in range(min(offer.room, size))][:size]
            if len(places) < size or (not prefetch and places[0].leader):
                break
            launches += self._launch(waiting, places, now)
        return launches

    def _launch(self, waiting: ReplicaGroup, places: list[Offer], now: float) -> list[Launch]:
        job = waiting.job
        try:
            archive = self._read_archive(job.working_dir) if job.working_dir else None
        except OSError as error:
            self._queue.give_up(waiting, f"its working directory cannot be read: {error}", now)
            return []
        if len(places) > 1 and (problem := _why_too_large(job, archive, places)):
            self._queue.give_up(waiting, problem, now)
            return []
        leader = self._queue.live_launch(places[0].leader or "")
        parts = [offer.take() for offer in places]
        group = self._queue.begin_attempt(waiting, list(map(_placement, places, parts)), now)
        launches = group.attempts[-1].launches
        for offer, part, launch in zip(places, parts, launches, strict=True):
            if launch.address and not group.spare:  # That has the lowest of its ports.
                launch.ports = dict(zip(port_names(job.spec), _highest_ports(part), strict=False))
            launch.began_firm = not part.is_revocable
            launch.leader = leader[1] if leader else None
            try:
                offer.launch(task_for(group, launch, part, archive))
            except ProrataError as error:
                # The driver never knew of it, so no update would ever end it.
                status = pb.TaskStatus(state=pb.TASK_ERROR, message=str(error))
                status.task_id.value = launch.task_id
                self._queue.updated(Update(status), now)
        return launches


def _why_too_large(job: Job, archive: bytes | None, places: list[Offer]) -> str:
    together = max(Counter(places).values())
    if together * (len(archive or b"") + job.spec.ByteSize()) <= _GANG_BYTES_PER_AGENT:
        return ""
    return (
        f"{together} replicas on one agent need more than {_GANG_BYTES_PER_AGENT >> 20} "
        "MiB of working directory between them; use --exclude, or a shared volume"
    )


def _port_spans(part: Resources) -> list[tuple[int, int]]:
    ranges = [r for kind, r in part.items() if kind.name == "ports" and isinstance(r, Ranges)]
    return sorted(span for each in ranges for span in each.spans)


def _highest_ports(part: Resources) -> Iterator[int]:
    for first, last in reversed(_port_spans(part)):
        yield from range(last, first - 1, -1)


def _placement(offer: Offer, part: Resources) -> Placement:
    spans = _port_spans(part) if part.quantities["ports"] else []
    address = join_address(offer.ip or offer.hostname, spans[0][0]) if spans else ""
    return Placement(offer.agent_id, offer.hostname, address)
