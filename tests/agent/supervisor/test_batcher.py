"""When the supervisor sends its news, under a clock that is passed in."""

import math

import pytest

from prorata_agent.supervisor.batcher import Batcher


def after_sending(ends):
    batcher = Batcher()
    for _ in range(ends):
        batcher.ended(0)
    batcher.sent(0)
    return batcher


def test_a_quiet_node_tells_an_end_at_once_and_lets_a_chains_news_gather():
    batcher = Batcher()
    assert batcher.send_at == math.inf
    batcher.noted(1, can_wait=True)
    batcher.noted(1.0005, can_wait=True)
    assert batcher.send_at == pytest.approx(1.05)
    batcher.ended(1.001)
    assert batcher.send_at == 1.001
    batcher.sent(1.001)
    assert batcher.send_at == math.inf


def test_ends_gather_until_they_match_the_work_in_hand():
    batcher = after_sending(3)
    batcher.spawn_ordered()
    batcher.spawn_ordered()
    batcher.spawn_done()
    batcher.ended(0.01)
    assert batcher.send_at == pytest.approx(0.035)
    batcher.ended(0.02)
    assert batcher.send_at == 0.01


def test_ends_of_long_ago_delay_nothing():
    batcher = after_sending(30)
    for now in (1, 1.01):
        batcher.ended(now)
        assert batcher.send_at == now
        batcher.sent(now)


def test_a_load_that_has_fallen_is_waited_for_only_once():
    batcher = after_sending(30)
    batcher.ended(0.001)
    assert batcher.send_at == pytest.approx(0.026)
    batcher.sent(batcher.send_at)
    batcher.ended(0.03)
    assert batcher.send_at == 0.03
