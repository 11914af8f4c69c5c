"""Cases whose right answer is the one in the source of Mesos's master."""

import pytest

from prorata_core.mesos_http import from_json
from prorata_core.wire import common_pb2 as pb
from tests.master.protocol.world import World, operation, running, task, wire

POD = {"type": "DEFAULT", "executor_id": {"value": "pod"}, "resources": wire("cpus:1;mem:32")}


@pytest.fixture
def world():
    return World()


def group(*tasks):
    return operation("launch_group", executor=POD, task_group={"tasks": tasks})


def test_only_a_multi_role_framework_finds_allocation_info_in_its_offers(world):
    world.agent(name="a1")
    modern = world.framework("eng")
    old = world.framework("eng", base=())
    world.agent("cpus:4;mem(eng):64", name="a2")
    for framework, role in (modern, "eng"), (old, None):
        (offer,) = framework.offers.values()
        for part in offer, *offer.resources:
            assert (part.allocation_info.role if part.HasField("allocation_info") else None) == role
    listed = world.ask("get_frameworks").frameworks
    assert [f.offers[0].allocation_info.role for f in listed] == ["eng", "eng"]


def test_an_executor_is_given_what_an_old_framework_left_out(world):
    agent, framework = world.agent(), world.framework("eng", base=())
    custom = {"executor_id": {"value": "e"}, "command": {"value": "e"}, "resources": wire("cpus:1")}
    framework.launch(task(executor=custom))
    (launch,) = agent.ordered("launch")
    info = launch.items[0].info
    assert info.executor.framework_id.value == framework.id
    resources = [*info.resources, *launch.executor.info.resources]
    assert [resource.allocation_info.role for resource in resources] == ["eng", "eng"]


@pytest.mark.parametrize(
    ("change", "states"),
    [
        ({}, []),
        ({"resources": wire("mem:32") + wire("cpus:1")}, []),
        ({"labels": {"labels": [{"key": "k"}]}}, []),
        ({"executor_id": {"value": "other"}}, ["ERROR"] * 2),
        ({"resources": wire("cpus:2;mem:32")}, ["ERROR"] * 2),
        ({"framework_id": {"value": "other"}}, ["ERROR"] * 2),
        ({"data": b"more"}, ["ERROR"] * 2),
    ],
)
def test_a_groups_task_may_repeat_the_groups_executor_and_name_no_other(world, change, states):
    agent, framework = world.agent("cpus:8;mem:64"), world.framework()
    repeats = task("repeats", executor=POD | change, command={"value": "true"})
    framework.accept(group(task("plain"), repeats))
    assert framework.states == states
    assert len(agent.tasks) == (0 if states else 2)


@pytest.mark.parametrize(
    ("container", "refused"),
    [
        ({"linux_info": {}}, ""),
        ({"linux_info": {"share_cgroups": True, "share_pid_namespace": False}}, ""),
        ({"linux_info": {"seccomp": {"unconfined": True}}}, ""),
        ({"network_infos": [{}]}, ""),
        ({"network_infos": [{"name": "", "ip_addresses": [{"protocol": "IPv4"}]}]}, ""),
        ({"rlimit_info": {}, "hostname": "", "mesos": {}, "volumes": []}, ""),
        ({"linux_info": {"effective_capabilities": {}}}, "linux_info"),
        ({"linux_info": {"seccomp": {"profile_name": "strict"}}}, "linux_info"),
        ({"linux_info": {"ipc_mode": "PRIVATE"}}, "linux_info"),
        ({"linux_info": {"shm_size": 64}}, "linux_info"),
        ({"network_infos": [{}, {"name": "overlay"}]}, "networks"),
        ({"network_infos": [{"port_mappings": [{"host_port": 80}]}]}, "networks"),
        ({"network_infos": [{"ip_addresses": [{"ip_address": "192.0.2.1"}]}]}, "networks"),
        ({"rlimit_info": {"rlimits": [{"type": "RLMT_CORE"}]}}, "rlimits"),
        ({"hostname": "box"}, "host names"),
        ({"tty_info": {}}, "terminals"),
    ],
)
def test_a_container_is_refused_only_if_it_asks_for_something(world, container, refused):
    agent, framework = world.agent(), world.framework()
    container = from_json({"type": "MESOS", **container}, pb.ContainerInfo)
    custom = {"executor_id": {"value": "e"}, "command": {"value": "e"}, "container": container}
    framework.launch(task("own", container=container), task("executor's", executor=custom))
    assert len(agent.tasks) == (0 if refused else 2)
    assert all(refused in status.message for status in framework.statuses)


