"""The operator client's typed calls, against the production master in the simulator."""

import pytest

from prorata_core.errors import Invalid
from prorata_core.resources import format_resources
from prorata_core.resources.messages import resources_from_wire
from prorata_sdk import Endpoint, Operator
from prorata_sdk.testing import Service


@pytest.fixture
def prorata_settings():
    return {"providers": [{"name": "solver", "type": "pool", "resources": {"seats": 2}}]}


@pytest.fixture
def cluster(prorata_cluster):
    prorata_cluster.add_agent("cpus:2;mem:1024;disk:1024", id="a")
    return prorata_cluster


def agent(cluster):
    [only] = cluster.wait(cluster.operator.agents()).agents
    return only


def test_a_limit_of_zero_is_a_limit_and_an_empty_one_removes_it(cluster):
    operator = cluster.operator
    cluster.wait(operator.set_role("ads", weight=2, limit="cpus:0"))
    cluster.start(Service("serve", role="ads"))
    [why] = cluster.wait(operator.explain(role="ads"))
    assert "limit" in why.reason
    cluster.wait(operator.set_role("ads", limit={}))
    cluster.advance()
    assert cluster.wait(operator.roles()).roles[0].config.weight == 2
    assert cluster.running
    with pytest.raises(Invalid):
        cluster.wait(operator.set_role("ads", weight=0))


def test_reservations_and_volumes_come_and_go(cluster):
    def total():
        return format_resources(resources_from_wire(agent(cluster).total_resources))

    operator, before = cluster.operator, total()
    cluster.wait(operator.reserve("a", "db", "cpus:1"))
    cluster.wait(operator.create_volume("logs", "db", "0.25GiB"))
    assert {"cpus(db):1", "disk(db)[logs]:256"} <= set(total().split(";"))
    assert [volume.agent_id.value for volume in cluster.wait(operator.volumes())] == ["a"]
    cluster.wait(operator.destroy_volume("logs"))
    cluster.wait(operator.unreserve("a", "db", {"cpus": 1}))
    assert total() == before


def test_deactivating_spares_tasks_and_draining_does_not(cluster):
    operator = cluster.operator
    cluster.start(Service("trap '' TERM; serve"))
    cluster.wait(operator.deactivate("a"))
    cluster.advance(1)
    assert (agent(cluster).state, len(cluster.running)) == ("deactivated", 1)
    cluster.wait(operator.drain("a", max_grace_seconds=0.5))
    cluster.advance(1)
    assert (agent(cluster).state, len(cluster.running)) == ("drained", 0)
    cluster.wait(operator.resume("a"))
    cluster.advance()
    assert (agent(cluster).state, len(cluster.running)) == ("active", 1)


def test_providers_and_metrics(cluster):
    assert [p.info.name for p in cluster.wait(cluster.operator.providers())] == ["solver"]
    assert cluster.wait(cluster.operator.metrics())["master/cpus_total"] == 2


async def test_a_call_outside_async_with_says_what_is_missing():
    with pytest.raises(RuntimeError, match="async with Operator"):
        await Operator(Endpoint("127.0.0.1:5052")).agents()
