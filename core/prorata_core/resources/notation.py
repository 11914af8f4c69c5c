"""Mesos's text notation: `cpus:4;mem(eng):4096;ports:[80-80];disk(db)[logs]<SHARED>:300`.

An item is `name(roles)[volume]{REV}<SHARED>@provider:value`, and all but the name and the value
may be left out. Reservations read as static; principals, labels and disk sources are not written.
"""

import re

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.resources.collection import Amount, Resources
from prorata_core.resources.identity import (
    Kind,
    Reservation,
    Volume,
    check_reservations,
    check_resource_name,
    check_volume_id,
)
from prorata_core.resources.quantities import split_items
from prorata_core.resources.ranges import Ranges
from prorata_core.roles import DEFAULT_ROLE, check_role
from prorata_core.units import format_amount, parse_amount

_KIND = re.compile(
    r"(?P<name>[^(\[{<@\s]*)\s*(?:\((?P<roles>[^()]*)\))?(?:\[(?P<volume>[^\[\]]*)\])?"
    r"(?P<revocable>\{REV\})?(?P<shared><SHARED>)?(?:@(?P<provider>[\w.-]+))?"
)
_SPAN = re.compile(r"([0-9]{1,13})(?:\s*-\s*([0-9]{1,13}))?")


def parse_resources(text: str) -> Resources:
    return Resources.of(_parse_item(label, value) for label, value in split_items(text))


def format_resources(resources: Resources) -> str:
    items = []
    for kind, amount in resources.items():
        if kind.size and isinstance(amount, int):
            items += [(format_kind(kind), format_amount(kind.size))] * (amount // kind.size)
        else:
            items.append((format_kind(kind), _format_value(amount)))
    return ";".join(f"{label}:{value}" for label, value in sorted(items))


def format_kind(kind: Kind) -> str:
    label = kind.name
    if kind.reservations:
        label += "(" + ",".join(reservation.role for reservation in kind.reservations) + ")"
    if kind.volume:
        label += f"[{kind.volume.id}]"
    label += "{REV}" * kind.revocable + "<SHARED>" * kind.shared
    return f"{label}@{kind.provider}" if kind.provider else label


def checked_ranges(name: str, spans: list[tuple[int, int]]) -> Ranges:
    if len(spans) > limits.RANGES_OR_SET_ITEMS:
        raise OverLimit(f"{name} has too many ranges; give at most {limits.RANGES_OR_SET_ITEMS}")
    for begin, end in spans:
        if not begin <= end <= limits.AMOUNT:
            raise Invalid(
                f"{name} has the range {begin}-{end}; "
                f"put the lower end first, and stay below {limits.AMOUNT:,}"
            )
    return Ranges(spans)


def checked_set(name: str, members: list[str]) -> frozenset[str]:
    if len(members) > limits.RANGES_OR_SET_ITEMS:
        raise OverLimit(f"{name} has too many members; give at most {limits.RANGES_OR_SET_ITEMS}")
    return frozenset(members)


def _parse_item(label: str, value: str) -> tuple[Kind, Amount]:
    match = _KIND.fullmatch(label)
    if not match:
        raise Invalid(f"cannot read {quoted(label)}; write resources like 'cpus:4;mem(eng):4096'")
    name = check_resource_name(match["name"])
    amount = _parse_value(name, value)
    kind = Kind(
        name, _parse_roles(match["roles"]), bool(match["revocable"]), match["provider"] or ""
    )
    if match["volume"] is not None:
        if not isinstance(amount, int):
            raise Invalid(f"volume {quoted(label)} needs a size, such as 300 (MiB)")
        volume = Volume(check_volume_id(match["volume"]), shared=bool(match["shared"]))
        return kind._replace(volume=volume, size=amount), amount
    if match["shared"]:
        raise Invalid(f"{quoted(label)} cannot be shared; only a volume, as in disk(db)[logs], can")
    return kind, amount


def _parse_roles(text: str | None) -> tuple[Reservation, ...]:
    if text is None or text.strip() == DEFAULT_ROLE:
        return ()
    reservations = tuple(Reservation(check_role(role.strip())) for role in text.split(","))
    check_reservations(reservations)
    return reservations


def _parse_value(name: str, text: str) -> Amount:
    members = [member.strip() for member in text[1:-1].split(",") if member.strip()]
    if text.startswith("{") and text.endswith("}"):
        return checked_set(name, members)
    if text.startswith("["):
        spans = [match for member in members if (match := _SPAN.fullmatch(member))]
        if len(spans) != len(members) or not text.endswith("]"):
            raise Invalid(f"{name} is {quoted(text)}; write ranges like [80-80,9000-9019]")
        return checked_ranges(name, [(int(span[1]), int(span[2] or span[1])) for span in spans])
    return parse_amount(name, text)


def _format_value(amount: Amount) -> str:
    if isinstance(amount, int):
        return format_amount(amount)
    return str(amount) if isinstance(amount, Ranges) else "{" + ",".join(sorted(amount)) + "}"
