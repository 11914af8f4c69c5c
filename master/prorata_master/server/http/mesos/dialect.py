"""Our messages as a Mesos master would have sent them."""

from collections.abc import Iterable

from prorata_core.mesos_http import MESOS_VERSION, Dialect
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import scheduler_pb2
from prorata_core.wire.master_pb2 import Response


def _add_old_format(resources: Iterable[pb.Resource]) -> None:
    """Mesos's operator APIs add the old form of a reservation wherever it can say the same."""
    for resource in resources:
        if len(resource.reservations) <= 1:
            (old,) = resources_to_wire(resources_from_wire([resource]), refinement=False)
            resource.role = old.role
            if old.HasField("reservation"):
                resource.reservation.CopyFrom(old.reservation)


def _version(message: pb.MasterInfo | pb.VersionInfo) -> None:
    message.version = MESOS_VERSION


def _framework(framework: Response.GetFrameworks.Framework) -> None:
    _add_old_format([*framework.allocated_resources, *framework.offered_resources])


def _agent(agent: Response.GetAgents.Agent) -> None:
    agent.version = MESOS_VERSION
    _add_old_format(
        [
            *agent.agent_info.resources,
            *agent.total_resources,
            *agent.allocated_resources,
            *agent.offered_resources,
        ]
    )


def _failure(failure: scheduler_pb2.Event.Failure) -> None:
    if failure.HasField("executor_id") and not failure.HasField("status"):
        failure.status = -1  # clients count on one


def _status(status: pb.TaskStatus) -> None:
    """In Mesos a command has an executor of its own, which is named after the task."""
    if status.source == status.SOURCE_EXECUTOR and not status.HasField("executor_id"):
        status.executor_id.value = status.task_id.value


as_mesos = Dialect(
    {
        pb.MasterInfo.DESCRIPTOR: _version,
        pb.VersionInfo.DESCRIPTOR: _version,
        pb.TaskStatus.DESCRIPTOR: _status,
        Response.GetFrameworks.Framework.DESCRIPTOR: _framework,
        Response.GetAgents.Agent.DESCRIPTOR: _agent,
        scheduler_pb2.Event.Failure.DESCRIPTOR: _failure,
    }
).translate
