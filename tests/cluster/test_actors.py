"""What `up` waits for, with no Ray."""

from unittest import mock

import pytest

from prorata_cluster import actors
from prorata_core.wire.master_pb2 import Response


@pytest.mark.parametrize(("ready", "absent"), [(set(), ["host"]), ({"n1"}, [])])
async def test_an_agent_that_only_stands_in_is_not_the_one_awaited(monkeypatch, ready, absent):
    monkeypatch.setattr(actors, "living_nodes", lambda: [{"NodeID": "n1"}])
    monkeypatch.setattr(actors, "name_of", lambda _: "host")
    monkeypatch.setattr(actors.private, "draining_nodes", dict)
    controller, operator = mock.AsyncMock(), mock.AsyncMock()
    controller.failures.remote.return_value = {}
    controller.ready_nodes.remote.return_value = ready
    connected = {"agent_info": {"node_id": "n1"}, "state": "active"}
    operator.agents.return_value = Response.GetAgents(agents=[connected])
    placed = actors.Actors(None, controller, None, None, None)
    assert await placed.absent_agents(operator, 0) == absent
