"""A job as a Python program describes it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict, Unpack

from prorata_core import limits
from prorata_core.errors import Invalid
from prorata_core.wire.jobs_pb2 import Spec, State
from prorata_sdk.demand import Shape, amounts_to_wire, several


class Dependencies(TypedDict, total=False):
    """The jobs that must first succeed, end in any way, and end without success."""

    after: Sequence[str]
    after_any: Sequence[str]
    after_failed: Sequence[str]


class JobOptions(Dependencies, total=False):
    """The options of `prorata run`. Most are passed on as the field of `Spec` with their name."""

    name: str | None
    role: str | None
    booking: str | None
    replicas: int
    max_parallel: int | None
    gang: bool
    priority: int
    preemptible: bool | None
    """Unless this says, the job borrows only where its role bursts revocably."""
    retries: int
    time_limit_seconds: float | None
    rerun_after_seconds: float | None
    """Each attempt's lease. By default it has the cluster's. With `math.inf` it has none."""
    constraints: Sequence[str]
    same: str | None
    spread: str | None
    image: str | None
    env: Mapping[str, str] | None
    volumes: Mapping[str, str] | None
    """Paths in the sandbox, by the ids of volumes."""
    working_dir: str | Path | None
    exclude: Sequence[str]
    ray: bool
    min_replicas: int | None
    dashboard: bool
    outputs: Sequence[str]
    """Paths in the sandbox that are kept off the node."""
    service: bool
    restart: str | None
    health_check: str | None
    health_interval_seconds: float | None
    health_grace_seconds: float | None


class Filters(TypedDict, total=False):
    """A job is selected if it meets all that are given."""

    states: Sequence[State.ValueType]
    role: str | None
    """With its subtree."""
    owner: str | None
    name: str | None


_RANGES = {
    "replicas": (1, limits.JOB_REPLICAS),
    "min_replicas": (1, limits.JOB_REPLICAS),
    "max_parallel": (1, limits.JOB_REPLICAS),
    "retries": (0, limits.JOB_RETRIES),
    "priority": (-(2**31), 2**31 - 1),
}


class JobRequest:
    """A program with its arguments, each replica's resources, and the job's other options."""

    def __init__(
        self, command: Sequence[str], resources: Shape | None = None, **options: Unpack[JobOptions]
    ) -> None:
        if unknown := options.keys() - JobOptions.__optional_keys__:
            raise TypeError(f"a job has no option {min(unknown)!r}")
        if isinstance(command, str):
            raise Invalid(f"give the command as a list, such as ['sh', '-c', {command[:40]!r}]")
        fields: dict[str, Any] = dict(options)
        check_ranges(fields)
        directory = fields.pop("working_dir", None)
        self.working_dir = None if directory is None else Path(directory).expanduser()
        self.exclude = tuple(several(fields.pop("exclude", ())))
        fields["environment"] = fields.pop("env", None)
        volumes = fields.pop("volumes", None) or {}
        for name in ("constraints", "outputs", *Dependencies.__optional_keys__):
            fields[name] = several(fields.get(name, ()))
        try:
            mounts = [Spec.Mount(volume_id=id, path=path) for id, path in volumes.items()]
            self.spec = Spec(
                command=command, resources=amounts_to_wire(resources), volumes=mounts, **fields
            )
        except UnicodeError:
            raise Invalid(
                "the job holds text that is not UTF-8; put such input in a file"
            ) from None


def check_ranges(fields: Mapping[str, Any]) -> None:
    """Protobuf would refuse some of these, without saying which."""
    for name, (least, most) in _RANGES.items():
        if (value := fields.get(name)) is not None and not least <= value <= most:
            raise Invalid(f"{name.replace('_', ' ')} is {value}; use {least:,} to {most:,}")
