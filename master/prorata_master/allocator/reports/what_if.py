"""Trying out demands that nobody has declared, on a framework that exists only meanwhile."""

from collections.abc import Sequence
from dataclasses import replace

from prorata_master.allocator.cycle.holds import Holds
from prorata_master.allocator.model import Explanation, Subscription, WhatIf
from prorata_master.allocator.preemption.claims import Claims
from prorata_master.allocator.reports.explain import NOTHING_IN_THE_WAY, Explainer
from prorata_master.allocator.reports.forecast import Estimate, Forecast
from prorata_master.allocator.reports.witnesses import Witnesses
from prorata_master.allocator.state.cluster_state import ClusterState

# No framework has an empty id.
_FRAMEWORK_ID = ""


def what_if(
    state: ClusterState,
    holds: Holds,
    claims: Claims,
    witnesses: Witnesses,
    work: Sequence[WhatIf],
    now: float,
) -> list[Explanation]:
    forecast = Forecast(state, holds, witnesses, now, always=True)
    roles = frozenset(each.role for each in work)
    subscription = Subscription(roles, takes_revocable=True, takes_external=True)
    clients = {role: state.clients.ensure(_FRAMEWORK_ID, role) for role in sorted(roles)}
    try:
        for client in clients.values():
            client.subscribe(subscription, state.policy.min_allocatable)
            client.declares = True
        by_role: dict[str, list[WhatIf]] = {}
        for each in work:
            by_role.setdefault(each.role, []).append(each)
        for role, own in by_role.items():
            clients[role].backlog.declare([each.demand for each in own])
        ends: dict[str, float] = {}
        estimates: dict[str | None, Estimate | None] = {}
        for each in work:
            client, demand_id = clients[each.role], each.demand.id
            pending = client.backlog.by_id[demand_id]
            earliest = max(now, each.not_before, *(ends[other] for other in each.after))
            ends[demand_id] = forecast.plan_last(client, pending, earliest)
            estimates[demand_id] = forecast.estimates.get(pending)
        if not forecast.is_whole:
            forecast.estimates.clear()  # They would leave out some of those who are ahead.
        explainer = Explainer(state, claims, witnesses, forecast, now)
        said = [why for client in clients.values() for why in explainer.explain(client)]
        return [_at_once_if_so(why, estimates[why.demand_id], now) for why in said]
    finally:
        for client in clients.values():
            state.clients.unsubscribe(client)


def _at_once_if_so(why: Explanation, estimate: Estimate | None, now: float) -> Explanation:
    if why.reason == NOTHING_IN_THE_WAY.reason and estimate and estimate.start <= now:
        return replace(why, code="now", reason="there is room for it", remedy="")
    return why
