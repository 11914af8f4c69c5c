"""Tokens, the settings file and leads, on the pure master."""

import pytest

from prorata_core.access import ADMIN, AGENT, Keyring, Principal, token_digest
from prorata_core.errors import Conflict, Denied, Invalid, Unauthenticated, Unavailable
from tests.master.protocol.world import World, task

ANN = Principal("ann", ("a",), user="unix-ann")
LEAD = Principal("lee", ("eng",), lead=True)


@pytest.fixture
def world():
    keyring = Keyring({"admin-token": ADMIN, "agent-token": AGENT, "ann-token": ANN})
    return World(keyring, principals={"ann": {"roles": ["a"], "user": "unix-ann"}})


def entry(name, token, **rights):
    return {"principal": {"name": name, **rights}, "token_sha256": token_digest(token)}


def apply(world, *entries):
    return world.ask("apply_principals", entries=entries)


def works(world, token):
    try:
        return world.master.authenticate(token).name
    except Unauthenticated:
        return None


def launch_for_ann(world, agent, framework=None, task_id="t"):
    (framework or world.framework("a")).launch(task(task_id, provenance={"owner": "ann"}))
    agent.update(task_id, "RUNNING")
    return agent.ordered("launch")[-1]


def test_a_tasks_token_has_its_owners_rights_costs_no_write_and_ends_with_it(world):
    agent, queue = world.agent(), world.framework("a")
    writes = world.master.state.write_count
    order = launch_for_ann(world, agent, queue)
    assert world.master.state.write_count == writes
    assert (order.owner.name, order.owner.operator, order.owner.user) == ("ann", False, "unix-ann")
    token = order.items[0].token
    caller = world.master.authenticate(token)
    assert (caller.name, caller.roles, caller.operator) == ("ann", ("a",), False)
    assert token not in str(world.ask("get_state")) + str(world.records) + str(queue.events)

    world.ask("update_principal", name="ann", roles={"roles": ["a", "b"]})
    world.ask("rotate_token", name="ann", token_sha256=token_digest("new"))
    assert world.master.authenticate(token).roles == ("a", "b")
    agent.update("t", "FINISHED")
    assert not works(world, token)


def test_a_tasks_token_waits_for_its_agent_after_a_restart(world):
    agent, queue = world.agent(), world.framework("a", failover_timeout=60)
    lasting = launch_for_ann(world, agent, queue).items[0].token
    world.advance(2)
    brief = launch_for_ann(world, agent, queue, "u").items[0].token
    world.restart()
    agent.update("u", "FINISHED")
    with pytest.raises(Unavailable):
        world.master.authenticate(lasting)
    agent.register()
    assert (works(world, lasting), works(world, brief)) == ("ann", None)


def test_a_tasks_token_cannot_be_altered(world):
    token = launch_for_ann(world, world.agent()).items[0].token
    for index in range(len(token)):
        assert not works(world, token[:index] + "é/x"[index % 3] * 2 + token[index + 1 :])


def test_an_executor_has_a_token_and_one_owner(world):
    agent, framework = world.agent(), world.framework("a")
    executor = {"executor_id": {"value": "e"}, "command": {"value": "true"}}
    framework.launch(task("t", executor=executor, provenance={"owner": "ann"}))
    order = agent.ordered("launch")[-1]
    assert works(world, order.executor_token) == "ann"
    world.advance(2)
    framework.launch(task("u", executor=executor))
    assert "for another owner" in framework.statuses[-1].message
    agent.report(executor_ended={"launch_id": order.executor.launch_id})
    assert not works(world, order.executor_token)


@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("add_principal", {"entry": entry("x", "x-token")}),
        ("update_principal", {"name": "ann", "operator": True}),
        ("rotate_token", {"name": "ann", "token_sha256": token_digest("x")}),
        ("apply_principals", {"entries": [entry("x", "x-token")]}),
    ],
)
def test_not_even_an_operators_task_can_make_a_token_that_outlasts_it(world, kind, body):
    world.ask("update_principal", name="ann", operator=True)
    caller = world.master.authenticate(launch_for_ann(world, world.agent()).items[0].token)
    with pytest.raises(Denied, match="a task's token"):
        world.ask(kind, caller, **body)


def test_a_name_is_taken_again_only_on_purpose_and_old_tokens_stay_dead(world):
    of_task = launch_for_ann(world, world.agent()).items[0].token
    world.ask("remove_principal", name="ann")
    with pytest.raises(Conflict, match="--reuse"):
        world.ask("add_principal", entry=entry("ann", "second"))
    world.ask("add_principal", entry=entry("ann", "second"), reuse=True)
    assert [works(world, token) for token in ("ann-token", of_task, "second")] == [
        None,
        None,
        "ann",
    ]
    world.restart()
    assert [works(world, token) for token in ("ann-token", "second")] == [None, "ann"]
    assert not any(b"second" in record for record in world.records.values())


