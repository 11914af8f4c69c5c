"""What each operation on resources takes and gives, and the rules that it must keep."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from prorata_core.access import Principal
from prorata_core.errors import Conflict, Denied, Invalid, Unsupported, quoted
from prorata_core.provider_link import consumed_by
from prorata_core.resources import Kind, Resources, Volume, format_resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.units import to_milli
from prorata_core.wire import common_pb2 as pb
from prorata_master.protocol.state.checks import check_present

Operation = pb.Offer.Operation
_SourceType = pb.Resource.DiskInfo.Source


@dataclass(frozen=True, slots=True)
class Conversion:
    consumed: Resources
    converted: Resources | None
    """What the operation makes, or None if only the provider can tell."""
    destroys: Resources = field(default_factory=Resources)
    """Volumes whose data is to be deleted."""


@dataclass(frozen=True, slots=True)
class Caller:
    principal: Principal
    role: str | None
    """The role of the accepted offers. An operator's call has none."""


def conversion_of(operation: Operation, caller: Caller) -> Conversion:
    """Read an operation by itself. `checked_against` adds the rules that need the pool."""
    if operation.type not in _READERS:
        raise Unsupported("the operation has no type, or one that this master does not know")
    check_present(operation, Operation.Type.Name(operation.type).lower())
    conversion = _READERS[operation.type](operation, caller)
    if not conversion.consumed:
        raise Invalid("the operation names no resources")
    if any(kind.revocable for kind in conversion.consumed):
        raise Invalid("revocable resources cannot be reserved or made into volumes or disks")
    if len({kind.provider for kind in conversion.consumed}) > 1:
        raise Invalid("the operation mixes resources of several providers; use one for each")
    return conversion


def checked_against(
    conversion: Conversion, made: Resources, busy_ids: set[tuple[str | None, str]], caller: Caller
) -> Conversion:
    """`made` has all the pool's volumes, even those whose provider is away.

    `busy_ids` are the roles and ids of volumes that are still being destroyed.
    """
    existing = {(kind.role, kind.volume.id): kind.volume for kind in made if kind.volume}
    replaced = {(kind.role, kind.volume.id) for kind in conversion.consumed if kind.volume}
    for role, volume_id in sorted(replaced & existing.keys(), key=str):
        caller.principal.check_owner(existing[role, volume_id].principal, f"volume {volume_id}")
    if conversion.converted is None:
        return conversion

    def settle(kind: Kind) -> Kind:
        if kind.volume is None:
            return kind
        key = kind.role, kind.volume.id
        if key in replaced:  # grown or shrunk: it keeps its owner and its path
            return kind._replace(volume=existing.get(key, kind.volume))
        if key in existing or key in busy_ids:
            state = "exists" if key in existing else "is still being destroyed"
            raise Conflict(f"volume {kind.volume.id} of {kind.role} {state}; choose another id")
        return kind

    return replace(conversion, converted=conversion.converted.relabel(settle))


def _reserve(operation: Operation, caller: Caller) -> Conversion:
    wanted = resources_from_wire(operation.reserve.resources)
    for kind in wanted:
        _check_reservation(kind, caller)
        assert kind.role is not None
        caller.principal.check_role(kind.role)
        if caller.role not in (None, kind.role):
            raise Invalid(f"an offer to {caller.role} cannot be reserved to {kind.role}")
    if not operation.reserve.source:
        return Conversion(wanted.relabel(Kind.without_last_reservation), wanted)
    if caller.role is not None:
        raise Unsupported("`source` is for operators; unreserve and then reserve")
    source = resources_from_wire(operation.reserve.source)
    if source.relabel(_static_part) != wanted.relabel(_static_part):
        raise Invalid("`source` and `resources` may differ only in their dynamic reservations")
    return Conversion(source, wanted)


def _unreserve(operation: Operation, caller: Caller) -> Conversion:
    reserved = resources_from_wire(operation.unreserve.resources)
    for kind in reserved:
        _check_reservation(kind, caller)
    return Conversion(reserved, reserved.relabel(Kind.without_last_reservation))


def _check_reservation(kind: Kind, caller: Caller) -> None:
    if not kind.reservations or not kind.reservations[-1].dynamic:
        raise Invalid(f"{kind.name} has no dynamic reservation")
    if kind.volume:
        raise Invalid(f"volume {kind.volume.id} keeps its reservation; destroy it first")
    if owner := kind.reservations[-1].principal:
        caller.principal.check_owner(owner, f"a reservation in the name of {quoted(owner)}")


