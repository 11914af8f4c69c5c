import pytest

from prorata_core.errors import Invalid, Unsupported
from tests.master.protocol.world import World, demand, operation, task, text, wire


@pytest.fixture
def world():
    return World()


def test_an_offer_becomes_a_launch_and_the_rest_comes_back(world):
    agent, framework = world.agent("cpus:4;ports:[80-82]"), world.framework()
    assert framework.offered == "cpus:4;ports:[80-82]"
    framework.launch(task(resources="cpus:1;ports:[81-81]"))
    assert text(agent.task("t").task.resources) == "cpus:1;ports:[81-81]"
    assert framework.offered == ""
    world.advance(1)
    assert framework.offered == "cpus:3;ports:[80-80,82-82]"


def test_one_task_can_use_several_offers_of_an_agent(world):
    agent, framework = world.agent("cpus:4"), world.framework()
    framework.launch(task("first", "cpus:1"))
    world.advance(1)
    agent.update("first", "FINISHED")
    assert sorted(text(offer.resources) for offer in framework.offers.values()) == [
        "cpus:1",
        "cpus:3",
    ]
    framework.launch(task("big", "cpus:4"))
    assert agent.task("big")


def test_offers_of_two_agents_cannot_be_accepted_together(world):
    world.agent(name="a1"), world.agent(name="a2")
    framework = world.framework()
    framework.launch(task())
    assert framework.states == ["DROPPED"]
    assert "different agents" in framework.statuses[0].message
    assert framework.offered == "cpus:8"


def test_a_declined_offer_waits_out_its_filter_unless_revived(world):
    world.agent()
    framework = world.framework()
    framework.decline(60)
    world.advance(59)
    assert framework.offered == ""
    world.advance(1)
    assert framework.offered == "cpus:4"
    framework.decline(60)
    framework.call("revive")
    assert framework.offered == "cpus:4"


@pytest.mark.parametrize("seconds", [-1, float("nan")])
def test_a_senseless_filter_lasts_the_default_five_seconds(world, seconds):
    world.agent()
    framework = world.framework()
    framework.decline(seconds)
    world.advance(4.9)
    assert framework.offered == ""
    world.advance(0.2)
    assert framework.offered == "cpus:4"


def test_an_unanswered_offer_goes_to_another_and_the_late_accept_launches_nothing(world):
    agent, hoarder = world.agent(), world.framework("a")
    stale = list(hoarder.offers.values())
    newcomer = world.framework("b")
    world.advance(30)
    assert (hoarder.offered, newcomer.offered) == ("", "cpus:4")
    assert hoarder.seen("RESCIND")[0].rescind.offer_id == stale[0].id
    hoarder.launch(task(), offers=stale)
    assert hoarder.states == ["DROPPED"]
    assert "no longer valid" in hoarder.statuses[0].message
    assert not agent.tasks


def test_reviving_one_role_leaves_the_filters_of_the_other(world):
    world.agent()
    framework = world.framework("a", "b")
    framework.decline(3600)
    framework.decline(3600)
    assert framework.offered == ""
    framework.call("revive", roles=["a"])
    assert [offer.allocation_info.role for offer in framework.offers.values()] == ["a"]


def test_what_an_accept_reserves_is_offered_though_the_rest_is_refused(world):
    world.agent("cpus:6")
    framework = world.framework("a")
    framework.accept(operation("reserve", resources="cpus(a):2"), refuse_seconds=3600)
    world.advance(1)
    assert "cpus(a):2" in framework.offered


def test_an_update_may_swap_a_suppressed_role_for_another(world):
    framework = world.framework("a")
    framework.call("suppress")
    world.agent()
    framework.info.roles[:] = ["b"]
    framework.call("update_framework", framework_info=framework.info, suppressed_roles=["b"])
    world.advance(5)
    assert framework.offered == ""
    framework.call("revive", roles=["b"])
    assert framework.offered == "cpus:4"


def test_leaving_a_role_rescinds_its_offers_and_joining_with_demand_leaks_no_whole_agent(world):
    world.agent()
    framework = world.framework("a")
    framework.info.roles[:] = ["b"]
    declared = [{"role": "b", "demands": [demand("cpus:1")]}]
    framework.call("update_framework", framework_info=framework.info, demands=declared)
    assert framework.offered == "cpus:1"


def test_timers_do_not_pile_up_over_many_declines(world):
    world.agent()
    framework = world.framework()
    world.master.validate = lambda: None
    for _ in range(10_000):
        framework.decline(365 * 86_400)
        framework.call("revive")
    assert len(world.master.state.timers) < 100
    assert framework.offered == "cpus:4"


