import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prorata_core.errors import Invalid
from prorata_core.mesos_http import from_json, to_json
from prorata_core.wire import common_pb2 as pb


def test_json_is_written_as_mesos_writes_it():
    task = pb.TaskInfo(
        data=b"\xff\x00",
        command={"value": "true"},
        max_completion_time={"nanoseconds": 2**62},
        limits={"cpus": {"value": float("inf")}},
        resources=[
            {"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 2}]}}
        ],
    )
    written = {
        "data": "/wA=",
        "command": {"value": "true", "shell": True},
        "max_completion_time": {"nanoseconds": 2**62},
        "limits": {"cpus": {"value": "Infinity"}},
        "resources": [
            {"name": "ports", "type": "RANGES", "ranges": {"range": [{"begin": 1, "end": 2}]}}
        ],
    }
    assert to_json(task) == written
    assert to_json(from_json(written, pb.TaskInfo)) == written


def test_json_is_read_as_clients_send_it():
    sent = {
        "state": "TASK_RUNNING",
        "reason": "REASON_THAT_ONLY_MESOS_HAS",
        "uuid": "AAEC\n",
        "timestamp": 17,
        "unreachable_time": {"nanoseconds": "12"},
        "message": None,
        "data": {},
        "labels": {},
        "check_status": {"anything": [1]},
    }
    assert from_json(sent, pb.TaskStatus) == pb.TaskStatus(
        state=pb.TASK_RUNNING,
        uuid=b"\0\1\2",
        timestamp=17,
        unreachable_time={"nanoseconds": 12},
        labels={},
    )
    assert from_json({"nanoseconds": 1e9}, pb.DurationInfo).nanoseconds == 10**9


def test_an_unknown_enum_name_never_becomes_the_default():
    variable = from_json({"type": "VAULT"}, pb.Environment.Variable)
    assert variable.type == variable.UNKNOWN
    with pytest.raises(Invalid, match=r"ContainerInfo\.type cannot be .*PODMAN"):
        from_json({"type": "PODMAN"}, pb.ContainerInfo)


NAMES = st.sampled_from(
    [f.name for m in (pb.TaskInfo, pb.Resource, pb.CommandInfo) for f in m.DESCRIPTOR.fields]
)
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=4)
)


@given(
    st.recursive(
        SCALARS, lambda inner: st.lists(inner) | st.dictionaries(NAMES, inner), max_leaves=6
    )
)
def test_any_json_is_refused_or_survives_a_round_trip(value):
    try:
        written = to_json(from_json(value, pb.TaskInfo))
    except Invalid:
        return
    assert (
        to_json(from_json(json.loads(json.dumps(written, allow_nan=False)), pb.TaskInfo)) == written
    )
