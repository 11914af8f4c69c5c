"""The production master, agent and driver under seeded faults. `__main__` runs more seeds."""

import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from prorata_agent.core.state import AgentState
from prorata_core.wire.agent_link_pb2 import Order
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.operations import operations
from prorata_master.protocol.resources import allocations
from prorata_master.protocol.tasks import tasks, updates
from prorata_sdk.tracker import Tracker
from prorata_sim import Cluster
from tests.chaos.simulation.storm import Storm

BATCHES, SEEDS_PER_BATCH = 4, 25


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_promise_holds_on_every_seed(batch):
    seeds = range(batch * SEEDS_PER_BATCH, (batch + 1) * SEEDS_PER_BATCH)
    seen = sum(map(Storm.simulate, seeds), Counter())
    faults = {"drop", "repeat", "delay", "master", "agent", "node", "framework", "blow", "operator"}
    faults |= {"slow disk", "full disk"}
    work = {"preemption", "reserve", "create", "shrink", "destroy", "disk", "destroy disk"}
    ends = {"FINISHED", "FAILED", "KILLED", "DROPPED", "GONE", "UNKNOWN"}
    ends |= {"measured end", "estimated end"}
    assert {name for name in faults | work | ends if seen[name] < 2} == set()


@pytest.mark.parametrize("storm", ["tasks", "jobs"])
def test_a_seed_tells_the_same_story_in_any_process(storm):
    def story(hash_seed):
        return subprocess.run(
            [sys.executable, "-m", "tests.chaos.simulation", "--storm", storm, "--log", "7"],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"PYTHONHASHSEED": hash_seed},
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    first = story("1")
    assert "TASK_FINISHED" in first
    assert story("2") == first


def agent_takes_a_repeated_launch_for_a_new_one(patch):
    patch(AgentState, "knows", lambda self, launch_id: False)


def master_does_not_count_the_tasks_of_its_predecessor(patch):
    hold = allocations.record_task

    def hold_own(state, task, *more):
        if task.record.launch_id.startswith(state.info.id):
            hold(state, task, *more)

    patch(allocations, "record_task", hold_own)


def master_frees_a_seat_when_it_orders_the_kill(patch):
    kill = tasks.kill

    def kill_and_free(state, task, *arguments, **keywords):
        kill(state, task, *arguments, **keywords)
        allocations.release_task(state, task, "provider:solver")

    patch(tasks, "kill", kill_and_free)


def master_lets_the_agent_forget_an_update_before_the_framework_has_it(patch):
    enqueue = updates.enqueue

    def acknowledge_and_enqueue(state, task, update):
        early = Order.Acknowledge(launch_id=task.record.launch_id, sequence=update.sequence)
        state.order(task.agent, Order(acknowledge=early))
        enqueue(state, task, update)

    patch(updates, "enqueue", acknowledge_and_enqueue)


def master_leaves_the_tasks_of_a_removed_framework_running(patch):
    patch(tasks, "orphan", lambda state, task, why: updates.abandon(state, task))


def master_keeps_what_an_operation_held(patch):
    patch(operations, "_release", lambda state, operation: None)


def master_lets_the_agent_forget_an_end_before_it_is_stored(patch):
    patch(ledger, "holds_back", lambda *arguments: False)


def ledger_charges_until_it_hears_of_the_end(patch):
    close = ledger._close
    patch(ledger, "_close", lambda state, attempt, at: close(state, attempt, state.now))


def driver_does_not_reconcile(patch):
    patch(Tracker, "reconcile_all", lambda self: None)


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (agent_takes_a_repeated_launch_for_a_new_one, "no launch runs twice"),
        (master_does_not_count_the_tasks_of_its_predecessor, "no agent is overcommitted"),
        (master_frees_a_seat_when_it_orders_the_kill, "no seat is held twice"),
        (master_lets_the_agent_forget_an_update_before_the_framework_has_it, "is told is true"),
        (master_leaves_the_tasks_of_a_removed_framework_running, "no process is orphaned"),
        (master_keeps_what_an_operation_held, "all resources are free"),
        (master_lets_the_agent_forget_an_end_before_it_is_stored, "the ledger has every"),
        (ledger_charges_until_it_hears_of_the_end, "the ledger is true"),
        (driver_does_not_reconcile, "every task reaches a terminal state"),
    ],
)
def test_the_checker_catches_a_planted_bug(monkeypatch, plant, promise):
    monkeypatch.setattr(Cluster, "validate", lambda self: None)  # the checker must do it alone
    plant(monkeypatch.setattr)
    caught = map(Storm.verdict, range(200))
    assert any(promise in text and "; see its log" in text for text in caught)
