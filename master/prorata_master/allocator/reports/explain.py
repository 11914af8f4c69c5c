"""Why a demand is waiting. It words what stops the cycle's placer, and reads the cycle's holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from prorata_core.containers import IMAGES_LABEL
from prorata_core.ray_glue import NODE_LABEL
from prorata_core.resources import Resources
from prorata_core.roles import parent
from prorata_core.units import MILLI, SIZED_RESOURCES, format_amount, format_duration
from prorata_master.allocator.model import UNBOOKED, Constraint, Demand, Explanation
from prorata_master.allocator.placement.availability import Availability
from prorata_master.allocator.placement.avoidance import Aversion, reason_to_avoid
from prorata_master.allocator.placement.constraints import satisfies
from prorata_master.allocator.placement.placer import Obstacle, Placement, Placer
from prorata_master.allocator.placement.quota import Ceiling
from prorata_master.allocator.placement.search import place
from prorata_master.allocator.placement.whole_offers import whole_offer
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.reports.forecast import Forecast
from prorata_master.allocator.reports.witnesses import Witnesses
from prorata_master.allocator.state.amounts import charge_for
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.demand import DemandGroup, PendingDemand
from prorata_master.allocator.state.entities import Client, Pool, modes
from prorata_master.allocator.state.set_asides import Rank

_NAMES_SHOWN = 3
_ENDS_IN_TIME = ("no_room", "fair_order", "limit")
_WAIT = "wait for running tasks to end, or add agents"
_MEND = "wait for another agent or a trial of that one, or mend it and run `prorata agents resume`"


class Why(NamedTuple):
    code: str
    reason: str
    remedy: str


# An agent whose obstacle comes later is nearer to running the demand.
_STAGES = (
    "constraints", "needs_gpu_capability", "no_isolation", "inactive", "volume", "no_room", "quota",
)  # fmt: skip
_FIXED = {
    why.code: why
    for why in (
        Why("suppressed", "the framework is suppressed or disconnected", "revive or reconnect it"),
        Why("offered", "offers are waiting for the framework's answer", "accept or decline them"),
        Why("no_agents", "the cluster has no agents", "add an agent"),
        Why("inactive", "the agents that could run it are draining or away", "resume or add one"),
        Why("quarantined", "the agents that could run it are quarantined", _MEND),
        Why("constraints", "no agent meets its constraints", "relax them, or add such an agent"),
        Why(
            "fair_order", "others are ahead of it in fair order", "wait, or raise its role's weight"
        ),
        Why("no_room", "nothing that it can use is free", _WAIT),
        Why(
            "too_small",
            "what is free is below the smallest offer that it takes",
            "lower min_allocatable_resources, or wait for running tasks to end",
        ),
        Why(
            "no_isolation",
            "the agents that could run it cannot isolate tasks, so they run only operators'",
            "`prorata status` tells an operator what they lack",
        ),
        Why(
            "needs_gpu_capability",
            "the agents that could run it have GPUs",
            "give the framework the GPU_RESOURCES capability",
        ),
        Why(
            "needs_external_capability",
            "it needs an external provider's resources",
            "have the framework opt in to external resources",
        ),
        Why(
            "needs_revocable_capability",
            "it asks for revocable resources only",
            "give the framework the REVOCABLE_RESOURCES capability",
        ),
    )
}
NOTHING_IN_THE_WAY = _FIXED["fair_order"]
"""The reason of a demand for which there is room that nobody keeps."""


class Explainer:
    def __init__(
        self,
        state: ClusterState,
        claims: Claims,
        witnesses: Witnesses,
        forecast: Forecast,
        now: float,
    ) -> None:
        self._state = state
        self._claims = claims.by_claimant
        self._witnesses = witnesses
        self._forecast = forecast
        self._now = now

    def explain(self, client: Client) -> Iterator[Explanation]:
        """The cluster may change between two of them, if the fair order is refreshed."""
        framework_id, role = client.framework_id, client.role.name
        if not client.declares:
            why = _FIXED["suppressed"] if client.suppressed else self._undeclared(client)
            yield Explanation(framework_id, role, None, *why)
        known: dict[DemandGroup, Why] = {}
        for demand_id in [*client.backlog.by_id]:
            if not (pending := client.backlog.by_id.get(demand_id)):
                continue
            if client.suppressed or not pending.group.missing(pending):
                why = _FIXED["suppressed"] if client.suppressed else _not_missing(pending)
            elif pending.group in known:
                why = known[pending.group]
            else:
                why = known[pending.group] = self._declared(client, pending.group)
            estimate = self._forecast.estimates.get(pending) if why.code in _ENDS_IN_TIME else None
            if estimate is None or estimate.start <= self._now:
                yield Explanation(framework_id, role, demand_id, *why)
                continue
            reason = why.reason
            if estimate.behind:
                reason += f"; tasks of {_listed([*estimate.behind])} must end first"
            later = tuple(self._forecast.later_starts.get(pending, ()))
            yield Explanation(
                framework_id, role, demand_id, why.code, reason, why.remedy, estimate.start, later
            )

    def _declared(self, client: Client, group: DemandGroup) -> Why:
        if not (possible := modes(client, group)):
            return _FIXED["needs_revocable_capability"]
        if why := self._reclaiming(client, group):
            return why
        view = Availability(self._state, client)
        placers = [Placer(view, group, borrowing) for borrowing in possible]
        allowed = [placer for placer in placers if placer.quota_allows(group.demand.gang)]
        # Borrowing asks the least of quota, so what stops the last way stops them all.
        borrowing = (allowed or placers)[-1].borrowing
        ceiling = None if allowed else self._binding_ceiling(placers[-1])
        if ceiling and ceiling.rule == "burst" and not client.role.guarantee:
            return self._quota(ceiling, client, 0)  # a booking that has not begun has no agents yet
        unbooked = Availability(self._state, client)
        unbooked.heeds_bookings = False
        if not ceiling and (why := self._avoiding(Placer(view, group, borrowing))):
            return why
        if why := self._never(Placer(unbooked, group, borrowing, empty=True)):
            return why
        if ceiling:
            return self._quota(ceiling, client, group.shape[ceiling.name] * group.demand.gang)
        why = self._never(Placer(view, group, borrowing, empty=True)) or self._no_room(
            Placer(view, group, borrowing)
        )
        if (
            why
            and self._state.booked_by_role
            and (why.code == "never_fits" or not self._no_room(Placer(unbooked, group, borrowing)))
        ):
            return self._set_aside(client, borrowing)
        why = why or self._kept_for_others(client, group)
        if (value := placers[0].settled_value) is not None:
            tie = f"it must join its job's other tasks in {group.demand.same} {value}"
            return why._replace(reason=f"{tie}, and there {why.reason}")
        return why

    def _avoiding(self, placer: Placer) -> Why | None:
        """Explain a demand that has room only on agents that it avoids."""
        pools, demand = self._state.pools, placer.group.demand
        failed_on = filter(None, map(pools.by_id.get, sorted(demand.avoid)))
        heedless = Placer(
            placer.view, placer.group, placer.borrowing, tolerance=Aversion.LAUNCHES_FAIL
        )
        for agent in (*pools.quarantined, *failed_on):
            if placer.exclusion(agent) != "quarantined" or not isinstance(
                heedless.fit(agent, 1), Placement
            ):
                continue
            if not self._no_room(placer):
                return None
            name = agent.attributes.get(NODE_LABEL, agent.hostname)
            if cause := reason_to_avoid(agent, demand):
                return Why("quarantined", f"{name} has room, but is quarantined: {cause}", _MEND)
            return Why("avoiding", f"it failed on {name}, and the other agents are busy", _WAIT)
        return None

    def _set_aside(self, client: Client, borrowing: bool) -> Why:
        """Explain a demand that only bookings keep waiting."""
        booked_by_role = self._state.booked_by_role
        if own := next(
            (role.name for role in client.role.path if role.name in booked_by_role), None
        ):
            reason = f"it fits none of the agents that have room booked for {own}"
            return Why("booked", reason, "book a shape that has all that its tasks need")
        plans = _listed([parent(role) for role in booked_by_role])
        remedy = "wait, or book it" if borrowing else "let the task be preempted, or book it"
        return Why("booked", f"the room that it needs is set aside for bookings in {plans}", remedy)

    def _binding_ceiling(self, placer: Placer) -> Ceiling | None:
        shape, gang = placer.group.shape, placer.group.demand.gang
        if placer.has_reservations() and self._no_room(placer) is None:
            return None
        ceilings = placer.view.quota().ceilings(shape, placer.borrowing)
        return next((c for c in ceilings if c.amount < shape[c.name] * gang), None)

    def _reclaiming(self, client: Client, group: DemandGroup | None) -> Why | None:
        preempting = self._state.preempting
        if claim := self._claims.get((client, group)):
            going = [victim for victim in claim.victims if victim in preempting]
        else:
            going = [
                e for e in preempting if any(m.role == client.role.name for m in e.pool.bookings)
            ]
        going = [alloc for alloc in going if alloc.grant.paired_with is None]
        if not going:
            return None
        left = _seconds(max(preempting[alloc] for alloc in going) - self._now)
        tasks = "1 borrowed task is" if len(going) == 1 else f"{len(going)} borrowed tasks are"
        return Why("reclaiming", f"{tasks} being reclaimed, {left} left", "wait: it is next")

    def _never(self, ideal: Placer) -> Why | None:
        """Why the demand would not fit even if nothing were running."""
        gang, shape = ideal.group.demand.gang, ideal.group.shape
        fitting, obstacle, _ = self._survey(ideal)
        if fitting >= gang:
            if not (label := ideal.group.demand.same) or place(ideal.restarted(), self._agents()):
                return None
            reason = f"no one {label} could hold the {gang} tasks of its gang"
            return Why("never_fits", reason, f"make the gang smaller, or let it span any {label}")
        if fitting:
            reason = f"the agents could hold only {fitting} of the {gang} tasks of its gang"
            return Why("never_fits", reason, "add agents, or make the gang smaller")
        if obstacle is None:
            return _FIXED["no_agents"]
        label = ideal.group.demand.same or ideal.group.demand.spread
        if label and all(agent.label(label) is None for agent in self._agents()):
            return Why("constraints", f"no agent has the label {label}", "label the nodes with it")
        if obstacle.code == "constraints" and (why := self._no_images(ideal.group.demand)):
            return why
        if obstacle.code == "volume":
            return self._volume(obstacle.name, ideal.view.client)
        if obstacle.code != "no_room":
            return _FIXED[obstacle.code]
        name, remedy = obstacle.name, "ask for less, or add an agent that has it"
        if name in self._state.pools.external_names and not obstacle.have:
            if not ideal.view.client.subscription.takes_external:
                return _FIXED["needs_external_capability"]
            return Why("never_fits", f"no agent reaches a provider of {name}", "start the provider")
        if not obstacle.have:
            return Why("never_fits", f"no agent has any {name} that it may use", remedy)
        part = _part(obstacle.have, shape[name], name)
        return Why("never_fits", f"the largest {_sort_of(obstacle.pool)} has {part} needed", remedy)

    def _no_images(self, demand: Demand) -> Why | None:
        """Its constraints may be met, but for the one that comes with an image."""
        needed = Constraint(IMAGES_LABEL, "exists")
        others = tuple(tuple(c for c in group if c != needed) for group in demand.constraints)
        if others == demand.constraints or not any(satisfies(a, others) for a in self._agents()):
            return None
        reason = "no agent that it may use can run container images"
        return Why("constraints", reason, "install podman; each agent's log says what it lacks")

    def _no_room(self, placer: Placer) -> Why | None:
        gang, shape = placer.group.demand.gang, placer.group.shape
        fitting, obstacle, lacking = self._survey(placer)
        if fitting >= gang:
            if not (label := placer.group.demand.same) or place(placer.restarted(), self._agents()):
                return None
            return Why("no_room", f"no one {label} has room for its gang of {gang}", _WAIT)
        if fitting or obstacle is None:
            return Why(
                "no_room", f"there is room for {fitting} of the {gang} tasks of its gang", _WAIT
            )
        if obstacle.code == "filtered":
            return self._filtered(placer.view.client)
        if obstacle.code == "volume":
            reason = f"volume {obstacle.name} is in use"
            return Why("volume_in_use", reason, "wait for the task or offer that has it to end")
        if obstacle.code == "companions" and placer.companions:
            whose = _listed([role.name for role in placer.companions.roles])
            reason = f"what is free is kept beside {whose}'s guaranteed {placer.companions.name}"
            return Why("guarantees", reason, "let the task be preempted, so that it can borrow")
        if obstacle.code == "quota":
            return Why("limit", f"quota leaves it too little {obstacle.name}", "raise the limit")
        if obstacle.code != "no_room":
            return _FIXED[obstacle.code]
        part = _part(obstacle.have, shape[obstacle.name], obstacle.name)
        if obstacle.pool and not obstacle.pool.is_agent:
            reason = f"{obstacle.pool.id} has {part} needed"
            return Why("no_room", reason, "wait for the tasks that hold them to end")
        reason = f"the largest free agent has {part} needed"
        if others := [*lacking - {obstacle.name}]:
            reason = f"the nearest agent has {part} needed, and others lack {_listed(others)}"
        return Why("no_room", reason, _WAIT)

    def _survey(self, placer: Placer) -> tuple[int, Obstacle | None, set[str]]:
        """How many tasks of one gang fit, the nearest agent's obstacle, and what any lacks."""
        shape, gang = placer.group.shape, placer.group.demand.gang
        ideal = Placer(placer.view, placer.group, placer.borrowing, empty=True)
        fitting, obstacles = 0, []
        for agent in self._witnesses.of(placer):
            result = placer.fit(agent, gang - fitting)
            if isinstance(result, Placement):
                placer.take(result)
                if (fitting := fitting + result.tasks) == gang:
                    break
            elif placer.empty or isinstance(ideal.fit(agent, 1), Placement):
                obstacles.append(result)

        def nearness(obstacle: Obstacle) -> tuple[int, float]:
            stage = _STAGES.index(obstacle.code) if obstacle.code in _STAGES else len(_STAGES)
            return stage, obstacle.have / shape.get(obstacle.name, 1)

        lacking = {obstacle.name for obstacle in obstacles if obstacle.code == "no_room"}
        return fitting, max(obstacles, key=nearness, default=None), lacking

    def _agents(self) -> Iterator[Pool]:
        return self._state.pools.agents()

    def _volume(self, volume_id: str, client: Client) -> Why:
        if volume_id not in self._state.pools.with_volume:
            return Why("volume_missing", f"there is no volume {volume_id}", "create it")
        reason = f"volume {volume_id} is not open to {client.role.name} on an agent that suits it"
        return Why("volume_missing", reason, "check the volume's role and agent")

    def _filtered(self, client: Client) -> Why:
        left = _seconds(self._state.filters.first_expiry(client) - self._now)
        return Why("filtered", f"it declined what is free; {left} until a filter ends", "revive it")

    def _kept_for_others(self, client: Client, group: DemandGroup) -> Why:
        head = group.head()
        assert head is not None
        view = Availability(
            self._state, client, group, Rank.HOLD, head.demand.priority, head.demand.duration
        )
        for borrowing in modes(client, group):
            placer = Placer(view, group, borrowing)
            place(placer, placer.candidates(group.demand.gang))
        holders = view.turned_away
        if not holders and view.kept_for:
            whose = _listed([role.name for role in view.kept_for])
            reason = f"the room that it needs is kept in one piece for {whose}'s guarantee"
            return Why("guarantees", reason, "let the task be preempted, so that it can borrow")
        if not holders:
            return NOTHING_IN_THE_WAY
        if all(aside.client is client for aside in holders):
            reason = "what is free is kept for a larger demand that it declared earlier"
            return Why("fair_order", reason, "wait, or give this one a higher priority")
        names = _listed([aside.client.role.name for aside in holders if aside.client is not client])
        reason = f"others are ahead of it in fair order: what is free is kept for {names}"
        return _FIXED["fair_order"]._replace(reason=reason)

    def _quota(self, ceiling: Ceiling, client: Client, needed: int) -> Why:
        name, role = ceiling.name, ceiling.role
        if ceiling.rule == "limit":
            limit = role.policy.limit[name]
            reason = f"{role.name} is at its limit of {_amount(limit, name)}"
            if needed > limit:
                reason = f"it needs {_amount(needed, name)}, and {role.name} has a limit of "
                return Why(
                    "limit", reason + _amount(limit, name), f"raise the limit of {role.name}"
                )
            if ceiling.amount:
                reason = f"{role.name} has {_amount(ceiling.amount, name)} left under its limit of "
                reason += f"{_amount(limit, name)}, and it needs {_amount(needed, name)}"
            return Why(
                "limit", reason, f"raise the limit of {role.name}, or wait for its tasks to end"
            )
        if ceiling.rule == "burst":
            stated = role.guarantee.get(name)
            has = (
                f"a guarantee of {_amount(stated, name)}" if stated else "no guarantee to spare now"
            )
            reason = f"{role.name} has {has}, and gets only revocable resources beyond that"
            remedy = f"let the task be preempted, wait, or set `burst: firm` for {role.name}"
            return Why("burst", reason, remedy)
        owed = [other for other in self._state.tree.under_guarantee if name in other.unmet]
        owed = [other for other in owed if role in other.path and other not in client.role.path]
        available = role.policy.limit.get(name, 0) - role.consumed.get(name, 0)
        kept = sum(other.unmet[name] for other in owed)
        kept = min(kept, available if role.parent else self._state.tree.available(name))
        if kept <= 0 or (not role.parent and self._state.tree.available(name) < needed):
            free = _part(max(self._state.tree.available(name), 0), needed, name)
            return Why("no_room", f"the cluster has {free} needed", _WAIT)
        names = [other.name.removesuffix(f"/{UNBOOKED}") for other in owed]
        whose = f"{names[0]}'s guarantee"
        if len(set(names)) > 1:
            whose = f"the guarantees of {_listed(names)}"
        verb = "is" if name in SIZED_RESOURCES or kept == MILLI else "are"
        reason = f"{_amount(kept, name)} {verb} held for {whose}"
        remedy = "let the task be preempted, so that it can borrow them"
        if not client.role.bursts:
            remedy += "; with `burst: revocable` ordinary jobs do"
        return Why("guarantees", reason, remedy)

    def _undeclared(self, client: Client) -> Why:
        if why := self._reclaiming(client, None):
            return why
        if not self._state.pools.by_id:
            return _FIXED["no_agents"]
        view = Availability(self._state, client, None, Rank.HOLD)
        with_free = [pool for pool in self._state.pools.with_free() if pool.free]
        outcomes = [whole_offer(view, pool) for pool in with_free]
        if any(isinstance(outcome, Resources) for outcome in outcomes):
            return _FIXED["fair_order"]
        by_pool = (view.available(pool, pool.free, borrowing=False) for pool in with_free)
        names = {name: None for available in by_pool for name in charge_for(available).firm}
        for ceiling in view.quota().ceilings(names, borrowing=False):
            if not ceiling.amount:
                return self._quota(ceiling, client, 0)
        if "filtered" in outcomes:
            return self._filtered(client)
        if any(alloc.is_offer for alloc in client.allocs):
            return _FIXED["offered"]
        commonest = Counter(
            outcome for outcome in outcomes if isinstance(outcome, str)
        ).most_common(1)
        return _FIXED[commonest[0][0] if commonest else "no_room"]


def _not_missing(pending: PendingDemand) -> Why:
    if pending.count >= pending.demand.gang:
        return _FIXED["offered"]
    reason = f"it has {pending.count} of the {pending.demand.gang} tasks that make a gang"
    return Why("partial_gang", reason, "declare a whole number of gangs")


def _sort_of(pool: Pool | None) -> str:
    return "provider" if pool and not pool.is_agent else "agent"


def _amount(milli: int, name: str) -> str:
    return f"{format_amount(milli)} {'MiB of ' * (name in SIZED_RESOURCES)}{name}"


def _part(have: int, needed: int, name: str) -> str:
    return f"{format_amount(have)} of the {_amount(needed, name)}"


def _seconds(seconds: float) -> str:
    whole = max(round(seconds), 0)
    return f"{whole} s" if whole < 120 else format_duration(whole)


def _listed(names: list[str]) -> str:
    distinct = sorted(set(names))
    more = len(distinct) - _NAMES_SHOWN
    return ", ".join(distinct[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