@pytest.mark.parametrize(
    ("bad", "error"),
    [
        (entry("admin", "t"), Invalid),
        (entry("../x", "t"), Invalid),
        (entry("x", "t", roles=["a//b"]), Invalid),
        (entry("x", "t", user="-rf /"), Invalid),
        (entry("x", "t") | {"token_sha256": "t"}, Invalid),
        (entry("x", "admin-token"), Conflict),
        (entry("x", "ann-token"), Conflict),
    ],
)
def test_a_bad_principal_changes_nothing(world, bad, error):
    before = dict(world.records)
    with pytest.raises(error):
        world.ask("add_principal", entry=bad)
    with pytest.raises(error):
        apply(world, entry("ann", "ann-token"), entry("fine", "fine-token"), bad)
    assert world.records == before


def test_a_file_changes_only_what_has_changed_in_it(world):
    ann = entry("ann", "ann-token", roles=["a"], user="unix-ann", operator=False)
    assert not apply(world, ann).changes
    world.ask("add_principal", entry=entry("bob", "bob-token"))
    world.ask("update_principal", name="ann", lead=True)
    assert not apply(world, ann).changes
    assert world.master.authenticate("ann-token").lead

    applied = apply(world, entry("cy", "cy-token"))
    assert (applied.dropped, len(applied.changes)) == (["ann"], 2)
    world.restart()
    assert [works(world, f"{name}-token") for name in ("ann", "bob", "cy")] == [None, "bob", "cy"]
    apply(world, entry("cy", "other"), entry("bob", "from-file"))
    tokens = ("cy-token", "other", "bob-token", "from-file")
    assert [works(world, token) for token in tokens] == [None, "cy", "bob", "bob"]


def test_a_file_does_not_bring_back_a_token_that_was_revoked(world):
    world.ask("rotate_token", name="ann", token_sha256=token_digest("new"))
    apply(world, entry("ann", "ann-token", roles=["b"]))
    assert not works(world, "ann-token")
    assert world.master.authenticate("new").roles == ("b",)
    world.ask("remove_principal", name="ann")
    assert "has been removed" in apply(world, entry("ann", "ann-token", roles=["c"])).warnings[0]
    assert not works(world, "ann-token")
    apply(world, entry("ann", "third", roles=["c"]))
    assert [works(world, token) for token in ("ann-token", "new", "third")] == [None, None, "ann"]


def cpus(role, amount):
    return {"role": role, "guarantee": {"amounts": {"cpus": amount}}}


def test_a_lead_divides_what_its_subtree_has(world):
    world.set_roles({"eng/a": {"guarantee": {"cpus": 4}}})
    world.ask("update_roles", LEAD, roles=[cpus("eng/a", 1), cpus("eng/b/c", 3)])
    world.ask("update_weights", LEAD, weight_infos=[{"role": "eng/a", "weight": 5}])
    assert [row["principal"] for row in world.rows[-2:]] == ["lee", "lee"]
    with pytest.raises(Denied, match="eng is guaranteed 4 cpus"):
        world.ask("update_roles", LEAD, roles=[cpus("eng/a", 2)])
    world.set_roles({"eng": {"guarantee": {"cpus": 6}}})
    world.ask("update_roles", LEAD, roles=[cpus("eng/a", 3)])
    with pytest.raises(Conflict):
        world.ask("update_roles", LEAD, roles=[cpus("eng/a", 4)])


@pytest.mark.parametrize(
    "change",
    [
        {"roles": [{"role": "eng", "weight": 2}]},
        {"roles": [{"role": "engine/x", "weight": 2}]},
        {"roles": [{"role": "eng/a", "guarantee": {"amounts": {"gpus": 1}}}]},
        {"roles": [{"role": "eng/a", "burst_revocable": False}]},
        {"roles": [{"role": "eng/a", "min_run_seconds": 1e6}]},
        {"roles": [{"role": "eng/a", "bookable": True}]},
        {"reset": ["eng"]},
        {"reset": ["eng/lent"]},
        {"from_file": True},
    ],
)
def test_a_lead_cannot_give_its_subtree_more(world, change):
    world.set_roles({"eng": {"limit": {"cpus": 8}}, "eng/lent": {"burst": "revocable"}})
    before = dict(world.records)
    with pytest.raises(Denied):
        world.ask("update_roles", LEAD, **change)
    assert world.records == before


def test_the_audit_log_has_changes_and_neither_repeats_nor_digests(world):
    del world.rows[:]
    world.agent()
    for _ in range(2):
        world.ask("update_weights", weight_infos=[{"role": "a", "weight": 2}])
    world.ask("deactivate_agent", agent_id={"value": "a1"})
    world.ask("rotate_token", ANN, name="ann", token_sha256=token_digest("new"))
    world.ask("update_roles", roles=[{"role": f"r{n}", "weight": 2} for n in range(1_000)])
    *rows, long = [(row["principal"], row["action"], row["detail"]) for row in world.rows]
    assert rows == [
        ("admin", "update weights", "weight_infos=(weight=2 role=a)"),
        ("admin", "deactivate agent", "agent_id=a1"),
        ("ann", "rotate token", "name=ann"),
    ]
    assert len(long[2]) < 510
