"""What a plan asks of the allocator at one moment."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from prorata_core.resources import Quantities
from prorata_master.allocator.model import UNBOOKED, BookedCapacity
from prorata_master.plan.model import FOREVER, Slot, only
from prorata_master.plan.plan import Plan


@dataclass(frozen=True, slots=True)
class Snapshot:
    rooms: Mapping[str, Mapping[str, Quantities]] = field(default_factory=dict)
    """For each active booking's role, its room by agent."""
    booked_capacity: Mapping[str, list[BookedCapacity]] = field(default_factory=dict)
    """What is booked on each agent. It adds up to the plan's share of that agent."""
    valid_until: int = FOREVER


def take_snapshot(plan: Plan, now: int, lead_seconds: int) -> Snapshot:
    """Room is held, and no longer lent, from `lead_seconds` before its slot."""
    near = sorted(plan.table.overlapping(now, now + lead_seconds + 1))
    by_agent: defaultdict[str, list[Slot]] = defaultdict(list)
    rooms: defaultdict[str, dict[str, Quantities]] = defaultdict(dict)
    for slot in near:
        by_agent[slot.agent_id].append(slot)
        if slot.start <= now:
            room = rooms[f"{plan.role}/{slot.booking}"]
            promised = only(slot.amount, plan.terms.target)
            room[slot.agent_id] = room.get(slot.agent_id, Quantities()) + promised
    booked_capacity = {
        agent_id: _booked_capacity(plan, agent_id, by_agent[agent_id], rooms, now, lead_seconds)
        for agent_id in plan.shares
    }
    changes = [slot.start if slot.start > now else slot.end for slot in near]
    changes.append(plan.table.start_after(now + lead_seconds) - lead_seconds)
    return Snapshot(dict(rooms), booked_capacity, min(changes))


def _booked_capacity(
    plan: Plan,
    agent_id: str,
    near: Iterable[Slot],
    active: Mapping[str, object],
    now: int,
    lead_seconds: int,
) -> list[BookedCapacity]:
    # Only the peak is held, so a booking that follows another holds nothing of its own yet.
    share, unbooked = plan.shares[agent_id], f"{plan.role}/{UNBOOKED}"
    left = plan.table.load(agent_id).peak(now, now + lead_seconds + 1) & share
    lendable = share - left
    held: dict[str, Quantities] = {}
    for slot in near:
        role = f"{plan.role}/{slot.booking}"
        if slot.start > now and role in active:
            role = unbooked  # or the tasks of its present slots would settle here early
        amount = slot.amount & left
        held[role] = held.get(role, Quantities()) + amount
        left -= amount
    marks = [
        BookedCapacity(role, amount, lendable=False) for role, amount in held.items() if amount
    ]
    return [*marks, BookedCapacity(unbooked, lendable, lendable=True)] if lendable else marks
