import pytest

from prorata_core.errors import Conflict, Invalid
from prorata_core.provider_link import STORAGE_POOL, finished
from prorata_core.resources import Kind, Resources
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call
from tests.master.protocol.world import World, operation, provider, task, text, wire

LOGS = "disk(db)[logs]:300"
SHARED = "disk(db)[logs]<SHARED>:300"


@pytest.fixture
def world():
    return World()


def with_volume(world, volume=LOGS):
    agent, framework = world.agent("cpus:4;disk:1000"), world.framework("db")
    framework.accept(
        operation("reserve", resources="disk(db):400"), operation("create", volumes=volume)
    )
    world.advance(1)
    return agent, framework


def outcomes(framework):
    return [
        pb.OperationState.Name(s.state).removeprefix("OPERATION_")
        for s in framework.operation_statuses
    ]


def carry_out(agent):
    order = agent.ordered("apply")[-1]
    agent.report(
        operation_ended={"uuid": order.uuid, "status": finished(order.operation, order.uuid)}
    )


def test_one_accept_can_reserve_create_and_launch(world):
    agent, framework = world.agent("cpus:4;disk:1000"), world.framework("db")
    framework.accept(
        operation("reserve", resources="disk(db):400"),
        operation("create", volumes=LOGS),
        operation("launch", task_infos=[task(resources=f"cpus:1;{LOGS}")]),
    )
    assert agent.task("t")
    assert world.free() == "cpus:3;disk:600;disk(db):100"


def test_reservations_and_volumes_outlive_frameworks_and_restarts(world):
    agent, framework = with_volume(world)
    framework.call("teardown")
    world.restart()
    assert not world.ask("get_volumes").volumes[0].available
    agent.register()
    assert world.framework("db").offered == f"cpus:4;disk:600;disk(db):100;{LOGS}"


def test_undoing_everything_leaves_no_record(world):
    agent, framework = with_volume(world)
    framework.accept(
        operation("destroy", volumes=LOGS), operation("unreserve", resources="disk(db):400")
    )
    carry_out(agent)
    assert world.free() == "cpus:4;disk:1000"
    assert {kind for kind, _ in world.records} == {"agent", "framework"}


def test_a_reservation_is_refined_down_the_tree(world):
    world.agent("cpus:4")
    world.ask("reserve_resources", agent_id={"value": "a1"}, resources=wire("cpus(eng):3"))
    world.framework("eng/ads").accept(operation("reserve", resources="cpus(eng,eng/ads):1"))
    assert world.free() == "cpus:1;cpus(eng):2;cpus(eng,eng/ads):1"


def test_a_volume_grows_and_shrinks(world):
    _, framework = with_volume(world)
    grow = operation("grow_volume", volume=wire(LOGS)[0], addition=wire("disk(db):100")[0])
    shrink = operation(
        "shrink_volume", volume=wire("disk(db)[logs]:400")[0], subtract={"value": 250}
    )
    framework.accept(grow, shrink)
    assert world.free() == "cpus:4;disk:600;disk(db):250;disk(db)[logs]:150"


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (operation("reserve", "op", resources="cpus(db):5"), "its offers have cpus:4 left"),
        (operation("reserve", "op", resources="cpus(web):1"), "cannot be reserved to web"),
        (operation("unreserve", "op", resources=LOGS), "destroy it first"),
        (operation("create", "op", volumes="disk[new]:10"), "needs reserved disk"),
        (operation("create", "op", volumes="disk(db)[logs]:10"), "exists"),
        (operation("destroy", "op", volumes="disk(db)[logs]:10"), "its offers have"),
        (operation("destroy", "op", volumes="disk(db):10"), "not a persistent volume"),
        (pb.Offer.Operation(id={"value": "op"}), "no type"),
    ],
)
def test_a_bad_operation_is_an_error_and_changes_nothing(world, bad, complaint):
    _, framework = with_volume(world)
    before = world.free(), dict(world.records)
    framework.accept(bad)
    assert outcomes(framework) == ["ERROR"]
    assert complaint in framework.operation_statuses[0].message
    assert (world.free(), world.records) == before


