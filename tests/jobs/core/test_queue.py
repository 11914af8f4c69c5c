"""The pure core. Every step is validated, and checked against a queue rebuilt from its records."""

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prorata_core import limits
from prorata_core.access import ADMIN, Principal
from prorata_core.errors import NotFound, OverLimit
from prorata_core.resources import Resources
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.bookings_pb2 import Booking, Definition
from prorata_core.wire.jobs_pb2 import Query, Spec, State
from prorata_jobs.core import records, retries, views
from prorata_jobs.core.model import Job, Launch, Placement
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.core.spec import checked_spec
from prorata_jobs.core.tasks import task_for
from prorata_sdk import Update

Status = pb.TaskStatus
ENDS = {
    "ok": {"state": pb.TASK_FINISHED, "exit_code": 0},
    "failed": {"state": pb.TASK_FAILED, "exit_code": 3},
    "fault": {"state": pb.TASK_FAILED, "node_fault": True, "message": "the disk is full"},
    "too big": {
        "state": pb.TASK_FAILED,
        "exit_code": 137,
        "reason": Status.REASON_CONTAINER_LIMITATION_DISK,
        "message": "it passed its disk",
    },
    "killed": {"state": pb.TASK_KILLED, "exit_code": 143},
    "preempted": {"state": pb.TASK_KILLED, "reason": Status.REASON_CONTAINER_PREEMPTED},
    "gone": {"state": pb.TASK_GONE},
    "unknown": {"state": pb.TASK_UNKNOWN},
    "invalid": {"state": pb.TASK_ERROR, "message": "no such feature"},
    "late": {"state": pb.TASK_KILLED, "reason": Status.REASON_MAX_COMPLETION_TIME_REACHED},
    "unreachable": {"state": pb.TASK_UNREACHABLE},
    "running": {"state": pb.TASK_RUNNING},
}


class World:
    def __init__(self):
        self.stored, self.demands, self.kills, self.tasks = {}, {}, [], {}
        self.queue = JobQueue("feed", {})
        self.now, self.step_seconds = 1000.0, 1

    def submit(self, cpus=1, owner="ads-team", role="eng", **fields):
        spec = Spec(command=["true"], role=role, resources={"amounts": {"cpus": cpus}}, **fields)
        spec = checked_spec(spec)
        job = Job(self.queue.number_for(spec), owner, spec, self.now, booked_by=owner)
        self._store({records.job_key(job): records.job_record(job)})
        self.queue.add(job)
        self.settle()
        return job.id

    def launch(self, index=0, role="eng", agent=None, trial=False):
        """Serve the first replica group of a demand, once there is one. Returns its task ids."""
        while role not in self.demands:
            self.wake()
        waiting = self.queue.next_for(role, self.demands[role][index].id, trial=trial)
        placements = [
            Placement(agent or f"agent-{r}", "host", f"127.0.0.1:{31000 + r}")
            for r in waiting.ranks[: waiting.needs.gang]
        ]
        group = self.queue.begin_attempt(waiting, placements, self.now)
        launches = group.live_launches
        for launch in launches:
            assert launch.task_id not in self.tasks
            self.tasks[launch.task_id] = task_for(group, launch, Resources(), None)
        self.settle()
        return [launch.task_id for launch in launches]

    def tell(self, task_id, how):
        self.queue.updated(Update(Status(task_id={"value": task_id}, **ENDS[how])), self.now)
        self.settle()

    def wake(self):
        self.now = max(self.now, self.queue.next_wake())
        self.settle()

    def kill(self, job_id):
        self.queue.kill(self.queue.jobs[job_id], "admin", self.now)
        self.settle()

    def restart(self):
        self.queue, self.demands, self.kills = JobQueue("feed", self.stored), {}, []
        self.queue.restate()
        self.settle()

    def job(self, job_id):
        return views.summary(self.queue, self.queue.jobs[job_id], views.MasterView(self.now))

    def ended(self, job_id):
        job = self.job(job_id)
        return State.Name(job.state), job.exit_code

    def settle(self):
        self.now += self.step_seconds
        self.queue.advance(self.now)
        orders = self.queue.take_orders()
        self.kills += orders.kills
        self.demands = {r: d for r, d in (self.demands | orders.demands).items() if d}
        self._store(self.queue.take_changes().writes)
        self.queue.validate()

    def _store(self, writes):
        for key, record in writes.items():
            self.stored.pop(key, None)
            if record is not None:
                self.stored[key] = msgpack.unpackb(msgpack.packb(record))


