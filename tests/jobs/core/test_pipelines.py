"""Dependencies, sweeps and control in the pure core, which is validated after every step."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prorata_core import limits
from prorata_core.access import ADMIN, Principal
from prorata_core.errors import Conflict, Denied, Invalid
from prorata_core.wire.jobs_pb2 import RUNNING, WAITING, Change, Repetition, Spec
from prorata_core.wire.master_pb2 import RoleConfig
from prorata_jobs.core import control, pipelines
from prorata_jobs.core.model import Job
from prorata_jobs.core.spec import checked_spec
from tests.jobs.core.test_queue import World, job_of

OWNER = Principal("ads-team", ("eng",))
LEAD = Principal("lead", ("eng",), lead=True)


class Controlled(World):
    def change(self, action, *ids, by=ADMIN, roles=None, selector=None, **fields):
        change = Change(action=action, selector={"job_ids": ids, **(selector or {})}, **fields)
        chosen = control.chosen_for(change, self.queue, by, roles or {})
        changed = [j.id for j in chosen if control.apply(change, self.queue, j, by.name, self.now)]
        self.limits = dict(self.queue._orders.time_limits)
        self.settle()
        return changed[::-1]

    def run(self, how):
        self.tell(self.launch()[0], how)

    @property
    def declared(self):
        return sum(demand.count for demands in self.demands.values() for demand in demands)


@pytest.fixture
def world():
    return Controlled()


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(
    ("how", "starting"),
    [
        ("ok", {"after", "after_any"}),
        ("failed", {"after_any", "after_failed"}),
        ("killed", {"after_any", "after_failed"}),
    ],
)
def test_a_job_starts_or_ends_by_how_its_dependency_did(world, how, starting, late, restart):
    first = world.submit(name="prep")
    conditions = ("after", "after_any", "after_failed")
    if not late:
        jobs = {condition: world.submit(**{condition: [first]}) for condition in conditions}
        assert world.declared == 1
        assert world.job(jobs["after"]).reason == "it waits for job 1 (prep) to succeed"
    if restart:
        world.restart()
    world.kill(first) if how == "killed" else world.run(how)
    if late:
        jobs = {condition: world.submit(**{condition: [first]}) for condition in conditions}
    assert {job_of(world.launch()[0]) for _ in range(world.declared)} == {jobs[c] for c in starting}
    [never] = (jobs[condition] for condition in conditions if condition not in starting)
    assert world.ended(never) == ("FAILED", 125)
    assert world.job(never).reason_code == "dependency_failed"
    assert "job 1 (prep)" in world.job(never).reason


def test_a_dependency_that_was_met_stays_met_when_the_history_drops_it(world, monkeypatch):
    monkeypatch.setattr(limits, "FINISHED_REPLICAS", 1)
    first, second, third = (world.submit() for _ in range(3))
    last = world.submit(after=[first, third])
    world.run("ok")
    world.run("ok")
    world.restart()
    assert list(world.queue.jobs) == [second, third, last]
    assert world.job(last).waits_for == [third]
    world.run("ok")
    assert job_of(world.launch()[0]) == last


def test_a_dependency_that_is_dropped_as_its_dependent_arrives_is_not_taken_for_met(world):
    assert world.job(world.submit(after=["99"])).reason.endswith("has left the history")


def test_a_long_chain_is_ordered_and_ends_without_recursion(world):
    count = 5_000
    specs = [Spec(name=f"j{n}", after=[f"j{n + 1}"] * (n < count - 1)) for n in range(count)]
    assert pipelines.order_of(specs) == list(reversed(range(count)))
    for number in range(1, count + 1):
        spec = checked_spec(Spec(command=["true"], after=[str(number - 1)] * (number > 1)))
        world.queue.add(Job(number, "ads-team", spec, world.now))
    world.kill("1")
    assert world.job(str(count)).reason.endswith(f"job {count - 1} succeeded, and that never ran")


@pytest.mark.parametrize(
    ("after", "problem"),
    [
        ({"a": ["b"], "b": ["c"], "c": ["a"]}, "a cycle: a after b after c after a;"),
        ({"a": ["a"]}, "a cycle: a after a;"),
        ({"train": [], "b": ["trian"]}, "no such job; did you mean 'train'"),
        ({"7": [], "b": ["7"]}, "could mean two jobs"),
    ],
)
def test_a_pipeline_that_has_no_order_is_refused(after, problem):
    with pytest.raises(Invalid, match=problem):
        pipelines.order_of([Spec(name=name, after=names) for name, names in after.items()])


def test_a_sweep_runs_no_more_than_its_limit_and_a_retry_keeps_its_place(world):
    job = world.submit(replicas=5, max_parallel=2, retries=1)
    assert (world.declared, world.job(job).waiting) == (2, 5)
    [zero], [one] = world.launch(), world.launch()
    assert (world.declared, world.job(job).reason_code) == (0, "max_parallel")
    world.restart()
    world.tell(zero, "failed")
    assert world.launch()[0].startswith("job-1.0.2")
    world.tell(one, "ok")
    assert world.launch()[0].startswith("job-1.2.1")
    assert world.declared == 0


def test_a_rerun_of_what_failed_keeps_the_ranks_and_drops_the_dependencies(world):
    first = world.submit()
    world.run("ok")
    job = world.submit(replicas=4, after=[first])
    with pytest.raises(Conflict, match="has not ended"):
        pipelines.spec_to_repeat(world.queue.jobs[job], Repetition())
    for how in "ok", "failed", "ok":
        world.run(how)
    world.kill(job)
    world.restart()
    spec = pipelines.spec_to_repeat(world.queue.jobs[job], Repetition(failed=True))
    assert (spec.ranks, spec.replicas, spec.after) == ([1, 3], 4, [])
    again = world.submit(replicas=4, ranks=spec.ranks)
    for rank in "13":
        [task] = world.launch()
        assert world.tasks[task].env["PRORATA_RANK"] == rank
        world.tell(task, "ok")
    assert world.ended(again) == ("SUCCEEDED", 0)


def test_a_held_job_starts_no_more_and_then_has_its_old_place(world):
    first, second = world.submit(replicas=2), world.submit()
    world.launch()
    assert world.change(Change.HOLD, first) == [first]
    world.restart()
    assert (world.declared, world.kills, world.job(first).reason_code) == (1, [], "held")
    assert world.change(Change.RELEASE, first, second) == [first]
    assert job_of(world.launch()[0]) == first


def test_an_owner_cannot_lift_or_take_over_the_hold_of_a_lead(world):
    job = world.submit()
    world.change(Change.HOLD, job, by=OWNER)
    world.change(Change.HOLD, job, by=LEAD)
    assert world.change(Change.HOLD, job, by=OWNER) == []
    with pytest.raises(Denied, match="held by lead"):
        world.change(Change.RELEASE, job, by=OWNER)
    assert world.change(Change.RELEASE, job, by=LEAD) == [job]


def test_a_requeued_gang_uses_no_retry_even_if_a_peer_crashes_of_it(world):
    job = world.submit(replicas=2, gang=True)
    tasks = world.launch()
    world.change(Change.REQUEUE, job, key="k")
    world.restart()
    assert world.kills == tasks
    world.tell(tasks[0], "killed")
    world.tell(tasks[1], "failed")
    assert (world.declared, world.job(job).restart_reason) == (2, "it was requeued by admin")
    world.launch()
    world.change(Change.REQUEUE, job, key="k")  # as a client does that has had no answer
    assert world.kills == tasks


def test_an_update_reorders_the_queue_and_reaches_what_runs(world):
    running, _, last = world.submit(time_limit_seconds=5), world.submit(), world.submit()
    [task] = world.launch()
    world.change(Change.UPDATE, running, last, priority=1, time_limit_seconds=60)
    assert world.limits == {task: 60}
    world.restart()
    world.queue.restate()
    assert world.queue.take_orders().time_limits == {task: 60}
    [task] = world.launch()
    assert (job_of(task), world.tasks[task].time_limit_seconds) == (last, 60)


def test_one_job_that_cannot_be_changed_leaves_all_as_they_were(world):
    jobs = world.submit(role="eng/a"), world.submit(role="eng/b")
    roles = {"eng/a": RoleConfig(role="eng/a", max_time_limit_seconds=30)}
    with pytest.raises(Conflict, match="eng/a allows at most 30s"):
        world.change(Change.UPDATE, *jobs, time_limit_seconds=60, roles=roles)
    assert [world.job(job).spec.time_limit_seconds for job in jobs] == [0, 0]


@pytest.mark.parametrize(
    ("selector", "by", "chosen"),
    [
        ({"role": "eng"}, ADMIN, "123"),
        ({"role": "eng/ads"}, ADMIN, "2"),
        ({"owner": "other", "name": "x"}, ADMIN, "34"),
        ({"states": [RUNNING]}, ADMIN, "1"),
        ({"states": [WAITING]}, OWNER, "2"),
        ({"name": "x"}, OWNER, "1"),
        ({"name": "x"}, LEAD, "13"),
    ],
)
def test_filters_select_among_the_jobs_that_the_caller_may_manage(world, selector, by, chosen):
    world.submit(name="x")
    world.launch()
    world.submit(role="eng/ads")
    world.submit(name="x", owner="other")
    world.submit(name="x", owner="other", role="engine")
    assert world.change(Change.KILL, selector=selector, by=by) == list(chosen)


@pytest.mark.parametrize("selector", [{}, {"role": "", "states": [WAITING]}])
def test_an_empty_filter_selects_nothing(world, selector):
    with pytest.raises(Invalid):
        world.change(Change.KILL, selector=selector)


def test_a_selection_looks_only_at_the_jobs_that_it_concerns(world, monkeypatch):
    for _ in range(50):
        world.submit()
    world.submit(name="rare", owner="few", role="small", priority=1)
    world.launch(role="small")
    seen, matches = [], control._matches
    monkeypatch.setattr(control, "_matches", lambda job, s: seen.append(job) or matches(job, s))
    for selector in {"name": "rare"}, {"owner": "few"}, {"role": "small"}, {"states": [RUNNING]}:
        world.change(Change.HOLD, selector=selector)
    assert len(seen) == 4


def test_a_job_that_is_killed_with_its_dependency_does_not_start(world):
    first = world.submit()
    second = world.submit(after_any=[first])
    assert world.change(Change.KILL, first, second) == [first, second]
    assert (world.ended(second), world.declared) == (("KILLED", 143), 0)


SHAPES = [{}, {"replicas": 3, "max_parallel": 2}, {"replicas": 2, "gang": True}]
SHAPES.append({"replicas": 3, "ray": True, "min_replicas": 1})


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.randoms(use_true_random=True))
def test_any_mix_of_changes_keeps_the_queue_whole_and_lets_every_job_end(rng):
    world = Controlled()
    actions = [Change.HOLD, Change.RELEASE, Change.REQUEUE, Change.UPDATE, Change.KILL]
    for _ in range(40):
        ids, live = list(world.queue.jobs), [x.task_id for x in world.queue.live_launches()]
        match rng.randrange(7):
            case 0:
                after = {rng.choice(["after", "after_any"]): rng.sample(ids, min(len(ids), 1))}
                world.submit(retries=1, **rng.choice(SHAPES), **rng.choice([{}, after]))
            case 1 | 2 if world.declared:
                world.launch()
            case 3 if live:
                world.tell(rng.choice(live), rng.choice(["ok", "failed", "killed", "gone"]))
            case 4 | 5 if ids:
                with contextlib.suppress(Conflict):
                    fields = {
                        "priority": rng.randrange(3),
                        "time_limit_seconds": rng.choice([5, 9]),
                    }
                    world.change(rng.choice(actions), rng.choice(ids), **fields)
            case 6:
                world.restart()
    world.change(Change.RELEASE, selector={"role": "eng"})
    while world.queue.role_queues:
        for launch in list(world.queue.live_launches()) or world.launch()[:0]:
            world.tell(launch.task_id, "ok")


def test_the_ledger_is_told_when_each_attempt_began_to_wait_for_room(world):
    def end(task, how):
        ended_at = world.now
        world.tell(task, how)
        [following] = world.launch()
        return following, world.tasks[following].extra.provenance.queued_at - ended_at

    world.submit(after=[world.submit()], replicas=2, max_parallel=1, retries=1)
    [task] = world.launch()
    assert world.tasks[task].extra.provenance.queued_at == 1000
    for how in "ok", "ok", "failed":  # The dependency, the other replica, and its own first try.
        task, late_seconds = end(task, how)
        assert late_seconds == 0
    assert end(task, "preempted")[1] < 0
