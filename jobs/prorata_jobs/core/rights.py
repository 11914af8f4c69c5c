"""Who may see, manage or open a job. Every call of the queue asks here."""

from enum import IntEnum

from prorata_core.access import Principal
from prorata_core.errors import Denied
from prorata_core.wire import jobs_pb2
from prorata_jobs.core.model import Job


class Right(IntEnum):
    """Each includes those before it."""

    NONE = 0
    SEE = 1
    """To list and watch it, without its environment. All who may use its role have this."""
    MANAGE = 2
    """To stop it, or change when it runs. The leads of its role have this."""
    OWN = 3
    """To read its output and environment, or change what it runs. Operators have this too."""


def right_of(caller: Principal, job: Job) -> Right:
    if caller.may_touch(job.owner):
        return Right.OWN
    if caller.may_manage(job.owner, job.spec.role):
        return Right.MANAGE
    return Right.SEE if caller.may_use(job.spec.role) else Right.NONE


def allows(caller: Principal, job: Job, right: Right) -> bool:
    return right_of(caller, job) >= right


def check(caller: Principal, job: Job, right: Right) -> None:
    if not allows(caller, job, right):
        others = "a lead or an operator" if right is Right.MANAGE else "or an operator"
        raise Denied(f"job {job.id} is {job.owner}'s, not {caller.name}'s; ask them, {others}")


def shown_to(caller: Principal, message: jobs_pb2.Job) -> jobs_pb2.Job:
    """Take out of `message` what only those who own the job may read."""
    if not caller.may_touch(message.owner):
        message.spec.ClearField("environment")
    return message
