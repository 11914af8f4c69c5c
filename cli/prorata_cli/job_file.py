"""Reading the file that `prorata submit` is given. Its keys are the fields of `JobFlags`."""

import difflib
from collections.abc import Collection
from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError

from prorata_cli.job_options import JobFlags
from prorata_core import limits
from prorata_core.errors import Invalid, ProrataError, about, quoted
from prorata_core.user_files import read_user_file
from prorata_core.yaml_files import hint_for, parse_yaml
from prorata_sdk.jobs import JobRequest

_TYPES = get_type_hints(JobFlags)
_JOB_KEYS = ("command", *(field.name for field in fields(JobFlags)))
_FILE_KEYS = ("jobs", "schedule", "time_zone")
# These may be written as keys with values. On the command line, this stands between the two.
_SEPARATORS = {"env": "=", "constraint": "=", "resource": ":", "volume": ":"}
_EXPECTED = {int: "a whole number", bool: "true or false", list: "a list of texts"}


@dataclass(frozen=True, slots=True)
class JobFile:
    jobs: list[JobRequest]
    name: str | None
    schedule: str | None
    time_zone: str | None


def read_job_file(path: Path) -> JobFile:
    content = read_user_file(path, limits.SETTINGS_FILE_BYTES, "jobs")
    try:
        # Values stay as they were typed, as on a command line: 1.10 is not 1.1, nor 010 ten.
        return _job_file(parse_yaml(content, as_text=True), path.parent)
    except ProrataError as error:
        raise type(error)(f"{path}: {error}{hint_for(content)}") from None


def _job_file(document: object, directory: Path) -> JobFile:
    shared = _keyed(document, (*_JOB_KEYS, *_FILE_KEYS))
    listed, schedule, zone = (shared.pop(key, None) for key in _FILE_KEYS)
    if listed is None:
        jobs = [_job(_values(shared), directory)]
    else:
        defaults = _values(shared)
        jobs = []
        for name, own in _named(listed):
            with about(f"job {quoted(name)}"):
                jobs.append(_job(_merged(defaults, _values(own)) | {"name": name}, directory))
    texts = {"name": shared.get("name"), "schedule": schedule, "time_zone": zone}
    return JobFile(jobs, **{key: _checked(key, str | None, value) for key, value in texts.items()})


def _named(listed: object) -> list[tuple[str, dict[str, Any]]]:
    """Jobs are keyed by their names, or are a list in which each has its `name`."""
    if not listed or not isinstance(listed, dict | list):
        raise Invalid("`jobs` holds no jobs; indent each under it, after its name")
    named: dict[str, dict[str, Any]] = {}
    for key, given in listed.items() if isinstance(listed, dict) else enumerate(listed, 1):
        with about(f"job {quoted(key) if isinstance(key, str) else key}"):
            own = _keyed(given, _JOB_KEYS)
            name = own.pop("name", key)
            if not isinstance(name, str):
                raise Invalid("it has no name; add one")
            if isinstance(key, str) and name != key:
                raise Invalid("its key is its name; drop `name`")
            if name in named:
                raise Invalid(f"another is named {quoted(name)} too; rename one")
        named[name] = own
    return list(named.items())


def _keyed(given: object, known: Collection[str]) -> dict[str, Any]:
    """A key may have dashes, as its flag does, or underscores."""
    if not isinstance(given, dict):
        raise Invalid("it should be keys with values, such as `command: python train.py`")
    keyed = {}
    for typed, value in given.items():
        key = typed.removeprefix("--").replace("-", "_")
        if key not in known:
            raise Invalid(f"unknown key {quoted(typed)}; {_fix_for_key(key, known)}")
        if key in keyed:
            raise Invalid(f"{key} is given twice; keep one")
        if value is None:
            raise Invalid(f"{key} has no value; give one, or check the indentation after it")
        keyed[key] = value
    return keyed


def _fix_for_key(key: str, known: Collection[str]) -> str:
    if ":" in key:
        return "put a space after the colon"
    if key in _FILE_KEYS:
        return "it belongs at the top of the file"
    close = difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.7)
    return f"did you mean {close[0]}?" if close else "the keys are the options of `prorata run`"


def _values(given: dict[str, Any]) -> dict[str, Any]:
    values = {}
    for key, value in given.items():
        if key == "command" and isinstance(value, str):
            if "\N{NO-BREAK SPACE}" in value:
                raise Invalid("a shell would not split this command where it seems to have spaces")
            value = ["sh", "-c", value]
        elif key in _SEPARATORS and isinstance(value, dict):
            value = [_pair(key, *pair) for pair in value.items()]
        kind = _TYPES.get(key, list[str])
        values[key] = _checked(key, kind, [value] if _is_one_of(kind, value) else value)
    return values


def _pair(key: str, name: str, value: object) -> str:
    if value is None:
        return name
    return f"{name}{_SEPARATORS[key]}{_checked(f'{key}.{name}', str, value)}"


def _is_one_of(kind: Any, value: object) -> bool:
    """Whether a repeatable option was given just once."""
    return isinstance(value, str) and list in _bare_types(kind)


def _bare_types(kind: Any) -> list[Any]:
    return [get_origin(each) or each for each in (kind, *get_args(kind))]


def _checked(key: str, kind: Any, value: object) -> Any:
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError:
        expected = next(filter(None, map(_EXPECTED.get, _bare_types(kind))), "one value")
        raise Invalid(f"{key} should be {expected}, not {quoted(str(value))}") from None


@cache
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _merged(defaults: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A job's own keys replace the file's, but its variables join them."""
    return defaults | own | {"env": [*defaults.get("env", ()), *own.get("env", ())]}


def _job(values: dict[str, Any], directory: Path) -> JobRequest:
    if "command" not in values:
        raise Invalid("command is missing; add it")
    command = values.pop("command")
    if "working_dir" in values:
        values["working_dir"] = directory / values["working_dir"].expanduser()
    return JobFlags(**values).request(command)