def test_a_status_is_repeated_across_a_restart_until_acknowledged_and_twice_is_once(world):
    agent, framework = world.agent(), world.framework("db")
    reserve = operation("reserve", "op", resources="cpus(db):1")
    framework.accept(reserve)
    world.restart()
    agent.register(), framework.subscribe()
    framework.accept(reserve)
    assert outcomes(framework) == ["FINISHED"] * 3
    assert world.free() == "cpus:3;cpus(db):1"
    status = framework.operation_statuses[-1]
    assert text(status.converted_resources) == "cpus(db):1"
    framework.call(
        "acknowledge_operation_status", operation_id=status.operation_id, uuid=status.uuid.value
    )
    framework.call("reconcile_operations", operations=[{"operation_id": status.operation_id}])
    assert outcomes(framework)[3:] == ["UNKNOWN"]


def test_an_operators_retry_has_the_effect_of_once(world):
    agent = world.agent()
    body = {"agent_id": {"value": "a1"}, "resources": wire("cpus(db):1")}
    call = Call(type="RESERVE_RESOURCES", reserve_resources=body, request_id="r1")
    world.execute(call)
    world.restart()
    agent.register()
    world.execute(call)
    assert world.free() == "cpus:3;cpus(db):1"


def test_an_operators_reservation_takes_offers_back_but_not_tasks(world):
    world.agent()
    framework = world.framework("web")
    framework.launch(task(resources="cpus:2"))
    world.advance(1)
    with pytest.raises(Conflict, match="short of cpus:1"):
        world.ask("reserve_resources", agent_id={"value": "a1"}, resources=wire("cpus(db):3"))
    assert not framework.seen("RESCIND")
    world.ask("reserve_resources", agent_id={"value": "a1"}, resources=wire("cpus(db):1"))
    assert framework.offered == "cpus:1"


def test_a_shared_volume_is_charged_once_and_destroyed_only_when_idle(world):
    agent, first = with_volume(world, SHARED)
    first.launch(*(task(f"t{n}", f"cpus:1;{SHARED}") for n in range(3)), refuse_seconds=60)
    first.call("suppress")
    first.decline()
    (db,) = world.ask("get_role_tree").roles
    assert db.allocated.amounts["disk"] == 300
    assert {m.name: m.value for m in world.ask("get_metrics").metrics}["master/disk_used"] == 300
    with pytest.raises(Conflict, match="in use"):
        world.ask("destroy_named_volume", id="logs")
    for n in range(3):
        agent.update(f"t{n}", "FINISHED")
    second = world.framework("db")
    assert SHARED in second.offered
    first.call("revive")
    world.advance(1)
    assert first.offered == SHARED
    first.accept(operation("destroy", volumes=SHARED))
    assert second.seen("RESCIND")
    assert world.free() == "cpus:4;disk:600;disk(db):400"


def test_a_destroy_is_repeated_until_done_and_its_id_is_not_reused_before(world):
    agent, framework = with_volume(world)
    framework.accept(operation("destroy", "op", volumes=LOGS))
    world.restart()
    agent.register(), framework.subscribe()
    first, second = agent.ordered("apply")
    assert first == second
    with pytest.raises(Conflict, match="still being destroyed"):
        world.ask("create_volumes", agent_id={"value": "a1"}, volumes=wire(LOGS))
    carry_out(agent)
    carry_out(agent)
    assert outcomes(framework) == ["FINISHED"]
    world.ask("create_volumes", agent_id={"value": "a1"}, volumes=wire(LOGS))


def test_a_deletion_that_fails_is_tried_again_and_says_why(world):
    agent, _ = with_volume(world)
    world.ask("destroy_named_volume", id="logs")
    failure = {"state": "OPERATION_FAILED", "message": "I/O error"}
    agent.report(operation_ended={"uuid": agent.ordered("apply")[0].uuid, "status": failure})
    assert world.ask("get_operations").operations[0].latest_status.message == "I/O error"
    world.advance(10)
    assert len(agent.ordered("apply")) == 2
    carry_out(agent)
    assert not world.ask("get_operations").operations


