"""From one of Ray's submissions to the spec and the archive of a job."""

import io
import json
import math
import re
import secrets
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import fields, replace

from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, about, quoted
from prorata_core.queue_link import RAY_CONFIG_VARIABLE
from prorata_core.units import MILLI
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core.ray_packages import MODULES_DIRECTORY
from prorata_jobs.core.role_defaults import fit_for_ray
from prorata_jobs.core.spec import CONDITIONS
from prorata_jobs.http.models import Submission
from prorata_jobs.options import keys
from prorata_jobs.options.flags import JobFlags

_PREFIX = "prorata."
# The first three would be read on the queue's machine, and not on the user's.
_NOT_IN_METADATA = {
    "env": "use env_vars in runtime_env",
    "working_dir": "use working_dir in runtime_env",
    "exclude": "use excludes in runtime_env",
    **dict.fromkeys(("ray", "gang"), "every submission has that, so drop it"),
    **dict.fromkeys(("schedule", "time_zone"), "use `prorata run --ray --schedule`"),
}
_KEYS = {field.name for field in fields(JobFlags)} | _NOT_IN_METADATA.keys()
# Ray's client puts an id into its URLs unquoted.
_ID = re.compile(r"(?!\.\.?$)[^/?#%]{1,200}")
_SELECTOR = re.compile(r"(?P<negated>!?)(?:in\((?P<values>.*)\)|(?P<value>.*))", re.DOTALL)
_RAYS_NAMES = {"CPU": "cpus", "GPU": "gpus"}


def id_for(submission: Submission) -> str:
    chosen = submission.submission_id or submission.job_id or f"raysubmit_{secrets.token_hex(8)}"
    if not (_ID.fullmatch(chosen) and chosen.isprintable()):
        raise Invalid(
            f"{quoted(chosen)} cannot be a submission id; use up to 200 characters, none of /?#%"
        )
    return chosen


def spec_for(submission: Submission, name: str, job_id_of: Callable[[str], str]) -> Spec:
    """`job_id_of` turns a submission id into its job's id, and leaves other text as it is."""
    if not submission.entrypoint.strip():
        raise Invalid("the entrypoint is empty; give a command, such as `python train.py`")
    with about("metadata"):
        flags = replace(_flags(submission.metadata or {}), ray=True)
        spec = flags.request(["sh", "-c", submission.entrypoint]).spec
    spec.name = spec.name or name
    for resource, amount in fit_for_ray(_entrypoint_resources(submission)).items():
        spec.resources.amounts.setdefault(resource, amount / MILLI)
    selector = submission.entrypoint_label_selector or {}
    spec.constraints.extend(_constraint(label, test) for label, test in selector.items())
    for condition in CONDITIONS:
        getattr(spec, condition)[:] = map(job_id_of, list(getattr(spec, condition)))
    config = submission.model_dump_json(include={"runtime_env", "metadata"}, exclude_none=True)
    spec.environment[RAY_CONFIG_VARIABLE] = config
    return spec


def archive_of(working_dir: bytes, modules: Mapping[str, bytes]) -> bytes:
    """One archive, so that a job keeps and ships its packages as any working directory."""
    if not modules:
        return working_dir
    with zipfile.ZipFile(buffer := io.BytesIO(working_dir), "a") as archive:
        for name, data in modules.items():
            archive.writestr(zipfile.ZipInfo(f"{MODULES_DIRECTORY}/{name}"), data)
    return buffer.getvalue()


def check_size(size: int) -> None:
    if size > limits.WORKING_DIR_BYTES:
        raise OverLimit(
            f"working_dir and py_modules pass {limits.WORKING_DIR_BYTES >> 20} MiB zipped; "
            "leave some out with `excludes`, or put data on a volume"
        )


def _flags(metadata: Mapping[str, str]) -> JobFlags:
    ours = {key: _listed(text) for key, text in metadata.items() if key.lower().startswith(_PREFIX)}
    given = keys.keyed(ours, _KEYS, prefix=_PREFIX)
    for key in sorted(given.keys() & _NOT_IN_METADATA):
        raise Invalid(f"{_PREFIX}{key} cannot be given; {_NOT_IN_METADATA[key]}")
    return JobFlags(**keys.values(given))


def _listed(text: str) -> object:
    """Ray's metadata is all text, so an option that is repeated is written as a list in JSON."""
    try:
        return json.loads(text) if text.startswith("[") else text
    except (ValueError, RecursionError):
        return text


def _entrypoint_resources(submission: Submission) -> dict[str, int]:
    """In thousandths. To Ray, 0 means that the entrypoint asks for none."""
    custom = submission.entrypoint_resources or {}
    amounts: dict[str, float | None] = {_RAYS_NAMES.get(n, n): a for n, a in custom.items()}
    for name, amount in (
        ("cpus", submission.entrypoint_num_cpus),
        ("gpus", submission.entrypoint_num_gpus),
        ("mem", math.ceil((submission.entrypoint_memory or 0) / 2**20)),
    ):
        amounts[name] = amount or amounts.get(name)
    for name in (name for name, amount in amounts.items() if (amount or 0) > limits.AMOUNT):
        raise OverLimit(f"the entrypoint asks for too much of {quoted(name)}; ask for less")
    return {name: max(1, round(amount * MILLI)) for name, amount in amounts.items() if amount}


def _constraint(label: str, test: str) -> str:
    """Ray's tests of a label are `x`, `!x`, `in(x,y)` and `!in(x,y)`."""
    found = _SELECTOR.fullmatch(test)
    assert found, "the pattern matches any text"
    if found["values"] is None:
        return f"{label}{found['negated']}={found['value']}"
    choices = "|".join(re.escape(value.strip()) for value in found["values"].split(","))
    return f"{label}{found['negated']}~{choices}"
