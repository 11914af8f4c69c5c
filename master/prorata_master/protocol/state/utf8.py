"""Refusing text that is not UTF-8.

A proto2 parser lets it through as bytes, to fail much later in whatever prints it. So each call is
parsed once more, in C, by a twin of its type that has today's stricter rules.
"""

from functools import cache
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError, Message

from prorata_core.errors import Invalid

_TWINS = descriptor_pool.DescriptorPool()


def check_utf8(message: Message) -> None:
    """Raises `EncodeError` if a required field is missing."""
    try:
        _twin_of(message.DESCRIPTOR).FromString(message.SerializeToString())
    except DecodeError:
        raise Invalid("some text in the call is not UTF-8; encode it as that") from None


@cache
def _twin_of(descriptor: Any) -> type[Message]:
    _add_file(descriptor.file)
    return message_factory.GetMessageClass(_TWINS.FindMessageTypeByName(descriptor.full_name))


@cache
def _add_file(file: Any) -> None:
    for dependency in file.dependencies:
        _add_file(dependency)
    twin = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
    twin.syntax, twin.edition = "editions", descriptor_pb2.EDITION_2023
    twin.options.features.enum_type = descriptor_pb2.FeatureSet.CLOSED
    pending = list(twin.message_type)
    while pending:
        message = pending.pop()
        pending += message.nested_type
        for field in message.field:
            if field.label == field.LABEL_REQUIRED:
                field.label = field.LABEL_OPTIONAL
    _TWINS.Add(twin)
