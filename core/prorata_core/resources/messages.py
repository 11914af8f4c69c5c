"""Resources and quantities to and from their wire messages."""

from collections.abc import Iterable, Mapping
from functools import lru_cache

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, Unsupported
from prorata_core.resources.collection import Amount, Resources
from prorata_core.resources.identity import (
    DiskSource,
    Kind,
    Reservation,
    Volume,
    check_reservations,
    check_resource_name,
    check_sandbox_path,
    check_volume_id,
)
from prorata_core.resources.notation import checked_ranges, checked_set
from prorata_core.resources.quantities import Quantities
from prorata_core.resources.ranges import Ranges
from prorata_core.roles import DEFAULT_ROLE, check_role
from prorata_core.units import MILLI, to_milli
from prorata_core.wire import common_pb2 as pb

_Reservation = pb.Resource.ReservationInfo
_Source = pb.Resource.DiskInfo.Source
_CACHED_BYTES = 512


def resources_from_wire(messages: Iterable[pb.Resource]) -> Resources:
    """Checks every item, and reads both formats of reservation."""
    items, size = [], 0
    for message in messages:
        items.append(encoded := message.SerializePartialToString())
        size += len(encoded)
        if len(items) > limits.RESOURCE_ITEMS:
            raise OverLimit(f"too many resources; give at most {limits.RESOURCE_ITEMS}")
    # The same few items come with nearly every task, and reading a message is slow.
    return _read_list_cached(tuple(items)) if size <= _CACHED_BYTES else _read_list(items)


