"""Demand, and carving tasks and operations out of offers."""

import pytest

from prorata_core import limits
from prorata_core.errors import Conflict, Invalid, NotFound, OverLimit
from prorata_core.resources import format_resources
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.scheduler_pb2 import Call
from prorata_sdk import Demand, OperationState, Task, TaskState, WholeAgents
from prorata_sdk.testing import Batch
from prorata_sim import Cluster
from tests.framework_sdk.recorder import Recorder, Tap

SOLVER = {"name": "solver", "type": "pool", "scope": "external", "resources": {"seats": 2}}
SCRATCH = {"name": "scratch", "type": "directory", "path": "/scratch", "capacity": 500}
SERVE = Task("serve")


@pytest.fixture
def tap():
    return Tap()


@pytest.fixture
def cluster(tap):
    with Cluster({"providers": [SOLVER, SCRATCH]}, faults=tap) as cluster:
        cluster.add_agent("cpus:2;disk:1000;ports:[80-89]", id="a", labels={"zone": "east"})
        yield cluster


def next_offer(cluster, framework):
    """All that is free on agent a, after the open offers have gone back."""
    for offer in framework.offers:
        offer.decline(0)
    cluster.advance(1.5)
    for offer in framework.offers:
        offer.decline(0)
    framework.driver.revive()
    cluster.advance()
    [offer] = [offer for offer in framework.offers if offer.open and offer.agent_id == "a"]
    return offer


@pytest.fixture
def keeper(cluster):
    return cluster.start(Recorder(roles="db", whole_agents=WholeAgents()))


def test_a_task_has_all_that_it_was_given(cluster):
    task = Task(
        ["python", "a b.py"],
        "cpus:0.5;ports:2",
        id="t",
        name="n",
        env={"K": "v"},
        labels={"a": "b"},
    )
    cluster.start(Recorder(task, demand=Demand("cpus:1;ports:2")))
    [process] = cluster.running
    assert process.command == "python 'a b.py'"
    assert (process.env["K"], process.env["PRORATA_PORTS"]) == ("v", "80,81")
    assert format_resources(process.resources) == "cpus:0.5;ports:[80-81]"
    [known] = cluster.wait(cluster.operator.tasks()).tasks
    assert (known.name, known.labels.labels[0].value) == ("n", "b")


def test_only_a_task_of_the_demands_shape_can_follow_another(cluster):
    refused = []

    class Uneven(Batch):
        async def on_offers(self, offers):
            for offer in offers:
                while offer.room:
                    if offer.leader:
                        with pytest.raises(Conflict, match="only for tasks of its demand's shape"):
                            offer.launch(Task("true", "cpus:0.5"))
                        refused.append(offer.leader)
                    offer.launch(Task("true", "cpus:1"))

    batch = cluster.run(Uneven("true", 30, shape="cpus:1"))
    assert refused
    assert batch.ended == {TaskState.FINISHED: 30}


def test_a_time_limit_is_the_tasks_own_failure(cluster):
    framework = cluster.start(Recorder(Task("serve", time_limit_seconds=60)))
    cluster.advance(61)
    last = framework.updates[-1]
    assert (last.state, last.interrupted) == (TaskState.FAILED, False)


def test_room_follows_the_demand_as_it_stands_now(cluster):
    framework = cluster.start(Recorder(demand=Demand("cpus:0.5", 4)))
    [offer] = framework.offers
    offer.launch(SERVE)
    assert offer.room == 3
    framework.driver.declare(Demand("cpus:0.5", 1))
    assert offer.room == 1


def test_a_part_that_was_taken_goes_to_the_task_that_names_it(cluster):
    [offer] = cluster.start(Recorder(demand=Demand("cpus:1;ports:1", 2))).offers
    first, second = offer.take(), offer.take()
    assert not offer.resources
    offer.launch(Task("serve", second))
    offer.launch(Task("serve", first))
    with pytest.raises(Conflict):
        offer.launch(Task("serve", first))
    cluster.advance()
    assert [process.env["PORT0"] for process in cluster.running] == ["81", "80"]


def test_a_gang_comes_in_one_call_and_only_when_all_of_it_fits(cluster):
    class Ganger(Recorder):
        async def on_gang(self, offers):
            self.events.append({offer.agent_id: offer.room for offer in offers})
            await super().on_gang(offers)

    framework = cluster.start(Ganger(*[SERVE] * 3, demand=Demand("cpus:1", 3, gang=3)))
    assert not framework.offers
    cluster.add_agent("cpus:1", id="b")
    assert framework.events[-1] == {"a": 2, "b": 1}
    assert len(cluster.running) == 3


