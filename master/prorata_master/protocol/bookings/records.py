"""Bookings, and the plans' agents, as they are stored."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from prorata_core.records import Record
from prorata_core.resources import Quantities
from prorata_master.plan.model import Booking, Definition, Drop, Notice, Recurrence, Slot, Stage
from prorata_master.plan.plan import Plan

BOOKING = "booking"
PLAN = "plan"


def booking_to_record(booking: Booking) -> Record:
    definition, notice = booking.definition, booking.notice
    return {
        "name": definition.name,
        "role": definition.role,
        "stages": [
            [dict(stage.shape.items()), stage.count, stage.duration_seconds, stage.gang]
            for stage in definition.stages
        ],
        "start": definition.start,
        "deadline": definition.deadline,
        "combination": definition.combination,
        "placement": definition.placement,
        "priority": definition.priority,
        "recurrence": definition.recurrence and asdict(definition.recurrence),
        "owner": booking.owner,
        "sequence": booking.sequence,
        "accepted_at": booking.accepted_at,
        "slots": [_slot_to_row(slot) for slot in booking.slots],
        "spent": [_slot_to_row(slot) for slot in booking.spent],
        "outcome": booking.outcome,
        "notice": notice and asdict(notice),
        "warnings": list(booking.warnings),
        "drops": [_drop_to_row(drop) for drop in booking.drops],
    }


def booking_from_record(record: Record) -> Booking:
    name = record["name"]
    definition = Definition(
        name,
        record["role"],
        tuple(Stage(Quantities(shape), *rest) for shape, *rest in record["stages"]),
        record["start"],
        record["deadline"],
        record["combination"],
        record["placement"],
        record["priority"],
        record["recurrence"] and Recurrence(**record["recurrence"]),
    )
    return Booking(
        definition,
        record["owner"],
        record["sequence"],
        record["accepted_at"],
        tuple(_slot_from_row(name, row) for row in record["slots"]),
        tuple(_slot_from_row(name, row) for row in record["spent"]),
        record["outcome"],
        record["notice"] and Notice(**record["notice"]),
        tuple(record["warnings"]),
        tuple(_drop_from_row(row) for row in record.get("drops", ())),
    )


def plan_to_record(plan: Plan) -> Record:
    return {"shares": _as_dicts(plan.shares), "capacity": _as_dicts(plan.table.capacity)}


def restore_plan(plan: Plan, record: Record) -> None:
    plan.set_agents(_as_quantities(record["shares"]), _as_quantities(record["capacity"]))


def _slot_to_row(slot: Slot) -> list[object]:
    shape = dict(slot.shape.items())
    return [slot.start, slot.end, slot.occurrence, slot.stage, slot.agent_id, slot.tasks, shape]


def _slot_from_row(name: str, row: Sequence[Any]) -> Slot:
    start, end, occurrence, stage, agent_id, tasks, shape = row
    return Slot(start, end, name, occurrence, stage, agent_id, tasks, Quantities(shape))


def _drop_to_row(drop: Drop) -> list[object]:
    return [drop.notice.time, drop.notice.message, [*drop.occurrences], [*drop.agent_ids]]


def _drop_from_row(row: Sequence[Any]) -> Drop:
    time, message, occurrences, agent_ids = row
    return Drop(Notice("dropped", time, message), tuple(occurrences), tuple(agent_ids))


def _as_dicts(by_agent: Mapping[str, Quantities]) -> dict[str, dict[str, int]]:
    return {agent_id: dict(amounts.items()) for agent_id, amounts in by_agent.items()}


def _as_quantities(by_agent: Mapping[str, Mapping[str, int]]) -> dict[str, Quantities]:
    return {agent_id: Quantities(amounts) for agent_id, amounts in by_agent.items()}
