"""Cutting offers to a declared demand."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.placement.availability import (
    Availability,
    Exclusion,
    exclusion,
    on_devices,
)
from prorata_master.allocator.placement.avoidance import Aversion, aversion, is_on_offer, may_try
from prorata_master.allocator.placement.companions import Companions, guaranteed_accelerator
from prorata_master.allocator.placement.constraints import satisfies
from prorata_master.allocator.placement.quota import within
from prorata_master.allocator.placement.scoring import Score, best_first, score
from prorata_master.allocator.state.amounts import Tally, charge_for
from prorata_master.allocator.state.demand import DemandGroup
from prorata_master.allocator.state.entities import EMPTY, Allocation, Pool
from prorata_master.allocator.state.free_index import Vacancy
from prorata_master.allocator.state.gpu_slots import GPUS, usable_gpus
from prorata_master.allocator.state.pools import cuttable


class Placement(NamedTuple):
    """Room for some tasks on one agent, and what they need from external providers."""

    agent: Pool
    tasks: int
    parts: dict[Pool, Resources]


class Obstacle(NamedTuple):
    code: Exclusion | Literal["volume", "no_room", "quota", "companions", "filtered"]
    name: str = ""
    """The resource or volume that is short."""
    have: int = 0
    pool: Pool | None = None


class Placer:
    """One attempt to place a group's tasks. It changes nothing but itself."""

    __slots__ = (
        "_leaves_room", "_taken", "_tolerance", "_value", "agents_tried", "allowance", "borrowing",
        "companions", "empty", "group", "leaving", "short_of_quota", "view",
    )  # fmt: skip

    def __init__(
        self,
        view: Availability,
        group: DemandGroup,
        borrowing: bool,
        *,
        leaving: Mapping[Pool, Sequence[Allocation]] | None = None,
        empty: bool = False,
        tolerance: Aversion | None = None,
    ) -> None:
        """A placer can suppose that the `leaving` have ended, or that the cluster is `empty`.

        With `tolerance` it uses exactly the agents to which its aversion is no greater.
        """
        self._tolerance = tolerance
        self.view = view
        self.group = group
        self.borrowing = borrowing
        self.leaving = leaving
        self.empty = empty
        self.allowance: Tally = {}
        if not empty and (view.client.role.quota_ancestors or view.state.tree.root.need):
            self.allowance = view.quota(leaving is not None).allowance(group.shape, borrowing)
        self.companions: Companions | None = None
        if view.state.tree.root.need and not (empty or borrowing):
            name = guaranteed_accelerator(view.state)
            self.companions = (
                Companions(view.state, view.client.role, group, name) if name else None
            )
        self._leaves_room = False if empty or borrowing else None  # None is not known yet.
        self.agents_tried = 0
        self.short_of_quota = False
        self._value: str | None = None  # The job's tasks share this value of the label `same`.
        if group.demand.same and not empty:
            for agent in view.client.jobs.get(group.demand.job, ()):
                self._value = agent.label(group.demand.same)
        self._taken: dict[Pool, Resources] = {}

    def restarted(self) -> Placer:
        """A placer on the same premises that has taken nothing."""
        return Placer(self.view, self.group, self.borrowing, leaving=self.leaving, empty=self.empty)

    def on_empty_cluster(self) -> Placer:
        view = Availability(self.view.state, self.view.client)
        return Placer(view, self.group, self.borrowing, empty=True)

    def after(self, leaving: Mapping[Pool, Sequence[Allocation]]) -> Placer:
        """A placer that supposes that these have ended, and that quota is no obstacle."""
        placer = Placer(self.view, self.group, self.borrowing, leaving=leaving)
        placer.allowance, placer.companions = {}, None
        return placer

    def vacancy(self, agent: Pool) -> Vacancy:
        free = agent.free.quantities
        if self.leaving:
            free += Quantities.sum(alloc.drawn.quantities for alloc in self.leaving.get(agent, ()))
        return Vacancy(free, agent.total.quantities)

    def score(self, agent: Pool) -> Score:
        return score(self.view.state, self.vacancy(agent), self.group.shape)

    def settles_value(self) -> bool:
        """Whether the next placement ties the rest of its job to one value of the label `same`."""
        return bool(self.group.demand.job) and self._value is None and not self.empty

    @property
    def settled_value(self) -> str | None:
        """The value of the label `same` to which its job's earlier tasks have tied it."""
        return self._value

    def quota_allows(self, tasks: int) -> bool:
        """Whether quota allows `tasks` without reservations, which quota does not bound."""
        return not self.allowance or within(self.group.shape, self.allowance, tasks)

    def has_reservations(self) -> bool:
        return not self.borrowing and any(role.reserved for role in self.view.client.role.path)

    def candidates(self, tasks: int) -> Iterable[Pool]:
        """The agents that are worth trying for the first of `tasks`, best first."""
        pools, demand = self.view.state.pools, self.group.demand
        if demand.agent_id is not None:
            agent = pools.by_id.get(demand.agent_id)
            return [agent] if agent and agent.is_agent else ()
        for volume_id in demand.volumes:
            holders = pools.with_volume.get(volume_id, {})
            if all(pool.is_agent for pool in holders):
                return holders
        if self.empty:
            return pools.large_enough(self.group.shape)
        if not self.quota_allows(1):
            if not self.has_reservations():
                return ()
            if all(pool.is_agent for pool in pools.with_reservations):
                return pools.with_reservations
        if not (own := pools.on_agents(self.group.shape)):
            return pools.agents()
        pools.index.refresh()
        is_known_to_fit = tasks == 1 and demand.shape in pools.index.best_for
        may_fit = is_known_to_fit or pools.have_in_all(own, tasks)
        return best_first(self.view.state, demand.shape) if may_fit else ()

    def fill(self, agents: Iterable[Pool], tasks: int) -> list[Placement]:
        """Placements for as many of `tasks` as fit."""
        placements = []
        for agent in agents:
            if isinstance(placement := self.fit(agent, tasks), Placement):
                self.take(placement)
                placements.append(placement)
                tasks -= placement.tasks
                if not tasks or not (self.quota_allows(1) or self.has_reservations()):
                    break
        return placements

    def take(self, placement: Placement) -> None:
        if self.companions:
            self.companions.take(placement.agent, placement.tasks)
        for pool, part in placement.parts.items():
            exclusive = part if part.is_plain else part.where(lambda kind: not kind.shared)
            self._taken[pool] = self._taken.get(pool, EMPTY) + exclusive
            if self.allowance:
                charge = charge_for(part)
                for name, amount in (charge.revocable if self.borrowing else charge.firm).items():
                    if name in self.allowance:
                        self.allowance[name] -= amount

    def available(self, pool: Pool) -> Resources:
        free = pool.total if self.empty else pool.free
        leaving = self.leaving.get(pool, ()) if self.leaving else ()
        if leaving:
            free += Resources.sum(alloc.drawn for alloc in leaving)
        available = self.view.available(pool, free, self.borrowing, self.empty)
        if pool in self.view.state.guaranteed_room.on and self._leaves_guaranteed_room():
            available = self.view.without_guaranteed_room(pool, available, self.empty)
        if pool.has_gpus and GPUS in self.group.shape:
            slots = {} if self.empty else pool.slots_without(leaving)
            available = on_devices(available, slots, self.group.shape[GPUS])
        return available - self._taken[pool] if pool in self._taken else available

    def reachable(self, agent: Pool) -> dict[Pool, Resources]:
        """What is available on the agent, and on the external providers that the agent reaches."""
        by_pool = {agent: self.available(agent)}
        pools = self.view.state.pools
        if pools.externals and self.view.client.subscription.takes_external:
            by_pool |= {
                pool: self.available(pool) for pool in pools.reached_by(agent) if pool.active
            }
        return by_pool

    def exclusion(self, agent: Pool) -> Exclusion | None:
        demand = self.group.demand
        if demand.agent_id is not None and demand.agent_id != agent.id:
            return "constraints"
        if demand.constraints and not satisfies(agent, demand.constraints):
            return "constraints"
        if label := demand.same or demand.spread:
            value = agent.label(label)
            if value is None or self._value not in (None, value):
                return "constraints"
        excluded = exclusion(self.view.state, self.view.client, agent, demand.owner)
        if excluded == "quarantined" and self._tolerance is Aversion.LAUNCHES_FAIL:
            return None
        if excluded or not (agent.quarantine or demand.avoid) or not self._avoids(agent):
            return excluded
        if self._tolerance is None and may_try(agent, demand) and not is_on_offer(agent):
            return None
        self.view.state.pools.avoided[agent] = None
        return "quarantined"

    def fit(self, agent: Pool, most: int) -> Placement | Obstacle:
        """Place as many tasks as fit on the agent, up to `most`."""
        self.agents_tried += 1
        if excluded := self.exclusion(agent):
            return Obstacle(excluded)
        if agent.quarantine and (agent.quarantine.launches or self._avoids(agent)):
            most = min(most, self.group.demand.gang)  # The agent is on trial.
        placement = self._plain_fit(agent, most) or self._full_fit(agent, most)
        if self.companions and isinstance(placement, Placement):
            allowed = self.companions.most_tasks(agent, placement.tasks)
            if allowed < placement.tasks:
                self.short_of_quota = True
                return self._full_fit(agent, allowed) if allowed else Obstacle("companions")
        return placement

    def _full_fit(self, agent: Pool, most: int) -> Placement | Obstacle:
        by_pool = self.reachable(agent)
        volumes = self._volumes(by_pool)
        if isinstance(volumes, Obstacle):
            return volumes
        exclusive = volumes and any(not kind.shared for part in volumes.values() for kind in part)
        fitting = 1 if exclusive else most
        shapes: dict[Pool, Tally] = {}
        for name, amount in self.group.shape.items():
            source = self._source(by_pool, name, amount)
            if isinstance(source, Obstacle):
                return source
            fitting = min(fitting, source[1])
            shapes.setdefault(source[0], {})[name] = amount
        return self._cut(agent, fitting, by_pool, shapes, volumes)

    def room_forgone(self, most: int) -> int:
        """How many tasks, up to `most`, could start now but for the demand's mere preference."""
        pools, demand = self.view.state.pools, self.group.demand
        if not (pools.quarantined or demand.avoid):
            return 0
        lenient = Placer(self.view, self.group, self.borrowing, tolerance=Aversion.SUSPECTED)
        doubtful = (*pools.quarantined, *filter(None, map(pools.by_id.get, demand.avoid)))
        if not any(isinstance(lenient.fit(a, 1), Placement) and self._avoids(a) for a in doubtful):
            return 0
        tasks = sum(each.tasks for each in lenient.fill(lenient.candidates(demand.gang), most))
        return tasks - tasks % demand.gang

    def _avoids(self, agent: Pool) -> bool:
        averse = aversion(agent, self.group.demand)
        if self._tolerance is not None or not averse:
            return averse > (self._tolerance or Aversion.NONE)
        layout, known = self.view.state.pools.layout, self.group.tolerances
        if self.borrowing not in known or known[self.borrowing][0] != layout:
            milder = Aversion.NONE, Aversion.FAILED_THERE, Aversion.SUSPECTED
            enough = filter(self._could_ever_fit, milder)
            known[self.borrowing] = layout, next(enough, Aversion.COMMANDS_FAIL)
        return averse > known[self.borrowing][1]

    def _could_ever_fit(self, tolerance: Aversion) -> bool:
        view = Availability(self.view.state, self.view.client)
        ideal = Placer(view, self.group, self.borrowing, empty=True, tolerance=tolerance)
        return ideal._fills_a_gang()

    def _fills_a_gang(self) -> bool:
        gang = self.group.demand.gang
        return sum(placement.tasks for placement in self.fill(self.candidates(gang), gang)) == gang

    def _leaves_guaranteed_room(self) -> bool:
        """Work that could never run beside that room may use it, and leave only the sum."""
        if self._leaves_room is None:
            known = self.view.state.guaranteed_room.fits_beside
            is_bound = self.view.heeds_guaranteed_room()
            if is_bound and self.group not in known:
                ideal = self.on_empty_cluster()
                ideal._leaves_room = True
                known[self.group] = ideal._fills_a_gang()
            self._leaves_room = is_bound and known[self.group]
        return self._leaves_room

    def _plain_fit(self, agent: Pool, most: int) -> Placement | None:
        """A shortcut for firm scalars on an agent where nothing is reserved, kept or refused."""
        group, state, free = self.group, self.view.state, agent.free
        supposing = self.empty or self.leaving or agent in self._taken
        if supposing or self.borrowing or group.demand.volumes or state.booked_by_role:
            return None
        if not free.is_plain or agent in state.filters.on or agent in state.set_asides.on:
            return None
        if agent in state.guaranteed_room.on:
            return None
        have, allowance = free.scalars.milli, self.allowance
        if group.accelerator and (gpus := group.shape.get(GPUS)):
            most = min(most, usable_gpus(agent.gpu_slots, have.get(GPUS, 0), gpus) // gpus)
        for name, amount in group.shape.items():
            available = have.get(name, 0)
            if name in allowance:
                available = min(available, allowance[name])
            if available < amount * most:
                most = available // amount
        if most < 1:
            return None
        return Placement(
            agent, most, {agent: group.one_task if most == 1 else group.as_scalars(most)}
        )

    def _source(
        self, by_pool: dict[Pool, Resources], name: str, amount: int
    ) -> tuple[Pool, int] | Obstacle:
        """The first pool that has enough of one resource, and for how many tasks."""
        most, where = 0, None
        for pool, available in by_pool.items():
            have = cuttable(available).get(name, 0)
            if have >= amount:
                if name in self.allowance:
                    have = min(have, self.allowance[name] + self._beyond_quota(available, name))
                self.short_of_quota |= have < amount
                return (pool, have // amount) if have >= amount else Obstacle("quota", name, have)
            if have > most or (where is None and name in cuttable(pool.total)):
                most, where = have, pool
        return Obstacle("no_room", name, most, where)

    def _beyond_quota(self, available: Resources, name: str) -> int:
        if self.borrowing or available.is_plain:
            return 0
        return cuttable(available.where(lambda kind: kind.reservations)).get(name, 0)

    def _volumes(self, by_pool: dict[Pool, Resources]) -> dict[Pool, Resources] | Obstacle:
        found: dict[Pool, Resources] = {}
        for volume_id in self.group.demand.volumes:
            for pool, kind in (
                (pool, kind) for pool, available in by_pool.items() for kind in available
            ):
                if kind.volume and kind.volume.id == volume_id:
                    found[pool] = found.get(pool, EMPTY) + Resources({kind: kind.size})
                    break
            else:
                return Obstacle("volume", volume_id)
        return found

    def _cut(
        self,
        agent: Pool,
        tasks: int,
        by_pool: dict[Pool, Resources],
        shapes: dict[Pool, Tally],
        volumes: dict[Pool, Resources],
    ) -> Placement | Obstacle:
        parts = {}
        for pool, available in by_pool.items():
            part = volumes.get(pool, EMPTY)
            if pool in shapes:
                part += available.take_up_to(
                    Quantities({n: a * tasks for n, a in shapes[pool].items()})
                )
            if part:
                parts[pool] = part
        if self.empty:
            return Placement(agent, tasks, parts)
        if volumes and (name := self._over_quota(parts)):
            self.short_of_quota = True
            return Obstacle("quota", name)
        # A pair is filtered by its first part, so that refusing one agent does not refuse them all.
        for pool, part in parts.items():
            if self.view.state.filters.blocking(self.view.client, pool, part):
                return Obstacle("filtered", pool=pool)
            break
        return Placement(agent, tasks, parts) if parts else Obstacle("no_room")

    def _over_quota(self, parts: dict[Pool, Resources]) -> str | None:
        """A volume that is not reserved counts toward quota as any other disk does."""
        charge = charge_for(Resources.sum(parts.values()))
        counted = Quantities(charge.firm) + Quantities(charge.revocable)
        allowance = self.view.quota(self.leaving is not None).allowance(
            counted.milli, self.borrowing
        )
        return next((name for name, most in allowance.items() if counted[name] > most), None)
