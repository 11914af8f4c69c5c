import pytest

from prorata_core.access import AGENT, Principal
from prorata_core.errors import Denied, NotFound
from tests.master.protocol.world import FakeAgent, FakeFramework, Watcher, World, operation, task

ADS = Principal("ads-team", ("eng",))
BUILD = Principal("build-team", ("eng",))


@pytest.fixture
def world():
    world = World()
    world.agent("cpus:4;disk:100")
    return world


@pytest.fixture
def ads(world):
    framework = world.framework("eng/ads", principal=ADS)
    framework.launch(task())
    return framework


@pytest.mark.parametrize("role", ["sales", "*", "engine"])
def test_a_principal_stays_within_its_subtrees(world, ads, role):
    with pytest.raises(Denied, match="its roles are eng"):
        world.framework(role, principal=ADS)
    ads.info.roles.append(role)
    with pytest.raises(Denied):
        ads.call("update_framework", framework_info=ads.info)


def test_nobody_takes_over_tears_down_or_reads_the_logs_of_anothers_framework(world, ads):
    with pytest.raises(Denied):
        FakeFramework(world, ["eng/ads"], principal=BUILD, id=ads.info.id).subscribe()
    with pytest.raises(Denied):
        world.ask("teardown", BUILD, framework_id=ads.info.id)
    sandbox = {"framework_id": ads.info.id, "task_id": {"value": "t"}, "agent_id": {"value": "a1"}}
    with pytest.raises(Denied):
        world.ask("read_file", BUILD, path="stdout", offset=0, sandbox=sandbox)
    assert ads.link is not None
    world.ask("teardown", ADS, framework_id=ads.info.id)
    assert ads.link is None


def test_a_key_is_private_to_its_principal(world):
    first = FakeFramework(world, ["eng"], principal=ADS).subscribe(key="k")
    assert FakeFramework(world, ["eng"], principal=BUILD).subscribe(key="k").id != first.id


def test_anothers_offers_and_tasks_are_out_of_reach(world, ads):
    world.advance(1)
    thief = world.framework("eng/ads", principal=BUILD)
    thief.launch(task("stolen"), offers=list(ads.offers.values()))
    thief.call("kill", task_id={"value": "t"})
    assert thief.states == ["DROPPED", "UNKNOWN"]
    assert ads.offered
    assert ads.reconcile("t") == ["STAGING"]


def test_others_work_is_not_shown(world):
    watcher = Watcher(world, BUILD)
    world.framework("eng/ads", principal=ADS).launch(task())
    assert len(watcher.events) == 1
    for principal, count in [(BUILD, 0), (ADS, 1)]:
        state = world.ask("get_state", principal)
        assert len(state.get_tasks.tasks) == len(state.get_frameworks.frameworks) == count


@pytest.mark.parametrize(("role", "seen"), [("eng/ads", 1), ("eng", 1), ("engine", 0)])
def test_a_volume_is_shown_to_whoever_can_mount_it(world, role, seen):
    world.ask("create_named_volume", id="logs", role="eng", size=10)
    assert len(world.ask("get_volumes", Principal("team", (role,))).volumes) == seen


def test_a_volume_is_destroyed_only_by_its_owner_or_an_operator(world):
    world.ask("create_named_volume", ADS, id="logs", role="eng", size=10)
    with pytest.raises(Denied):
        world.ask("destroy_named_volume", BUILD, id="logs")
    with pytest.raises(NotFound):
        world.ask("destroy_named_volume", Principal("sales-team", ("sales",)), id="logs")
    other = world.framework("eng", principal=BUILD)
    (offer,) = other.offers.values()
    (volume,) = [item for item in offer.resources if item.HasField("disk")]
    volume.disk.persistence.principal = BUILD.name
    other.accept(operation("destroy", "op", volumes=[volume]))
    assert "is not build-team's" in other.operation_statuses[0].message
    world.ask("destroy_named_volume", ADS, id="logs")


@pytest.mark.parametrize("principal", [ADS, AGENT])
@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("update_roles", {"roles": [{"role": "eng", "weight": 9}]}),
        ("drain_agent", {"agent_id": {"value": "a1"}}),
        ("mark_agent_gone", {"agent_id": {"value": "a1"}}),
        ("reserve_resources", {"agent_id": {"value": "a1"}}),
    ],
)
def test_changing_the_cluster_takes_an_operator(world, principal, kind, body):
    with pytest.raises(Denied, match="operator's token"):
        world.ask(kind, principal, **body)


def test_only_the_agents_token_registers_an_agent(world):
    impostor = FakeAgent(world, "a1", "cpus:99", principal=ADS).register()
    assert isinstance(impostor.closed_with, Denied)
    assert world.free() == "cpus:4;disk:100"


def test_only_an_operator_can_say_where_the_job_queue_is(world):
    labels = {"labels": [{"key": "prorata.io/jobs-address", "value": "127.0.0.1:1"}]}
    world.framework("eng", principal=ADS, labels=labels)
    assert world.master.jobs_address() is None
    world.framework("eng", labels=labels)
    assert world.master.jobs_address() == "127.0.0.1:1"
