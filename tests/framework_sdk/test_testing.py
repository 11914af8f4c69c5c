"""The ready-made frameworks, and the examples, on the fixture that framework authors use."""

import re
from pathlib import Path

import pytest

from examples.estimate_pi import EstimatePi
from examples.sweep import Sweep
from prorata_sdk import TaskState
from prorata_sdk.testing import Batch, Hoarder, Picky, Service


@pytest.fixture
def cluster(prorata_cluster):
    prorata_cluster.add_agent("cpus:4;mem:1024", id="a")
    return prorata_cluster


def test_batch_runs_its_count_though_a_node_dies(cluster):
    cluster.add_agent("cpus:2;mem:1024", id="b")
    batch = cluster.start(Batch("sleep 60", 10))
    cluster.kill_node("b")
    cluster.run(batch)
    assert batch.ended == {TaskState.FINISHED: 10, TaskState.GONE: 2}


@pytest.mark.parametrize("prorata_settings", [{"roles": {"eng": {"weight": 3}}}])
def test_endless_batches_share_by_weight_until_one_goes_quiet(cluster):
    eng, sales = (cluster.start(Batch("sleep 7", role=role)) for role in ("eng", "sales"))
    cluster.advance(30)
    assert (eng.running(), sales.running()) == (3, 1)
    eng.pause()
    cluster.advance(8)
    assert (eng.running(), sales.running()) == (0, 4)


def test_a_service_replaces_scales_and_is_taken_over_without_doubling(cluster):
    service = cluster.start(Service("serve", 3, key="web"))
    cluster.running[0].exit(1)
    cluster.advance()
    assert (len(cluster.running), len(cluster.processes)) == (3, 4)
    service.scale(2)
    cluster.advance()
    cluster.crash_framework(service)
    successor = cluster.start(Service("serve", 2, key="web"))
    cluster.advance(10)
    assert (successor.running(), len(cluster.running), len(cluster.processes)) == (2, 2, 4)


def test_picky_launches_only_where_it_likes(cluster):
    picky = cluster.start(Picky(lambda offer: offer.hostname == "b" and not picky.launched))
    cluster.advance(11)
    assert (picky.declined, picky.launched) == (3, 0)
    cluster.add_agent(id="b")
    assert [process.agent_id for process in cluster.processes] == ["b"]


def test_a_hoarder_keeps_others_waiting_only_until_its_offer_expires(cluster):
    hoarder = cluster.start(Hoarder(role="hoard"))
    service = cluster.start(Service("serve"))
    cluster.advance(29)
    assert (len(hoarder.held), service.running()) == (1, 0)
    cluster.advance(2)
    assert (hoarder.rescinded, service.running()) == (1, 1)


def test_the_sweep_example_reports_each_command_once(cluster, capsys):
    cluster.add_agent("cpus:1;mem:1024", id="b")
    commands = [f"sleep 60; exit {code}" for code in range(7)]
    sweep = cluster.start(Sweep(commands))
    cluster.kill_node("b")
    cluster.run(sweep)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == [f"{command}: exit {code}" for code, command in enumerate(commands)]


def test_the_pi_example(cluster, capsys):
    cluster.run(EstimatePi())
    assert capsys.readouterr().out == "pi is about 3.14\n"


def test_the_manuals_test(prorata_cluster):
    manual = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
    [code] = [c for c in re.findall(r"```python\n(.*?)```", manual, re.S) if "def test_" in c]
    names = {}
    exec(code, names)
    names["test_a_replica_is_replaced"](prorata_cluster)
