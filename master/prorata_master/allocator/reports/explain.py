"""Why a demand is waiting. It runs the same trials as a cycle, and words what stopped them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from prorata_core.ray_glue import NODE_LABEL
from prorata_core.resources import Resources
from prorata_core.roles import parent
from prorata_core.units import MILLI, SIZED_RESOURCES, format_amount, format_duration
from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.model import UNBOOKED, Explanation
from prorata_master.allocator.placement.avoidance import Aversion, reason_to_avoid
from prorata_master.allocator.placement.placement import Lot, Obstacle, Trial, ways
from prorata_master.allocator.placement.quota import Ceiling
from prorata_master.allocator.placement.room import View
from prorata_master.allocator.placement.whole_offers import whole_offer
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.state.amounts import charge_for
from prorata_master.allocator.state.clients import Client
from prorata_master.allocator.state.demand import Queue, Want
from prorata_master.allocator.state.ledger import Ledger
from prorata_master.allocator.state.pools import Pool

_NAMES_SHOWN = 3
_WAIT = "wait for running tasks to end, or add agents"
_MEND = "wait for another agent or a trial of that one, or mend it and run `prorata agents resume`"


class Why(NamedTuple):
    code: str
    reason: str
    remedy: str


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


class Explainer:
    def __init__(self, ledger: Ledger, holds: Holds, claims: Claims, now: float) -> None:
        self._ledger = ledger
        self._claims = claims.by_claimant
        self._keeps = [*claims.by_claimant.values(), *holds.by_client.values()]
        self._now = now

    def explain(self, client: Client) -> Iterator[Explanation]:
        framework_id, role = client.framework_id, client.role.name
        if not client.declares:
            why = _FIXED["suppressed"] if client.suppressed else self._undeclared(client)
            yield Explanation(framework_id, role, None, *why)
        known: dict[Queue, Why] = {}
        for demand_id, want in client.backlog.wants.items():
            if client.suppressed or not want.queue.missing(want):
                why = _FIXED["suppressed"] if client.suppressed else _not_missing(want)
            elif want.queue in known:
                why = known[want.queue]
            else:
                why = known[want.queue] = self._declared(client, want.queue)
            yield Explanation(framework_id, role, demand_id, *why)

    def _declared(self, client: Client, queue: Queue) -> Why:
        if not (possible := ways(client, queue)):
            return _FIXED["needs_revocable_capability"]
        if why := self._reclaiming(client, queue):
            return why
        view = View(self._ledger, client)
        trials = [Trial(view, queue, borrowing) for borrowing in possible]
        allowed = [trial for trial in trials if trial.quota_allows(queue.demand.gang)]
        # Borrowing asks the least of quota, so what stops the last way stops them all.
        borrowing = (allowed or trials)[-1].borrowing
        ceiling = None if allowed else self._binding_ceiling(trials[-1])
        if ceiling and ceiling.rule == "burst" and not client.role.guarantee:
            return self._quota(ceiling, client, 0)  # a booking that has not begun has no agents yet
        unbooked = View(self._ledger, client)
        unbooked.heeds_earmarks = False
        if not ceiling and (why := self._avoiding(Trial(view, queue, borrowing))):
            return why
        if why := self._never(Trial(unbooked, queue, borrowing, empty=True)):
            return why
        if ceiling:
            return self._quota(ceiling, client, queue.shape[ceiling.name] * queue.demand.gang)
        why = self._never(Trial(view, queue, borrowing, empty=True)) or self._no_room(
            Trial(view, queue, borrowing)
        )
        if (
            why
            and self._ledger.earmarked
            and (why.code == "never_fits" or not self._no_room(Trial(unbooked, queue, borrowing)))
        ):
            return self._set_aside(client, borrowing)
        return why or self._kept_for_others(client, queue)

    def _avoiding(self, trial: Trial) -> Why | None:
        """It has room only on agents that it keeps off."""
        pools, demand = self._ledger.pools, trial.queue.demand
        failed_on = filter(None, map(pools.by_id.get, sorted(demand.avoid)))
        heedless = Trial(trial.view, trial.queue, trial.borrowing, tolerance=Aversion.LAUNCHES_FAIL)
        for agent in (*pools.quarantined, *failed_on):
            if trial.barred(agent) != "quarantined" or not isinstance(heedless.fit(agent, 1), Lot):
                continue
            if not self._no_room(trial):
                return None
            name = agent.attributes.get(NODE_LABEL, agent.hostname)
            if cause := reason_to_avoid(agent, demand):
                return Why("quarantined", f"{name} has room, but is quarantined: {cause}", _MEND)
            return Why("avoiding", f"it failed on {name}, and the other agents are busy", _WAIT)
        return None

    def _set_aside(self, client: Client, borrowing: bool) -> Why:
        """Only earmarks are in its way."""
        earmarked = self._ledger.earmarked
        if own := next((role.name for role in client.role.path if role.name in earmarked), None):
            reason = f"it fits none of the agents that have room booked for {own}"
            return Why("booked", reason, "book a shape that has all that its tasks need")
        plans = _listed([parent(role) for role in earmarked])
        remedy = "wait, or book it" if borrowing else "let the task be preempted, or book it"
        return Why("booked", f"the room that it needs is set aside for bookings in {plans}", remedy)

    def _binding_ceiling(self, trial: Trial) -> Ceiling | None:
        shape, gang = trial.queue.shape, trial.queue.demand.gang
        if trial.has_reservations() and self._no_room(trial) is None:
            return None
        ceilings = trial.view.quota().ceilings(shape, trial.borrowing)
        return next((c for c in ceilings if c.amount < shape[c.name] * gang), None)

    def _reclaiming(self, client: Client, queue: Queue | None) -> Why | None:
        noticed = self._ledger.noticed
        if claim := self._claims.get((client, queue)):
            going = [victim for victim in claim.victims if victim in noticed]
        else:
            going = [e for e in noticed if any(m.role == client.role.name for m in e.pool.earmarks)]
        going = [entry for entry in going if entry.grant.paired_with is None]
        if not going:
            return None
        left = _seconds(max(noticed[entry] for entry in going) - self._now)
        tasks = "1 borrowed task is" if len(going) == 1 else f"{len(going)} borrowed tasks are"
        return Why("reclaiming", f"{tasks} being reclaimed, {left} left", "wait: it is next")

    def _never(self, ideal: Trial) -> Why | None:
        """Why it would not fit even if nothing were running."""
        gang, shape = ideal.queue.demand.gang, ideal.queue.shape
        fitting, obstacle, _ = self._survey(ideal)
        if fitting >= gang:
            return None
        if fitting:
            reason = f"the agents could hold only {fitting} of the {gang} tasks of its gang"
            return Why("never_fits", reason, "add agents, or make the gang smaller")
        if obstacle is None:
            return _FIXED["no_agents"]
        if obstacle.code == "volume":
            return self._volume(obstacle.name, ideal.view.client)
        if obstacle.code != "no_room":
            return _FIXED[obstacle.code]
        name, remedy = obstacle.name, "ask for less, or add an agent that has it"
        if name in self._ledger.pools.external_names and not obstacle.have:
            if not ideal.view.client.subscription.takes_external:
                return _FIXED["needs_external_capability"]
            return Why("never_fits", f"no agent reaches a provider of {name}", "start the provider")
        if not obstacle.have:
            return Why("never_fits", f"no agent has any {name} that it may use", remedy)
        part = _part(obstacle.have, shape[name], name)
        return Why("never_fits", f"the largest {_sort_of(obstacle.pool)} has {part} needed", remedy)

    def _no_room(self, trial: Trial) -> Why | None:
        gang, shape = trial.queue.demand.gang, trial.queue.shape
        fitting, obstacle, lacking = self._survey(trial)
        if fitting >= gang:
            return None
        if fitting or obstacle is None:
            return Why(
                "no_room", f"there is room for {fitting} of the {gang} tasks of its gang", _WAIT
            )
        if obstacle.code == "filtered":
            return self._filtered(trial.view.client)
        if obstacle.code == "volume":
            reason = f"volume {obstacle.name} is in use"
            return Why("volume_in_use", reason, "wait for the task or offer that has it to end")
        if obstacle.code == "quota":
            return Why("limit", f"quota leaves it too little {obstacle.name}", "raise the limit")
        if obstacle.code != "no_room":
            return _FIXED[obstacle.code]
        part = _part(obstacle.have, shape[obstacle.name], obstacle.name)
        if obstacle.pool and obstacle.pool.reach is not None:
            reason = f"{obstacle.pool.id} has {part} needed"
            return Why("no_room", reason, "wait for the tasks that hold them to end")
        reason = f"the largest free agent has {part} needed"
        if others := [*lacking - {obstacle.name}]:
            reason = f"the nearest agent has {part} needed, and others lack {_listed(others)}"
        return Why("no_room", reason, _WAIT)

    def _survey(self, trial: Trial) -> tuple[int, Obstacle | None, set[str]]:
        """How many tasks of one gang fit, the nearest agent's obstacle, and what any lacks."""
        shape, gang = trial.queue.shape, trial.queue.demand.gang
        stages = ["constraints", "needs_gpu_capability", "inactive", "volume", "no_room", "quota"]
        ideal = Trial(trial.view, trial.queue, trial.borrowing, empty=True)
        fitting, obstacles = 0, []
        for agent in self._ledger.pools.agents():
            result = trial.fit(agent, gang - fitting)
            if isinstance(result, Lot):
                trial.take(result)
                if (fitting := fitting + result.tasks) == gang:
                    break
            elif trial.empty or isinstance(ideal.fit(agent, 1), Lot):
                obstacles.append(result)

        def nearness(obstacle: Obstacle) -> tuple[int, float]:
            stage = stages.index(obstacle.code) if obstacle.code in stages else len(stages)
            return stage, obstacle.have / shape.get(obstacle.name, 1)

        lacking = {obstacle.name for obstacle in obstacles if obstacle.code == "no_room"}
        return fitting, max(obstacles, key=nearness, default=None), lacking

    def _volume(self, volume_id: str, client: Client) -> Why:
        if volume_id not in self._ledger.pools.with_volume:
            return Why("volume_missing", f"there is no volume {volume_id}", "create it")
        reason = f"volume {volume_id} is not open to {client.role.name} on an agent that suits it"
        return Why("volume_missing", reason, "check the volume's role and agent")

    def _filtered(self, client: Client) -> Why:
        left = _seconds(self._ledger.filters.first_expiry(client) - self._now)
        return Why("filtered", f"it declined what is free; {left} until a filter ends", "revive it")

    def _kept_for_others(self, client: Client, queue: Queue) -> Why:
        holders = [keep for keep in self._keeps if keep.queue is not queue]
        if not holders:
            return _FIXED["fair_order"]
        if all(keep.client is client for keep in holders):
            reason = "what is free is kept for a larger demand that it declared earlier"
            return Why("fair_order", reason, "wait, or give this one a higher priority")
        names = _listed([keep.client.role.name for keep in holders if keep.client is not client])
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
            return Why("burst", reason, "let the task be preempted, or wait")
        owed = [other for other in self._ledger.tree.owed if name in other.unmet]
        owed = [other for other in owed if role in other.path and other not in client.role.path]
        room = role.policy.limit.get(name, 0) - role.consumed.get(name, 0)
        kept = sum(other.unmet[name] for other in owed)
        kept = min(kept, room if role.parent else self._ledger.tree.available(name))
        if kept <= 0 or (not role.parent and self._ledger.tree.available(name) < needed):
            free = _part(max(self._ledger.tree.available(name), 0), needed, name)
            return Why("no_room", f"the cluster has {free} needed", _WAIT)
        names = [other.name.removesuffix(f"/{UNBOOKED}") for other in owed]
        whose = f"{names[0]}'s guarantee"
        if len(set(names)) > 1:
            whose = f"the guarantees of {_listed(names)}"
        verb = "is" if name in SIZED_RESOURCES or kept == MILLI else "are"
        reason = f"{_amount(kept, name)} {verb} held for {whose}"
        return Why("guarantees", reason, "let the task be preempted, so that it can borrow them")

    def _undeclared(self, client: Client) -> Why:
        if why := self._reclaiming(client, None):
            return why
        if not self._ledger.pools.by_id:
            return _FIXED["no_agents"]
        view = View(self._ledger, client, self._claims.values())
        stocked = [pool for pool in self._ledger.pools.stocked() if pool.free]
        outcomes = [whole_offer(view, pool) for pool in stocked]
        if any(isinstance(outcome, Resources) for outcome in outcomes):
            return _FIXED["fair_order"]
        rooms = (view.room(pool, pool.free, borrowing=False) for pool in stocked)
        names = {name: None for room in rooms for name in charge_for(room).firm}
        for ceiling in view.quota().ceilings(names, borrowing=False):
            if not ceiling.amount:
                return self._quota(ceiling, client, 0)
        if "filtered" in outcomes:
            return self._filtered(client)
        if any(entry.is_offer for entry in client.entries):
            return _FIXED["offered"]
        commonest = Counter(
            outcome for outcome in outcomes if isinstance(outcome, str)
        ).most_common(1)
        return _FIXED[commonest[0][0] if commonest else "no_room"]


def _not_missing(want: Want) -> Why:
    if want.count >= want.demand.gang:
        return _FIXED["offered"]
    reason = f"it has {want.count} of the {want.demand.gang} tasks that make a gang"
    return Why("partial_gang", reason, "declare a whole number of gangs")


def _sort_of(pool: Pool | None) -> str:
    return "provider" if pool and pool.reach is not None else "agent"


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