def test_a_health_checks_type_says_which_of_its_parts_counts(world):
    agent, framework = world.agent(), world.framework()
    parts = {"command": {}, "tcp": {"port": 80}}
    framework.launch(
        task("typed", health_check={"type": "TCP", **parts}), task("untyped", health_check=parts)
    )
    assert agent.task("typed")
    assert [status.task_id.value for status in framework.statuses] == ["untyped"]


def bring_about(world, agent, framework, case):
    if case in ("disconnected", "unreachable"):
        agent.disconnect()
    if case in ("recovering", "never back"):
        world.restart()
        framework.subscribe()
    if case in ("unreachable", "never back"):
        world.advance(world.settings.agent_timeout)
    if case == "removed":
        world.ask("mark_agent_gone", agent_id={"value": "a1"})


@pytest.mark.parametrize(
    ("case", "named", "as_mesos", "exact", "of_operation"),
    [
        ("registered", "a1", "GONE", "UNKNOWN", "UNKNOWN"),
        ("registered", "stranger", "UNKNOWN", "UNKNOWN", "UNKNOWN"),
        ("registered", "", "UNKNOWN", "UNKNOWN", "UNKNOWN"),
        ("disconnected", "a1", "GONE", "UNKNOWN", "UNKNOWN"),
        ("unreachable", "a1", "UNREACHABLE", "UNKNOWN", "UNREACHABLE"),
        ("recovering", "a1", None, None, "RECOVERING"),
        ("recovering", "", None, None, "UNKNOWN"),
        ("recovering", "stranger", "UNKNOWN", "UNKNOWN", "UNKNOWN"),
        ("never back", "a1", "UNREACHABLE", "UNREACHABLE", "UNREACHABLE"),
        ("never back", "", "UNKNOWN", "UNREACHABLE", "UNKNOWN"),
        ("removed", "a1", "GONE_BY_OPERATOR", "GONE_BY_OPERATOR", "GONE_BY_OPERATOR"),
    ],
)
@pytest.mark.parametrize("kind", ["aware", "old", "exact"])
def test_reconciling_what_the_master_does_not_know(
    world, case, named, as_mesos, exact, of_operation, kind
):
    options = {"aware": {}, "old": {"base": ()}, "exact": {"can": ["EXACT_RECONCILIATION"]}}[kind]
    agent, framework = world.agent(), world.framework(failover_timeout=3600, **options)
    bring_about(world, agent, framework, case)
    agent_id = {"value": named} if named else None

    framework.reconcile("t", named)
    framework.call("kill", task_id={"value": "t"}, agent_id=agent_id)
    expected = {"aware": as_mesos, "old": as_mesos and "LOST", "exact": exact}[kind]
    assert framework.states == ([expected] * 2 if expected else [])
    for status in framework.statuses:
        assert (status.reason, status.agent_id.value) == (status.REASON_RECONCILIATION, named)
        if kind != "exact":
            assert status.HasField("unreachable_time") == (as_mesos == "UNREACHABLE")

    asked = {"operation_id": {"value": "op"}, "agent_id": agent_id}
    framework.call("reconcile_operations", operations=[asked])
    (status,) = framework.operation_statuses
    expected = "UNKNOWN" if kind == "exact" else of_operation
    assert pb.OperationState.Name(status.state) == f"OPERATION_{expected}"
    assert status.agent_id.value == named


def test_an_answer_is_never_one_to_acknowledge_and_overtakes_no_update(world):
    agent, framework = running(world)
    agent.update("t", "RUNNING", "FINISHED")
    assert framework.reconcile("t") == ["RUNNING"]
    status = framework.statuses[-1]
    assert (status.source, status.reason) == (status.SOURCE_MASTER, status.REASON_RECONCILIATION)
    assert not status.uuid

    other = world.framework("db")
    world.agent(name="a2")
    other.accept(
        operation("reserve", "op", resources="cpus(db):1"), offers=[*other.offers.values()][:1]
    )
    other.call("reconcile_operations")
    assert [status.HasField("uuid") for status in other.operation_statuses] == [True, False]
