"""Accepting offers: their operations are applied in order, and what is left goes back."""

from prorata_core import audit, limits
from prorata_core.errors import Invalid, ProrataError, StorageError, quoted
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call
from prorata_master.protocol.operations import operations
from prorata_master.protocol.resources import conversions, offers, pools
from prorata_master.protocol.resources.accepted_offers import AcceptedOffers
from prorata_master.protocol.resources.conversions import Caller
from prorata_master.protocol.state.checks import check_count, checked_id
from prorata_master.protocol.state.entities import Framework, Offer
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import launch, prefetch, refusals

_Operation = pb.Offer.Operation
_LAUNCHES = (_Operation.LAUNCH, _Operation.LAUNCH_GROUP)


def accept(state: State, framework: Framework, call: Call.Accept) -> None:
    _check_operation_ids(framework, call)
    named = [offer_id.value for offer_id in call.offer_ids]
    held = [framework.offers[i] for i in dict.fromkeys(named) if i in framework.offers]
    problem = _problem_with(framework, named, held)
    for offer in held:
        offers.close(state, offer)
    if problem:
        _drop(state, framework, call, problem)
        return

    accepted = AcceptedOffers(state, framework, held)
    for operation in call.operations:
        if operation.type == _Operation.LAUNCH:
            for task in operation.launch.task_infos:
                launch.task(state, accepted, task)
        elif operation.type == _Operation.LAUNCH_GROUP:
            launch.group(state, accepted, operation.launch_group)
        else:
            _convert(state, accepted, operation)
    prefetch.count_followers(state, held[0], accepted.followers)
    for offer, unused in accepted.leftovers():
        offers.refuse(state, offer, unused, call.filters)
    _end_met_requests(state, framework, accepted.role)


def _check_operation_ids(framework: Framework, call: Call.Accept) -> None:
    with_id = [operation for operation in call.operations if operation.HasField("id")]
    for operation in with_id:
        checked_id(operation.id.value, "operation")
        if operation.type in _LAUNCHES:
            raise Invalid("a launch takes no operation id; its tasks' updates tell its outcome")
    count = len(framework.operations) + len(with_id) if with_id else 0
    check_count(count, limits.OPERATIONS_PER_FRAMEWORK, "unacknowledged operations")


def _problem_with(framework: Framework, named: list[str], held: list[Offer]) -> str | None:
    if not named:
        return "no offers were named"
    if len(held) < len(named):
        stale = next((offer_id for offer_id in named if offer_id not in framework.offers), None)
        if stale is None:
            return "an offer is named twice"
        return f"offer {quoted(stale)} is no longer valid: it was rescinded, expired or answered"
    if len({offer.grant.role for offer in held}) > 1:
        return "the offers are to different roles"
    agent_ids = {offer.pool.id for offer in held if not offer.pool.external}
    if len(agent_ids) > 1:
        return "the offers are of different agents"
    for offer in held:
        if offer.pool.external and not agent_ids <= offer.pool.reporters.keys():
            return f"agent {min(agent_ids)} does not reach {offer.pool.id}"
    return None


def _drop(state: State, framework: Framework, call: Call.Accept, why: str) -> None:
    for operation in call.operations:
        if operation.type in _LAUNCHES:
            for task in (*operation.launch.task_infos, *operation.launch_group.task_group.tasks):
                refusals.drop(state, framework, task, why)
        elif not _is_repeated(state, framework, operation):
            operations.reject(state, framework, operation, pb.OPERATION_ERROR, why)


def _is_repeated(state: State, framework: Framework, operation: _Operation) -> bool:
    """A repeated operation is not applied again: the framework is told how the first went."""
    repeated = operation.HasField("id") and operation.id.value in framework.operations
    if repeated:
        operations.tell_latest(state, framework, operation.id.value)
    return repeated


def _convert(state: State, accepted: AcceptedOffers, operation: _Operation) -> None:
    framework = accepted.framework
    if _is_repeated(state, framework, operation):
        return
    caller = Caller(framework.principal, accepted.role)
    try:
        conversion = conversions.conversion_of(operation, caller)
        accepted.check_holds(conversion.consumed, "the operation")
        pool = state.pools[pools.pool_id_of(state, next(iter(conversion.consumed)), accepted.agent)]
        conversion = operations.check(state, pool, conversion, caller)
    except ProrataError as error:
        transient = isinstance(error, StorageError)
        outcome = pb.OPERATION_DROPPED if transient else pb.OPERATION_ERROR
        operations.reject(state, framework, operation, outcome, str(error))
    else:
        operations.apply(state, pool, operation, conversion, framework, accepted.role)
        accepted.convert(conversion.consumed, conversion.converted)
        action = _Operation.Type.Name(operation.type).lower()
        detail = f"framework_id={framework.id} agent_id={pool.id} "
        detail += audit.describe(getattr(operation, action))
        state.audit(framework.principal, action.replace("_", " "), detail)


def _end_met_requests(state: State, framework: Framework, role: str) -> None:
    if role in framework.requested_roles and not any(
        demand.count for demand in state.allocator.demands(framework.id, role) or ()
    ):
        framework.requested_roles.remove(role)
        state.allocator.declare(framework.id, role, None)
