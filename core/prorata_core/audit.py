"""The audit log: who changed what. An entry is stored in the same commit as its change."""

import math
from collections.abc import Iterable, Iterator, Mapping
from itertools import islice

from google.protobuf.message import Message

from prorata_core import limits
from prorata_core.access import ADMIN, Principal
from prorata_core.errors import Invalid, ProrataError
from prorata_core.parts import Parts
from prorata_core.records import Record, RecordKey, Row, row_key
from prorata_core.resources import format_resources
from prorata_core.resources.messages import resources_from_wire
from prorata_core.wire.common_pb2 import Resource
from prorata_core.wire.principals_pb2 import AuditLog, AuditQuery

SERIES = "audit"
KEPT_SECONDS = 400 * 86_400

_DETAIL_LENGTH = 500


class DailyEntries:
    """Entries are dropped only by age, so what bounds the log is how fast each may add to it."""

    def __init__(self) -> None:
        self._day = -1
        self._parts: Parts

    def check(self, caller: Principal, now: float, more: int = 1) -> None:
        """The admin must be able to mend things, however much has happened."""
        if caller.name != ADMIN.name:
            self._of_day(now).check(caller.name, more, limits.AUDIT_ENTRIES_PER_DAY)

    def count(self, caller: Principal, now: float) -> None:
        self._of_day(now).add(caller.name, 1)

    def _of_day(self, now: float) -> Parts:
        if (day := int(now // 86_400)) != self._day:
            self._day = day
            self._parts = Parts("entries in today's audit log", "try again after midnight UTC")
        return self._parts


def entry(
    at: float, unique: str, caller: Principal, action: str, detail: str
) -> tuple[RecordKey, Record]:
    if len(detail) > _DETAIL_LENGTH:
        detail = detail[:_DETAIL_LENGTH] + "..."
    record = {"principal": caller.name, "task_id": caller.task_id, "action": action}
    return row_key(SERIES, at, unique), record | {"detail": detail}


def check_query(caller: Principal, query: AuditQuery) -> None:
    caller.check_operator("read the audit log")
    if not 1 <= query.limit <= limits.AUDIT_ENTRIES:
        raise Invalid(f"the limit is {query.limit}; ask for 1 to {limits.AUDIT_ENTRIES:,} entries")
    if math.isnan(query.since) or math.isnan(query.until):
        raise Invalid("since and until must be times, in seconds since the Unix epoch")


def select(rows: Iterable[Row], query: AuditQuery) -> AuditLog:
    """`rows` are those of the query's period, newest first."""
    wanted = (row for row in rows if query.principal in ("", row.record["principal"]))
    return AuditLog(
        changes=[AuditLog.Change(at=row.at, **row.record) for row in islice(wanted, query.limit)]
    )


def describe(message: Message) -> str:
    """A call's fields on one line. Only as much is read as an entry has room for."""
    text = ""
    for piece in _fields(message):
        text += piece
        if len(text) > _DETAIL_LENGTH:
            break
    return text.strip()


def _fields(message: Message) -> Iterator[str]:
    for index, (field, value) in enumerate(message.ListFields()):
        yield f"{' ' * bool(index)}{field.name}="
        yield from _value(value)


def _value(value: object) -> Iterator[str]:
    match value:
        case Resource():
            yield _resource(value)
        case Message() if len(value.DESCRIPTOR.fields) == 1 and (fields := value.ListFields()):
            yield from _value(fields[0][1])
        case Message():
            yield "("
            yield from _fields(value)
            yield ")"
        case str() | bytes():
            yield repr(value[:_DETAIL_LENGTH]).strip("'")
        case float():
            yield f"{value:.12g}"
        case int():
            yield str(value).lower()
        case _:
            yield from _items(value)  # type: ignore[arg-type]


def _items(items: Iterable[object]) -> Iterator[str]:
    for index, item in enumerate(items):
        yield "," * bool(index)
        yield from _value(item)
        if isinstance(items, Mapping):
            yield ":"
            yield from _value(items[item])


def _resource(message: Resource) -> str:
    try:
        return format_resources(resources_from_wire([message]))
    except ProrataError:
        return message.name
