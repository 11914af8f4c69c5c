"""Applying operations on resources, and telling their outcome until it is acknowledged.

Most only change the master's books, and finish at once. Those that touch data are stored, and sent
to an agent again and again until one says that they have ended.
"""

from functools import partial
from typing import TypeAlias

from prorata_core.errors import Conflict, Invalid
from prorata_core.provider_link import consumed_by
from prorata_core.records import Record
from prorata_core.resources import Kind, Resources, format_resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.states import TERMINAL_OPERATION_STATES
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order, Report
from prorata_core.wire.scheduler_pb2 import Call, Event
from prorata_master.protocol.resources import allocations, conversions, offers, pools
from prorata_master.protocol.resources.conversions import Caller, Conversion
from prorata_master.protocol.state.entities import (
    Agent,
    Capability,
    Framework,
    GoneReason,
    Operation,
    Pool,
    Presence,
)
from prorata_master.protocol.state.state import State

OperationState: TypeAlias = "pb.OperationState.ValueType"
_Info = pb.Offer.Operation


def check(state: State, pool: Pool, conversion: Conversion, caller: Caller) -> Conversion:
    """The rules that depend on the pool, but for whether the resources are there to be had."""
    state.require_store()
    total = state.allocator.total(pool.id)
    being_destroyed = {
        (kind.role, kind.volume.id)
        for operation in state.operations.values()
        if operation.pool is pool and operation.order
        for kind in consumed_by(operation.record.info)
        if kind.volume
    }
    conversion = conversions.checked_against(conversion, pool.converted, being_destroyed, caller)
    for kind in conversion.consumed:
        if kind.volume and any(kind in grant.resources for grant in pool.holders):
            raise Conflict(f"volume {kind.volume.id} is in use; end the tasks that use it first")
        if conversion.converted is None and kind.source and kind.source.id:
            whole = total.where(lambda other: other.source == kind.source)  # noqa: B023
            if whole != conversion.consumed:
                raise Invalid(f"disk {kind.source.id} must be destroyed whole, with no volumes")
    for kind in conversion.converted or ():
        if kind.role and not any(
            used.reservations == kind.reservations for used in conversion.consumed
        ):
            state.bookings.check_reserve(kind.role)
    return conversion


def apply(
    state: State,
    pool: Pool,
    info: _Info,
    conversion: Conversion,
    framework: Framework | None = None,
    role: str = "",
) -> None:
    """The conversion has passed `check`, and what it consumes is free."""
    operation = _new(state, info, pool, framework, role)
    state.log(f"{_Info.Type.Name(info.type)} on {pool.id}: {format_resources(conversion.consumed)}")
    if conversion.converted is not None:
        # Offers of a shared volume can be out while it counts as free.
        affected = conversion.destroys
        outdated = [
            o for o in pool.offers.values() if any(k in o.grant.resources for k in affected)
        ]
        offers.rescind(state, outdated)
        pools.convert(state, pool, conversion.consumed, conversion.converted)
    if conversion.converted is not None and not conversion.destroys:
        _finish(state, operation, pb.OPERATION_FINISHED, converted=conversion.converted)
        return
    provider = next(iter(conversion.consumed)).provider
    operation.order = Order.Apply(uuid=operation.uuid, operation=info, provider=provider)
    if info.type == _Info.CREATE_DISK:
        operation.order.version = pools.providers_of(state, pool)[provider].version
    _save(state, operation)
    _dispatch(state, operation)


def reject(
    state: State, framework: Framework, info: _Info, outcome: OperationState, why: str
) -> None:
    """Nothing has changed, so nothing is stored, and the status is sent once."""
    state.log(f"{_Info.Type.Name(info.type)} of framework {framework.id} refused: {why}")
    if info.HasField("id"):
        _send(
            state, framework, pb.OperationStatus(operation_id=info.id, state=outcome, message=why)
        )


