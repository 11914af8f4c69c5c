from dataclasses import replace

from prorata_cluster.controller.autoscaling import MOST_BUNDLES, floor
from prorata_cluster.controller.demand import Demand
from tests.cluster.controller.test_core import BUSY, IDLE, q, waiting


def test_the_floor_is_what_runs_plus_what_waits():
    assert floor([BUSY, IDLE], Demand()) == []
    assert floor([BUSY, IDLE], waiting("cpus:2;mem:1", 2)) == [q("cpus:1"), *[q("cpus:2")] * 2]


def test_an_agent_that_is_out_of_memory_or_drained_counts_as_full():
    assert floor([BUSY], waiting("cpus:1;mem:1000")) == [q("cpus:4"), q("cpus:1")]
    assert floor([replace(IDLE, state="drained")], waiting("cpus:1")) == [q("cpus:4"), q("cpus:1")]


def test_a_task_that_fits_nowhere_does_not_make_each_new_node_ask_for_the_next():
    assert floor([IDLE] * 3, waiting("cpus:1;mem:1000000")) == [q("cpus:1")]


def test_room_that_is_held_for_guarantees_is_asked_for_too():
    assert len(floor([IDLE], waiting("cpus:1", 2, required="cpus:4", available="cpus:4"))) == 6
    assert len(floor([IDLE], waiting("cpus:1", 5, required="cpus:4", available="cpus:4"))) == 5


def test_a_vast_backlog_is_cut_short_and_hides_no_other_shape():
    bundles = floor([], Demand({q("cpus:1"): 10**7, q("gpus:1"): 1}))
    assert len(bundles) <= MOST_BUNDLES
    assert q("gpus:1") in bundles
