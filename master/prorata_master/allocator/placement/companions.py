"""Keeping a guarantee usable: it needs whole accelerators, with CPUs and memory beside them."""

from __future__ import annotations

import math
from bisect import bisect_right
from itertools import chain

from prorata_core.units import MILLI
from prorata_master.allocator.placement.scoring import BESIDE
from prorata_master.allocator.state.amounts import Amounts, Tally, accelerator_in, add
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import Pool, Role
from prorata_master.allocator.state.gpu_slots import GPUS, is_fraction, usable_gpus

_MOST_ON_AN_AGENT = 16 * MILLI


class Companions:
    """What other roles' unmet guarantees need beside one kind of accelerator, for one placer."""

    def __init__(self, state: ClusterState, role: Role, group: DemandGroup, name: str) -> None:
        self._state = state
        self._shape = shape = group.shape
        self.name = name
        self.roles: list[Role] = []
        # Each resource is kept by what a guarantee names: so much of that for so many accelerators.
        self._proportions: dict[tuple[str, str], tuple[int, int]] = {}
        self._required = 0
        self._spare: int | None = None
        self._most_lost = group.demand.gang * _MOST_ON_AN_AGENT
        # CPUs that a guarantee does not name are not kept from a role that is guaranteed them.
        self._keeps_unnamed = not any(
            other in node.unmet for node in role.quota_ancestors for other in BESIDE
        )
        # A task that its own guarantee covers does not wait for those of others.
        covered = name in shape and any(name in node.unmet for node in role.quota_ancestors)
        if covered and not _may_open_too_many(state, shape):
            return
        for other in state.tree.under_guarantee:
            if name in other.unmet and other not in role.path:
                if covered:
                    self._required += _whole(other.unmet[name])
                    self.roles.append(other)
                else:
                    self._require(other)

    def most_tasks(self, agent: Pool, most: int) -> int:
        """How many tasks, up to `most`, leave enough usable accelerators in the cluster."""
        if not self._required or not self._loss(agent, most):
            return most
        spare = self._count_spare()
        return bisect_right(range(1, most + 1), spare, key=lambda tasks: self._loss(agent, tasks))

    def take(self, agent: Pool, tasks: int) -> None:
        if self._required and (loss := self._loss(agent, tasks)):
            self._spare = self._count_spare() - loss

    def _require(self, role: Role) -> None:
        """A role that has used the CPUs of its guarantee elsewhere is owed no more of them."""
        guarantee, unmet, name = role.guarantee, role.unmet, self.name
        beside = [other for other in BESIDE if other in guarantee]
        covered = (unmet.get(other, 0) * guarantee[name] // guarantee[other] for other in beside)
        # If the guarantee is whole, a fraction that is unmet is the rest of a device that it uses.
        devices = unmet[name] if guarantee[name] % MILLI else _whole(unmet[name])
        self._required += min([devices, *covered])
        self.roles.append(role)
        if not beside and self._keeps_unnamed:
            # No task runs without a CPU, so one is kept beside each accelerator.
            guarantee, beside = {name: MILLI, "cpus": MILLI}, ["cpus"]
        for kept in BESIDE if beside else ():
            named = kept if kept in guarantee else beside[0]
            # The most demanding guarantee counts, since the others may take any of the agents.
            amount, per = self._proportions.get((kept, named), (0, 1))
            if guarantee[named] * per > amount * guarantee[name]:
                self._proportions[kept, named] = guarantee[named], guarantee[name]

    def _count_spare(self) -> int:
        """Usable accelerators beyond those required. Counting stops at what could be lost."""
        if self._spare is None:
            state, usable = self._state, 0
            state.pools.index.refresh()
            lent = (alloc.pool for alloc in state.revocable if alloc.pool.active)
            seen, enough = set(), self._required + self._most_lost
            for agent in chain(state.pools.index.with_most(self.name), lent):
                if agent not in seen and agent.is_agent:
                    seen.add(agent)
                    if (usable := usable + self._usable(agent, _firm_room(agent))) >= enough:
                        break
            self._spare = max(usable - self._required, 0)
        return self._spare

    def _loss(self, agent: Pool, tasks: int) -> int:
        if self.name not in agent.total.scalars:
            return 0
        before = _firm_room(agent)
        add(after := dict(before), self._shape, -tasks)
        if is_fraction(each := self._shape.get(GPUS, 0)):
            sharing = sum(max(MILLI - used, 0) // each for used in agent.gpu_slots.values())
            opened = math.ceil(max(tasks - sharing, 0) / (MILLI // each))
            after[GPUS] = before.get(GPUS, 0) - opened * MILLI
        return self._usable(agent, before) - self._usable(agent, after)

    def _usable(self, agent: Pool, room: Amounts) -> int:
        """An accelerator needs the guarantees' proportions, or the agent's if those are less.

        Of a resource that a guarantee omits, it needs as large a part as of the one it names.
        """
        name, total = self.name, agent.total.scalars.milli
        usable = room.get(name, 0)
        for (kept, named), (amount, per) in self._proportions.items() if usable > 0 else ():
            if kept in total and named in total:
                have = room.get(kept, 0)
                by_guarantee = have * total[named] * per // (total[kept] * amount)
                usable = min(usable, max(by_guarantee, have * total[name] // total[kept]))
        return max(usable - usable % min(MILLI, self._required), 0)


def guaranteed_accelerator(state: ClusterState) -> str:
    """An accelerator that an unmet guarantee names, or nothing."""
    return accelerator_in(state.tree.root.need)


def _may_open_too_many(state: ClusterState, shape: Amounts) -> bool:
    """Fractions can use more devices than their guarantee. In a shortfall, fair order decides."""
    guaranteed, capacity = state.tree.root.child_guarantees, state.tree.capacity
    return is_fraction(shape.get(GPUS, 0)) and guaranteed.get(GPUS, 0) <= capacity.get(GPUS, 0)


def _whole(amount: int) -> int:
    return amount - amount % MILLI


def _firm_room(agent: Pool) -> Tally:
    """What is free or lent, since a guarantee takes back what is lent."""
    room = dict(agent.free.scalars.milli)
    for alloc in agent.allocs:
        add(room, alloc.charge.revocable)
    if agent.gpu_slots:
        firm = agent.slots_without(alloc for alloc in agent.allocs if alloc.charge.revocable)
        room[GPUS] = usable_gpus(firm, room.get(GPUS, 0), MILLI)
    return room
