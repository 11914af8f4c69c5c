"""Reservations and volumes that are asked for outside an offer, through the operator API."""

from collections.abc import Iterator
from typing import Any

from prorata_core.access import Principal
from prorata_core.errors import Conflict, Invalid, NotFound, quoted
from prorata_core.resources import Kind, Reservation, Resources, Volume, format_resources
from prorata_core.resources.identity import check_volume_id
from prorata_core.resources.messages import resources_to_wire
from prorata_core.roles import DEFAULT_ROLE, is_within
from prorata_core.units import format_amount, to_milli
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call
from prorata_master.protocol.operations import operations
from prorata_master.protocol.resources import conversions, offers, pools
from prorata_master.protocol.resources.conversions import Caller, Conversion
from prorata_master.protocol.state.checks import checked_role
from prorata_master.protocol.state.entities import Pool
from prorata_master.protocol.state.state import State

_Operation = pb.Offer.Operation
_MADE_FOR_VOLUME = "prorata.io/volume"

OPERATION_CALLS = {
    Call.RESERVE_RESOURCES: _Operation.RESERVE,
    Call.UNRESERVE_RESOURCES: _Operation.UNRESERVE,
    Call.CREATE_VOLUMES: _Operation.CREATE,
    Call.DESTROY_VOLUMES: _Operation.DESTROY,
    Call.GROW_VOLUME: _Operation.GROW_VOLUME,
    Call.SHRINK_VOLUME: _Operation.SHRINK_VOLUME,
}


def apply_call(state: State, principal: Principal, call: Call) -> None:
    """Each of these calls is the operation of the same fields, and an agent's id."""
    body = getattr(call, Call.Type.Name(call.type).lower())
    fields = {field.name: value for field, value in body.ListFields() if field.name != "agent_id"}
    kind = OPERATION_CALLS[call.type]
    arguments: dict[str, Any] = {_Operation.Type.Name(kind).lower(): fields}
    info = _Operation(type=kind, **arguments)
    caller = Caller(principal, None)
    conversion = conversions.conversion_of(info, caller)
    pool_id = body.agent_id.value or pools.pool_id_of(state, next(iter(conversion.consumed)), None)
    _apply(state, _present_pool(state, pool_id), info, conversion, caller)


def create_named(state: State, principal: Principal, call: Call.CreateNamedVolume) -> None:
    volume = Volume(check_volume_id(call.id), call.shared, principal.name)
    role, size = checked_role(call.role), to_milli(call.size, "the size")
    if role == DEFAULT_ROLE or not size:
        raise Invalid("a volume needs a size and a role to be reserved to, such as --role eng")
    principal.check_role(role)
    for pool, kind in every_volume(state):
        if kind.volume and (kind.role, kind.volume.id) == (role, volume.id):
            alike = (kind.volume, kind.size, kind.provider) == (volume, size, call.provider)
            if alike and call.agent_id.value in ("", pool.id):
                return
            raise Conflict(f"{role} has a different volume named {volume.id}; choose another name")
    pool, disk = _largest_free_disk(state, call, role, size)
    made = disk
    if disk.role is None:
        _check_limits(state, role, size)
        labels = ((_MADE_FOR_VOLUME, volume.id),)
        made = disk._replace(reservations=(Reservation(role, True, principal.name, labels),))
    created = Resources({made._replace(volume=volume, size=size): size})
    info = _Operation(
        type=_Operation.CREATE, create=_Operation.Create(volumes=resources_to_wire(created))
    )
    _apply(state, pool, info, Conversion(Resources({disk: size}), created), Caller(principal, None))


