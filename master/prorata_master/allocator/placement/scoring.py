"""Which of the agents that have room is the best place for a task.

In order: the task should strand no accelerator, use an agent that has none free, leave idle agents
idle, and take the smallest hole. An accelerator is stranded if too little CPU or memory is left
beside it for the tasks that use such accelerators here.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

from prorata_core.resources import Quantities
from prorata_master.allocator.state.amounts import Amounts
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Pool
from prorata_master.allocator.state.free_index import TIERS, Tier, Vacancy

Score = tuple[int, Tier, tuple[int, ...]]
"""The lowest is the best."""

BESIDE = ("cpus", "mem")
# As in Kubernetes, a large cluster is sampled: vacancies are compared this many at a time.
_SAMPLE = 32
_MOST_STRANDING = 256


def score(state: ClusterState, vacancy: Vacancy, shape: Amounts) -> Score:
    return strands(state, vacancy, shape), vacancy.tier, vacancy.size


def strands(state: ClusterState, vacancy: Vacancy, shape: Amounts, tasks: int = 1) -> int:
    """The thousandths of accelerators that these tasks would strand."""
    name, free = vacancy.accelerator, vacancy.free
    if not name:
        return 0
    # Until such tasks have been seen, they are taken to come in the agent's own proportions.
    mix = state.accelerator_mix.get(name, vacancy.total)
    left = free[name] - shape.get(name, 0) * tasks
    before = after = 0
    for other in BESIDE:
        if other in mix:
            have = free.get(other, 0)
            before = max(before, free[name] - have * mix[name] // mix[other])
            after = max(
                after, left - (have - shape.get(other, 0) * tasks) * mix[name] // mix[other]
            )
    return max(after - before, 0)


def stranded(state: ClusterState, name: str, free: Amounts, total: Amounts) -> int:
    """The thousandths of an accelerator that are stranded already, by the measure of `strands`."""
    mix, spare = state.accelerator_mix.get(name, total), free.get(name, 0)
    usable = (free.get(other, 0) * mix[name] // mix[other] for other in BESIDE if other in mix)
    return max(spare - min(usable, default=spare), 0) if spare else 0


def best_first(state: ClusterState, shape: Quantities) -> Iterator[Pool]:
    """Every agent that has `shape` free. Nothing may be granted while this is iterated."""
    known = state.pools.index.best_for
    if best := known.get(shape):
        yield from best.agents
    for place, vacancy in enumerate(_ranked(state, state.pools.on_agents(shape.milli))):
        if not place and not vacancy.accelerator:  # Other scores change with the mix of tasks.
            known[shape] = vacancy
        if vacancy is not best:
            yield from vacancy.agents


def _ranked(state: ClusterState, shape: Amounts) -> Iterator[Vacancy]:
    stranding: list[tuple[Score, Vacancy]] = []
    for tier in TIERS:
        vacancies = state.pools.index.with_room(shape, tier)
        while sample := [*islice(vacancies, _SAMPLE)]:
            if len(sample) > 1:
                sample.sort(key=lambda vacancy: vacancy.size)
            for vacancy in sample:
                if vacancy.accelerator and strands(state, vacancy, shape):
                    stranding.append((score(state, vacancy, shape), vacancy))
                else:
                    yield vacancy
            if len(stranding) >= _MOST_STRANDING:
                yield from _drain(stranding)
    yield from _drain(stranding)


def _drain(scored: list[tuple[Score, Vacancy]]) -> Iterator[Vacancy]:
    scored.sort(key=lambda each: each[0])
    yield from (vacancy for _, vacancy in scored)
    scored.clear()
