"""Whether a job may be queued. The queue is an operator, so it checks the submitter's rights."""

import difflib
import math
from collections.abc import Iterable, Mapping

from prorata_core.access import Principal
from prorata_core.errors import Conflict, Denied, Invalid, NotFound, quoted
from prorata_core.resources import Quantities
from prorata_core.resources.messages import (
    amounts_from_wire,
    quantities_from_wire,
    resources_from_wire,
)
from prorata_core.roles import DEFAULT_ROLE, lineage, parent
from prorata_core.units import SIZED_RESOURCES, format_amount, format_duration
from prorata_core.wire import bookings_pb2, jobs_pb2, master_pb2
from prorata_jobs.core.model import Job
from prorata_jobs.core.spec import Requirements

RoleConfigs = Mapping[str, master_pb2.RoleConfig]

_Booking = bookings_pb2.Booking
_OVER = {
    _Booking.ENDED: "has ended",
    _Booking.CANCELLED: "was cancelled",
    _Booking.DROPPED: "was dropped",
}


def configs_in(tree: master_pb2.Response.GetRoleTree) -> RoleConfigs:
    return {role.config.role: role.config for role in tree.roles}


def check_role_is_known(role: str, tree: master_pb2.Response.GetRoleTree) -> None:
    """Any name is a role to the master, so a slip would run outside the quota that was meant."""
    configured = [each.config.role for each in tree.roles if each.is_set]
    if role == DEFAULT_ROLE or not configured:
        return
    known = [*configured, *tree.granted]
    tops = {path.partition("/")[0] for path in known}
    top, slash, rest = role.partition("/")
    if top in tops:
        return
    # The name may also be that of a role lower down, written without its parents.
    by_name = {path.rpartition("/")[2].casefold(): path for path in known}
    by_name |= {name.casefold(): name for name in sorted(tops)}
    [nearest] = difflib.get_close_matches(top.casefold(), by_name, n=1, cutoff=0)
    raise NotFound(
        f"there is no role {top}; did you mean {by_name[nearest]}{slash}{rest}? "
        f"If not, add it with `prorata role set {top} --weight 1`"
    )


def check_limits(spec: jobs_pb2.Spec, configs: RoleConfigs) -> None:
    """Refuse what a limit would keep waiting even in an empty cluster."""
    needed = _needed_at_once(spec)
    for role in lineage(spec.role):
        limit = amounts_from_wire(configs[role].limit.amounts) if role in configs else {}
        for name, most in limit.items():
            if needed[name] > most:
                raise Conflict(
                    f"the job needs {_amount(name, needed[name])} at once, and {role} has a limit "
                    f"of {_amount(name, most)}; ask for less, or have the limit raised"
                )


def apply_time_limits(spec: jobs_pb2.Spec, configs: RoleConfigs) -> None:
    """As in Slurm, a job that gives no limit gets its role's default, or else its maximum."""
    path = [configs[role] for role in lineage(spec.role) if role in configs]
    maxima = [(c.max_time_limit_seconds, c.role) for c in path if c.max_time_limit_seconds]
    most, role = min(maxima, default=(math.inf, ""))
    if spec.time_limit_seconds > most:
        raise Conflict(
            f"the time limit is {format_duration(spec.time_limit_seconds)}, and {role} allows at "
            f"most {format_duration(most)}; ask for less, or have the maximum raised"
        )
    default = next(filter(None, (config.default_time_limit_seconds for config in path)), most)
    if not spec.time_limit_seconds and default < math.inf:
        spec.time_limit_seconds = min(default, most)


def bookings_that_may_own(role: str, configs: RoleConfigs) -> list[str]:
    """The names that a booking would have if `role` were, or lay within, its role."""
    return [
        step.rpartition("/")[2]
        for step in lineage(role)
        if parent(step) in configs and configs[parent(step)].bookable
    ]


def is_over(booking: _Booking) -> bool:
    return booking.state in _OVER


def join_booking(spec: jobs_pb2.Spec, booking: _Booking, submitter: Principal) -> None:
    """Move the job into the booking's role."""
    name = booking.definition.name
    submitter.check_owner(booking.owner, f"booking {name}")
    if spec.role not in ("", booking.definition.role, booking.task_role):
        raise Invalid(
            f"booking {name} runs jobs in {booking.task_role}, not in {spec.role}; drop --role"
        )
    if is_over(booking):
        raise Conflict(f"{_ending(booking)}; make another with `prorata book create`")
    stages = booking.definition.stages
    booked = Quantities.sum(quantities_from_wire(stage.shape) * stage.count for stage in stages)
    for resource, needed in _needed_at_once(spec).items():
        if needed > booked[resource] > 0:
            raise Conflict(
                f"the job needs {_amount(resource, needed)} at once, and booking {name} holds "
                f"{_amount(resource, booked[resource])}; ask for less, or update the booking"
            )
    spec.role, spec.booking = booking.task_role, name


def why_booking_is_over(job: Job, booking: _Booking | None) -> str:
    """Why the job can no longer run in its booking, or "" if it has none or may wait on."""
    if not job.spec.booking:
        return ""
    if booking is None or (booking.task_role, booking.owner) != (job.spec.role, job.booked_by):
        return f"booking {job.spec.booking} is no longer there"
    return _ending(booking) if is_over(booking) else ""


def check_volumes(
    spec: jobs_pb2.Spec, volumes: Iterable[master_pb2.Response.GetVolumes.Volume]
) -> None:
    kinds = [kind for volume in volumes for kind in resources_from_wire([volume.resource])]
    for mount in spec.volumes:
        name = mount.volume_id
        named = [kind for kind in kinds if kind.volume and kind.volume.id == name]
        usable = [kind for kind in named if kind.is_open_to(spec.role)]
        if not named:
            raise NotFound(f"there is no volume {quoted(name)}; see `prorata volumes`")
        if not usable:
            raise Denied(
                f"volume {name} is {named[0].role}'s, and the job is in {spec.role}; "
                f"run it with --role {named[0].role}"
            )
        if Requirements.of(spec).gang > len(usable) and not any(kind.shared for kind in usable):
            raise Conflict(f"volume {name} serves one task at a time; a gang needs a shared one")


def _needed_at_once(spec: jobs_pb2.Spec) -> Quantities:
    needs = Requirements.of(spec)
    return needs.shape * needs.gang


def _ending(booking: _Booking) -> str:
    cause = f" ({booking.notice.message})" if booking.state == _Booking.DROPPED else ""
    return f"booking {booking.definition.name} {_OVER[booking.state]}{cause}"


def _amount(name: str, milli: int) -> str:
    return f"{format_amount(milli)} {'MiB of ' * (name in SIZED_RESOURCES)}{name}"
