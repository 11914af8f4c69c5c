"""The fields of `JobFlags` as keys, with values that are still text."""

import difflib
from collections.abc import Collection
from functools import cache
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from prorata_core.errors import Invalid, quoted
from prorata_jobs.options.flags import JobFlags

FILE_KEYS = ("jobs", "schedule", "time_zone")
"""These are of a file of jobs as a whole."""

_TYPES = get_type_hints(JobFlags)
# These may be written as keys with values. On the command line, this stands between the two.
_SEPARATORS = {"env": "=", "constraint": "=", "resource": ":", "volume": ":"}
_EXPECTED = {int: "a whole number", bool: "true or false", list: "a list of texts"}


def keyed(given: object, known: Collection[str], prefix: str = "") -> dict[str, Any]:
    """A key may have dashes, as its flag does, or underscores."""
    if not isinstance(given, dict):
        raise Invalid("it should be keys with values, such as `command: python train.py`")
    found = {}
    for typed, value in given.items():
        key = typed.removeprefix(prefix or "--").replace("-", "_")
        if key not in known:
            raise Invalid(f"unknown key {quoted(typed)}; {_fix_for_key(key, known, prefix)}")
        if key in found:
            raise Invalid(f"{key} is given twice; keep one")
        if value is None:
            raise Invalid(f"{key} has no value; give one, or check the indentation after it")
        found[key] = value
    return found


def _fix_for_key(key: str, known: Collection[str], prefix: str) -> str:
    if ":" in key:
        return "put a space after the colon"
    if key in FILE_KEYS and not prefix:
        return "it belongs at the top of the file"
    close = difflib.get_close_matches(key.lower().removeprefix(prefix), known, n=1, cutoff=0.7)
    if close:
        return f"did you mean {prefix}{close[0]}?"
    return "the keys are the options of `prorata run`"


def values(given: dict[str, Any]) -> dict[str, Any]:
    typed = {}
    for key, value in given.items():
        if key == "command" and isinstance(value, str):
            if "\N{NO-BREAK SPACE}" in value:
                raise Invalid("a shell would not split this command where it seems to have spaces")
            value = ["sh", "-c", value]
        elif key in _SEPARATORS and isinstance(value, dict):
            value = [_pair(key, *pair) for pair in value.items()]
        kind = _TYPES.get(key, list[str])
        typed[key] = checked(key, kind, [value] if _is_one_of(kind, value) else value)
    return typed


def _pair(key: str, name: str, value: object) -> str:
    if value is None:
        return name
    return f"{name}{_SEPARATORS[key]}{checked(f'{key}.{name}', str, value)}"


def _is_one_of(kind: Any, value: object) -> bool:
    """Whether a repeatable option was given just once."""
    return isinstance(value, str) and list in _bare_types(kind)


def _bare_types(kind: Any) -> list[Any]:
    return [get_origin(each) or each for each in (kind, *get_args(kind))]


def checked(key: str, kind: Any, value: object) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError:
        expected = next(filter(None, map(_EXPECTED.get, _bare_types(kind))), "one value")
        raise Invalid(f"{key} should be {expected}, not {quoted(str(value))}") from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
