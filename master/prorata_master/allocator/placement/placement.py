"""Cutting offers to a declared demand."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, NamedTuple

from prorata_core.resources import Quantities, Resources
from prorata_master.allocator.placement.avoidance import Aversion, aversion, is_on_offer, may_try
from prorata_master.allocator.placement.constraints import satisfies
from prorata_master.allocator.placement.quota import within
from prorata_master.allocator.placement.room import Bar, View, barred
from prorata_master.allocator.state.amounts import Tally, charge_for
from prorata_master.allocator.state.clients import Client
from prorata_master.allocator.state.demand import Queue
from prorata_master.allocator.state.pools import EMPTY, Pool, takeable


class Lot(NamedTuple):
    """Room for some tasks on one agent, and what they need from external providers."""

    agent: Pool
    tasks: int
    parts: dict[Pool, Resources]


class Obstacle(NamedTuple):
    code: Bar | Literal["volume", "no_room", "quota", "filtered"]
    name: str = ""
    """The resource or volume that is short."""
    have: int = 0
    pool: Pool | None = None


def ways(client: Client, queue: Queue) -> tuple[bool, ...]:
    """Whether to borrow, in order of preference."""
    revocable = queue.demand.revocable
    firm = () if revocable == "only" else (False,)
    return (*firm, True) if revocable != "never" and client.subscription.takes_revocable else firm


class Trial:
    """One attempt to place a queue's tasks. It changes nothing but itself."""

    __slots__ = (
        "_taken",
        "_tolerance",
        "agents_tried",
        "allowance",
        "borrowing",
        "empty",
        "freed",
        "queue",
        "view",
    )

    def __init__(
        self,
        view: View,
        queue: Queue,
        borrowing: bool,
        *,
        freed: Mapping[Pool, Resources] | None = None,
        empty: bool = False,
        tolerance: Aversion | None = None,
    ) -> None:
        """It can suppose that `freed` has been reclaimed, or that the cluster is `empty`.

        With `tolerance` it uses exactly the agents to which its aversion is no greater.
        """
        self._tolerance = tolerance
        self.view = view
        self.queue = queue
        self.borrowing = borrowing
        self.freed = freed
        self.empty = empty
        self.allowance: Tally = {}
        if not empty and (view.client.role.ruled or view.ledger.tree.root.need):
            self.allowance = view.quota(freed is not None).allowance(queue.shape, borrowing)
        self.agents_tried = 0
        self._taken: dict[Pool, Resources] = {}

    def quota_allows(self, tasks: int) -> bool:
        """Without the help of reservations, which quota does not bound."""
        return not self.allowance or within(self.queue.shape, self.allowance, tasks)

    def has_reservations(self) -> bool:
        return not self.borrowing and any(role.reserved for role in self.view.client.role.path)

    def candidates(self, tasks: int) -> Iterable[Pool]:
        """The agents that are worth trying for the first of `tasks`."""
        pools, demand = self.view.ledger.pools, self.queue.demand
        if demand.agent_id is not None:
            agent = pools.by_id.get(demand.agent_id)
            return [agent] if agent and agent.reach is None else ()
        for volume_id in demand.volumes:
            holders = pools.with_volume.get(volume_id, {})
            if all(pool.reach is None for pool in holders):
                return holders
        if self.empty:
            return pools.agents()
        if not self.quota_allows(1):
            if not self.has_reservations():
                return ()
            if all(pool.reach is None for pool in pools.with_reservations):
                return pools.with_reservations
        return pools.with_room(self.queue.shape, tasks)

    def spread(self, agents: Iterable[Pool], tasks: int) -> list[Lot]:
        """Lots for as many of `tasks` as fit."""
        lots = []
        for agent in agents:
            if isinstance(lot := self.fit(agent, tasks), Lot):
                self.take(lot)
                lots.append(lot)
                tasks -= lot.tasks
                if not tasks or not (self.quota_allows(1) or self.has_reservations()):
                    break
        return lots

    def take(self, lot: Lot) -> None:
        for pool, part in lot.parts.items():
            exclusive = part if part.is_plain else part.where(lambda kind: not kind.shared)
            self._taken[pool] = self._taken.get(pool, EMPTY) + exclusive
            if self.allowance:
                charge = charge_for(part)
                for name, amount in (charge.revocable if self.borrowing else charge.firm).items():
                    if name in self.allowance:
                        self.allowance[name] -= amount

    def room(self, pool: Pool) -> Resources:
        free = pool.total if self.empty else pool.free
        if self.freed and pool in self.freed:
            free += self.freed[pool]
        room = self.view.room(pool, free, self.borrowing, self.empty)
        return room - self._taken[pool] if pool in self._taken else room

    def rooms(self, agent: Pool) -> dict[Pool, Resources]:
        """Its room on the agent, and on the external providers that the agent reaches."""
        rooms = {agent: self.room(agent)}
        pools = self.view.ledger.pools
        if pools.externals and self.view.client.subscription.takes_external:
            rooms |= {pool: self.room(pool) for pool in pools.reached_by(agent) if pool.active}
        return rooms

    def barred(self, agent: Pool) -> Bar | None:
        demand = self.queue.demand
        if demand.agent_id not in (None, agent.id) or not satisfies(agent, demand.constraints):
            return "constraints"
        bar = barred(self.view.client, agent)
        if bar == "quarantined" and self._tolerance is Aversion.LAUNCHES_FAIL:
            return None
        if bar or not (agent.quarantine or demand.avoid) or not self._shuns(agent):
            return bar
        if self._tolerance is None and may_try(agent, demand) and not is_on_offer(agent):
            return None
        self.view.ledger.pools.shunned[agent] = None
        return "quarantined"

    def fit(self, agent: Pool, most: int) -> Lot | Obstacle:
        """As many tasks as fit, up to `most`."""
        self.agents_tried += 1
        if bar := self.barred(agent):
            return Obstacle(bar)
        if agent.quarantine and (agent.quarantine.launches or self._shuns(agent)):
            most = min(most, self.queue.demand.gang)  # It is on trial.
        if lot := self._plain_fit(agent, most):
            return lot
        rooms = self.rooms(agent)
        volumes = self._volumes(rooms)
        if isinstance(volumes, Obstacle):
            return volumes
        exclusive = volumes and any(not kind.shared for part in volumes.values() for kind in part)
        fitting = 1 if exclusive else most
        shapes: dict[Pool, Tally] = {}
        for name, amount in self.queue.shape.items():
            source = self._source(rooms, name, amount)
            if isinstance(source, Obstacle):
                return source
            fitting = min(fitting, source[1])
            shapes.setdefault(source[0], {})[name] = amount
        return self._cut(agent, fitting, rooms, shapes, volumes)

    def _shuns(self, agent: Pool) -> bool:
        averse = aversion(agent, self.queue.demand)
        if self._tolerance is not None or not averse:
            return averse > (self._tolerance or Aversion.NONE)
        layout, known = self.view.ledger.pools.layout, self.queue.tolerances
        if self.borrowing not in known or known[self.borrowing][0] != layout:
            enough = filter(self._could_ever_fit, (Aversion.NONE, Aversion.FAILED_THERE))
            known[self.borrowing] = layout, next(enough, Aversion.COMMANDS_FAIL)
        return averse > known[self.borrowing][1]

    def _could_ever_fit(self, tolerance: Aversion) -> bool:
        view, gang = View(self.view.ledger, self.view.client), self.queue.demand.gang
        ideal = Trial(view, self.queue, self.borrowing, empty=True, tolerance=tolerance)
        return sum(lot.tasks for lot in ideal.spread(ideal.candidates(gang), gang)) == gang

    def _plain_fit(self, agent: Pool, most: int) -> Lot | None:
        """A shortcut for firm scalars on an agent where nothing is reserved, kept or refused."""
        queue, ledger, free = self.queue, self.view.ledger, agent.free
        supposing = self.empty or self.freed or self._taken
        if supposing or self.borrowing or queue.demand.volumes or ledger.earmarked:
            return None
        if not free.is_plain or agent in ledger.filters.on:
            return None
        for keep in self.view.keeps:
            if agent in keep.pools:
                return None
        have, allowance = free.scalars.milli, self.allowance
        for name, amount in queue.shape.items():
            room = have.get(name, 0)
            most = min(most, room // amount, allowance.get(name, room) // amount)
        if most < 1:
            return None
        return Lot(agent, most, {agent: queue.one_task if most == 1 else queue.as_scalars(most)})

    def _source(
        self, rooms: dict[Pool, Resources], name: str, amount: int
    ) -> tuple[Pool, int] | Obstacle:
        """The first pool that has enough of one resource, and for how many tasks."""
        most, where = 0, None
        for pool, room in rooms.items():
            have = takeable(room).get(name, 0)
            if have >= amount:
                if name in self.allowance:
                    have = min(have, self.allowance[name] + self._beyond_quota(room, name))
                return (pool, have // amount) if have >= amount else Obstacle("quota", name, have)
            if have > most or (where is None and name in takeable(pool.total)):
                most, where = have, pool
        return Obstacle("no_room", name, most, where)

    def _beyond_quota(self, room: Resources, name: str) -> int:
        if self.borrowing or room.is_plain:
            return 0
        return takeable(room.where(lambda kind: kind.reservations)).get(name, 0)

    def _volumes(self, rooms: dict[Pool, Resources]) -> dict[Pool, Resources] | Obstacle:
        found: dict[Pool, Resources] = {}
        for volume_id in self.queue.demand.volumes:
            for pool, kind in ((pool, kind) for pool, room in rooms.items() for kind in room):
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
        rooms: dict[Pool, Resources],
        shapes: dict[Pool, Tally],
        volumes: dict[Pool, Resources],
    ) -> Lot | Obstacle:
        parts = {}
        for pool, room in rooms.items():
            part = volumes.get(pool, EMPTY)
            if pool in shapes:
                part += room.take_up_to(Quantities({n: a * tasks for n, a in shapes[pool].items()}))
            if part:
                parts[pool] = part
        if self.empty:
            return Lot(agent, tasks, parts)
        if volumes and (name := self._over_quota(parts)):
            return Obstacle("quota", name)
        # A pair is filtered by its first part, so that refusing one agent does not refuse them all.
        for pool, part in parts.items():
            if self.view.ledger.filters.blocking(self.view.client, pool, part):
                return Obstacle("filtered", pool=pool)
            break
        return Lot(agent, tasks, parts) if parts else Obstacle("no_room")

    def _over_quota(self, parts: dict[Pool, Resources]) -> str | None:
        """A volume that is not reserved counts toward quota as any other disk does."""
        charge = charge_for(Resources.sum(parts.values()))
        counted = Quantities(charge.firm) + Quantities(charge.revocable)
        allowance = self.view.quota(self.freed is not None).allowance(counted.milli, self.borrowing)
        return next((name for name, most in allowance.items() if counted[name] > most), None)
