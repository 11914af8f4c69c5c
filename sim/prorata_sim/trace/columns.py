"""Which column of a table means what: by its name, by a preset, or as the user says."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from prorata_core import limits
from prorata_core.errors import Invalid, quoted
from prorata_core.resources import Quantities
from prorata_core.resources.identity import check_resource_name
from prorata_core.roles import DEFAULT_ROLE, check_role
from prorata_core.units import parse_amount, to_milli
from prorata_sim.trace.table import Row, normal

RESOURCES = ("cpus", "mem", "disk", "gpus")
JOB_FIELDS = (
    "submit",
    "duration",
    "start",
    "end",
    "role",
    "count",
    "time_limit",
    "priority",
    "owner",
)

# sacct writes the last three.
NO_TIME_LIMIT = ("", "none", "unlimited", "partition_limit", "invalid")

_FACTOR = re.compile(r"[0-9]+\.?[0-9]*")


class Source(NamedTuple):
    """The product of some columns, times a constant."""

    columns: tuple[str, ...]
    scale: float = 1.0

    def number(self, row: Row) -> float | None:
        """None unless every cell is a plain number."""
        factors = [row.number(column) for column in self.columns]
        known = [factor for factor in factors if factor is not None]
        return math.prod(known) * self.scale if len(known) == len(factors) else None

    def text(self, row: Row) -> str:
        return row.text(self.columns[0])


Layout = dict[str, Source]
"""By field. A field that is not one of `JOB_FIELDS` is a resource."""


def parse_layout(assignments: Iterable[str]) -> Layout:
    """From `submit=created`, `cpus=cpu_milli/1000` or `gpus=cards*milli/1000`."""
    layout = {}
    for assignment in assignments:
        field, _, expression = (part.strip() for part in assignment.partition("="))
        columns: list[str] = []
        scale = 1.0
        for operator, term in re.findall(r"([*/]?)\s*([^*/]+)", expression):
            if _FACTOR.fullmatch(term.strip()) and float(term):
                scale *= 1 / float(term) if operator == "/" else float(term)
            elif operator == "/":
                columns.clear()
                break
            else:
                columns.append(normal(term))
        if not columns or field in layout:
            raise Invalid(
                f"cannot use the column {quoted(assignment)}; give each field once, "
                "as in submit=created or cpus=cpu_milli/1000"
            )
        layout[check_resource_name(field)] = Source(tuple(columns), scale)
    return layout


def columns_of(layout: Layout) -> list[str]:
    return list(dict.fromkeys(column for source in layout.values() for column in source.columns))


def by_own_name(fields: Iterable[str], header: Collection[str]) -> Layout:
    """`time_limit` may also be written `time-limit` or `TimeLimit`."""
    return {
        field: Source((column,))
        for field in fields
        for column in (field.replace("_", ""), field.replace("_", "-"), field)
        if column in header
    }


def read_shape(row: Row, resources: Mapping[str, Source]) -> Quantities:
    """An empty cell is none of that resource."""
    milli = {}
    for name, source in resources.items():
        if (number := source.number(row)) is not None:
            milli[name] = to_milli(number, source.columns[0])
        elif source.scale == 1 and len(source.columns) == 1 and source.text(row):
            milli[name] = parse_amount(name, source.text(row))
        elif all(map(row.text, source.columns)):
            cells = " * ".join(map(row.text, source.columns))
            raise Invalid(f"{name} is {quoted(cells)}; use a plain number")
    return Quantities(milli)


def read_role(typed: str) -> str:
    return check_role(unicodedata.normalize("NFC", typed) or DEFAULT_ROLE)


def read_owner(typed: str) -> str:
    if len(typed) > limits.NAME_LENGTH:
        raise Invalid(f"the owner is too long; use at most {limits.NAME_LENGTH} characters")
    return unicodedata.normalize("NFC", typed)


def read_priority(row: Row, source: Source | None) -> int:
    if source is None or not source.text(row):
        return 0
    priority = source.number(row)
    if priority is None or not priority.is_integer():
        raise Invalid(
            f"priority is {quoted(source.text(row))}; use a whole number, or rename the column"
        )
    return int(priority)


def read_count(row: Row, source: Source | None, most: int) -> int:
    if source is None or not source.text(row):
        return 1
    count = source.number(row)
    if count is None or not (count.is_integer() and 1 <= count <= most):
        raise Invalid(f"count is {quoted(source.text(row))}; use a whole number from 1 to {most:,}")
    return int(count)