def test_each_launch_takes_one_off_the_demand(world):
    agent, framework = world.agent(), world.framework(demands=[demand("cpus:1", 2)])
    (offer,) = framework.offers.values()
    assert (offer.demand_id, offer.task_count, framework.offered) == ("d", 2, "cpus:2")
    framework.launch(task("one"), task("two"))
    agent.update("one", "FINISHED")
    world.advance(5)
    assert framework.offered == ""


def test_a_gang_is_rescinded_whole(world):
    first, _ = world.agent("cpus:1", "a1"), world.agent("cpus:1", "a2")
    framework = world.framework(demands=[demand("cpus:1", 2, gang=2)])
    (event,) = framework.seen("OFFERS")
    assert len({offer.bundle_id for offer in event.offers.offers}) == 1
    assert framework.offered == "cpus:2"
    first.disconnect()
    assert framework.offered == ""


def test_each_offer_of_a_gang_has_its_own_agent_and_amounts(world):
    sizes = {"a1": 1, "a2": 1, "a3": 3, "a4": 1}
    for name, cpus in sizes.items():
        world.agent(f"cpus:{cpus}", name)
    offers = world.framework("eng", demands=[demand("cpus:1", 6, gang=6)]).offers.values()
    assert {(o.hostname, text(o.resources), o.allocation_info.role) for o in offers} == {
        (name, f"cpus:{cpus}", "eng") for name, cpus in sizes.items()
    }


def test_a_plain_mesos_request_is_one_task_and_then_whole_agents_resume(world):
    framework = world.framework()
    framework.call("request", requests=[{"resources": wire("cpus:1")}])
    world.agent()
    assert framework.offered == "cpus:1"
    framework.launch(task())
    assert framework.offered == "cpus:3"


def test_constraints_choose_agents_by_their_attributes(world):
    for name, rack in [("a1", "r1"), ("a2", "x2")]:
        world.agent(
            name=name, attributes=[{"name": "rack", "type": "TEXT", "text": {"value": rack}}]
        )
    framework = world.framework()
    framework.disconnect()
    framework.info.ClearField("id")
    matching = {
        "selector": {"attribute_name": "rack"},
        "predicate": {"text_matches": {"regex": "r.*"}},
    }
    groups = {"groups": [{"attribute_constraints": [matching]}]}
    framework.subscribe(offer_constraints={"role_constraints": {"*": groups}})
    assert [offer.agent_id.value for offer in framework.offers.values()] == ["a1"]


def test_lowering_a_limit_rescinds_the_offer_that_passes_it(world):
    world.agent()
    framework = world.framework("eng/ads")
    world.set_roles({"eng": {"limit": "cpus:1"}})
    assert framework.offered == "cpus:1"


def test_an_old_framework_gets_reservations_in_the_old_format(world):
    world.agent("cpus(eng):2")
    (offer,) = world.framework("eng", base=()).offers.values()
    assert (offer.resources[0].role, len(offer.resources[0].reservations)) == ("eng", 0)


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        (demand("cpus:1", 3, gang=2), "multiple of the gang"),
        (demand("", 1), "no shape"),
        (demand("cpus:1", revocable="ONLY"), "REVOCABLE_RESOURCES"),
        ({"shape": {"amounts": {"cpus": float("nan")}}}, "cpus is nan"),
    ],
)
def test_a_bad_demand_is_refused_and_the_old_one_stands(world, bad, complaint):
    framework = world.framework(demands=[demand("cpus:2")])
    with pytest.raises(Invalid, match=complaint):
        framework.call("request", demands=[{"role": "*", "demands": [bad]}])
    world.agent()
    assert framework.offered == "cpus:2"


def test_calls_that_mesos_has_and_we_lack_are_refused_by_name(world):
    with pytest.raises(Unsupported, match="ACCEPT_INVERSE_OFFERS"):
        world.framework().call("accept_inverse_offers")
    with pytest.raises(Unsupported, match="START_MAINTENANCE"):
        world.ask("start_maintenance")


def test_offers_still_expire_and_heartbeats_go_on_when_the_clock_jumps_back(world):
    world.agent()
    framework = world.framework()
    world.now -= 3600
    world.step()
    world.advance(30)
    assert len(framework.seen("RESCIND")) == 1
    assert len(framework.seen("HEARTBEAT")) == 6