def destroy_named(state: State, principal: Principal, call: Call.DestroyNamedVolume) -> None:
    matches = [
        (pool, kind)
        for pool, kind in every_volume(state)
        if kind.volume
        and kind.volume.id == call.id
        and call.role in ("", kind.role)
        and call.agent_id.value in ("", pool.id)
        and principal.may_use(kind.role or DEFAULT_ROLE)
    ]
    if not matches:
        raise NotFound(f"no volume {quoted(call.id)}; see `prorata volumes`")
    if len(matches) > 1:
        raise Conflict(f"{len(matches)} volumes are named {call.id}; name the role or the agent")
    pool, kind = matches[0]
    volume, disk = Resources({kind: kind.size}), kind.as_disk()
    if (_MADE_FOR_VOLUME, call.id) in disk.reservations[-1].labels:
        disk = disk.without_last_reservation()
    info = _Operation(
        type=_Operation.DESTROY, destroy=_Operation.Destroy(volumes=resources_to_wire(volume))
    )
    conversion = Conversion(volume, Resources({disk: kind.size}), destroys=volume)
    _apply(state, _present_pool(state, pool.id), info, conversion, Caller(principal, None))


def every_volume(state: State) -> Iterator[tuple[Pool, Kind]]:
    """Every volume with its pool, including those whose agent or provider is away."""
    for pool in state.pools.values():
        yield from ((pool, kind) for kind in pool.converted if kind.volume)


def _present_pool(state: State, pool_id: str) -> Pool:
    pool = state.pools.get(pool_id) or state.agent(pool_id).pool
    if not pools.is_counted(state, pool):
        raise Conflict(f"agent {pool.id} is {state.agents[pool.id].presence}; wait for its return")
    return pool


def _apply(
    state: State, pool: Pool, info: _Operation, conversion: Conversion, caller: Caller
) -> None:
    """Apply an operator's operation. It rescinds offers in its way, and never ends tasks."""
    provider = next(iter(conversion.consumed)).provider
    if provider and provider not in pools.providers_of(state, pool):
        raise Conflict(f"provider {quoted(provider)} is not there; see `prorata providers`")
    conversion = operations.check(state, pool, conversion, caller)
    if missing := conversion.consumed - _not_in_use(state, pool):
        raise Conflict(f"{pool.id} is short of {format_resources(missing)}; see `prorata agents`")
    if not conversion.consumed <= state.allocator.free(pool.id):
        offers.rescind(state, pool.offers.values())
    operations.apply(state, pool, info, conversion)


def _not_in_use(state: State, pool: Pool) -> Resources:
    held = Resources.sum(grant.resources for grant in pool.holders)
    total = state.allocator.total(pool.id)
    borrowed = (held - total).relabel(lambda kind: kind._replace(revocable=False))
    return total - held - borrowed


def _largest_free_disk(
    state: State, call: Call.CreateNamedVolume, role: str, size: int
) -> tuple[Pool, Kind]:
    """Disk that the role has reserved already comes first."""
    named = call.agent_id.value
    candidates = [
        (amount >= size, kind.role is not None, amount, pool, kind)
        for pool in ([_present_pool(state, named)] if named else state.pools.values())
        if pool.external or named or state.agents[pool.id].active
        for kind, amount in _not_in_use(state, pool).items()
        if (kind.name, kind.provider, kind.size, kind.revocable)
        == ("disk", call.provider, 0, False)
        and kind.role in (None, role)
        and isinstance(amount, int)
    ]
    if not candidates and call.provider:
        raise NotFound(f"no provider {quoted(call.provider)} has disk; see `prorata providers`")
    best = max(candidates, key=lambda candidate: candidate[:3], default=None)
    if best is None or not best[0]:
        most = max((candidate[2] for candidate in candidates), default=0)
        raise Conflict(
            f"the volume needs {format_amount(size)} MiB of disk, and the most that is free in one "
            f"place is {format_amount(most)}; ask for less"
        )
    return best[3], best[4]


def _check_limits(state: State, role: str, size: int) -> None:
    """A reservation is consumed whether used or not, so it must not be a way round quota."""
    report = state.allocator.report_on([role])
    for entry in report.roles:
        limit = entry.policy.limit.get("disk")
        if (
            is_within(role, entry.role)
            and limit is not None
            and entry.consumed["disk"] + size > limit
        ):
            raise Conflict(
                f"{entry.role} would pass its limit of {format_amount(limit)} MiB of disk; "
                "ask for less, or have the limit raised"
            )