def _static_part(kind: Kind) -> Kind:
    return kind._replace(reservations=tuple(r for r in kind.reservations if not r.dynamic))


def _create(operation: Operation, caller: Caller) -> Conversion:
    def owned(kind: Kind) -> Kind:
        owner = _volume_of(kind).principal or caller.principal.name
        if not caller.principal.may_touch(owner):
            raise Denied(f"{caller.principal.name} cannot create a volume as {quoted(owner)}")
        if kind.role is None:
            raise Invalid("a volume needs reserved disk; reserve it to a role first")
        return kind._replace(volume=replace(_volume_of(kind), principal=owner))

    volumes = _read_volumes(resources_from_wire(operation.create.volumes)).relabel(owned)
    return Conversion(volumes.relabel(Kind.as_disk), volumes)


def _destroy(operation: Operation, _: Caller) -> Conversion:
    volumes = _read_volumes(consumed_by(operation))
    return Conversion(volumes, volumes.relabel(Kind.as_disk), destroys=volumes)


def _read_volumes(volumes: Resources) -> Resources:
    ids = {(kind.role, _volume_of(kind).id) for kind in volumes}
    if len(ids) < len(volumes) or any(amount != kind.size for kind, amount in volumes.items()):
        raise Invalid("a volume is named twice; name each once")
    return volumes


def _volume_of(kind: Kind) -> Volume:
    if kind.volume is None:
        raise Invalid(f"{kind.name} is not a persistent volume; set disk.persistence")
    return kind.volume


def _grow(operation: Operation, _: Caller) -> Conversion:
    kind = _resizable(operation.grow_volume.volume)
    addition = resources_from_wire([operation.grow_volume.addition])
    if list(addition) != [kind.as_disk()]:
        raise Invalid(f"a volume grows by disk like its own, not {format_resources(addition)!r}")
    grown = _sized(kind, kind.size + addition.scalars["disk"])
    return Conversion(_sized(kind, kind.size) + addition, grown)


def _shrink(operation: Operation, _: Caller) -> Conversion:
    kind = _resizable(operation.shrink_volume.volume)
    cut = to_milli(operation.shrink_volume.subtract.value, "subtract")
    if not 0 < cut < kind.size:
        raise Invalid("a volume shrinks by more than nothing and less than its size")
    freed = Resources({kind.as_disk(): cut})
    return Conversion(_sized(kind, kind.size), _sized(kind, kind.size - cut) + freed)


def _resizable(message: pb.Resource) -> Kind:
    kind = next(iter(resources_from_wire([message])), Kind("disk"))
    if _volume_of(kind).shared or kind.as_disk().size:
        raise Invalid("a volume that is shared, or fills a MOUNT disk, cannot be resized")
    return kind


def _sized(kind: Kind, size: int) -> Resources:
    return Resources({kind._replace(size=size): size})


def _create_disk(operation: Operation, _: Caller) -> Conversion:
    source = consumed_by(operation)
    if not all(k.provider and k.source and k.source.type == "RAW" and not k.volume for k in source):
        raise Invalid("a disk is made from a provider's RAW disk")
    if operation.create_disk.target_type in (_SourceType.UNKNOWN, _SourceType.RAW):
        raise Invalid("target_type must be MOUNT, PATH or BLOCK")
    return Conversion(source, None)


def _destroy_disk(operation: Operation, _: Caller) -> Conversion:
    disk = consumed_by(operation)
    if not all(kind.provider and kind.source and kind.source.id for kind in disk):
        raise Invalid("only a disk that a provider has made can be destroyed")
    if any(kind.volume for kind in disk):
        raise Invalid("the disk holds a volume; destroy that first")
    return Conversion(disk, None)


_READERS: dict[int, Callable[[Operation, Caller], Conversion]] = {
    Operation.RESERVE: _reserve,
    Operation.UNRESERVE: _unreserve,
    Operation.CREATE: _create,
    Operation.DESTROY: _destroy,
    Operation.GROW_VOLUME: _grow,
    Operation.SHRINK_VOLUME: _shrink,
    Operation.CREATE_DISK: _create_disk,
    Operation.DESTROY_DISK: _destroy_disk,
}
