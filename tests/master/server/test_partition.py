from types import SimpleNamespace

import pytest

from prorata_master.protocol.state.entities import Presence
from prorata_master.server.partition import PartitionWatch


def cluster(**presences):
    agents = {name: SimpleNamespace(id=name, presence=p) for name, p in presences.items()}
    links = {name: a for name, a in agents.items() if a.presence is Presence.CONNECTED}
    return SimpleNamespace(agents=agents, agent_links=links)


CUT_OFF = cluster(own=Presence.CONNECTED, other=Presence.UNREACHABLE)
REACHED = cluster(own=Presence.CONNECTED, other=Presence.CONNECTED, third=Presence.UNREACHABLE)


@pytest.fixture
def watch():
    return PartitionWatch(30, lambda agent: agent.id == "own")


def seconds_until_it_gives_way(watch, state, has_standby=True):
    watch.begin_term()
    return next((s for s in range(500) if watch.should_give_way(state, has_standby, s)), None)


def test_it_waits_longer_each_time_until_an_agent_reaches_it(watch):
    assert [seconds_until_it_gives_way(watch, CUT_OFF) for _ in range(3)] == [30, 60, 120]
    assert seconds_until_it_gives_way(watch, REACHED) is None
    assert seconds_until_it_gives_way(watch, CUT_OFF) == 30


def test_it_stays_if_nobody_could_take_over_or_no_agent_is_missing(watch):
    assert seconds_until_it_gives_way(watch, CUT_OFF, has_standby=False) is None
    alone = cluster(own=Presence.DISCONNECTED, other=Presence.GONE)
    assert seconds_until_it_gives_way(watch, alone) is None
