from datetime import datetime

import pytest

from prorata_core import limits
from prorata_core.errors import Invalid
from prorata_core.wire.jobs_pb2 import WAITING, Change, Spec
from prorata_jobs.core import records
from prorata_jobs.core.model import Job, Step
from prorata_jobs.core.schedules import checked_schedule, next_time
from prorata_jobs.core.spec import checked_spec
from tests.jobs.core.test_pipelines import Controlled


def at(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.fixture
def world():
    """Job 1 submits a pipeline of two at the start of each hour."""
    world = Controlled()
    world.now, world.step_seconds = at("2030-01-01T00:30Z"), 0
    specs = [Spec(name="a"), Spec(name="b", after=["a"])]
    for spec in specs:
        spec.MergeFrom(Spec(command=["true"], role="eng"))
    steps = [Step(checked_spec(spec)) for spec in specs]
    schedule = checked_schedule("@hourly", "UTC", steps, world.now)
    spec = checked_spec(specs[0])
    job = Job(world.queue.number_for(spec), "ads-team", spec, world.now, schedule=schedule)
    world._store({records.job_key(job): records.job_record(job)})
    world.queue.add(job)
    world.settle()
    return world


def go_to(world, time):
    world.now = at(f"2030-01-01T{time}Z")
    world.settle()
    schedule = world.job("1").schedule
    return schedule.runs, schedule.skipped


def finish_run(world):
    world.run("ok")
    world.run("ok")


def test_a_schedule_submits_its_jobs_once_each_time(world):
    assert (go_to(world, "00:59:59"), world.declared) == ((0, 0), 0)
    assert go_to(world, "01:00") == (1, 0)
    assert (world.job("3").waits_for, world.job("3").scheduled_by) == (["2"], "1")
    finish_run(world)
    world.restart()
    assert go_to(world, "01:00") == (1, 0)
    assert go_to(world, "02:00") == (2, 0)
    assert world.job("5").waits_for == ["4"]


def test_it_skips_while_its_last_run_goes_on_or_it_is_held_or_the_queue_is_full(world, monkeypatch):
    go_to(world, "01:00")
    world.run("ok")
    assert go_to(world, "02:00") == (1, 1)
    assert world.job("1").reason.endswith("job 3 of the run before had not ended")
    world.run("failed")
    world.change(Change.HOLD, "1")
    assert go_to(world, "03:00") == (1, 2)
    world.change(Change.RELEASE, "1")
    with monkeypatch.context() as patch:
        patch.setattr(limits, "UNFINISHED_REPLICAS", 2)
        assert go_to(world, "04:00") == (1, 3)
    assert go_to(world, "05:00") == (2, 3)


def test_the_runs_that_it_missed_are_made_up_by_one(world):
    world.now = at("2030-01-01T07:10Z")
    world.restart()
    assert go_to(world, "07:10") == (1, 0)
    assert world.job("1").schedule.next_at == at("2030-01-01T08:00Z")


def test_a_clock_that_is_set_back_repeats_no_run_unless_it_was_far_out(world):
    go_to(world, "09:00")
    finish_run(world)
    world.queue.clock_stepped(-2 * 3600)
    assert [go_to(world, time) for time in ("07:00", "08:00", "09:00")] == 3 * [(1, 0)]
    world.queue.clock_stepped(-8 * 3600)
    assert [go_to(world, time) for time in ("01:00", "02:00")] == [(1, 0), (2, 0)]


def test_an_update_reaches_later_runs_and_a_kill_leaves_the_present_one(world):
    world.change(Change.UPDATE, "1", priority=7)
    assert world.change(Change.KILL, selector={"states": [WAITING]}) == []
    go_to(world, "01:00")
    world.kill("1")
    assert go_to(world, "05:00") == (1, 0)
    assert (world.job("3").spec.priority, world.job("3").state) == (7, WAITING)


@pytest.mark.parametrize(
    ("cron", "start", "times"),
    [
        ("30 2 * * *", "2030-03-30T12:00Z", ["2030-03-31T03:00+02:00", "2030-04-01T02:30+02:00"]),
        ("30 2 * * *", "2030-10-26T12:00Z", ["2030-10-27T02:30+02:00", "2030-10-28T02:30+01:00"]),
        ("30 2 * * *", "2030-10-27T02:10+01:00", ["2030-10-28T02:30+01:00"]),
        ("30 * * * *", "2030-10-27T02:00+02:00", ["2030-10-27T00:30Z", "2030-10-27T01:30Z"]),
    ],
)
def test_when_the_clocks_change_a_daily_run_is_still_made_once(cron, start, times):
    schedule = checked_schedule(cron, "Europe/Berlin", [], at(start))
    for time in times:
        assert schedule.due_at == at(time)
        schedule.due_at = next_time(schedule, schedule.due_at)


@pytest.mark.parametrize(
    ("cron", "zone", "problem"),
    [
        ("61 * * * *", "UTC", "has a bad minute"),
        ("0 0 31 2 *", "UTC", "has a bad day-of-month"),
        ("0 0 */30 2 MON#2", "UTC", "matches no date"),
        ("* * * * * *", "UTC", "does not have five fields"),
        ("", "UTC", "does not have five fields"),
        ("@daily", "Berlin", "no time zone 'Berlin'"),
    ],
)
def test_a_wrong_schedule_is_refused(cron, zone, problem):
    with pytest.raises(Invalid, match=problem):
        checked_schedule(cron, zone, [], at("2030-01-01T00:00Z"))
