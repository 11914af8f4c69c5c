"""The offers of one cycle. What it gives a demand on one agent, bit by bit, is one offer."""

from __future__ import annotations

from collections.abc import Hashable, Iterator

from prorata_core.resources import Kind, Resources
from prorata_master.allocator.model import Grant, TaskTerms
from prorata_master.allocator.placement.placer import Placement
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.state.amounts import Charge, charge_for
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import PendingDemand
from prorata_master.allocator.state.entities import NO_TERMS, Allocation, Client, Pool
from prorata_master.allocator.state.gpu_slots import GPUS, is_fraction


class Offers:
    def __init__(
        self, state: ClusterState, claims: Claims, bundles: Iterator[int], most: int
    ) -> None:
        self.left = most  # The cycle ends when it has made this many more.
        self._state = state
        self._claims = claims
        self._bundles = bundles
        self._by_key: dict[Hashable, Allocation] = {}
        self.spent: dict[Pool, set[Kind]] = {}  # A shared volume is offered whole once a cycle.

    def grants(self) -> list[Grant]:
        return [alloc.grant for alloc in self._by_key.values()]

    def pools(self) -> list[Pool]:
        return [alloc.pool for alloc in self._by_key.values()]

    def add_whole(self, client: Client, pool: Pool, resources: Resources) -> None:
        charge = pool.charge if resources is pool.total else charge_for(resources)
        alloc = self._add((client, pool), client, pool, resources, charge)
        if alloc.charge.shared:
            self.spent.setdefault(pool, set()).update(alloc.charge.shared)
        else:  # Shared volumes never run out, so a cycle that they cut short would never end.
            self.left -= 1
        if self._claims.by_claimant:
            self._claims.served_whole(client, pool, alloc.grant)

    def add_cut(
        self, client: Client, pending: PendingDemand, placements: list[Placement], borrowing: bool
    ) -> None:
        state, demand, group = self._state, pending.demand, pending.group
        gang_bundle = next(self._bundles) if demand.gang > 1 else 0
        shares_gpus = group.accelerator and is_fraction(group.shape.get(GPUS, 0))
        for placement in placements:
            agent, tasks, parts = placement
            together = tuple(parts) if len(parts) > 1 else ()
            self.left -= 1
            main: Grant | None = None
            for pool, part in parts.items():
                key = (pending, borrowing, gang_bundle, agent, pool, together)
                charge = group.one_charge if part is group.one_task else charge_for(part)
                alloc = self._add(key, client, pool, part, charge, pending.terms, main)
                grant = alloc.grant
                grant.demand_id = demand.id
                grant.tasks += tasks
                if not grant.bundle and (gang_bundle or together):
                    grant.bundle = main.bundle if main else gang_bundle or next(self._bundles)
                if shares_gpus and pool.has_gpus:
                    for _ in range(tasks):
                        pool.share_gpu(alloc, group.shape[GPUS])
                if demand.job and pool.is_agent:
                    state.count_in_job(alloc, tasks)
                main = main or grant
            assert main is not None
            client.backlog.offered(demand.id, tasks)
            if group.accelerator:
                state.learn_mix(group, tasks)
            if self._claims.by_claimant:
                self._claims.served(client, group, placement, main)
        if group.missing(pending):  # Its place in the fair order needs no settling.
            state.clients.settled[client] = None
        else:
            state.clients.changed[client] = None

    def _add(
        self,
        key: Hashable,
        client: Client,
        pool: Pool,
        part: Resources,
        charge: Charge,
        terms: TaskTerms = NO_TERMS,
        pair: Grant | None = None,
    ) -> Allocation:
        alloc = self._by_key.get(key)
        if alloc is not None:
            self._state.enlarge(alloc, part)
            return alloc
        grant = Grant(client.framework_id, client.role.name, pool.id, part, paired_with=pair)
        drawn, now = pool.source_of(part), self._state.now
        alloc = self._by_key[key] = Allocation(grant, client, pool, drawn, charge, True, now, terms)
        self._state.enter(alloc)
        return alloc
