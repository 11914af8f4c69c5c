"""Prefetching under seeded faults."""

from collections import Counter
from types import SimpleNamespace

import pytest

from prorata_agent.core import prefetch
from tests.chaos.simulation.sweep_storm import SweepStorm


def test_sweeps_keep_their_promises():
    seen = sum(map(SweepStorm.simulate, range(10)), Counter())
    wanted = {"follower", "returned", "drop", "master", "agent", "queue", "failover", "long cut"}
    assert {name for name in wanted if not seen[name]} == set()


def agent_starts_a_follower_whatever_became_of_its_leader(patch):
    patch(prefetch, "_may_follow", lambda state, task, leader, ending: True)


def agent_lets_a_follower_wait(patch):
    patch(prefetch, "limits", SimpleNamespace(PREFETCH_SECONDS=60))


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (agent_starts_a_follower_whatever_became_of_its_leader, "only as its leader succeeds"),
        (agent_lets_a_follower_wait, "a follower starts soon or never"),
    ],
)
def test_the_checker_catches_a_planted_bug(monkeypatch, plant, promise):
    monkeypatch.setattr(SweepStorm, "validate", lambda self: None)  # the checker must do it alone
    plant(monkeypatch.setattr)
    assert any(promise in SweepStorm.verdict(seed) for seed in range(30))