@pytest.fixture
def world():
    return World()


def job_of(task_id):
    return task_id.removeprefix("job-").partition(".")[0]


def test_priority_comes_first_and_then_arrival_whatever_the_shape(world):
    ids = [world.submit(cpus=cpus) for cpus in (1, 2, 1, 1, 2)]
    urgent = world.submit(cpus=2, priority=5)
    declared = [(d.shape["cpus"] // 1000, d.count) for d in world.demands["eng"]]
    assert declared == [(2, 1), (1, 1), (2, 1), (1, 2), (2, 1)]
    assert [job_of(world.launch()[0]) for _ in range(6)] == [urgent, *ids]


def test_a_declaration_does_not_grow_with_the_queue(world):
    for number in range(100):
        world.submit(cpus=1 + number % 2, priority=number % 3)
    assert len(world.demands["eng"]) <= 18
    assert sum(demand.count for demand in world.demands["eng"]) == 100


def test_jobs_with_different_time_limits_are_declared_apart(world):
    for limit in (300, None, 72_000, 300):
        world.submit(time_limit_seconds=limit)
    assert [d.duration_seconds for d in world.demands["eng"]] == [300, None, 72_000, 300]


def test_an_urgent_job_lends_its_priority_to_none_of_its_owners_others(world):
    world.submit(owner="ana", replicas=40)
    world.submit(owner="ana", priority=5)
    world.submit(owner="bo")
    declared = [(d.owner, d.priority, d.count) for d in world.demands["eng"]]
    assert declared == [("ana", 5, 1), ("ana", 0, 40), ("bo", 0, 1)]


def test_a_demand_that_has_not_changed_is_the_same_object(world):
    world.submit(cpus=1)
    [before] = world.demands["eng"]
    world.submit(cpus=2)
    assert world.demands["eng"][0] is before


def test_past_the_limit_small_roles_are_whole_and_each_owner_is_declared(world, monkeypatch):
    monkeypatch.setattr(limits, "DEMANDS_PER_FRAMEWORK", 12)
    for owner, role, kinds in (("ana", "eng", 20), ("bo", "eng", 20), ("cy", "ml", 4)):
        for number in range(kinds):
            world.submit(cpus=1 + number, owner=owner, role=role)
    seen = set()
    for _ in range(20):
        assert [len(world.demands[role]) for role in ("eng", "ml")] == [8, 4]
        declared = {(d.owner, d.shape["cpus"] // 1000) for d in world.demands["eng"]}
        assert declared > {("ana", 1), ("ana", 2), ("bo", 1), ("bo", 2)}
        seen |= declared
        world.wake()
    assert len(seen) == 40


def test_a_role_is_left_when_its_last_job_ends(world):
    world.submit()
    [task] = world.launch()
    assert list(world.queue.role_queues) == ["eng"]
    world.tell(task, "ok")
    assert not world.queue.role_queues


def test_failures_use_up_retries_and_interruptions_do_not(world):
    job = world.submit(retries=1)
    for how in ("preempted", "gone", "failed", "unknown", "killed"):
        world.tell(world.launch()[0], how)
        assert world.job(job).state == State.WAITING
    world.tell(world.launch()[0], "failed")
    assert world.ended(job) == ("FAILED", 3)
    assert world.job(job).restarts == 5


def test_retries_back_off_and_avoid_their_nodes_through_restarts(world):
    job, world.step_seconds, delays = world.submit(retries=20), 0, []
    for number in range(10):
        world.tell(world.launch(agent=f"node-{number}")[0], "failed")
        world.restart()
        assert (world.demands, world.job(job).reason_code) == ({}, "backoff")
        delays.append(world.queue.next_wake() - world.now)
        world.wake()
        assert world.demands["eng"][0].avoid == tuple(f"node-{n}" for n in range(number + 1))[-8:]
    assert delays == [0.25, 0.5, 1, 2, 4, 8, 16, 32, 60, 60]
    world.wake()
    assert world.demands["eng"][0].avoid == ()


def test_a_nodes_fault_uses_no_retry_until_it_has_met_too_many(world):
    job = world.submit(retries=1)
    for _ in range(retries.FREE_ATTEMPTS + 1):
        world.tell(world.launch()[0], "fault")
        world.restart()
        assert world.job(job).restart_reason == "it could not start on host: the disk is full"
    world.tell(world.launch()[0], "fault")
    assert world.ended(job) == ("FAILED", 125)
    assert world.job(job).reason == (
        "no node could start it in 9 attempts; on host: the disk is full"
    )


@pytest.mark.parametrize(("ends", "retries"), [(("failed", "fault"), 0), (("failed",) * 2, 1)])
def test_a_gang_avoids_only_the_node_that_brought_it_down(world, ends, retries):
    world.submit(replicas=2, gang=True, retries=retries)
    first, second = world.launch()
    world.tell(second, ends[0])
    world.tell(first, ends[1])
    assert world.demands["eng"][0].avoid == ("agent-0" if "fault" in ends else "agent-1",)


def test_retries_that_avoid_different_nodes_crowd_out_no_other_shape(world):
    world.submit(replicas=300, retries=1)
    for number, [task] in enumerate([world.launch(agent=f"node-{n}") for n in range(300)]):
        world.tell(task, "failed")
        assert len(world.demands["eng"]) == min(number + 1, 3)
    for number in range(255):
        world.submit(cpus=2 + number)
    assert len({demand.shape for demand in world.demands["eng"]}) == 256


@pytest.mark.parametrize(
    ("how", "code", "reason"),
    [
        ("late", 124, "it passed its time limit of 1m"),
        ("invalid", 125, "no such feature"),
        ("too big", 137, "it passed its disk"),
    ],
)
def test_an_end_that_has_no_exit_code_gets_one_and_a_reason(world, how, code, reason):
    job = world.submit(time_limit_seconds=60)
    world.tell(world.launch()[0], how)
    assert (world.job(job).exit_code, world.job(job).reason) == (code, reason)


def test_an_unreachable_replica_is_not_run_again_until_it_is_gone(world):
    job = world.submit()
    [task] = world.launch()
    world.tell(task, "unreachable")
    assert not world.demands
    assert world.job(job).reason_code == "unreachable"
    world.tell(task, "gone")
    assert world.job(job).state == State.WAITING


def test_replicas_go_on_when_one_fails_and_the_job_has_its_code(world):
    job = world.submit(replicas=2)
    world.tell(world.launch()[0], "failed")
    world.tell(world.launch()[0], "ok")
    assert not world.kills
    assert world.ended(job) == ("FAILED", 3)
    assert world.job(job).reason == "replica 0 failed: exit code 3"


def test_a_gang_knows_its_peers_and_falls_together(world):
    job = world.submit(replicas=3, gang=True, environment={"MASTER_PORT": "1"})
    assert [(d.count, d.gang, d.shape["ports"]) for d in world.demands["eng"]] == [(3, 3, 1000)]
    first, second, third = world.launch()
    env = world.tasks[third].env
    assert env["PRORATA_PEERS"] == "127.0.0.1:31000,127.0.0.1:31001,127.0.0.1:31002"
    assert (env["PRORATA_RANK"], env["WORLD_SIZE"], env["MASTER_PORT"]) == ("2", "3", "1")
    world.tell(second, "failed")
    assert world.kills == [first, third]
    world.tell(first, "killed")
    world.tell(third, "killed")
    assert world.ended(job) == ("FAILED", 3)


def test_the_end_of_a_gang_costs_in_proportion_to_its_size(world, monkeypatch):
    looks = 0

    def live(launch):
        nonlocal looks
        looks += 1
        return launch.ended_at is None

    monkeypatch.setattr(Launch, "live", property(live))
    job = world.submit(replicas=300, gang=True)
    written_bytes = 0
    for task_id in world.launch():
        world.queue.updated(Update(Status(task_id={"value": task_id}, **ENDS["ok"])), world.now)
        written_bytes += len(msgpack.packb(list(world.queue.take_changes().writes.items())))
    assert world.ended(job) == ("SUCCEEDED", 0)
    assert written_bytes < 300 * 1_000
    assert looks < 300 * 10


def test_the_ends_within_a_gang_outlast_a_restart_and_not_its_attempt(world):
    job = world.submit(replicas=3, gang=True)
    first, second, third = world.launch()
    world.tell(first, "ok")
    world.restart()
    assert world.job(job).running == 2
    world.tell(second, "gone")
    world.tell(third, "killed")
    assert [kind for kind, _ in world.stored if kind == "end"] == []
    world.restart()
    assert world.job(job).waiting == 3


def test_peers_that_crash_because_one_was_lost_use_no_retry(world):
    job = world.submit(replicas=2, gang=True)
    first, second = world.launch()
    world.tell(first, "failed")
    assert not world.demands
    world.tell(second, "gone")
    assert world.job(job).state == State.WAITING
    assert world.job(job).restart_reason.startswith("replica 1 was interrupted")


def test_an_elastic_job_borrows_workers_only_while_its_head_runs(world):
    job = world.submit(replicas=3, ray=True, min_replicas=1)
    assert [(d.count, d.revocable) for d in world.demands["eng"]] == [(1, "by_role")]
    [head] = world.launch()
    assert [(d.count, d.revocable) for d in world.demands["eng"]] == [(2, "only")]
    world.tell(world.launch()[0], "preempted")
    assert (world.job(job).state, world.kills) == (State.RUNNING, [])
    [worker] = world.launch()
    assert world.tasks[worker].priority < world.tasks[head].priority
    world.tell(head, "ok")
    assert (world.kills, world.demands) == ([worker], {})
    world.tell(worker, "killed")
    assert world.ended(job) == ("SUCCEEDED", 0)


def test_a_ray_job_has_its_drivers_code_even_if_a_worker_is_seen_to_fail_first(world):
    job = world.submit(replicas=2, ray=True)
    head, worker = world.launch()
    world.tell(worker, "failed")
    world.tell(head, "ok")
    assert world.ended(job) == ("SUCCEEDED", 0)


def test_a_kill_outlives_a_restart(world):
    job = world.submit(replicas=2, retries=5)
    [task] = world.launch()
    world.kill(job)
    world.restart()
    assert (world.kills, world.demands) == ([task], {})
    world.tell(task, "gone")
    assert world.ended(job) == ("KILLED", 143)


def test_a_task_that_no_job_knows_is_killed(world):
    world.tell("stray", "running")
    assert world.kills == ["stray"]


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"state": Booking.PENDING}, ""),
        ({"state": Booking.CANCELLED}, "booking demo was cancelled"),
        (
            {"state": Booking.DROPPED, "notice": {"message": "lost"}},
            "booking demo was dropped (lost)",
        ),
        ({"state": Booking.PENDING, "owner": "sales-team"}, "booking demo is no longer there"),
    ],
)
def test_a_job_fails_if_its_booking_will_not_come(world, changes, reason):
    job = world.submit(role="eng/demo", booking="demo", replicas=3)
    assert world.queue.awaited_bookings() == {"eng/demo": "demo"}
    fields = {"definition": Definition(name="demo"), "task_role": "eng/demo", "owner": "ads-team"}
    waiting = list(world.queue.role_queues["eng/demo"])
    world.queue.booking_seen(waiting, Booking(**fields | changes), world.now - 3600)
    world.settle()
    world.restart()
    assert [bool(group.result) for group in world.queue.jobs[job].groups] == [bool(reason)]
    assert (world.job(job).reason if world.job(job).ended_at else "") == reason


