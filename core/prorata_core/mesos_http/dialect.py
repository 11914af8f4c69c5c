"""Our messages without what Mesos lacks, so that strict clients can read them."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

from google.protobuf.message import Message

from prorata_core.wire import common_pb2 as pb

M = TypeVar("M", bound=Message)

_FIRST_OF_OURS = 1000


def is_ours(number: int) -> bool:
    """Whether a field or an enum value is one that Mesos lacks."""
    return number >= _FIRST_OF_OURS


class Dialect:
    def __init__(self, touch_ups: Mapping[object, Callable[[Any], None]]) -> None:
        """By descriptor, what else to change in a message once our fields are out of it."""
        self._touch_ups = {pb.FrameworkInfo.DESCRIPTOR: _drop_our_capabilities, **touch_ups}
        self._can_differ = cache(self._may_hold_a_difference)

    def translate(self, message: M) -> M:
        """A copy: one event may be on its way to several streams."""
        copy = type(message)()
        copy.CopyFrom(message)
        self._change(copy)
        return copy

    def _change(self, message: Message) -> None:
        for field, value in message.ListFields():
            if is_ours(field.number):
                message.ClearField(field.name)
            elif self._can_differ(field.message_type):
                for part in [value] if isinstance(value, Message) else value:
                    self._change(part)
        if touch_up := self._touch_ups.get(message.DESCRIPTOR):
            touch_up(message)

    def _may_hold_a_difference(self, descriptor: Any) -> bool:
        """Most of what is sent is resources, which need not be looked at."""
        return descriptor is not None and (
            descriptor in self._touch_ups
            or any(is_ours(f.number) or self._can_differ(f.message_type) for f in descriptor.fields)
        )


def _drop_our_capabilities(info: pb.FrameworkInfo) -> None:
    known = [capability.type for capability in info.capabilities if not is_ours(capability.type)]
    del info.capabilities[:]
    info.capabilities.extend(info.Capability(type=capability) for capability in known)