def ended(state: State, agent: Agent, report: Report.OperationEnded) -> None:
    operation = state.operations.get(report.uuid)
    if operation is None or operation.order is None or operation.agent_in_charge is not agent:
        return
    assert operation.pool
    outcome, info = report.status.state, operation.record.info
    if outcome not in TERMINAL_OPERATION_STATES:
        raise Invalid("an operation ended in a state that is not an end")
    converted = resources_from_wire(report.status.converted_resources)
    if info.type == _Info.DESTROY and outcome != pb.OPERATION_FINISHED:
        # The volume has left the books, and the next of its name must not inherit its data.
        operation.record.latest_status.message = report.status.message
        operation.agent_in_charge = None
        state.retry_later(operation, partial(_dispatch, state, operation))
        return
    _release(state, operation)
    if info.type == _Info.DESTROY:
        converted = consumed_by(info).relabel(Kind.as_disk)
    elif outcome == pb.OPERATION_FINISHED:
        pools.convert(state, operation.pool, consumed_by(info), converted)
    _finish(state, operation, outcome, report.status.message, converted)


def dispatch_pending(state: State) -> None:
    """Agents or providers have come or gone: find an agent for whatever has lost its own."""
    for operation in state.operations.values():
        if operation.order and (
            operation.agent_in_charge is None or operation.agent_in_charge.link is None
        ):
            _dispatch(state, operation)


def release_in(state: State, pool: Pool) -> None:
    """The pool is leaving the allocator. `_dispatch` holds them again when it returns."""
    for operation in state.operations.values():
        if operation.pool is pool:
            _release(state, operation)


def agent_gone(state: State, agent: Agent) -> None:
    """A destroy stays pending, since the agent's disk may come back."""
    for operation in list(state.operations.values()):
        if (
            operation.pool is agent.pool
            and operation.order
            and operation.record.info.type != _Info.DESTROY
        ):
            removed = agent.gone_reason is GoneReason.REMOVED
            outcome = pb.OPERATION_GONE_BY_OPERATOR if removed else pb.OPERATION_DROPPED
            _finish(state, operation, outcome, "its agent is gone")


def deliver(state: State, operation: Operation) -> None:
    framework = operation.framework
    if framework and framework.link is not None and operation.order is None:
        _send(state, framework, operation.record.latest_status)
        state.retry_later(operation, partial(deliver, state, operation))


def acknowledge(state: State, framework: Framework, call: Call.AcknowledgeOperationStatus) -> None:
    operation = framework.operations.get(call.operation_id.value)
    if operation and not operation.order and operation.record.latest_status.uuid.value == call.uuid:
        abandon(state, operation)


def abandon(state: State, operation: Operation) -> None:
    """Stop reporting on an operation. It is still carried out."""
    if operation.framework:
        del operation.framework.operations[operation.record.info.id.value]
        operation.framework = None
    if operation.order:
        _save(state, operation)
    else:
        state.timers.cancel(operation)
        del state.operations[operation.uuid]
        state.store("operation", operation.uuid.hex(), None)


def reconcile(state: State, framework: Framework, call: Call.ReconcileOperations) -> None:
    exact = framework.can(Capability.EXACT_RECONCILIATION)
    asked = [(each.operation_id.value, each.agent_id.value) for each in call.operations]
    for operation_id, agent_id in asked or [(each, "") for each in framework.operations]:
        if operation := framework.operations.get(operation_id):
            status = _latest_status(state, operation)
            if not exact:
                status.ClearField("uuid")  # Mesos's answers are not to be acknowledged
        else:
            status = pb.OperationStatus(
                operation_id=pb.OperationID(value=operation_id),
                agent_id=pb.AgentID(value=agent_id) if agent_id else None,
                state=pb.OPERATION_UNKNOWN
                if exact
                else _state_of_unknown(state.agents.get(agent_id)),
            )
        _send(state, framework, status)


def tell_latest(state: State, framework: Framework, operation_id: str) -> None:
    _send(state, framework, _latest_status(state, framework.operations[operation_id]))


def _latest_status(state: State, operation: Operation) -> pb.OperationStatus:
    status = pb.OperationStatus()
    status.CopyFrom(operation.record.latest_status)
    if operation.order and operation.agent_in_charge is None:
        status.state = pb.OPERATION_RECOVERING if state.recovering else pb.OPERATION_UNREACHABLE
    return status


