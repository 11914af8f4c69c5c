"""Our messages as a Mesos master would have sent them, so that strict clients can read them."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any, TypeVar

from google.protobuf.message import Message

from prorata_core.mesos_http import MESOS_VERSION
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import scheduler_pb2
from prorata_core.wire.master_pb2 import Response

M = TypeVar("M", bound=Message)

_FIRST_OF_OURS = 1000


def is_ours(number: int) -> bool:
    """Whether a field or an enum value is one that Mesos lacks."""
    return number >= _FIRST_OF_OURS


def as_mesos(message: M) -> M:
    """A copy: one event may be on its way to several streams."""
    copy = type(message)()
    copy.CopyFrom(message)
    _translate(copy)
    return copy


def _add_old_format(resources: Iterable[pb.Resource]) -> None:
    """Mesos's operator APIs add the old form of a reservation wherever it can say the same."""
    for resource in resources:
        if len(resource.reservations) <= 1:
            (old,) = resources_to_wire(resources_from_wire([resource]), refinement=False)
            resource.role = old.role
            if old.HasField("reservation"):
                resource.reservation.CopyFrom(old.reservation)


def _translate(message: Message) -> None:
    for field, value in message.ListFields():
        if is_ours(field.number):
            message.ClearField(field.name)
        elif _can_differ(field.message_type):
            for part in [value] if isinstance(value, Message) else value:
                _translate(part)
    if touch_up := _TOUCH_UPS.get(message.DESCRIPTOR):
        touch_up(message)


@cache
def _can_differ(descriptor: Any) -> bool:
    """Most of what is sent is resources, which need not be looked at."""
    return descriptor is not None and (
        descriptor in _TOUCH_UPS
        or any(is_ours(f.number) or _can_differ(f.message_type) for f in descriptor.fields)
    )


def _version(message: pb.MasterInfo | pb.VersionInfo) -> None:
    message.version = MESOS_VERSION


def _framework_info(info: pb.FrameworkInfo) -> None:
    known = [capability.type for capability in info.capabilities if not is_ours(capability.type)]
    del info.capabilities[:]
    info.capabilities.extend(info.Capability(type=capability) for capability in known)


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


_TOUCH_UPS: dict[object, Callable[[Any], None]] = {
    pb.MasterInfo.DESCRIPTOR: _version,
    pb.VersionInfo.DESCRIPTOR: _version,
    pb.FrameworkInfo.DESCRIPTOR: _framework_info,
    Response.GetFrameworks.Framework.DESCRIPTOR: _framework,
    Response.GetAgents.Agent.DESCRIPTOR: _agent,
    scheduler_pb2.Event.Failure.DESCRIPTOR: _failure,
}