def test_a_named_volume_reserves_its_own_disk_and_gives_it_back(world):
    world.agent("disk:100", "a1"), world.agent("disk:1000", "a2")
    for _ in range(2):
        world.ask("create_named_volume", id="logs", role="db", size=300)
    assert world.free("a2") == f"disk:700;{LOGS}"
    with pytest.raises(Conflict, match="a different volume"):
        world.ask("create_named_volume", id="logs", role="db", size=1)
    with pytest.raises(Conflict, match="the most that is free in one place is 700"):
        world.ask("create_named_volume", id="big", role="db", size=800)
    world.ask("destroy_named_volume", id="logs")
    assert world.free("a2") == "disk:1000"


@pytest.mark.parametrize("volume_id", ["..", "/etc", "a/../../b", ".hidden", ""])
def test_a_volume_id_that_could_leave_its_root_is_refused(world, volume_id):
    world.agent("disk:1000")
    with pytest.raises(Invalid, match="not a volume or disk id"):
        world.ask("create_named_volume", id=volume_id, role="db", size=1)


def test_a_named_volume_is_no_way_round_a_limit(world):
    world.agent("disk:1000")
    world.set_roles({"eng": {"limit": "disk:100"}})
    with pytest.raises(Conflict, match="eng would pass its limit"):
        world.ask("create_named_volume", id="logs", role="eng/ads", size=101)


def test_a_disk_is_held_while_it_is_made_and_another_agent_takes_over(world):
    raw = Resources({Kind("disk", source=STORAGE_POOL): 1_000_000})
    scratch = [provider("scratch", raw, external=True)]
    first, second = (world.agent("", name, providers=scratch) for name in ("a1", "a2"))
    framework = world.framework("db", can=["EXTERNAL_RESOURCES"])
    part = Resources({Kind("disk", provider="scratch", source=STORAGE_POOL): 400_000})
    framework.accept(
        operation(
            "create_disk", "op", source=wire(part)[0], target_type=pb.Resource.DiskInfo.Source.MOUNT
        )
    )
    assert world.free("provider:scratch") == "disk@scratch:600"
    first.disconnect()
    carry_out(second)
    assert outcomes(framework) == ["FINISHED"]
    assert world.free("provider:scratch") == "disk@scratch:400;disk@scratch:600"


def test_a_providers_reservations_wait_while_it_is_away_and_shrink_with_it(world):
    agent = world.agent("cpus:1", providers=[provider("fpga", "slots:4")])
    world.ask("reserve_resources", agent_id={"value": "a1"}, resources=wire("slots(db)@fpga:3"))
    framework = world.framework("db")
    agent.set_providers()
    assert framework.offered == "cpus:1"
    agent.set_providers(provider("fpga", "slots:2"))
    assert world.free() == "cpus:1;slots(db)@fpga:2"
    agent.set_providers(provider("fpga", "slots:4"))
    assert world.free() == "cpus:1;slots(db)@fpga:3;slots@fpga:1"


def test_a_volumes_id_stays_taken_while_its_provider_is_away(world):
    """Or whoever took the id could pass for the owner of the first volume."""
    raw = Resources({Kind("disk", source=STORAGE_POOL): 1_000_000})
    agent = world.agent("cpus:4;disk:1000", providers=[provider("scratch", raw)])
    world.ask("create_named_volume", id="logs", role="db", size=10, provider="scratch")
    agent.set_providers()
    framework = world.framework("db")
    framework.accept(
        operation("reserve", resources="disk(db):300"), operation("create", "op", volumes=LOGS)
    )
    assert outcomes(framework) == ["ERROR"]
    assert "volume logs of db exists" in framework.operation_statuses[0].message


def test_an_external_provider_that_has_left_for_good_is_not_listed():
    world = World()
    agent = world.agent(providers=[provider("solver", "seats:2", external=True)])
    assert len(world.ask("get_providers").providers) == 1
    agent.set_providers()
    assert not world.ask("get_providers").providers
