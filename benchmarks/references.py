"""Textbook schedulers, which share no code with the allocator, to hold its schedules against."""

import heapq
import math
import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice

from prorata_core.resources import Quantities
from prorata_core.units import MILLI
from prorata_sim.trace.workload import Job


@dataclass(slots=True)
class Node:
    """What is free, in thousandths."""

    cpus: int
    mem: int
    devices: list[int]

    def fits(self, cpus: int, mem: int, gpus: int) -> bool:
        if cpus > self.cpus or mem > self.mem:
            return False
        if gpus >= MILLI:
            return self.devices.count(MILLI) * MILLI >= gpus
        return gpus <= max(self.devices, default=0)

    def take(self, cpus: int, mem: int, gpus: int) -> None:
        """A fraction goes on the fullest device that holds it."""
        self.cpus -= cpus
        self.mem -= mem
        for part in [MILLI] * (gpus // MILLI) or [gpus] * bool(gpus):
            fullest = min(free for free in self.devices if free >= part)
            self.devices[self.devices.index(fullest)] -= part


Placement = Callable[[Iterator[Node], random.Random], Node | None]
"""It picks one of the nodes that have room."""


def at_random(nodes: Iterator[Node], dice: random.Random) -> Node | None:
    return dice.choice(fitting) if (fitting := list(nodes)) else None


def first_fit(nodes: Iterator[Node], dice: random.Random) -> Node | None:
    return next(nodes, None)


def best_fit(nodes: Iterator[Node], dice: random.Random) -> Node | None:
    """As Weng et al. score it: free CPUs and GPUs count alike, as parts of 128 and of 8."""
    return min(nodes, key=lambda node: node.cpus / 128 + sum(node.devices) / 8, default=None)


def pack(
    placement: Placement, nodes: Sequence[Quantities], pods: Sequence[Quantities], seed: int
) -> list[bool]:
    """Whether each pod found room. None ever ends, and none waits."""
    dice = random.Random(seed)
    free = [Node(node["cpus"], node["mem"], [MILLI] * (node["gpus"] // MILLI)) for node in nodes]
    placed, too_large = [], set()
    for pod in pods:
        size = pod["cpus"], pod["mem"], pod["gpus"]
        candidates = [] if size in too_large else free
        chosen = placement((node for node in candidates if node.fits(*size)), dice)
        if chosen:
            chosen.take(*size)
        else:
            too_large.add(size)
        placed.append(chosen is not None)
    return placed


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    index: int
    cpus: int
    limit_seconds: float


@dataclass(slots=True)
class Machine:
    """One pool of CPUs, as a scheduler may know it: by time limits, and not by run times."""

    free: int
    now: float = 0.0
    waiting: deque[Request] = field(default_factory=deque)
    deadlines: dict[Request, float] = field(default_factory=dict)
    """When each running job reaches its limit."""


Discipline = Callable[[Machine], Iterator[Request]]
"""It yields waiting jobs, each of which is started before it goes on."""


def first_come_first_served(machine: Machine) -> Iterator[Request]:
    while machine.waiting and machine.waiting[0].cpus <= machine.free:
        yield machine.waiting[0]


def whatever_fits(machine: Machine) -> Iterator[Request]:
    return (request for request in list(machine.waiting) if request.cpus <= machine.free)


def easy_backfill(machine: Machine) -> Iterator[Request]:
    """A later job may start if it cannot delay the first in line."""
    yield from first_come_first_served(machine)
    if not machine.waiting or not machine.free:
        return
    reserved_at, spare = machine.now, machine.free - machine.waiting[0].cpus
    for running, deadline in sorted(machine.deadlines.items(), key=lambda each: each[1]):
        if spare >= 0 and deadline > reserved_at:
            break
        reserved_at, spare = deadline, spare + running.cpus
    for request in list(islice(machine.waiting, 1, None)):
        if request.cpus > machine.free:
            continue
        if machine.now + request.limit_seconds <= reserved_at < math.inf:
            yield request
        elif request.cpus <= spare and reserved_at < math.inf:
            spare -= request.cpus
            yield request


def start_times(discipline: Discipline, jobs: Sequence[Job], cpus: int) -> list[float]:
    """`jobs` are in order of arrival. Each fits `cpus`, in thousandths, and ends by its limit."""
    machine, starts = Machine(cpus), [math.inf] * len(jobs)
    arrivals = deque(enumerate(jobs))
    ends: list[tuple[float, int, Request]] = []
    while arrivals or ends:
        next_arrival = arrivals[0][1].submitted_at if arrivals else math.inf
        now = machine.now = min(next_arrival, ends[0][0] if ends else math.inf)
        while ends and ends[0][0] <= now:
            _, _, ended = heapq.heappop(ends)
            machine.free += ended.cpus
            del machine.deadlines[ended]
        while arrivals and arrivals[0][1].submitted_at <= now:
            index, job = arrivals.popleft()
            limit_seconds = job.time_limit_seconds or math.inf
            machine.waiting.append(Request(index, job.shape["cpus"], limit_seconds))
        for request in discipline(machine):
            machine.waiting.remove(request)
            machine.free -= request.cpus
            machine.deadlines[request] = now + request.limit_seconds
            starts[request.index] = now
            end = now + jobs[request.index].duration_seconds
            heapq.heappush(ends, (end, request.index, request))
    return starts
