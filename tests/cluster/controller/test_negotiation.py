"""The search for a floor, against the scheduler of Ray's own autoscaler v2."""

from collections import Counter

import pytest
from ray.autoscaler.v2.instance_manager.config import NodeTypeConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.core.generated import autoscaler_pb2, common_pb2

from prorata_agent.node import in_rays_units
from prorata_cluster.controller.autoscaling import floor
from prorata_cluster.controller.demand import Demand, Requirement, Shape
from prorata_cluster.controller.negotiation import PAUSE_SECONDS, RETRY_SECONDS, Negotiation
from prorata_core.resources import Quantities

q = Quantities.parse


def node_type(name, amounts, most, **labels):
    resources = in_rays_units(q(amounts))
    return NodeTypeConfig(name, 0, most, resources=resources, labels=labels)


def launches(request, node_types) -> Counter | None:
    """The nodes that Ray would start for an empty cluster, or None if it refuses."""
    constraint = autoscaler_pb2.ClusterResourceConstraint()
    for shape, _ in request:
        asked = constraint.resource_requests.add(count=shape.gang).request
        asked.resources_bundle.update(in_rays_units(shape.amounts))
        for label, values, _ in shape.requirements:
            asked.label_selectors.add().label_constraints.add(
                label_key=label, operator=common_pb2.LABEL_OPERATOR_IN, label_values=values
            )
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            disable_launch_config_check=True,
            node_type_configs={each.name: each for each in node_types},
            cluster_resource_constraints=[constraint],
        )
    )
    if reply.infeasible_cluster_resource_constraints:
        return None
    return Counter({launch.instance_type: launch.count for launch in reply.to_launch})


def wanting(*counts):
    shapes = {Shape(q(s)) if isinstance(s, str) else s: count for s, count in counts}
    return floor([], Demand(shapes), {})


def settle(wanted, node_types, negotiation=None):
    """Returns how many of Ray's rounds it took."""
    negotiation, rounds = negotiation or Negotiation(), 0
    negotiation.step(wanted, None, 0)
    while True:
        asked, rounds = negotiation.request, rounds + 1
        negotiation.step(wanted, launches(asked, node_types) is not None, 0)
        if negotiation.request == asked:
            return launches(asked, node_types), rounds


SMALL = node_type("small", "cpus:4;mem:8192", 10)
LARGE = node_type("large", "cpus:4;mem:65536", 2, zone="b")
IN_B = (Requirement("zone", ("b",)),)
CASES = {
    "all fits": ([("cpus:1", 9)], [SMALL], {"small": 3}, 1),
    "one job too many": ([("cpus:1", 41)], [SMALL], {"small": 10}, 9),
    "a vast backlog": ([("cpus:1", 2000)], [SMALL], {"small": 10}, 12),
    "one too large, first": ([("cpus:5", 1), ("cpus:1", 6)], [SMALL], {"small": 2}, 3),
    "one too large, last": ([("cpus:1", 6), ("cpus:5", 1)], [SMALL], {"small": 2}, 6),
    "nothing fits": ([("gpus:1", 50)], [SMALL], {}, 3),
    "memory fills nodes": ([("cpus:1;mem:8000", 3)], [SMALL], {"small": 3}, 1),
    "memory picks the type": ([("cpus:1;mem:30000", 2)], [SMALL, LARGE], {"large": 1}, 1),
    "types that declare no memory": (
        [("cpus:1;mem:100", 8)],
        [node_type("bare", "cpus:4", 10)],
        {"bare": 2},
        3,
    ),
    "a label picks the type": ([(Shape(q("cpus:1"), IN_B), 5)], [SMALL, LARGE], {"large": 2}, 1),
    "a gang that can never be whole": ([(Shape(q("cpus:4"), gang=11), 11)], [SMALL], {}, 2),
    "whole gangs only": ([(Shape(q("cpus:4"), gang=4), 12)], [SMALL], {"small": 8}, 4),
}


@pytest.mark.parametrize(("counts", "types", "nodes", "most_rounds"), CASES.values(), ids=CASES)
def test_ray_starts_what_the_backlog_can_use_and_its_types_allow(counts, types, nodes, most_rounds):
    started, rounds = settle(wanting(*counts), types)
    assert started == nodes
    assert rounds <= most_rounds


def test_a_floor_that_was_cut_short_is_kept_until_there_is_reason_to_ask_again():
    def request_at(seconds, count):
        negotiation = Negotiation()
        settle(wanting(("cpus:1", 50)), [SMALL], negotiation)
        negotiation.step(wanting(*[("cpus:1", count)] * bool(count)), True, seconds)
        return len(negotiation.request)

    assert [request_at(seconds, 50) for seconds in (RETRY_SECONDS - 1, RETRY_SECONDS)] == [40, 50]
    assert [request_at(seconds, 60) for seconds in (PAUSE_SECONDS - 1, PAUSE_SECONDS)] == [40, 60]
    assert [request_at(1, count) for count in (7, 0)] == [7, 0]


def test_a_backlog_that_keeps_changing_does_not_keep_the_search_from_its_end():
    negotiation, granted = Negotiation(), None
    for second in range(12):
        negotiation.step(wanting(("cpus:1", 100 + second)), granted, second)
        granted = launches(negotiation.request, [SMALL]) is not None
    assert len(negotiation.request) == 40
