"""What a user asked for, checked, and what each of its replicas needs from an agent."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

from prorata_core import accelerators, limits
from prorata_core.containers import IMAGES_LABEL, parse_reference
from prorata_core.demands import check_duration, check_gpus, check_lease, check_topology
from prorata_core.errors import Invalid, OverLimit, quoted
from prorata_core.patterns import checked_regex
from prorata_core.resources import Quantities
from prorata_core.resources.identity import check_sandbox_path, check_volume_id
from prorata_core.resources.messages import (
    amounts_from_wire,
    quantities_from_wire,
    quantities_to_wire,
)
from prorata_core.roles import check_role
from prorata_core.units import MILLI, format_amount
from prorata_core.wire import jobs_pb2
from prorata_jobs.core import services
from prorata_sdk.demand import Demand, constraints_to_wire, demand_to_wire

DEFAULT_CPUS = 1 * MILLI
LEAST_RAY_MEM = 1024 * MILLI
CONDITIONS = ("after_any", "after", "after_failed")
"""The fields of a spec that name other jobs. If one job is in two, the later field holds."""
_PATTERN = re.compile(r"\*|%[AajJx]|\$\{?PRORATA_")


@dataclass(frozen=True, slots=True)
class Requirements:
    """Replicas whose needs are equal can take each other's offers."""

    shape: Quantities
    gang: int
    revocable: Literal[False, "by_role", "only"]
    constraints: tuple[str, ...]
    volumes: tuple[str, ...]
    duration_seconds: float | None
    same: str
    spread: str
    job_id: str
    """It is set only with `same` or `spread`, under which a job's replicas are placed together."""

    @staticmethod
    def of(spec: jobs_pb2.Spec, job_id: str = "", *, spare: bool = False) -> Requirements:
        """`spare` is for the workers that an elastic job can do without."""
        shape = quantities_from_wire(spec.resources)
        if spec.gang and not spare:
            shape |= Quantities({"ports": MILLI})  # for its peers to reach it on
        if not spare and (names := services.port_names(spec)):
            shape += Quantities({"ports": len(names) * MILLI})
        return Requirements(
            shape,
            gang=1 if spare else gang_size(spec),
            revocable="only" if spare else _revocable(spec),
            constraints=tuple(sorted(_constraints(spec))),
            volumes=tuple(sorted(mount.volume_id for mount in spec.volumes)),
            # A spare has no limit of its own: it ends with its head.
            duration_seconds=None if spare else spec.time_limit_seconds or None,
            same=spec.same,
            spread=spec.spread,
            job_id=job_id if spec.same or spec.spread else "",
        )

    def demand(self, role: str, demand_id: str, gangs: int, priority: int) -> Demand:
        return Demand(
            self.shape,
            gangs * self.gang,
            id=demand_id,
            role=role,
            gang=self.gang,
            priority=priority,
            revocable=self.revocable,
            constraints=self.constraints,
            volumes=self.volumes,
            duration_seconds=self.duration_seconds,
            same=self.same,
            spread=self.spread,
            job=self.job_id,
            prefetch=True,
        )


def _constraints(spec: jobs_pb2.Spec) -> list[str]:
    return [*spec.constraints, IMAGES_LABEL] if spec.image else list(spec.constraints)


def _revocable(spec: jobs_pb2.Spec) -> Literal[False, "by_role", "only"]:
    if spec.preemptible:
        return "only"
    return False if spec.booking or spec.HasField("preemptible") else "by_role"


def gang_size(spec: jobs_pb2.Spec) -> int:
    """How many replicas must start at once."""
    return (spec.min_replicas or spec.replicas) if spec.gang else 1


def dependencies_of(spec: jobs_pb2.Spec) -> dict[str, str]:
    """The condition on each job that it names."""
    return {job: condition for condition in CONDITIONS for job in getattr(spec, condition)}


