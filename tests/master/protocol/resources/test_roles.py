import msgpack
import pytest

from prorata_core.errors import Conflict, Invalid, OverLimit
from prorata_core.wire.master_pb2 import RoleConfig
from tests.master.protocol.world import World, wire


@pytest.fixture
def world():
    return World()


def weights(world):
    return {info.role: info.weight for info in world.ask("get_weights").weight_infos}


def test_an_update_leaves_alone_what_it_does_not_name(world):
    world.set_roles({"eng": {"weight": 3, "guarantee": "cpus:2;mem:64", "limit": "cpus:8"}})
    patch = {"role": "eng", "guarantee": {"amounts": {"cpus": 4}}}
    (changed,) = world.ask("update_roles", roles=[patch]).changed
    assert changed.weight == 3
    assert (changed.guarantee.amounts, changed.limit.amounts) == ({"cpus": 4}, {"cpus": 8})


def test_a_change_that_breaks_the_tree_changes_nothing(world):
    world.set_roles({"eng": {"guarantee": "cpus:4"}})
    stored = dict(world.records)
    with pytest.raises((Conflict, Invalid), match="eng"):
        world.set_roles({"ops": {"weight": 2}, "eng/a": {"guarantee": "cpus:5"}})
    assert (weights(world), world.records) == ({}, stored)


def test_guarantees_above_the_cluster_are_a_warning(world):
    world.agent("cpus:4")
    assert "by cpus:2" in world.set_roles({"eng": {"guarantee": "cpus:6"}}).warnings[0]


@pytest.mark.parametrize("weight", [0, -1, float("nan"), float("inf"), 1e300])
def test_a_senseless_weight_is_refused(world, weight):
    with pytest.raises(Invalid, match="the weight of a"):
        world.ask("update_weights", weight_infos=[{"role": "a", "weight": weight}])


def test_a_role_that_is_too_deep_is_refused(world):
    with pytest.raises(OverLimit):
        world.framework("/".join("a" * 17))


def test_a_file_changes_only_the_roles_that_changed_in_it(world):
    file = {"eng": {"weight": 3}, "ops": {"weight": 2}, "old": {"weight": 5}}
    world.set_roles(file, from_file=True)
    world.ask("update_weights", weight_infos=[{"role": "eng", "weight": 7}])
    world.restart()
    assert not world.set_roles(file, from_file=True).changed
    answer = world.set_roles({"eng": {"weight": 3}, "ops": {"weight": 4}}, from_file=True)
    assert [config.role for config in answer.changed] == ["old", "ops"]
    assert weights(world) == {"eng": 7, "ops": 4}


@pytest.mark.parametrize(
    ("last", "refusal"),
    [
        ({"role": "z", "weight": 2}, None),
        ({"role": "z", "weight": 0}, Invalid),
        ({"role": "r0/below", "guarantee": {"amounts": {"cpus": 2}}}, Conflict),
    ],
)
def test_a_file_is_read_in_turns_and_applied_wholly_or_not_at_all(world, last, refusal):
    file = [{"role": f"r{n}", "weight": 2, "limit": {"amounts": {"cpus": 1}}} for n in range(5)]
    world.slow_down()
    request = world.begin("update_roles", roles=[*file, last], from_file=True)
    world.set_roles({"ops": {"weight": 4}})
    assert list(world.master.state.roles) == ["ops"]
    stored = dict(world.records)
    outcome = world.outcome(request)
    if refusal:
        assert isinstance(outcome, refusal)
        assert (list(world.master.state.roles), world.records) == (["ops"], stored)
    else:
        assert len(outcome.update_roles.changed) == len(world.master.state.roles) - 1 == 6


def test_mesoss_older_quota_is_both_guarantee_and_limit(world):
    world.ask("set_quota", quota_request={"role": "eng", "guarantee": wire("cpus:2")})
    (config,) = world.ask("get_quota").status.configs
    assert config.guarantees["cpus"].value == config.limits["cpus"].value == 2
    world.ask("remove_quota", role="eng")
    assert not world.ask("get_quota").status.configs
    assert not world.records


def test_a_role_is_set_from_when_it_is_named_until_it_is_reset(world):
    def set_roles():
        return [role.config.role for role in world.ask("get_role_tree").roles if role.is_set]

    world.set_roles({"filed": {}}, from_file=True)
    world.set_roles({"eng/ads": {"weight": 2}, "ops": {}})
    world.set_roles({"eng/ads": {}})
    world.framework("used")
    world.restart()
    assert set_roles() == ["eng/ads", "filed", "ops"]
    world.ask("update_roles", reset=["eng/ads", "filed", "ops"])
    world.restart()
    assert set_roles() == ["filed"]


def test_a_role_that_the_file_only_names_is_in_the_tree(world):
    world.set_roles({"sales": {}, "eng/ads": {}, "eng-x": {"weight": 2}}, from_file=True)
    listed = [role.config.role for role in world.ask("get_role_tree").roles]
    assert listed == ["eng", "eng/ads", "eng-x", "sales"]


@pytest.mark.parametrize("by_release", [False, True])
def test_only_a_firm_burst_that_was_stated_overrides_the_clusters(by_release):
    world = World(burst="revocable")
    world.set_roles({"eng": {"weight": 2, "burst": "firm"}})
    if by_release:
        stored = RoleConfig(role="eng", weight=2, burst_revocable=False).SerializeToString()
        world.records["role", "eng"] = msgpack.packb({"config": stored, "from_file": None})
    world.restart()
    assert [role.bursts for role in world.ask("get_role_tree").roles] == [by_release]


def test_a_role_that_is_only_named_is_shown_with_the_burst_that_it_inherits():
    world = World(burst="revocable")
    world.set_roles({"ml/a": {}, "eng": {"burst": "firm"}, "eng/a": {}})
    bursts = {role.config.role: role.bursts for role in world.ask("get_role_tree").roles}
    assert bursts == {"eng": False, "eng/a": False, "ml": True, "ml/a": True}
