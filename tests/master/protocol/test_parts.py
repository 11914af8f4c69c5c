"""Ann takes all that she can of something, and Bob carries on."""

import pytest

from prorata_core import limits
from prorata_core.access import ADMIN, Keyring, Principal, token_digest
from prorata_core.errors import Conflict, OverLimit
from prorata_core.wire import master_pb2
from tests.master.protocol.bookings.test_bookings import RIVAL, SALES, Cluster
from tests.master.protocol.world import Watcher, World, demand, task

ANN, BOB = Principal("ann", roles=("a",), lead=True), Principal("bob", roles=("b",), lead=True)


def test_dead_frameworks_use_up_only_their_principals_part_also_after_a_restart(monkeypatch):
    monkeypatch.setattr(limits, "FRAMEWORKS", 6)
    world = World()
    dead = [world.framework("a", principal=ANN, failover_timeout=1e6) for _ in range(3)]
    world.restart()
    with pytest.raises(OverLimit, match=r"ann would have 4, and its part of the 6 .* is 3"):
        world.framework("a", principal=ANN)
    dead[0].subscribe()
    world.ask("teardown", ANN, framework_id={"value": dead[1].id})
    world.framework("a", principal=ANN)
    world.framework("b", principal=BOB)


def test_roles_that_frameworks_make_up_keep_nobody_from_using_or_setting_one(monkeypatch):
    monkeypatch.setattr(limits, "SUBSCRIBED_ROLES", 20)
    monkeypatch.setattr(limits, "ROLES", 6)
    world = World()
    wide = world.framework(*(f"a/{n}" for n in range(10)), principal=ANN)
    with pytest.raises(OverLimit, match="too many subscriptions to roles: ann"):
        world.framework("a", principal=ANN)
    world.framework("b/x", principal=BOB)
    world.set_roles({"new": {"weight": 2}})
    wide.call("teardown")
    assert world.master.state.subscription_parts.held == {"bob": 1}


def test_a_lead_sets_only_its_part_of_the_roles(monkeypatch):
    monkeypatch.setattr(limits, "ROLES", 8)
    world = World()
    world.ask("update_roles", ANN, roles=[{"role": f"a/{n}"} for n in range(4)])
    with pytest.raises(OverLimit, match="too many roles with settings: ann"):
        world.ask("update_roles", ANN, roles=[{"role": "a/more"}])
    world.ask("update_roles", BOB, roles=[{"role": "b/x"}])
    world.ask("update_roles", ANN, roles=[{"role": "a/0", "weight": 2}])


def test_event_streams(monkeypatch):
    monkeypatch.setattr(limits, "WATCHERS", 4)
    world = World()
    anns = [Watcher(world, ANN) for _ in range(3)]
    assert [each.link is not None for each in anns] == [True, True, False]
    anns[0].disconnect()
    assert Watcher(world, ANN).events
    assert Watcher(world, BOB).events


def test_a_flood_of_tasks_and_frameworks_leaves_anothers_history(monkeypatch):
    monkeypatch.setattr(limits, "COMPLETED_TASKS", 4)
    monkeypatch.setattr(limits, "COMPLETED_FRAMEWORKS", 4)
    world = World()
    agent = world.agent()
    for number, principal in enumerate([BOB, *[ANN] * 9]):
        framework = world.framework(*principal.roles, principal=principal)
        framework.launch(task(f"t{number}"))
        agent.update(f"t{number}", "RUNNING", "FINISHED")
        framework.call("teardown")
    ended = world.ask("get_tasks").completed_tasks
    assert [each.task_id.value for each in ended] == ["t0", "t7", "t8", "t9"]
    assert len(world.ask("get_frameworks", BOB).completed_frameworks) == 1


def test_a_repeated_call_is_still_known_after_anothers_flood(monkeypatch):
    monkeypatch.setattr(limits, "APPLIED_REQUESTS", 4)
    world = World()

    def teardown(principal, request_id):
        framework = world.framework(*principal.roles, principal=principal)
        body = {"framework_id": {"value": framework.id}}
        call = master_pb2.Call(type="TEARDOWN", teardown=body, request_id=request_id)
        world.execute(call, principal)
        return call

    bobs = teardown(BOB, "once")
    world.restart()
    for number in range(9):
        teardown(ANN, str(number))
    world.execute(bobs, BOB)  # Had it been forgotten, there would be no such framework.
    assert sum(kind == "request" for kind, _ in world.records) == 4


def test_bookings_and_their_history(monkeypatch):
    monkeypatch.setattr(limits, "BOOKINGS", 4)
    monkeypatch.setattr(limits, "FINISHED_BOOKINGS", 3)
    cluster = Cluster(16)
    for name in "ab":
        cluster.book(name, 1)
    with pytest.raises(OverLimit, match="too many bookings: sales-team"):
        cluster.book("c", 1)
    cluster.book("theirs", 1, by=RIVAL)
    cluster.ask("bookings", RIVAL, type="CANCEL", name="theirs")
    for old, new in zip("acdef", "cdefg", strict=True):
        cluster.ask("bookings", SALES, type="CANCEL", name=old)
        cluster.book(new, 1)
    with pytest.raises(Conflict, match="theirs is over"):
        cluster.book("theirs", 2, by=RIVAL, call="UPDATE")


def test_each_has_a_part_of_a_days_audit_log(monkeypatch):
    monkeypatch.setattr(limits, "AUDIT_ENTRIES_PER_DAY", 4)
    world = World()

    def weigh(principal, weight):
        role = f"{principal.roles[0]}/x"
        world.ask("update_roles", principal, roles=[{"role": role, "weight": weight}])

    weigh(ANN, 2)
    weigh(ANN, 3)
    with pytest.raises(OverLimit, match="today's audit log: ann"):
        weigh(ANN, 4)
    weigh(BOB, 2)
    for weight in range(2, 9):
        world.set_roles({"c": {"weight": weight}})
    world.now += 86_400
    weigh(ANN, 4)


@pytest.mark.parametrize("anns", [["eng/ads"] * 9, [f"eng/x{number}" for number in range(18)]])
def test_made_up_frameworks_and_roles_gain_nothing_also_after_a_restart(anns):
    ann, bob = Principal("ann", roles=("eng",)), Principal("bob", roles=("eng/ads",))
    world = World(Keyring({"secret": ADMIN}))
    for principal in ann, bob:
        entry = {"principal": principal.to_wire(), "token_sha256": token_digest(principal.name)}
        world.ask("add_principal", entry=entry)
    frameworks = [
        world.framework(role, principal=principal, demands=[demand("cpus:1", 60)])
        for principal, role in [*((ann, role) for role in anns), (bob, "eng/ads")]
    ]

    def offered_to_bob():
        return sum(o.resources[0].scalar.value for o in frameworks[-1].offers.values())

    agent = world.agent("cpus:60")
    assert offered_to_bob() == 30
    world.restart()
    for framework in frameworks:
        framework.subscribe()
    agent.register()
    assert offered_to_bob() == 30