def least_default_memory(spec: jobs_pb2.Spec) -> int:
    """A replica has this until `memory.default_memory` has seen what the nodes can spare."""
    return (1536 if spec.ray else 256) * MILLI


def checked_spec(given: jobs_pb2.Spec) -> jobs_pb2.Spec:
    """A copy with the defaults filled in, but for the role, which may come from a booking.

    It refuses all that the master would: one bad demand would hold up every job in its role.
    """
    if given.ByteSize() > limits.JOB_SPEC_BYTES:
        raise OverLimit(
            f"the command and environment pass {limits.JOB_SPEC_BYTES >> 10} KiB; "
            "put large input in a file under --working-dir"
        )
    spec = jobs_pb2.Spec()
    spec.CopyFrom(given)
    spec.gang |= spec.ray
    _check_process(spec)
    _check_counts(spec)
    _check_outputs(spec)
    services.check(spec)
    _check_sweep(spec)
    _check_dependencies(spec)
    _check_placement(spec)
    _fill_resources(spec)
    if (
        demand_to_wire(Requirements.of(spec).demand("", "", 1, 0)).ByteSize()
        > limits.DEMAND_BYTES // 2
    ):
        raise OverLimit("the job names too many resources, constraints and volumes; give fewer")
    return spec


def _check_process(spec: jobs_pb2.Spec) -> None:
    texts = [spec.name, spec.role, spec.booking, spec.same, spec.spread]
    texts += [*spec.outputs, spec.restart, spec.health_check]
    texts += [*spec.command, *spec.constraints, *dependencies_of(spec)]
    texts += [text for pair in spec.environment.items() for text in pair]
    texts += [text for mount in spec.volumes for text in (mount.volume_id, mount.path)]
    # A proto2 string that is not UTF-8 is read as bytes.
    if any(not isinstance(text, str) or "\0" in text for text in texts):
        raise Invalid("the job holds a NUL or text that is not UTF-8; put such input in a file")
    if not spec.command or not spec.command[0]:
        raise Invalid("the job has no command; write it last, as in `prorata run -- echo hi`")
    for name in spec.environment:
        if not name or "=" in name:
            raise Invalid(f"{quoted(name)} cannot name an environment variable; write NAME=VALUE")
    if len(spec.name) > limits.NAME_LENGTH:
        raise OverLimit(f"the job's name is too long; use at most {limits.NAME_LENGTH} characters")
    if spec.HasField("image"):
        parse_reference(spec.image)
    if spec.HasField("time_limit_seconds"):
        check_duration(spec.time_limit_seconds, "the time limit")
    if spec.HasField("rerun_after_seconds"):
        check_lease(spec.rerun_after_seconds)


def _check_counts(spec: jobs_pb2.Spec) -> None:
    if not 1 <= spec.replicas <= limits.JOB_REPLICAS:
        raise Invalid(f"the job has {spec.replicas} replicas; use 1 to {limits.JOB_REPLICAS:,}")
    if spec.retries > limits.JOB_RETRIES:
        raise OverLimit(f"too many retries; use at most {limits.JOB_RETRIES:,}")
    if spec.HasField("min_replicas"):
        if not spec.ray:
            raise Invalid("only a Ray job can be elastic; add --ray, or drop --min-replicas")
        if not 1 <= spec.min_replicas <= spec.replicas:
            raise Invalid(
                f"--min-replicas is {spec.min_replicas}; use 1 to {spec.replicas}, "
                "or raise --replicas"
            )


