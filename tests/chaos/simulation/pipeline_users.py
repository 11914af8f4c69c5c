"""The users of a job storm who submit pipelines and schedules, and control their jobs."""

import asyncio
import random
from collections.abc import Coroutine, Mapping
from itertools import pairwise

from prorata_core.access import ADMIN
from prorata_core.wire import jobs_pb2
from prorata_core.wire.jobs_pb2 import Change, Spec
from prorata_jobs.core import pipelines, records
from prorata_jobs.core.model import Job, Schedule, Step
from prorata_jobs.core.schedules import next_time
from prorata_jobs.core.spec import CONDITIONS, checked_spec
from prorata_jobs.service import controls
from prorata_sim import Process
from tests.chaos.simulation.checker import require
from tests.chaos.simulation.ray_cluster import LEASE_SECONDS

# A storm is too short for minutes. The cron library also takes a field of seconds.
CRON = "*/8 * * * * *"
SCHEDULE_SECONDS = 45
STEPS = 4


class PipelineUsers:
    """They keep their own account of what they asked for, to hold against what then ran."""

    def __init__(self, storm, rng: random.Random) -> None:
        self.storm, self.service, self.rng = storm, storm.service, rng
        self.specs: dict[str, Spec] = {}
        """The steps of the pipeline, by name."""
        self.holds: list[tuple[str, float, float]] = []
        """A job, when its hold was confirmed, and when its release was first asked for."""
        self.schedule_id = ""

    def work(self) -> list[Coroutine]:
        return [self.run_pipeline(), self.run_schedule(), self.hold_a_sweep(), self.cut_short()]

    # Users

    async def run_pipeline(self) -> None:
        rng = self.rng
        for index in range(STEPS):
            earlier = rng.sample(sorted(self.specs), min(index, rng.choice([1, 1, 2])))
            spec = self.specs[f"step-{index}"] = _spec(f"step-{index}")
            for name in earlier:
                getattr(spec, rng.choice(["after", *CONDITIONS])).append(name)
        specs = rng.sample(list(self.specs.values()), STEPS)
        await self.submit("pipeline", [specs[index] for index in pipelines.order_of(specs)])

    async def run_schedule(self) -> None:
        self.schedule_id = await self.submit("schedule", [_spec("run")], scheduled=True)
        before, late_seconds = self.stored(self.schedule_id).schedule, 0
        for _ in range(SCHEDULE_SECONDS):
            await asyncio.sleep(1)
            schedule = self.stored(self.schedule_id).schedule
            turns = schedule.runs + schedule.skipped - before.runs - before.skipped
            require(bool(turns) == (schedule.due_at > before.due_at), "no run is lost", schedule)
            late = self.service.up and self.due_at() < self.storm.cluster.now
            before, late_seconds = schedule, late_seconds + 1 if late else 0
            require(late_seconds < 5, "no run is lost", schedule)
        self.storm.checker.kills_asked.add(self.schedule_id)
        await self.change(Change.KILL, self.schedule_id)

    async def hold_a_sweep(self) -> None:
        job_id = await self.submit("sweep", [_spec("sweep", replicas=3, max_parallel=1)])
        await self.change(Change.HOLD, job_id)
        held_at = self.storm.cluster.now
        self.storm.checker.requeues_asked.add(job_id)
        await self.change(Change.REQUEUE, job_id, key="once")
        await asyncio.sleep(self.rng.uniform(0, 20))
        self.holds.append((job_id, held_at, self.storm.cluster.now))
        await self.change(Change.RELEASE, job_id)

    async def cut_short(self) -> None:
        """The job ends only if its new limit reaches the agent."""
        spec = _spec("endless", time_limit_seconds=10**6, rerun_after_seconds=LEASE_SECONDS)
        job_id = await self.submit("limit", [spec])
        await asyncio.sleep(self.rng.uniform(0, 10))
        await self.change(Change.UPDATE, job_id, time_limit_seconds=45, priority=1)

    # Their calls

    async def submit(self, key: str, specs: list[Spec], scheduled: bool = False) -> str:
        async def take_in() -> Job:
            """As `Intake` does with jobs that it has admitted."""
            queue, now = self.service.queue, self.storm.cluster.now
            if known := queue.submitted("admin", key):
                return known
            steps = [Step(pipelines.copy_of(spec)) for spec in specs]
            jobs = pipelines.jobs_from(steps, queue.number_for(*specs), "admin", now, "")
            for job in jobs:
                job.key = key
                if scheduled:
                    job.schedule = Schedule(CRON, "UTC", steps)
                    job.schedule.due_at = next_time(job.schedule, now)
            await self.service.storage.add(*jobs)
            self.service.scheduler.pass_on_orders()
            return jobs[0]

        await asyncio.sleep(self.rng.uniform(0, 15))
        job_id = self.storm.checker.accepted[key] = (await self.storm.insist(take_in)).id
        return job_id

    async def change(self, action: int, job_id: str, **fields) -> None:
        async def ask() -> None:
            service = self.service
            if service.queue.jobs[job_id].result:
                await service.storage.save()
                return
            change = Change(action=action, selector={"job_ids": [job_id]}, **fields)
            pass_on = service.scheduler.pass_on_orders
            await controls.carry_out(change, ADMIN, {}, service.storage, pass_on)

        await self.storm.insist(ask)

    def due_at(self) -> float:
        return self.service.queue.jobs[self.schedule_id].schedule.due_at

    def stored(self, job_id: str) -> Job:
        key, stored = ("job", job_id), self.service.store.load()
        require(key in stored, "no accepted job is lost", job_id)
        return records.read_jobs({key: stored[key]})[0]

    # Checks

    def started(self, process: Process) -> None:
        processes = self.storm.checker.processes
        job = self.stored(process.env["PRORATA_JOB_ID"])
        for condition in CONDITIONS:
            for other in getattr(job.spec, condition):
                met = _meets(condition, self.stored(other))
                idle = not any(each.running for each in processes[other])
                require(met and idle, "no job starts before its dependencies are met", job)
        running = sum(each.running for each in processes[job.id])
        require(running <= (job.spec.max_parallel or running), "a sweep keeps its limit", job)

    def check_kept(self, jobs: Mapping[str, Job]) -> None:
        steps = [job.id for job in jobs.values() if job.key == "pipeline"]
        require(len(steps) in (0, STEPS), "a pipeline is stored whole or not at all", steps)

    def check_ends(self, jobs: Mapping[str, Job]) -> None:
        steps = {job.spec.name: job for job in jobs.values() if job.key == "pipeline"}
        for name, spec in self.specs.items():
            met = all(_meets(c, steps[other]) for c in CONDITIONS for other in getattr(spec, c))
            ran = bool(steps[name].started_at)
            require(met == ran, "a job runs if and only if its dependencies are met", steps[name])
            self.storm.seen["dependency met" if met else "dependency failed"] += name != "step-0"
        for job_id, since, until in self.holds:
            attempts = (attempt for group in jobs[job_id].groups for attempt in group.attempts)
            starts = [launch.started_at for attempt in attempts for launch in attempt.launches]
            require(not any(since < at < until for at in starts), "nothing held starts", starts)
        self.check_runs(jobs)

    def check_runs(self, jobs: Mapping[str, Job]) -> None:
        schedule = jobs[self.schedule_id].schedule
        runs = [job for job in jobs.values() if job.scheduled_by == self.schedule_id]
        for earlier, later in pairwise(runs):
            due_at = next_time(schedule, earlier.submitted_at)
            require(due_at <= later.submitted_at, "no run is made twice", (earlier, later))
            require(earlier.ended_at <= later.submitted_at, "runs do not overlap", (earlier, later))
        require(len(runs) <= schedule.runs, "no run is made twice", schedule)
        require(len(runs) >= schedule.runs, "no run is lost", schedule)
        self.storm.seen.update({"scheduled run": len(runs), "skipped run": schedule.skipped})


def _spec(name: str, **fields) -> Spec:
    resources = {"amounts": {"cpus": 0.1}}
    return checked_spec(
        Spec(name=name, command=[name], role="sales", resources=resources, **fields)
    )


def _meets(condition: str, job: Job) -> bool:
    ends = {
        "after": [jobs_pb2.SUCCEEDED],
        "after_failed": [jobs_pb2.FAILED, jobs_pb2.KILLED],
        "after_any": [jobs_pb2.SUCCEEDED, jobs_pb2.FAILED, jobs_pb2.KILLED],
    }
    return job.state in ends[condition]