def resources_to_wire(
    resources: Resources, role: str | None = None, *, refinement: bool = True
) -> list[pb.Resource]:
    """Messages to be copied into another, never changed: they are shared.

    `role` is the one that they are allocated to. Without `refinement`, reservations are written
    in the format that came before it.
    """
    messages = []
    for kind, amount in resources.items():
        if kind.size and isinstance(amount, int):
            # Equal kinds can differ in how they are mounted, so these bypass the cache.
            messages += [_write(kind, kind.size, role, refinement)] * (amount // kind.size)
        else:
            messages.append(_write_cached(kind, amount, role, refinement))
    return messages


def amounts_from_wire(amounts: Mapping[str, float]) -> dict[str, int]:
    """Checked thousandths by name, zeros included."""
    if len(amounts) > limits.RESOURCE_ITEMS:
        raise OverLimit(f"too many resources; give at most {limits.RESOURCE_ITEMS}")
    return {check_resource_name(name): to_milli(amounts[name], name) for name in sorted(amounts)}


def quantities_from_wire(message: pb.Quantities) -> Quantities:
    return Quantities(amounts_from_wire(message.amounts))


def quantities_to_wire(milli: Quantities | Mapping[str, int]) -> pb.Quantities:
    return pb.Quantities(amounts={name: amount / MILLI for name, amount in milli.items()})


def _read_list(items: Iterable[bytes]) -> Resources:
    return Resources.of(
        _read_item_cached(item) if len(item) <= _CACHED_BYTES else _read_item(item)
        for item in items
    )


@lru_cache(maxsize=4096)
def _read_list_cached(items: tuple[bytes, ...]) -> Resources:
    """Like tasks of all roles share one object, and so all that is worked out from it."""
    resources = _read_list(items)
    return _shared(tuple(resources.items())) if resources.is_plain else resources


_shared = lru_cache(maxsize=4096)(Resources.of)


def _read_item(encoded: bytes) -> tuple[Kind, Amount]:
    return _read(pb.Resource.FromString(encoded))


_read_item_cached = lru_cache(maxsize=4096)(_read_item)


def _read(message: pb.Resource) -> tuple[Kind, Amount]:
    name = check_resource_name(message.name)
    amount = _read_amount(message)
    volume, source = _read_volume(message), _read_source(message)
    size = 0
    if volume or source:
        if name != "disk" or not isinstance(amount, int):
            raise Invalid(f"{name} has disk information; only the scalar named disk can")
        if volume or (source and source.id and source.type != "PATH"):
            size = amount
    revocable = message.HasField("revocable")
    provider = message.provider_id.value
    return Kind(
        name, _read_reservations(message), revocable, provider, source, volume, size
    ), amount


def _read_amount(message: pb.Resource) -> Amount:
    given = [field for field in ("scalar", "ranges", "set") if message.HasField(field)]
    if given != [pb.Value.Type.Name(message.type).lower()]:
        raise Invalid(f"{message.name} must have the one value that its type names")
    if message.type == pb.Value.SCALAR:
        return to_milli(message.scalar.value, message.name)
    if message.type == pb.Value.RANGES:
        return checked_ranges(message.name, [(r.begin, r.end) for r in message.ranges.range])
    return checked_set(message.name, list(message.set.item))


def _read_reservations(message: pb.Resource) -> tuple[Reservation, ...]:
    if message.reservations:
        reservations = tuple(
            _read_reservation(info, info.role, info.type != _Reservation.STATIC)
            for info in message.reservations
        )
        check_reservations(reservations)
        return reservations
    dynamic = message.HasField("reservation")
    if message.role == DEFAULT_ROLE and not dynamic:
        return ()
    return (_read_reservation(message.reservation, message.role, dynamic),)


def _read_reservation(info: _Reservation, role: str, dynamic: bool) -> Reservation:
    if check_role(role) == DEFAULT_ROLE:
        raise Invalid("nothing can be reserved to the role *; name a role such as eng")
    labels = tuple(sorted((label.key, label.value) for label in info.labels.labels))
    return Reservation(role, dynamic, info.principal, labels)


def _read_volume(message: pb.Resource) -> Volume | None:
    disk = message.disk
    if not disk.HasField("persistence"):
        if message.HasField("shared") or disk.HasField("volume"):
            raise Invalid(f"{message.name} is shared or mounted, but is not a persistent volume")
        return None
    if disk.volume.HasField("host_path"):
        raise Unsupported("a volume's host_path is not supported; the agent chooses where it is")
    path = disk.volume.container_path
    return Volume(
        id=check_volume_id(disk.persistence.id),
        shared=message.HasField("shared"),
        principal=disk.persistence.principal,
        container_path=path and check_sandbox_path(path),
        read_only=disk.volume.mode == pb.Volume.RO,
    )


def _read_source(message: pb.Resource) -> DiskSource | None:
    if not message.disk.HasField("source"):
        return None
    source = message.disk.source
    return DiskSource(
        type=_Source.Type.Name(source.type),
        id=source.id and check_volume_id(source.id),
        profile=source.profile,
        root=source.path.root or source.mount.root,
    )


def _write(kind: Kind, amount: Amount, role: str | None, refinement: bool) -> pb.Resource:
    message = pb.Resource(name=kind.name)
    _write_amount(message, amount)
    _write_reservations(message, kind.reservations, refinement)
    if role is not None:
        message.allocation_info.role = role
    if kind.revocable:
        message.revocable.SetInParent()
    if kind.provider:
        message.provider_id.value = kind.provider
    if kind.source:
        _write_source(message.disk.source, kind.source)
    if kind.volume:
        _write_volume(message, kind.volume)
    return message


_write_cached = lru_cache(maxsize=4096)(_write)


def _write_amount(message: pb.Resource, amount: Amount) -> None:
    if isinstance(amount, int):
        message.type = pb.Value.SCALAR
        message.scalar.value = amount / MILLI
    elif isinstance(amount, Ranges):
        message.type = pb.Value.RANGES
        message.ranges.range.extend(pb.Value.Range(begin=b, end=e) for b, e in amount.spans)
    else:
        message.type = pb.Value.SET
        message.set.item.extend(sorted(amount))


def _write_reservations(
    message: pb.Resource, reservations: tuple[Reservation, ...], refinement: bool
) -> None:
    if refinement or len(reservations) > 1:
        for reservation in reservations:
            kind = _Reservation.DYNAMIC if reservation.dynamic else _Reservation.STATIC
            _write_owner(message.reservations.add(role=reservation.role, type=kind), reservation)
        return
    message.role = reservations[0].role if reservations else DEFAULT_ROLE
    if reservations and reservations[0].dynamic:
        message.reservation.SetInParent()
        _write_owner(message.reservation, reservations[0])


def _write_owner(info: _Reservation, reservation: Reservation) -> None:
    if reservation.principal:
        info.principal = reservation.principal
    for key, value in reservation.labels:
        info.labels.labels.add(key=key, value=value)


def _write_source(message: _Source, source: DiskSource) -> None:
    message.type = _Source.Type.Value(source.type)
    if source.id:
        message.id = source.id
    if source.profile:
        message.profile = source.profile
    if source.root:
        (message.mount if source.type == "MOUNT" else message.path).root = source.root


def _write_volume(message: pb.Resource, volume: Volume) -> None:
    message.disk.persistence.id = volume.id
    if volume.principal:
        message.disk.persistence.principal = volume.principal
    message.disk.volume.container_path = volume.container_path or volume.id
    message.disk.volume.mode = pb.Volume.RO if volume.read_only else pb.Volume.RW
    if volume.shared:
        message.shared.SetInParent()
