"""Running totals by resource name. They are plain dicts because every offer updates several."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from prorata_core import accelerators
from prorata_core.resources import Kind, Resources

Amounts = Mapping[str, int]
Tally = dict[str, int]
"""Thousandths by name, with no zeros."""

NOTHING: Amounts = {}
_ACCELERATORS = frozenset(accelerators.NAMES)

Member = TypeVar("Member")


def add(tally: Tally, amounts: Amounts, times: int = 1) -> None:
    for name, amount in amounts.items():
        if total := tally.get(name, 0) + amount * times:
            tally[name] = total
        else:
            tally.pop(name, None)


def set_member(members: dict[Member, None], member: Member, belongs: bool) -> None:
    """A dict stands in for a set wherever the order must not depend on hashes."""
    if belongs:
        members[member] = None
    else:
        members.pop(member, None)


def has_room(free: Amounts, shape: Amounts) -> bool:
    for name, amount in shape.items():  # noqa: SIM110 (a generator is three times slower)
        if free.get(name, 0) < amount:
            return False
    return True


def accelerator_in(amounts: Amounts) -> str:
    """The name of the first accelerator among them, or nothing."""
    if _ACCELERATORS.isdisjoint(amounts):
        return ""
    return next(name for name in accelerators.NAMES if name in amounts)


def dominant_share(amounts: Mapping[str, float], total: Amounts) -> float:
    largest = 0.0
    for name, amount in amounts.items():
        if name in total and (share := amount / total[name]) > largest:
            largest = share
    return largest


@dataclass(slots=True)
class Charge:
    """What holding some resources counts for."""

    exclusive: Amounts
    """Every scalar but shared volumes counts toward fair share."""
    firm: Amounts
    """Unreserved scalars count toward guarantees, headroom and limits. Reserved ones always do."""
    revocable: Amounts
    """Revocable scalars count toward limits."""
    shared: tuple[Kind, ...] = ()
    """A shared volume counts toward fair share once at each node, however many hold it below."""


def charge_for(resources: Resources) -> Charge:
    if resources.is_plain:
        scalars = resources.scalars.milli
        return Charge(scalars, scalars, NOTHING)
    exclusive = resources.where(lambda kind: not kind.shared)
    return Charge(
        exclusive.scalars.milli,
        exclusive.where(lambda kind: not kind.revocable and not kind.reservations).scalars.milli,
        exclusive.where(lambda kind: kind.revocable).scalars.milli,
        tuple(kind for kind in resources if kind.shared),
    )
