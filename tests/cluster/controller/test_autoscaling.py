from dataclasses import replace

import pytest

from prorata_cluster.controller.autoscaling import MOST_BUNDLES, NodeSize, floor, learn_node_types
from prorata_cluster.controller.core import Agent
from prorata_cluster.controller.demand import Demand, Requirement, Shape
from prorata_cluster.controller.ray_autoscaler import label_selector
from prorata_core.resources import Quantities

q = Quantities.parse

SIZE = NodeSize("small", q("cpus:4;mem:2000"), q("cpus:4;mem:2000"), {"zone": "a"})
IDLE = Agent("a", "n", "active", 0.0, q("cpus:4;mem:1024;disk:100"))
BUSY = replace(IDLE, idle_since=None, allocated=q("cpus:1;mem:100"))


def waiting(shape: str, count: int = 1, **headroom: str) -> Demand:
    return Demand({Shape(q(shape)): count}, **{f"{k}_headroom": q(v) for k, v in headroom.items()})


def bundles(agents, demand, size=SIZE):
    known = {}
    learn_node_types(known, agents, {"n": size})
    return floor(agents, demand, {"n": size}, known.values()).bundles


def asked(*arguments):
    return [bundle.shape.amounts for bundle in bundles(*arguments)]


def test_the_floor_is_what_runs_plus_what_waits():
    assert asked([BUSY, IDLE], Demand()) == []
    assert asked([BUSY, IDLE], waiting("cpus:2;mem:1", 2)) == [
        q("cpus:1"),
        *[q("cpus:2;mem:1")] * 2,
    ]


def test_an_agent_that_is_out_of_memory_or_drained_counts_as_full():
    assert asked([BUSY], waiting("cpus:1;mem:1000")) == [q("cpus:4"), q("cpus:1;mem:1000")]
    assert asked([replace(IDLE, state="drained")], waiting("cpus:1")) == [q("cpus:4"), q("cpus:1")]


def test_what_plain_ray_work_holds_is_not_room():
    beside = replace(IDLE, total=q("cpus:3.9;mem:1024"))
    assert asked([beside], waiting("cpus:4")) == [q("cpus:0.1"), q("cpus:4")]


def test_a_node_that_the_autoscaler_does_not_count_is_left_out():
    assert asked([replace(BUSY, node_id="joined by hand")], waiting("cpus:4")) == [q("cpus:4")]


@pytest.mark.parametrize("shape", ["cpus:1;mem:1500", "cpus:1;mem:2100", "cpus:1;disk:101"])
def test_a_task_that_a_types_agents_cannot_hold_asks_for_a_larger_type(shape):
    [bundle] = bundles([IDLE] * 3, waiting(shape))
    assert (bundle.shape.amounts, bundle.memory_optional) == (q("cpus:1;mem:2500"), False)


def test_so_does_one_that_needs_the_cpus_that_are_left_for_ray():
    size, agent = replace(SIZE, offerable=q("cpus:3")), replace(IDLE, total=q("cpus:3"))
    assert asked([agent], waiting("cpus:4"), size) == [q("cpus:5")]


def test_room_on_a_node_with_the_wrong_label_is_no_room():
    def needing(zone):
        return Demand({Shape(q("cpus:1"), (Requirement("zone", (zone,)),)): 1})

    assert [asked([BUSY], needing(zone))[0] for zone in "ab"] == [q("cpus:1"), q("cpus:4")]


def test_a_value_is_never_read_as_part_of_a_selector():
    requirements = [Requirement("zone", ("a", "b),!c")), Requirement("market", ("spot",), True)]
    assert label_selector(requirements) == {"zone": "in(a,?)", "market": "!in(spot)"}


def test_room_that_is_held_for_guarantees_is_asked_for_too():
    assert len(asked([IDLE], waiting("cpus:1", 2, required="cpus:4", available="cpus:4"))) == 6
    assert len(asked([IDLE], waiting("cpus:1", 5, required="cpus:4", available="cpus:4"))) == 5


def test_a_vast_backlog_is_cut_short_and_hides_no_other_shape():
    amounts = asked([], Demand({Shape(q("cpus:1")): 10**7, Shape(q("gpus:1")): 1}))
    assert len(amounts) <= MOST_BUNDLES
    assert q("gpus:1") in amounts