def _state_of_unknown(agent: Agent | None) -> OperationState:
    """What Mesos says of an operation that it does not know, on this agent."""
    if agent and agent.presence is Presence.RECOVERING:
        return pb.OPERATION_RECOVERING
    if agent and agent.gone_reason is GoneReason.REMOVED:
        return pb.OPERATION_GONE_BY_OPERATOR
    if agent and agent.presence is Presence.UNREACHABLE:
        return pb.OPERATION_UNREACHABLE
    return pb.OPERATION_UNKNOWN


def restore(state: State, _uuid: str, record: Record) -> None:
    message = pb.Operation.FromString(record["operation"])
    framework = state.frameworks.get(message.framework_id.value) if record["awaited"] else None
    operation = Operation(message, state.pools.get(record["pool"]), framework, record["role"])
    _enter(state, operation)
    if record["order"]:
        operation.order = Order.Apply.FromString(record["order"])
        _dispatch(state, operation)


def _new(
    state: State, info: _Info, pool: Pool, framework: Framework | None, role: str
) -> Operation:
    status = pb.OperationStatus(state=pb.OPERATION_PENDING, agent_id=pb.AgentID(value=pool.id))
    record = pb.Operation(info=info, latest_status=status, agent_id=status.agent_id)
    record.uuid.value = state.new_uuid()
    if framework:
        record.framework_id.value = framework.id
    if info.HasField("id"):
        record.latest_status.operation_id.CopyFrom(info.id)
    operation = Operation(record, pool, framework if info.HasField("id") else None, role)
    _enter(state, operation)
    return operation


def _enter(state: State, operation: Operation) -> None:
    state.operations[operation.uuid] = operation
    if operation.framework:
        operation.framework.operations[operation.record.info.id.value] = operation


def _dispatch(state: State, operation: Operation) -> None:
    pool, order, record = operation.pool, operation.order, operation.record
    assert pool
    assert order
    if record.info.type != _Info.DESTROY and not operation.grant and pools.is_counted(state, pool):
        operation.grant = state.allocator.record_task(
            record.framework_id.value,
            operation.role,
            pool.id,
            consumed_by(record.info),
            now=state.steady,
        )
        pool.holders[operation.grant] = operation
    candidates = (state.agents[i] for i in (pool.reporters if pool.external else [pool.id]))
    operation.agent_in_charge = next(
        (agent for agent in candidates if agent.link is not None), None
    )
    if operation.agent_in_charge:
        state.timers.cancel(operation)
        state.order(operation.agent_in_charge, Order(apply=order))


def _release(state: State, operation: Operation) -> None:
    if operation.grant:
        allocations.release(state, operation.grant)
        operation.grant = None


def _finish(
    state: State,
    operation: Operation,
    outcome: OperationState,
    message: str = "",
    converted: Resources | None = None,
) -> None:
    operation.order, operation.agent_in_charge, operation.retry_seconds = None, None, 0
    status = operation.record.latest_status
    status.state, status.uuid.value = outcome, state.new_uuid()
    status.ClearField("message")
    if message:
        status.message = message
        state.log(
            f"operation {operation.uuid.hex()} is {pb.OperationState.Name(outcome)}: {message!r}"
        )
    if operation.framework is None:
        abandon(state, operation)
        return
    if converted and outcome == pb.OPERATION_FINISHED:
        refinement = operation.framework.can(Capability.RESERVATION_REFINEMENT)
        made = resources_to_wire(converted, operation.role, refinement=refinement)
        status.converted_resources.extend(made)
    _save(state, operation)
    deliver(state, operation)


def _save(state: State, operation: Operation) -> None:
    record = {
        "operation": operation.record.SerializeToString(),
        "pool": operation.pool and operation.pool.id,
        "role": operation.role,
        "order": operation.order and operation.order.SerializeToString(),
        "awaited": operation.framework is not None,
    }
    state.store("operation", operation.uuid.hex(), record)


def _send(state: State, framework: Framework, status: pb.OperationStatus) -> None:
    body = Event.UpdateOperationStatus(status=status)
    state.tell(framework, Event(type=Event.UPDATE_OPERATION_STATUS, update_operation_status=body))
