from dataclasses import replace

import pytest

from prorata_cluster.controller.core import (
    Agent,
    Drain,
    History,
    MarkGone,
    Node,
    Retire,
    Start,
    decide,
    time_idleness,
)
from prorata_cluster.controller.demand import Demand, Requirement, Shape
from prorata_core.resources import Quantities
from prorata_core.settings.cluster import AutoscalerSettings

q = Quantities.parse

NOW = 10_000.0
SCALING = AutoscalerSettings(retire_after=60, return_after=900)
NODE = Node("n")
IDLE = Agent("a", "n", "active", NOW - 60, q("cpus:4;mem:1024"))
BUSY = replace(IDLE, idle_since=None, allocated=q("cpus:1;mem:100"))


def waiting(shape: str, count: int = 1, **headroom: str) -> Demand:
    return Demand({Shape(q(shape)): count}, **{f"{k}_headroom": q(v) for k, v in headroom.items()})


def decided(nodes=(NODE,), agents=(), demand=None, scaling=None, dead=(), **history):
    return decide(nodes, dict(dead), agents, demand or Demand(), History(**history), scaling, NOW)


def test_a_node_gets_an_agent_and_another_try_if_none_registers():
    assert decided() == [Start("n")]
    assert decided(started={"n": NOW - 9}) == []
    assert decided(started={"n": NOW - 10}) == [Start("n")]
    assert decided(agents=[IDLE], started={"n": 0}) == []


def test_a_quarantined_agent_is_drained_and_retired_as_an_active_one_is():
    quarantined = replace(IDLE, state="quarantined")
    assert decided(agents=[quarantined]) == []
    assert decided([Node("n", draining=True)], [quarantined]) == [Drain(quarantined, None)]
    assert decided(agents=[quarantined], scaling=SCALING) == [Retire(quarantined)]


def test_while_the_master_is_away_new_nodes_get_agents_and_nothing_else_happens():
    nodes = [NODE, Node("new"), Node("leaving", draining=True)]
    assert decided(nodes, None, scaling=SCALING, started={"n": 0}) == [Start("new")]


@pytest.mark.parametrize("state", ["disconnected", "unreachable", "recovered"])
@pytest.mark.parametrize("ended", [True, False])
def test_only_the_end_of_a_machine_confirms_that_its_tasks_are_gone(state, ended):
    agent = replace(IDLE, state=state)
    assert decided([], [agent], dead={"n": ended}) == [MarkGone(agent, confirmed=ended)]


@pytest.mark.parametrize("dead", [{}, {"n": False}, {"n": True}])
def test_a_connected_agent_is_left_alone_whatever_ray_says_of_its_node(dead):
    assert decided([], [IDLE], dead=dead) == []


def test_an_agent_of_an_earlier_ray_has_until_the_masters_timeout_to_come_back():
    awaited, late = replace(IDLE, state="recovered"), replace(IDLE, state="unreachable")
    assert decided([], [awaited]) == []
    assert decided([], [late]) == [MarkGone(late, confirmed=False)]


def test_an_agent_is_not_gone_for_being_silent_or_for_running_without_ray():
    assert decided(agents=[replace(IDLE, state="unreachable")], started={"n": NOW}) == []
    assert decided([], [replace(IDLE, state="gone"), replace(IDLE, node_id="")]) == []


def test_a_drain_by_ray_is_followed_to_the_end():
    soon, sometime = Node("n", False, True, NOW + 30), Node("n", False, True)
    assert decided([soon], [BUSY]) == [Drain(BUSY, 30)]
    assert decided([sometime], [BUSY]) == [Drain(BUSY, None)]
    assert decided([sometime], [replace(BUSY, state="deactivated")]) == []
    assert decided([soon], [replace(BUSY, state="draining")]) == []
    drained = replace(IDLE, state="drained")
    assert decided([soon], [drained]) == [Retire(drained, even_if_needed=True)]
    assert decided([soon], []) == []


def test_an_idle_agent_retires():
    assert decided(agents=[IDLE], scaling=SCALING) == [Retire(IDLE)]
    assert decided(agents=[IDLE], demand=waiting("gpus:1"), scaling=SCALING) == [Retire(IDLE)]


@pytest.mark.parametrize("stamp", [NOW - 3600, NOW + 3600])
def test_idleness_is_timed_by_the_controller_whatever_the_masters_clock_says(stamp):
    history = History()

    def retires(at, idle_since):
        agents = time_idleness([replace(IDLE, idle_since=idle_since)], history, NOW + at)
        return bool(decide([NODE], (), agents, Demand(), history, SCALING, NOW + at))

    assert [retires(at, stamp) for at in (0, 59, 60)] == [False, False, True]
    # Another stamp means that a task came and went between two looks.
    assert [retires(at, stamp + 1) for at in (61, 120, 121)] == [False, False, True]
    assert not retires(500, None)


STAYS = {
    "nothing scales": {"scaling": None},
    "it is busy": {"agents": [BUSY]},
    "it has not been idle for long": {"agents": [replace(IDLE, idle_since=NOW - 59)]},
    "an operator drained it": {"agents": [replace(IDLE, state="drained")]},
    "it is on the head": {"nodes": [Node("n", head=True)]},
    "something that fits it waits": {"demand": waiting("cpus:4")},
    "the master lately refused": {"spared_until": {"n": NOW + 1}},
}


@pytest.mark.parametrize("case", STAYS.values(), ids=STAYS)
def test_an_agent_stays_if(case):
    assert decided(**{"agents": [IDLE], "scaling": SCALING, **case}) == []


def test_a_retired_agent_returns_for_work_that_fits_or_if_ray_keeps_its_node():
    lately, long_ago = {"n": (NOW - 899, IDLE.total)}, {"n": (NOW - 900, IDLE.total)}
    assert decided(scaling=SCALING, retired=lately) == []
    assert decided(scaling=SCALING, retired=lately, demand=waiting("cpus:5")) == []
    assert decided(scaling=SCALING, retired=lately, demand=waiting("cpus:4")) == [Start("n")]
    assert decided(scaling=SCALING, retired=long_ago) == [Start("n", 900)]


def test_work_that_needs_another_label_neither_keeps_an_agent_nor_brings_it_back():
    elsewhere = Demand({Shape(q("cpus:1"), (Requirement("zone", ("b",)),)): 1})
    case = {"nodes": [Node("n", labels={"zone": "a"})], "demand": elsewhere, "scaling": SCALING}
    assert decided(agents=[IDLE], **case) == [Retire(IDLE)]
    assert decided(retired={"n": (NOW, IDLE.total)}, **case) == []


def test_a_retirement_that_was_cut_short_leaves_no_useless_agent_on_the_node():
    retired = replace(IDLE, state="gone", retired=True, process_id=7)
    assert decided(agents=[retired]) == [Start("n", gone_process_id=7)]
    draining = [Node("n", draining=True)]
    assert decided(draining, [retired]) == [Retire(retired)]
    assert decided(draining, [retired], retired={"n": (NOW, IDLE.total)}) == []
