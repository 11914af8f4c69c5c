"""Naming the setting that keeps room from being taken back for a demand that waits."""

from dataclasses import replace

from prorata_core.resources import Quantities
from prorata_core.units import format_duration
from prorata_master.allocator.model import Explanation
from prorata_master.allocator.state.entities import Role

_WAITS_FOR_ROOM = ("no_room", "fair_order")


def with_advice(
    whys: list[Explanation], role: Role, protected_seconds: float | None
) -> list[Explanation]:
    """`protected_seconds` is how long until a borrower that was passed over can be preempted."""
    waits = any(why.code in _WAITS_FOR_ROOM for why in whys)
    if not waits or not (advice := _advice(role, protected_seconds)):
        return whys
    return [
        replace(why, remedy=f"{why.remedy}; {advice}") if why.code in _WAITS_FOR_ROOM else why
        for why in whys
    ]


def _advice(role: Role, protected_seconds: float | None) -> str:
    if protected_seconds is not None:
        left = format_duration(max(round(protected_seconds), 1))
        return f"`min_run_time` protects borrowed tasks, the first of them for {left} more"
    for node, parent in zip(role.path, role.path[1:], strict=False):
        for rival in parent.children.values():
            if rival.share.entry[0] > node.share.entry[0] and _is_firm_above_guarantee(rival):
                return (
                    f"{rival.name} keeps what it has above its guarantee, "
                    "which `burst: revocable` would make it borrow"
                )
    return ""


def _is_firm_above_guarantee(role: Role) -> bool:
    if role.bursts or not (firm := Quantities(role.sum_consumed())):
        return False
    return not role.guarantee or any(firm[name] > n for name, n in role.guarantee.items())