def _check_outputs(spec: jobs_pb2.Spec) -> None:
    """A path that lies within another is left out."""
    if len(spec.outputs) > limits.JOB_OUTPUTS:
        raise OverLimit(f"too many outputs; name at most {limits.JOB_OUTPUTS}, such as a directory")
    # A pattern would match nothing, and the job would learn of that only at its end.
    if pattern := next(filter(_PATTERN.search, spec.outputs), None):
        raise Invalid(
            f"{quoted(pattern)} is a pattern, and --output names a file or a directory to keep; "
            "for stdout, see `prorata logs`"
        )
    paths = {
        PurePosixPath(text if text == "." else check_sandbox_path(text)) for text in spec.outputs
    }
    mounts = [mount.path or mount.volume_id for mount in spec.volumes]
    if on_volume := [path for path in paths if any(map(path.is_relative_to, mounts))]:
        raise Invalid(f"{quoted(str(min(on_volume)))} is on a volume, which stays; drop --output")
    spec.outputs[:] = sorted(str(path) for path in paths if paths.isdisjoint(path.parents))


def _check_sweep(spec: jobs_pb2.Spec) -> None:
    if spec.gang and spec.HasField("max_parallel"):
        raise Invalid("the replicas of a gang or a Ray job run together; drop --max-parallel")
    if spec.HasField("max_parallel") and not spec.max_parallel:
        raise Invalid("--max-parallel is 0; use 1 or more")
    if spec.ranks and (spec.gang or max(spec.ranks) >= spec.replicas):
        raise Invalid("`ranks` chooses among the replicas of a job that is no gang; check it")


def _check_dependencies(spec: jobs_pb2.Spec) -> None:
    named = dependencies_of(spec)
    if len(named) > limits.JOB_DEPENDENCIES:
        raise OverLimit(f"the job waits for too many; name at most {limits.JOB_DEPENDENCIES:,}")
    if "" in named:
        raise Invalid("the job is to wait for a job with no id; check the variable that gives it")
    if both := set(spec.after).intersection(spec.after_failed):
        raise Invalid(f"job {quoted(min(both))} cannot both succeed and fail; use --after-any")


def _check_placement(spec: jobs_pb2.Spec) -> None:
    if spec.role:
        check_role(spec.role)
    if spec.booking and spec.preemptible:
        raise Invalid("booked capacity is not borrowed; drop --preemptible or --booking")
    if max(len(_constraints(spec)), len(spec.volumes)) > limits.CONSTRAINTS:
        raise OverLimit(f"too many constraints or volumes; give at most {limits.CONSTRAINTS}")
    check_topology(spec.same, spec.spread)
    for constraint in spec.constraints:
        _check_constraint(constraint)
    for mount in spec.volumes:
        check_volume_id(mount.volume_id)
        mount.path = str(PurePosixPath(check_sandbox_path(mount.path or mount.volume_id)))
    for names in ([m.volume_id for m in spec.volumes], [m.path for m in spec.volumes]):
        if repeated := next((name for name in names if names.count(name) > 1), None):
            raise Invalid(f"two volumes have the id or path {quoted(repeated)}; keep one")


def _fill_resources(spec: jobs_pb2.Spec) -> None:
    defaults = {"cpus": DEFAULT_CPUS, "mem": least_default_memory(spec)}
    shape = Quantities(defaults | amounts_from_wire(spec.resources.amounts))
    if not shape:
        raise Invalid("the job asks for no resources; give it some, as with --cpus 0.1")
    check_gpus(shape["gpus"])
    # A Ray node has only whole CPUs and GPUs.
    divisible = () if spec.ray else ("cpus", "gpus")
    for name in ("cpus", *accelerators.NAMES, "ports"):
        if shape[name] % MILLI and name not in divisible:
            raise Invalid(
                f"{name} is {format_amount(shape[name])}, and this job cannot share one; "
                "use a whole number"
            )
    if spec.ray and shape["mem"] < LEAST_RAY_MEM:
        raise Invalid(f"Ray needs more memory; use --mem {LEAST_RAY_MEM // MILLI}MiB or more")
    spec.resources.CopyFrom(quantities_to_wire(shape))


def _check_constraint(text: str) -> None:
    predicate = constraints_to_wire([text]).groups[0].attribute_constraints[0].predicate
    checked_regex(predicate.text_matches.regex or predicate.text_not_matches.regex)
