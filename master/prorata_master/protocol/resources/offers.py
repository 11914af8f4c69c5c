"""The life of an offer: made from a grant, then answered, rescinded or left to expire."""

from collections.abc import Iterable
from functools import partial

from prorata_core import limits
from prorata_core.resources import Resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_master.allocator.model import Grant, Workload
from prorata_master.protocol.state.entities import Capability, Framework, Offer
from prorata_master.protocol.state.state import State

_OFFERS_PER_EVENT = 2_000


def make(state: State, grants: list[Grant]) -> None:
    """Send each framework its new offers. A bundle is never split between events."""
    by_framework: dict[Framework, list[Offer]] = {}
    for grant in grants:
        offer = _add(state, grant)
        by_framework.setdefault(offer.framework, []).append(offer)
    state.counters["offers_made"] += len(grants)
    for framework, offers in by_framework.items():
        offers.sort(key=lambda offer: offer.grant.bundle)
        event = Event(type=Event.OFFERS)
        bundle, last, terms = 0, None, b""
        for offer in offers:
            if (
                len(event.offers.offers) >= _OFFERS_PER_EVENT
                and not 0 < bundle == offer.grant.bundle
            ):
                state.tell(framework, event)
                event = Event(type=Event.OFFERS)
            message, grant = event.offers.offers.add(), offer.grant
            # Most of a gang's offers are alike, and parsing is faster than setting fields.
            if last and last.resources is grant.resources and last.role == grant.role:
                message.MergeFromString(terms)
            else:
                _describe_terms(offer, message)
                if not framework.can(Capability.MULTI_ROLE):
                    _strip_allocation_info(message)
                terms = message.SerializePartialToString()
            _describe_rest(state, offer, message)
            bundle, last = grant.bundle, grant
        state.tell(framework, event)


def bundle_id(state: State, offer: Offer) -> str:
    return f"{state.info.id}-B{offer.grant.bundle}"


def _is_trial(state: State, offer: Offer) -> bool:
    agent_id = offer.grant.pool_id
    demand = offer.demand if state.suspicions.restrictions(agent_id) else None
    if demand is None or offer.grant.tasks > demand.gang:
        return False
    streaks = state.suspicions.restricting(agent_id, Workload.of(demand.owner, demand.shape))
    return bool(streaks) and all(streak.on_trial for streak in streaks)


def describe(state: State, offer: Offer, message: pb.Offer) -> None:
    _describe_terms(offer, message)
    _describe_rest(state, offer, message)


def _describe_terms(offer: Offer, message: pb.Offer) -> None:
    """What is offered, and to whom."""
    grant, framework = offer.grant, offer.framework
    message.framework_id.value = framework.id
    message.allocation_info.role = grant.role
    refinement = framework.can(Capability.RESERVATION_REFINEMENT)
    message.resources.extend(resources_to_wire(grant.resources, grant.role, refinement=refinement))


def _describe_rest(state: State, offer: Offer, message: pb.Offer) -> None:
    grant, framework = offer.grant, offer.framework
    message.id.value = offer.id
    message.agent_id.value = grant.pool_id
    if offer.pool.external:
        message.hostname = offer.pool.external.name
        message.reachable_from.extend(pb.AgentID(value=agent) for agent in offer.pool.reporters)
    else:
        agent = state.agents[grant.pool_id]
        message.hostname = agent.info.hostname
        if attributes := agent.info.attributes:
            message.attributes.extend(attributes)
        message.url.CopyFrom(agent.url)
        for executor in agent.executors.values():
            if executor.framework is framework:
                message.executor_ids.add(value=executor.id)
    if grant.demand_id is not None:
        message.demand_id = grant.demand_id
        message.task_count = grant.tasks
        if offer.prefetch:
            message.prefetch = offer.prefetch
        if _is_trial(state, offer):
            message.trial = True
    if grant.bundle:
        message.bundle_id = bundle_id(state, offer)
    if grant.paired_with in state.offers:
        message.paired_offer_id.value = state.offers[grant.paired_with].id


def decline(state: State, framework: Framework, call: Call.Decline) -> None:
    for offer_id in call.offer_ids:
        if offer := framework.offers.get(offer_id.value):
            close(state, offer)
            refuse(state, offer, offer.grant.resources, call.filters)
            state.counters["offers_declined"] += 1


def refuse(state: State, offer: Offer, unused: Resources, filters: pb.Filters) -> None:
    """Keep what a framework left of a closed offer from coming straight back to it."""
    seconds = filters.refuse_seconds
    if not seconds >= 0:  # negative or NaN: Mesos uses the default
        seconds = pb.Filters().refuse_seconds
    # Even 0 waits one interval, or a framework that declines all would spin the master.
    seconds = min(max(seconds, state.settings.allocation_interval), limits.FILTER_SECONDS)
    if unused:
        state.allocator.refuse(offer.grant, unused, seconds, state.steady)


def close(state: State, offer: Offer) -> None:
    """Forget an offer and free its resources, without a word to the framework."""
    del state.offers[offer.grant], offer.framework.offers[offer.id], offer.pool.offers[offer.id]
    if bundle := offer.grant.bundle:
        del state.bundles[bundle][offer.id]
        if not state.bundles[bundle]:
            del state.bundles[bundle]
    state.timers.cancel(offer)
    state.allocator.release(offer.grant)


def rescind(state: State, offers: Iterable[Offer]) -> list[Offer]:
    """Take back these offers and the rest of their bundles. Returns all that were taken."""
    affected = {
        member: None
        for offer in offers
        for member in (
            state.bundles[offer.grant.bundle].values() if offer.grant.bundle else [offer]
        )
    }
    for offer in affected:
        close(state, offer)
        event = Event(type=Event.RESCIND)
        event.rescind.offer_id.value = offer.id
        state.tell(offer.framework, event)
    state.counters["offers_rescinded"] += len(affected)
    return list(affected)


def rescind_grants(state: State, grants: Iterable[Grant]) -> None:
    rescind(state, [state.offers[grant] for grant in grants if grant in state.offers])


def _strip_allocation_info(message: pb.Offer) -> None:
    """A framework from before MULTI_ROLE compares whole resources, and would find none it wants."""
    message.ClearField("allocation_info")
    for resource in message.resources:
        resource.ClearField("allocation_info")


def _add(state: State, grant: Grant) -> Offer:
    framework, pool = state.frameworks[grant.framework_id], state.pools[grant.pool_id]
    offer = Offer(state.new_id("O"), grant, framework, pool, state.allocator.demand_of(grant))
    state.offers[grant] = framework.offers[offer.id] = pool.offers[offer.id] = offer
    offer.prefetch = _prefetch(state, offer)
    if grant.bundle:
        state.bundles.setdefault(grant.bundle, {})[offer.id] = offer
    state.after(state.settings.offer_timeout, offer, partial(_expire, state, offer))
    return offer


def _prefetch(state: State, offer: Offer) -> int:
    """Only an agent on which like tasks have just been brief is sent any ahead of time."""
    agent = state.agents.get(offer.pool.id)
    if not (agent and agent.paces and agent.prefetches and offer.demand and offer.demand.prefetch):
        return 0
    pace = agent.paces.get(offer.workload)
    if pace is None or pace.until < state.steady:
        return 0
    return offer.grant.tasks * min(pace.followers, state.allocator.most_followers(offer.grant))


def _expire(state: State, offer: Offer) -> None:
    state.log(f"offer {offer.id} to framework {offer.framework.id} expired unanswered")
    for expired in rescind(state, [offer]):
        state.allocator.pass_over(expired.grant, state.steady)
