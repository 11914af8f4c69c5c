"""The production job queue and controller of nodes under seeded faults."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from prorata_agent.core.agent import Agent
from prorata_agent.supervisor.leases import Leases
from prorata_cluster.controller import core
from prorata_cluster.controller.loop import Controller
from prorata_jobs.core import outcomes, queue, records
from prorata_jobs.core.dependencies import Dependencies
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.service.storage import Storage
from prorata_master.protocol.accounting import ledger
from prorata_master.protocol.tasks import leases
from prorata_sdk import Update
from prorata_sdk.tracker import Tracker
from tests.chaos.simulation.job_storm import JobStorm
from tests.chaos.simulation.ray_cluster import RayCluster

BATCHES, SEEDS_PER_BATCH = 3, 20


@pytest.mark.parametrize("batch", range(BATCHES))
def test_jobs_and_nodes_keep_their_promises(batch):
    seeds = range(batch * SEEDS_PER_BATCH, (batch + 1) * SEEDS_PER_BATCH)
    seen = sum(map(JobStorm.simulate, seeds), Counter())
    faults = {"drop", "full disk", "master", "agent", "queue", "controller restart"}
    faults |= {"short cut", "long cut", "raylet death", "head reboot", "failover", "store away"}
    nodes = {"join", "drain", "retirement", "scale up", "declared gone"}
    jobs = {"SUCCEEDED", "FAILED", "KILLED", "restarted job", "lease expired"}
    jobs |= {"dependency met", "dependency failed", "scheduled run", "skipped run"}
    assert {name for name in faults | nodes | jobs if not seen[name]} == set()


def queue_answers_before_it_has_stored_the_job(patch):
    async def add(self, *jobs):
        for job in jobs:
            self.queue.add(job, self.now())

    patch(Storage, "add", add)


def queue_takes_an_unreachable_task_for_ended(patch):
    updated = JobQueue.updated

    class Hasty(Update):
        ended = property(lambda self: Update(self.status).ended or self.state.name == "UNREACHABLE")

    patch(JobQueue, "updated", lambda self, news, now: updated(self, Hasty(news.status), now))


def queue_blames_the_job_for_a_dead_node(patch):
    end_launch = outcomes.end_launch

    def blame_the_job(group, launch, *more):
        end_launch(group, launch, *more)
        launch.state = "failed" if launch.state == "lost" else launch.state

    patch(outcomes, "end_launch", blame_the_job)


def queue_does_not_ask_after_its_tasks_when_it_restarts(patch):
    patch(JobQueue, "live_launches", lambda self: [])


def queue_does_not_store(name):
    def plant(patch):
        job_record = records.job_record
        patch(
            records, "job_record", lambda j: {k: v for k, v in job_record(j).items() if k != name}
        )

    plant.__name__ = f"queue_does_not_store_{name}"
    return plant


def queue_stores_a_pipeline_job_by_job(patch):
    add = Storage.add

    async def add_each(self, *jobs):
        for job in jobs:
            await add(self, job)

    patch(Storage, "add", add_each)


def queue_does_not_tell_a_job_that_its_dependency_has_ended(patch):
    patch(Dependencies, "ended", lambda self, job: [])


def queue_stores_a_run_but_not_that_it_was_made(patch):
    fire = JobQueue._fire

    def fire_unstored(self, job, now):
        fire(self, job, now)
        del self._changes.jobs[job]

    patch(JobQueue, "_fire", fire_unstored)


def queue_passes_over_a_run_that_it_missed(patch):
    start = JobQueue.__init__

    def start_afresh(self, store_id, stored, now):
        start(self, store_id, stored, now)
        for job in self._timetable.take_due(now):
            self._changes.jobs[job] = None

    patch(JobQueue, "__init__", start_afresh)


def queue_lets_runs_overlap(patch):
    patch(queue, "why_skip", lambda job, jobs: "")


def driver_does_not_repeat_a_new_time_limit(patch):
    record = Tracker.record

    def record_and_forget(self, update):
        self._time_limits.clear()
        return record(self, update)

    patch(Tracker, "record", record_and_forget)


def controller_retires_a_draining_node_at_once(patch):
    patch(Agent, "has_processes", False)  # Or the agent would refuse.
    patch(core, "_follow_drain", lambda node, agent, now: [core.Retire(agent, even_if_needed=True)])


def controller_keeps_an_agent_whose_retirement_was_cut_short(patch):
    start = Controller._start
    patch(Controller, "_start", lambda self, s: start(self, replace(s, gone_process_id=None)))


def controller_needs_the_autoscaler_to_start_an_agent(patch):
    bring = core._bring_agent

    def bring_if_scaling(start, node, demand, memory, scaling, now):
        return bring(start, node, demand, memory, scaling, now) if scaling or now < 1 else []

    patch(core, "_bring_agent", bring_if_scaling)


def controller_takes_a_dead_node_for_an_ended_machine(patch):
    patch(RayCluster, "dead_nodes", lambda self: dict.fromkeys(self._dead, True))


def master_gives_a_lease_up_early(patch):
    patch(leases, "_MARGIN_SECONDS", -8)


def ledger_charges_for_the_wait_in_the_queue(patch):
    attempt_of = ledger._attempt_of

    def from_submission(*arguments):
        attempt = attempt_of(*arguments)
        attempt.launched_at = attempt.phases[0].since = attempt.queued_at
        return attempt

    patch(ledger, "_attempt_of", from_submission)


def supervisor_lets_a_lease_pass(patch):
    patch(Leases, "due_at", property(lambda self: math.inf, lambda self, at: None), raising=False)


@pytest.mark.parametrize(
    ("plant", "promise"),
    [
        (queue_answers_before_it_has_stored_the_job, "no accepted job is lost"),
        (queue_takes_an_unreachable_task_for_ended, "no attempt runs beside a live one"),
        (controller_takes_a_dead_node_for_an_ended_machine, "no attempt runs beside a live one"),
        (master_gives_a_lease_up_early, "no attempt runs beside a live one"),
        (supervisor_lets_a_lease_pass, "no attempt runs beside a live one"),
        (queue_blames_the_job_for_a_dead_node, "a job's result is true"),
        (queue_does_not_ask_after_its_tasks_when_it_restarts, "every job ends"),
        (queue_does_not_store("awaited"), "no job starts before its dependencies are met"),
        (queue_does_not_tell_a_job_that_its_dependency_has_ended, "every job ends"),
        (queue_stores_a_pipeline_job_by_job, "stored whole or not at all"),
        (queue_stores_a_run_but_not_that_it_was_made, "no run is made twice"),
        (queue_passes_over_a_run_that_it_missed, "no run is lost"),
        (queue_lets_runs_overlap, "runs do not overlap"),
        (queue_does_not_store("held_by"), "nothing held starts"),
        (driver_does_not_repeat_a_new_time_limit, "every job ends"),
        (ledger_charges_for_the_wait_in_the_queue, "the ledger is true"),
        (controller_retires_a_draining_node_at_once, "no task's node is retired"),
        (controller_keeps_an_agent_whose_retirement_was_cut_short, "nodes are given back"),
        (controller_needs_the_autoscaler_to_start_an_agent, "ends up with an agent"),
    ],
)
def test_the_checker_catches_a_planted_bug(monkeypatch, plant, promise):
    monkeypatch.setattr(JobStorm, "validate", lambda self: None)  # the checker must do it alone
    plant(monkeypatch.setattr)
    assert any(promise in JobStorm.verdict(seed) for seed in range(100))