@pytest.mark.parametrize(
    ("constraints", "agents"),
    [
        (["zone=east"], "a"),
        ([" zone == west "], "b"),
        (["zone!=east"], "bc"),
        (["zone~.*st", "hostname!~a|c"], "b"),
        ("zone", "ab"),
        (["!zone"], "c"),
    ],
)
def test_constraints(cluster, constraints, agents):
    cluster.add_agent("cpus:2", id="b", labels={"zone": "west"})
    cluster.add_agent("cpus:2", id="c")
    framework = cluster.start(Recorder(demand=Demand("cpus:2", 3, constraints=constraints)))
    assert "".join(sorted(offer.agent_id for offer in framework.offers)) == agents


def test_a_seat_and_a_cpu_come_as_one_offer(cluster):
    framework = cluster.start(Recorder(SERVE, SERVE, demand=Demand("cpus:1;seats:1", 2)))
    assert {offer.agent_id for offer in framework.offers} == {"a"}
    assert sorted(process.units["seats"] for process in cluster.running) == [[0], [1]]


def test_a_providers_own_offer_can_join_an_agents(cluster):
    framework = cluster.start(Recorder(whole_agents=WholeAgents(external=True)))
    agent, solver = sorted(framework.offers, key=lambda offer: offer.agent_id)
    assert (agent.attributes, solver.reachable_from) == ({"zone": "east"}, ["a"])
    with pytest.raises(Invalid, match="cannot join"):
        solver.join(agent)
    agent.join(solver)
    agent.launch(Task("serve", "cpus:1;seats:2"))
    cluster.advance()
    assert [process.units for process in cluster.running] == [{"seats": [0, 1]}]


def test_when_one_part_of_a_held_offer_is_rescinded_the_rest_goes_back(cluster):
    cluster.add_agent("cpus:1", id="b")
    framework = cluster.start(Recorder(whole_agents=WholeAgents(external=True)))
    agent, _, solver = sorted(framework.offers, key=lambda offer: offer.agent_id)
    agent.join(solver)
    framework.offers.clear()
    cluster.wait(cluster.operator.deactivate("a"))
    cluster.advance(2)
    assert framework.rescinded == [agent]
    assert [offer.agent_id for offer in framework.offers] == ["provider:solver"]


def test_the_rest_of_a_gang_that_was_launched_in_part_spoils_no_other_demand(cluster):
    framework = cluster.start(Recorder(SERVE, demand=Demand("cpus:0.5", 2, gang=2)))
    framework.waiting.append(SERVE)
    framework.driver.declare(Demand("cpus:1", id="other"))
    cluster.advance(2)
    assert (len(cluster.running), framework.refusals) == (2, [])


def test_a_declined_agent_stays_away_for_as_long_as_was_said(cluster, keeper):
    keeper.offers.pop().decline(60)
    cluster.advance(59)
    assert not keeper.offers
    cluster.advance(2)
    assert keeper.offers


def test_a_volume_is_reserved_made_and_used_in_one_answer_and_then_taken_down(cluster, keeper):
    [offer] = keeper.offers
    whole = offer.resources
    ids = [offer.reserve("disk:300", {"use": "logs"}), offer.create_volume("logs", 100)]
    offer.launch(Task("true", "cpus:1", volumes={"logs": "var/log"}))
    offer = next_offer(cluster, keeper)
    [mount] = [kind.volume for kind in cluster.processes[0].resources if kind.volume]
    assert (mount.id, mount.container_path) == ("logs", "var/log")

    ids.append(offer.grow_volume("logs", 50))
    offer = next_offer(cluster, keeper)
    assert "disk(db)[logs]:150" in repr(offer)
    ids.append(offer.shrink_volume("logs", 100))
    offer = next_offer(cluster, keeper)
    assert "disk(db)[logs]:50" in repr(offer)
    ids.append(offer.destroy_volume("logs"))
    ids.append(next_offer(cluster, keeper).unreserve())
    assert next_offer(cluster, keeper).resources == whole
    assert [u.operation_id for u in keeper.operations if u.succeeded] == ids


def test_a_disk_is_made_and_destroyed(cluster, keeper):
    [offer] = keeper.offers
    whole = offer.resources
    offer.create_disk(200)
    offer = next_offer(cluster, keeper)
    [disk] = keeper.operations[-1].resources
    assert (disk.source.type, disk.provider) == ("MOUNT", "scratch")
    assert disk in offer.resources
    offer.destroy_disk(disk.source.id)
    assert next_offer(cluster, keeper).resources == whole


def test_the_volumes_of_a_demand_are_mounted_in_each_task(cluster):
    cluster.wait(cluster.operator.create_volume("models", "ml", "100MiB", shared=True))
    cluster.start(
        Recorder(SERVE, SERVE, demand=Demand("cpus:1", 2, volumes=["models"]), roles="ml")
    )
    assert [[k.volume.id for k in p.resources if k.volume] for p in cluster.running] == [
        ["models"]
    ] * 2


