"""Reading the file that `prorata submit` is given. Its keys are the fields of `JobFlags`."""

from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from prorata_core import limits
from prorata_core.errors import Invalid, ProrataError, about, quoted
from prorata_core.user_files import read_user_file
from prorata_core.yaml_files import hint_for, parse_yaml
from prorata_jobs.options import keys
from prorata_jobs.options.flags import JobFlags
from prorata_sdk.jobs import JobRequest

_JOB_KEYS = ("command", *(field.name for field in fields(JobFlags)))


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
    shared = keys.keyed(document, (*_JOB_KEYS, *keys.FILE_KEYS))
    listed, schedule, zone = (shared.pop(key, None) for key in keys.FILE_KEYS)
    if listed is None:
        jobs = [_job(keys.values(shared), directory)]
    else:
        defaults = keys.values(shared)
        jobs = []
        for name, own in _named(listed):
            with about(f"job {quoted(name)}"):
                jobs.append(_job(_merged(defaults, keys.values(own)) | {"name": name}, directory))
    texts = {"name": shared.get("name"), "schedule": schedule, "time_zone": zone}
    return JobFile(
        jobs, **{key: keys.checked(key, str | None, value) for key, value in texts.items()}
    )


def _named(listed: object) -> list[tuple[str, dict[str, Any]]]:
    """Jobs are keyed by their names, or are a list in which each has its `name`."""
    if not listed or not isinstance(listed, dict | list):
        raise Invalid("`jobs` holds no jobs; indent each under it, after its name")
    named: dict[str, dict[str, Any]] = {}
    for key, given in listed.items() if isinstance(listed, dict) else enumerate(listed, 1):
        with about(f"job {quoted(key) if isinstance(key, str) else key}"):
            own = keys.keyed(given, _JOB_KEYS)
            name = own.pop("name", key)
            if not isinstance(name, str):
                raise Invalid("it has no name; add one")
            if isinstance(key, str) and name != key:
                raise Invalid("its key is its name; drop `name`")
            if name in named:
                raise Invalid(f"another is named {quoted(name)} too; rename one")
        named[name] = own
    return list(named.items())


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
