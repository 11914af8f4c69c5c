"""When the supervisor sends its news, under a clock that is passed in."""

import math

import pytest

from prorata_agent.supervisor.gathering import Gathering


def after_sending(ends):
    gathering = Gathering()
    for _ in range(ends):
        gathering.ended(0)
    gathering.sent(0)
    return gathering


def test_a_quiet_node_tells_an_end_at_once_and_a_start_after_a_moment():
    gathering = Gathering()
    assert gathering.send_at == math.inf
    gathering.started(1)
    assert gathering.send_at == pytest.approx(1.002)
    gathering.ended(1.001)
    assert gathering.send_at == 1.001
    gathering.sent(1.001)
    assert gathering.send_at == math.inf


def test_ends_gather_until_they_match_the_work_in_hand():
    gathering = after_sending(3)
    gathering.spawn_ordered()
    gathering.spawn_ordered()
    gathering.spawn_done()
    gathering.ended(0.01)
    assert gathering.send_at == pytest.approx(0.035)
    gathering.ended(0.02)
    assert gathering.send_at == 0.01


def test_ends_of_long_ago_delay_nothing():
    gathering = after_sending(30)
    for now in (1, 1.01):
        gathering.ended(now)
        assert gathering.send_at == now
        gathering.sent(now)


def test_a_load_that_has_fallen_is_waited_for_only_once():
    gathering = after_sending(30)
    gathering.ended(0.001)
    assert gathering.send_at == pytest.approx(0.026)
    gathering.sent(gathering.send_at)
    gathering.ended(0.03)
    assert gathering.send_at == 0.03