def test_an_operation_is_acknowledged_and_a_lost_one_is_reconciled(cluster, keeper, tap):
    tap.lose_next(Call, Call.ACCEPT)
    lost = keeper.offers[0].reserve("cpus:1")
    kept = next_offer(cluster, keeper).reserve("cpus:1")
    cluster.advance()
    outcomes = [(update.operation_id, update.state) for update in keeper.operations]
    assert outcomes == [(lost, OperationState.UNKNOWN), (kept, OperationState.FINISHED)]
    assert len(tap.of_type(Call, Call.ACKNOWLEDGE_OPERATION_STATUS)) == 1


def test_what_was_in_an_answer_that_the_master_refuses_still_ends(cluster, keeper, monkeypatch):
    monkeypatch.setattr(limits, "OPERATIONS_PER_FRAMEWORK", 0)
    [offer] = keeper.offers
    offer.reserve("cpus:1")
    offer.launch(Task("serve", "cpus:1", id="t"))
    cluster.advance()
    assert [type(error) for error in keeper.refusals] == [OverLimit]
    assert keeper.states("t") == [TaskState.UNKNOWN]
    assert [update.state for update in keeper.operations] == [OperationState.UNKNOWN]


def test_extra_reaches_the_agent(cluster):
    check = pb.HealthCheck(type="TCP", tcp={"port": 80}, delay_seconds=1)
    framework = cluster.start(Recorder(Task("serve", extra=pb.TaskInfo(health_check=check))))
    cluster.advance(2)
    assert framework.updates[-1].status.healthy


def test_an_answer_never_outgrows_a_message(cluster, monkeypatch):
    monkeypatch.setattr("prorata_sdk.offer._FULL_ACCEPT_BYTES", 1500)
    tasks = [Task("serve", files={"data": bytes(1000)})] * 4
    framework = cluster.start(Recorder(*tasks, demand=Demand("cpus:0.5", 4)))
    assert len(cluster.running) == 2
    cluster.advance(2)
    assert (len(cluster.running), len(framework.offers)) == (4, 2)


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda o: o.launch(Task("x", "cpus:3")), Conflict, "cannot give 'cpus:3'"),
        (lambda o: o.launch(Task("x")), Invalid, "say which resources"),
        (lambda o: o.launch(Task("", "cpus:1")), Invalid, "command is empty"),
        (lambda o: o.launch(Task("x", "cpus:lots")), Invalid, "cpus is 'lots'"),
        (lambda o: o.launch(Task("x", "cpus:1", volumes={"v": "v"})), NotFound, "no volume 'v'"),
        (lambda o: o.launch(Task("x", "cpus:1", grace_seconds=-1)), Invalid, "not a duration"),
        (
            lambda o: o.launch(Task("x", "cpus:1", archive=bytes(limits.SANDBOX_FILES_BYTES + 1))),
            OverLimit,
            "32 MiB",
        ),
        (
            lambda o: o.launch(Task("x", "cpus:1", extra=pb.TaskInfo(discovery={"name": "n"}))),
            Invalid,
            "incomplete: .*discovery.visibility",
        ),
        (lambda o: o.create_volume("v", 10), Conflict, "10 MiB of reserved disk"),
        (lambda o: o.create_disk("1TiB"), Conflict, "storage pool"),
        (lambda o: o.destroy_disk("d"), NotFound, "no disk 'd'"),
        (lambda o: o.unreserve(), Conflict, "reserved"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(keeper, misuse, error, words):
    [offer] = keeper.offers
    before = offer.resources
    with pytest.raises(error, match=words):
        misuse(offer)
    assert (offer.resources, keeper.driver.tasks) == (before, {})


def test_a_task_id_in_use_is_refused_before_the_master_could_fail_its_namesake(keeper):
    [offer] = keeper.offers
    offer.launch(Task("serve", "cpus:1", id="t"))
    with pytest.raises(Conflict, match="has not ended"):
        offer.launch(Task("serve", "cpus:1", id="t"))
    assert offer.fits("cpus:1")


@pytest.mark.parametrize(
    ("demand", "words"),
    [
        (Demand(""), "asks for nothing"),
        (Demand("cpus:1", -1), "count is -1"),
        (Demand("cpus:1", gang=0), "gang is 0"),
        (Demand("cpus:1", 3, gang=2), "multiple of the gang"),
        (Demand("cpus:1", constraints=["zone~(east"]), "not a regular expression"),
        (Demand("cpus:1", volumes=["../v"]), "not a volume"),
        (Demand("cpus:1", revocable="yes"), "revocable is 'yes'"),
        (Demand("cpus:1", constraints=["zone east"]), "cannot read the constraint"),
    ],
)
def test_a_bad_demand_is_refused_where_it_is_declared(keeper, demand, words):
    with pytest.raises(Invalid, match=words):
        keeper.driver.declare(demand)
