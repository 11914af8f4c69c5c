"""Our messages against the names, numbers and types of the Mesos v1 API."""

import csv
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2

from prorata_core.wire import (
    agent_pb2,
    common_pb2,
    executor_pb2,
    master_pb2,
    quota_pb2,
    resource_provider_pb2,
    scheduler_pb2,
)

Field = descriptor_pb2.FieldDescriptorProto
OURS_FROM = 1000

with (Path(__file__).parents[1] / "data" / "mesos_v1_fields.tsv").open() as file:
    MESOS = {(row["owner"], row["name"]): row for row in csv.DictReader(file, delimiter="\t")}
OWNERS = {owner for owner, _ in MESOS}


def rows_of(scope, messages, enums):
    for enum in enums:
        for value in enum.value:
            yield scope + enum.name, value.name, value.number, "enum-value", "", ""
    for message in messages:
        owner = scope + message.name
        for field in message.field:
            label = Field.Label.Name(field.label).removeprefix("LABEL_").lower()
            scalar = Field.Type.Name(field.type).removeprefix("TYPE_").lower()
            kind = field.type_name.removeprefix(".").removeprefix("prorata.v1.") or scalar
            yield owner, field.name, field.number, label, kind, field.default_value
        yield from rows_of(owner + ".", message.nested_type, message.enum_type)


@pytest.mark.parametrize(
    "module",
    [
        agent_pb2,
        common_pb2,
        executor_pb2,
        master_pb2,
        quota_pb2,
        resource_provider_pb2,
        scheduler_pb2,
    ],
)
def test_every_field_is_mesoss_or_numbered_as_ours(module):
    file = descriptor_pb2.FileDescriptorProto.FromString(module.DESCRIPTOR.serialized_pb)
    scope = f"{file.package}.".removeprefix("prorata.v1.")
    rows = [row for row in rows_of(scope, file.message_type, file.enum_type) if row[0] in OWNERS]
    assert rows
    for owner, name, number, *rest in rows:
        if number >= OURS_FROM:
            assert (owner, name) not in MESOS
            assert rest[0] != "required", f"{owner}.{name} would make Mesos's messages invalid"
        else:
            theirs = MESOS[owner, name]
            expected = [int(theirs["number"]), theirs["label"], theirs["type"], theirs["default"]]
            assert [number, *rest] == expected, f"{owner}.{name}"
