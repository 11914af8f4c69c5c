"""Messages as Mesos writes and reads them in JSON, which is not protobuf's own mapping.

Fields keep their names, 64-bit integers are numbers, and a field with a declared default is
written even if it is unset. Unknown fields are skipped. An unknown enum name reads as UNKNOWN
where there is such a value, and is refused elsewhere: it never becomes the default.
"""

import binascii
import json
import math
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

from prorata_core.errors import Invalid, quoted

M = TypeVar("M", bound=Message)

_Field = FieldDescriptor
# Mesos leaves out the defaults of deprecated fields.
_SILENT_DEFAULTS = frozenset({"prorata.v1.Resource.role", "prorata.v1.FrameworkInfo.role"})


def to_json(message: Message) -> dict[str, Any]:
    """The message as a value for `json.dumps`."""
    written = dict(_defaults(message.DESCRIPTOR))
    for field, value in message.ListFields():
        written[field.name] = _writer(field)(value)
    return written


def from_json(value: object, cls: type[M]) -> M:
    """Build a message from what `json.loads` gave. Required fields are not checked."""
    message = cls()
    _fill(message, value)
    return message


def mended(message: M) -> M:
    """A copy in which text that is not UTF-8, which the master would refuse, has been replaced."""
    return from_json(to_json(message), type(message))


@cache
def _defaults(descriptor: Any) -> dict[str, Any]:
    return {
        field.name: _writer(field)(field.default_value)
        for field in descriptor.fields
        if field.has_default_value and field.full_name not in _SILENT_DEFAULTS
    }


@cache
def _writer(field: Any) -> Callable[[Any], Any]:
    if _is_map(field):
        write_value = _writer(field.message_type.fields_by_name["value"])
        return lambda entries: {key: write_value(entries[key]) for key in sorted(entries)}
    write = _item_writer(field)
    return (lambda items: [write(item) for item in items]) if _is_repeated(field) else write


def _item_writer(field: Any) -> Callable[[Any], Any]:
    if field.message_type:
        return to_json
    if field.enum_type:
        return {value.number: value.name for value in field.enum_type.values}.__getitem__
    if field.type == _Field.TYPE_BYTES:
        return lambda data: binascii.b2a_base64(data, newline=False).decode()
    if field.type == _Field.TYPE_STRING:
        # proto2 lets a string that is not UTF-8 through, as bytes.
        return lambda text: text.decode(errors="replace") if isinstance(text, bytes) else text
    if field.type in (_Field.TYPE_DOUBLE, _Field.TYPE_FLOAT):
        return lambda number: number if math.isfinite(number) else json.dumps(number)
    return lambda value: value


def _fill(message: Message, value: object) -> None:
    if not isinstance(value, dict):
        raise Invalid(f"{message.DESCRIPTOR.name} must be a JSON object")
    message.SetInParent()
    fields = message.DESCRIPTOR.fields_by_name
    for name, item in value.items():
        # Clients built on self-filling dictionaries send {} for whatever they have only read.
        field = fields.get(name) if name.isascii() else None
        if field is None or item is None or (item == {} and not _is_single_message(field)):
            continue
        try:
            _set(message, field, item)
        except Invalid:
            raise
        except (TypeError, ValueError, OverflowError, AttributeError):
            where = f"{message.DESCRIPTOR.name}.{name}"
            raise Invalid(f"{where} cannot be {quoted(json.dumps(item))}") from None


def _set(message: Message, field: Any, value: Any) -> None:
    target = getattr(message, field.name)
    if _is_map(field):
        value_field = field.message_type.fields_by_name["value"]
        for key, item in value.items():
            if value_field.message_type:
                _fill(target[key], item)
            else:
                target[key] = _scalar(value_field, item)
    elif _is_repeated(field):
        for item in value if isinstance(value, list) else [value]:
            if field.message_type:
                _fill(target.add(), item)
            elif (scalar := _scalar(field, item)) is not None:
                target.append(scalar)
    elif field.message_type:
        _fill(target, value)
    elif (scalar := _scalar(field, value)) is not None:
        setattr(message, field.name, scalar)


def _scalar(field: Any, value: Any) -> Any:
    if field.enum_type:
        return _enum_number(field.enum_type, value)
    if field.type == _Field.TYPE_BYTES:
        return binascii.a2b_base64("".join(value.split()), strict_mode=True)
    if field.type == _Field.TYPE_STRING:
        return value
    # Numbers and booleans may come in quotes, as protobuf's own mapping writes them.
    value = json.loads(value) if isinstance(value, str) else value
    if isinstance(value, bool) != (field.type == _Field.TYPE_BOOL):
        raise TypeError
    is_integer_field = field.type not in (_Field.TYPE_DOUBLE, _Field.TYPE_FLOAT)
    return int(value) if is_integer_field and isinstance(value, float) else value


def _enum_number(enum: Any, name: object) -> int | None:
    if not isinstance(name, str) or not name.isascii():
        raise TypeError
    known = enum.values_by_name.get(name) or enum.values_by_name.get("UNKNOWN")
    # Mesos has more reasons than we declare, and a status means the same without one.
    if known is None and enum.name != "Reason":
        raise ValueError
    return None if known is None else int(known.number)


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _is_repeated(field: Any) -> bool:
    # protobuf 5 has only `label`, and 7 only `is_repeated`.
    return isinstance(field.default_value, list)


def _is_single_message(field: Any) -> bool:
    return bool(field.message_type) and not _is_repeated(field)
