"""Every kind of fault, on a real cluster of three Ray nodes. `prorata chaos` does it for longer."""

import asyncio
import os

import pytest

from prorata_cluster.chaos import checker
from prorata_cluster.chaos.campaign import under_load
from prorata_cluster.chaos.event_log import Entry

SEED = int(os.environ.get("PRORATA_CHAOS_SEED", 1))


async def freeze_twice(running):
    await running.freeze_agent("node-3")
    await running.freeze_node("node-3")


@pytest.mark.ray
@pytest.mark.timeout(900)
async def test_every_promise_holds_through_every_fault(capsys):
    print(f"PRORATA_CHAOS_SEED={SEED}")
    async with under_load(SEED) as running:
        # A frozen agent takes long to be given up on, so the other node is struck meanwhile.
        frozen = asyncio.ensure_future(freeze_twice(running))
        meanwhile = [
            "agent killed",
            "supervisor killed",
            "framework killed",
            "provider killed",
            "node killed",
            "raylet killed",
        ]
        for fault in running.rng.sample(meanwhile, len(meanwhile)):
            await running.faults[fault]("node-2")
        await frozen
        await running.kill_master("node-1")
        await running.await_steady_state()
        await running.kill_head("node-2")
        await running.await_steady_state()
        assert await running.finish() == []
        outcomes = checker.outcomes(running.event_log.entries())
    assert outcomes.keys() >= {"FINISHED", "FAILED", "GONE"}
    assert "raylet" not in capsys.readouterr().out  # where `prorata chaos --json` prints


@pytest.mark.ray
@pytest.mark.timeout(900)
async def test_every_promise_holds_through_the_faults_of_the_leader_and_its_database():
    async with under_load(SEED, standby=True) as running:
        for fault in "leader frozen", "leader's host lost", "PostgreSQL crashed":
            await running.faults[fault]("node-2")
            await running.await_steady_state()
        assert await running.finish() == []
        outcomes = checker.outcomes(running.event_log.entries())
    # A launch can be lost with the leader. The checker has seen to it that such a task never ran.
    assert outcomes.keys() - checker.NEVER_RAN == {"FINISHED", "FAILED"}


GOOD = "0 launched t a r | 1 started t a 0 | 3 exited t 0 | 4 told-end t FINISHED 0"
SECOND = "0 launched u a r | 2 started u {} | 5 exited u 0 | 6 told-end u FINISHED 0"


@pytest.mark.parametrize(
    ("story", "complaint"),
    [
        (GOOD + " | 5 told-end t FINISHED 0", None),
        (GOOD + " | 5 told-end t GONE None", "2 terminal states"),
        (GOOD.rpartition("|")[0], "0 terminal states"),
        (GOOD + " | 9 started t b -", "ran 2 times"),
        (GOOD.replace("exited t 0", "exited t 3"), "exited with 3"),
        (GOOD.replace("FINISHED 0", "DROPPED None"), "ran, and was reported DROPPED"),
        (GOOD + "|" + SECOND.format("a -"), "ran 2 tasks at once"),
        (GOOD + "|" + SECOND.format("b 0"), "seat 0 was held by 2"),
    ],
)
def test_the_checker_sees_each_broken_promise(story, complaint):
    entries = [
        Entry(float(t), what, tuple(rest)) for t, what, *rest in map(str.split, story.split("|"))
    ]
    found = checker.violations(entries, cpus_per_agent=1)
    assert [complaint in each for each in found] == ([True] if complaint else [])
