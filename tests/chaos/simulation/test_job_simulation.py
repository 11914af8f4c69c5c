"""The production job queue and controller of nodes under seeded faults."""

import math
from collections import Counter
from dataclasses import replace

import pytest

from prorata_agent.supervisor.leases import Leases
from prorata_cluster.controller import core
from prorata_cluster.controller.loop import Controller
from prorata_jobs.core import outcomes
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.service.storage import Storage
from prorata_master.protocol.tasks import leases
from prorata_sdk import Update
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
    assert {name for name in faults | nodes | jobs if not seen[name]} == set()


def queue_answers_before_it_has_stored_the_job(patch):
    async def add(self, job):
        self.queue.add(job)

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


def controller_retires_a_draining_node_at_once(patch):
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
        (controller_retires_a_draining_node_at_once, "no task's node is retired"),
        (controller_keeps_an_agent_whose_retirement_was_cut_short, "nodes are given back"),
        (controller_needs_the_autoscaler_to_start_an_agent, "ends up with an agent"),
    ],
)
def test_the_checker_catches_a_planted_bug(monkeypatch, plant, promise):
    monkeypatch.setattr(JobStorm, "validate", lambda self: None)  # the checker must do it alone
    plant(monkeypatch.setattr)
    assert any(promise in JobStorm.verdict(seed) for seed in range(100))