def test_the_queue_and_its_history_are_bounded_and_numbers_are_not_used_again(world, monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_REPLICAS", 2)
    monkeypatch.setattr(limits, "UNFINISHED_REPLICAS", 4)
    ids = [world.submit() for _ in range(4)]
    with pytest.raises(OverLimit, match="too many unfinished replicas"):
        world.submit()
    world.kill(ids[3])
    for _ in range(3):
        world.tell(world.launch()[0], "ok")
    world.restart()
    assert list(world.queue.jobs) == ["2", "3"]
    assert len(world.stored) == 5
    assert world.submit() == "5"


def test_jobs_have_a_limit_of_their_own(world, monkeypatch):
    monkeypatch.setattr(limits, "UNFINISHED_JOBS", 2)
    first, _ = world.submit(replicas=10_000), world.submit()
    with pytest.raises(OverLimit, match="too many unfinished jobs"):
        world.submit()
    world.kill(first)
    assert world.submit() == "3"


def test_a_listing_is_paged_and_has_only_what_the_caller_may_see(world):
    for owner, role in [("ads-team", "eng/ads")] * 3 + [("sales-team", "sales")]:
        world.submit(owner=owner, role=role)
    world.kill("2")

    def listed(caller, **query):
        jobs, more, counts = views.select(world.queue, Query(**query), caller)
        return [job.id for job in jobs], more, counts

    ads = Principal("ads-team")
    assert listed(ads, limit=2) == (["3", "2"], True, {"WAITING": 2, "KILLED": 1})
    assert listed(ads, limit=2, after="2")[:2] == (["1"], False)
    assert listed(ads, owner="sales-team") == ([], False, {})
    assert listed(ADMIN, role="eng", states=[State.WAITING])[0] == ["3", "1"]
    with pytest.raises(NotFound):
        views.find(world.queue, "4", ads)


def test_a_million_replicas_wait_without_an_object_each_and_keep_their_places(world):
    ids = [world.submit(replicas=10_000) for _ in range(100)]
    tasks = [world.launch(trial=trial)[0] for trial in (False, True, False)]
    assert [task.rpartition(".")[0] for task in tasks] == ["job-1.0", "job-100.9999", "job-1.1"]
    world.restart()
    assert sum(len(job.groups) for job in world.queue.jobs.values()) == 103
    assert [demand.count for demand in world.demands["eng"]] == [999_997]
    assert "989,998 replicas like it are ahead" in world.job(ids[-1]).reason
    assert world.launch()[0].startswith("job-1.2.")


KINDS = [
    {},
    {"replicas": 2, "retries": 1, "cpus": 2},
    {"replicas": 2, "gang": True, "retries": 1},
    {"replicas": 4, "ray": True, "min_replicas": 2},
    {"replicas": 6, "max_parallel": 3, "retries": 1},
    {"replicas": 7, "ranks": [1, 2, 3, 6]},
]
ACTIONS = st.sampled_from(["submit", "launch", "launch", "launch", "kill", "restart", *ENDS])


@settings(max_examples=120)
@given(st.lists(st.tuples(ACTIONS, st.integers(0, 11)), min_size=15, max_size=40))
def test_through_any_history_no_replica_runs_twice_at_once_and_every_job_ends(steps):
    world, live = World(), []
    world.submit(**KINDS[3])
    for action, pick in steps:
        if action == "submit":
            world.submit(priority=pick % 2, **KINDS[pick % len(KINDS)])
        elif action == "launch" and world.demands:
            live += world.launch(pick % len(world.demands["eng"]), trial=pick > 8)
        elif action == "kill":
            world.kill(str(pick % len(world.queue.jobs) + 1))
        elif action == "restart":
            before = world.demands, {id: world.ended(id) for id in world.queue.jobs}
            world.restart()
            assert before == (world.demands, {id: world.ended(id) for id in world.queue.jobs})
        elif action in ENDS and live:
            task = live[pick % len(live)]
            world.tell(task, action)
            if action not in ("running", "unreachable"):
                live.remove(task)
        replicas = [task.rpartition(".")[0] for task in live]
        assert len(replicas) == len(set(replicas))
        assert {launch.task_id for launch in world.queue.live_launches()} == set(live)
    while live or world.queue.role_queues:
        live = live or world.launch()
        task = live.pop(0)
        world.tell(task, "killed" if task in world.kills else "ok")
    assert all(job.result for job in world.queue.jobs.values())
