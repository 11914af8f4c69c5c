"""From a submission to a job in the queue."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import NamedTuple

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.errors import Invalid, NotFound, Unsupported, about, quoted
from prorata_core.roles import check_role, is_within
from prorata_core.units import MILLI
from prorata_core.wire import jobs_pb2
from prorata_core.wire.bookings_pb2 import Booking
from prorata_core.wire.jobs_pb2 import Pipeline, Spec
from prorata_core.wire.master_pb2 import Response
from prorata_jobs.core import admission, memory, pipelines, views
from prorata_jobs.core.dry_run import DryRun, delay_of
from prorata_jobs.core.model import Job, Schedule, Step
from prorata_jobs.core.rights import Right
from prorata_jobs.core.role_defaults import with_defaults
from prorata_jobs.core.schedules import checked_schedule
from prorata_jobs.core.spec import checked_spec, dependencies_of
from prorata_jobs.service.cluster_facts import ClusterFacts
from prorata_jobs.service.scheduler import JobScheduler
from prorata_jobs.service.slices import JOBS_AT_A_TIME, made_in_slices
from prorata_jobs.service.storage import Storage

_log = logging.getLogger("prorata.jobs")

_JUST_ASKED_SECONDS = 5.0

_Work = Callable[[str], Coroutine[None, None, list[Job]]]


class _Admitted(NamedTuple):
    place: int
    """Its index among the steps as they were given."""
    step: Step
    booking: Booking | None


class Intake:
    def __init__(self, storage: Storage, scheduler: JobScheduler, facts: ClusterFacts) -> None:
        self._storage = storage
        self._scheduler = scheduler
        self._facts = facts
        self._under_way: dict[tuple[str, str], asyncio.Task[list[Job]]] = {}

    async def submit(self, submission: jobs_pb2.Submission, caller: Principal) -> Job:
        pipeline = Pipeline(steps=[Pipeline.Step(spec=submission.spec)])
        if data := submission.working_dir:
            pipeline.working_dirs.append(data)
            pipeline.steps[0].working_dir = 0
        work = partial(self._take_in, pipeline, caller)
        return (await self._once(caller.name, submission.key, work))[0]

    async def submit_all(self, pipeline: Pipeline, caller: Principal) -> list[Job]:
        return await self._once(caller.name, pipeline.key, partial(self._take_in, pipeline, caller))

    async def rerun(self, repetition: jobs_pb2.Repetition, caller: Principal) -> Job:
        """The new job is its owner's. As an operator's, it would run with an operator's rights."""
        earlier = self._storage.queue.jobs.get(repetition.job_id)
        owner = earlier.owner if earlier and caller.may_touch(earlier.owner) else caller.name
        work = partial(self._repeat, repetition, caller)
        return (await self._once(owner, repetition.key, work))[0]

    async def dry_run(self, pipeline: Pipeline, caller: Principal) -> list[jobs_pb2.Job]:
        admitted = await self._admit_all([step.spec for step in pipeline.steps], caller)
        steps, now = [each.step for each in admitted], self._storage.now()
        schedule = self._schedule_of(pipeline, steps, caller)
        self._storage.queue.check_room(caller.name, [step.spec for step in steps])
        delays = [delay_of(each.booking, schedule, now) for each in admitted]
        forecast = DryRun(steps, caller.name, self._named_jobs(steps, caller), delays)
        return forecast.answers(await self._facts.what_if(forecast.questions()), now)

    def knows(self, caller: Principal, key: str) -> bool:
        """Whether a submission with that key would be taken for one that was made before."""
        which = caller.name, key
        return which in self._under_way or bool(self._storage.queue.catalog.submitted(*which))

    async def _once(self, owner: str, key: str, work: _Work) -> list[Job]:
        """It runs to its end even if the caller goes, who may then ask again with the same key."""
        key = key or secrets.token_hex(16)
        if not isinstance(key, str) or len(key) > limits.NAME_LENGTH:
            raise Invalid(f"a job's key is text of at most {limits.NAME_LENGTH} characters")
        which = owner, key
        if which not in self._under_way:
            if jobs := self._storage.queue.catalog.submitted(owner, key):
                return jobs
            self._under_way[which] = asyncio.create_task(work(key))
            self._under_way[which].add_done_callback(lambda _: self._under_way.pop(which))
        return await asyncio.shield(self._under_way[which])

    async def _take_in(self, pipeline: Pipeline, caller: Principal, key: str) -> list[Job]:
        admitted = await self._admit_all([step.spec for step in pipeline.steps], caller)
        schedule = self._schedule_of(pipeline, [each.step for each in admitted], caller)
        archives = self._storage.archives
        with contextlib.ExitStack() as uploads:
            digests: dict[int, str] = {}
            for index, step, _ in admitted:
                if not (given := pipeline.steps[index]).HasField("working_dir"):
                    continue
                if (place := given.working_dir) >= len(pipeline.working_dirs):
                    raise Invalid(f"a job names working directory {place}, which was not sent")
                if place not in digests:
                    digests[place] = await archives.keep(pipeline.working_dirs[place], caller.name)
                    uploads.callback(archives.release, digests[place], caller.name)
                step.working_dir = digests[place]
            self._storage.audited.check(caller, self._storage.now(), len(admitted))
            jobs = await self._number(admitted, caller.name, schedule, pipeline.name)
            return await self._queue(jobs, caller, key)

    async def _repeat(
        self, repetition: jobs_pb2.Repetition, caller: Principal, key: str
    ) -> list[Job]:
        earlier = views.find(self._storage.queue, repetition.job_id, caller, Right.OWN)
        spec = pipelines.spec_to_repeat(earlier, repetition)
        admitted = await self._admit_all([spec], caller, sized=True)
        if earlier.working_dir and not self._storage.archives.size(earlier.working_dir):
            raise NotFound(
                f"the working directory of job {earlier.id} is no longer kept; submit it afresh"
            )
        admitted[0].step.working_dir = earlier.working_dir
        self._storage.audited.check(caller, self._storage.now(), 1)
        [job] = await self._number(admitted, earlier.owner)
        job.rerun_of = earlier.id
        return await self._queue([job], caller, key)

    async def _number(
        self,
        admitted: Sequence[_Admitted],
        owner: str,
        schedule: Schedule | None = None,
        name: str = "",
    ) -> list[Job]:
        queue, steps = self._storage.queue, [each.step for each in admitted]
        now, secret = self._storage.now(), secrets.token_hex(32)
        if schedule:
            spec = pipelines.copy_of(steps[0].spec)
            spec.name = name or spec.name
            number = queue.number_for(checked_spec(spec), owner=owner)
            return [Job(number, owner, spec, now, ray_token=secret, schedule=schedule)]
        first = queue.number_for(*(step.spec for step in steps), owner=owner)
        for _, step, booking in admitted:
            if booking:
                self._facts.awaited_bookings[step.spec.role] = booking
        jobs = await made_in_slices(pipelines.each_job_from(steps, first, owner, now, secret))
        if len(jobs) >= JOBS_AT_A_TIME:
            queue.check_room(owner, [job.spec for job in jobs])  # Others may have come meanwhile.
        return jobs

    async def _queue(self, jobs: list[Job], caller: Principal, key: str) -> list[Job]:
        for job in jobs:
            job.key = key
        await self._storage.add(*jobs, caller=caller)
        self._scheduler.pass_on_orders()
        await made_in_slices(map(_log_arrival, jobs))
        return jobs

    def _schedule_of(
        self, pipeline: Pipeline, steps: Sequence[Step], caller: Principal
    ) -> Schedule | None:
        if not pipeline.HasField("schedule"):
            return None
        self._storage.queue.check_room(caller.name, [step.spec for step in steps], as_schedule=True)
        return checked_schedule(pipeline.schedule, pipeline.time_zone, steps, self._storage.now())

    def _named_jobs(self, steps: Sequence[Step], caller: Principal) -> dict[str, Job]:
        """The jobs in the queue that the steps wait for."""
        references = {each for step in steps for each in dependencies_of(step.spec)}
        ids = sorted(filter(pipelines.is_job_id, references))
        return {id: views.find_dependency(self._storage.queue, id, caller) for id in ids}

    async def _admit_all(
        self, given: Sequence[Spec], caller: Principal, *, sized: bool = False
    ) -> list[_Admitted]:
        """Each comes after those that it depends on. What is `sized` takes no role's defaults."""
        if not 1 <= len(given) <= limits.PIPELINE_JOBS:
            raise Invalid(f"there are {len(given):,} jobs; submit 1 to {limits.PIPELINE_JOBS:,}")
        if not caller.operator and (lack := (await self._facts.node_types()).lack_of_isolation):
            raise Unsupported(
                f"no node can run {caller.name}'s jobs, since {lack}; "
                "an operator must change that, or set agent.allow_unisolated"
            )
        admitted = []
        tree = await self._facts.role_tree.get()
        configs = admission.configs_in(tree)
        for index, original in enumerate(given):
            with about(f"job {quoted(str(original.name))}" if len(given) > 1 else ""):
                asked = original if sized else await self._sized(original, caller, configs)
                spec = checked_spec(asked)
                booking = await self._admit(spec, caller, tree, _JUST_ASKED_SECONDS if index else 0)
                if "mem" not in asked.resources.amounts:
                    await self._choose_memory(spec, booking)
            step = Step(spec, booked_by=booking.owner if booking else "")
            admitted.append(_Admitted(index, step, booking))
            if index:
                await asyncio.sleep(0)  # A long pipeline must not hold up other calls.
        order = pipelines.order_of([each.step.spec for each in admitted])
        if len(order) >= JOBS_AT_A_TIME:
            await asyncio.sleep(0)
        self._named_jobs([each.step for each in admitted], caller)
        return [admitted[index] for index in order]

    async def _sized(self, spec: Spec, caller: Principal, configs: admission.RoleConfigs) -> Spec:
        if not isinstance(spec.role, str) or not isinstance(spec.booking, str):
            return spec  # It is not UTF-8, for which it is about to be refused.
        booking = await self._facts.booking(spec.booking) if spec.booking else None
        role = booking.task_role if booking else check_role(spec.role or caller.default_role)
        return with_defaults(spec, role, configs)

    async def _admit(
        self, spec: Spec, caller: Principal, tree: Response.GetRoleTree, age_seconds: float
    ) -> Booking | None:
        """Settle the job's role, and return its booking if it has one."""
        configs = admission.configs_in(tree)
        booking = await self._booking_of(spec, configs)
        if booking:
            admission.join_booking(spec, booking, caller)
        spec.role = spec.role or caller.default_role
        caller.check_role(spec.role)
        admission.check_role_is_known(spec.role, tree)
        admission.check_limits(spec, configs)
        admission.apply_time_limits(spec, configs)
        if spec.volumes:
            admission.check_volumes(spec, await self._facts.volumes.get(age_seconds))
        return booking

    async def _choose_memory(self, spec: jobs_pb2.Spec, booking: Booking | None) -> None:
        tree = await self._facts.role_tree.get(_JUST_ASKED_SECONDS)
        present, past, usages, _ = await self._facts.node_types()
        nodes = memory.nodes_for(spec, present) or memory.nodes_for(spec, past)
        ceilings = memory.ceilings_of(spec, tree, booking)
        # What is free now says nothing of what a booking will have.
        vacancies = set() if booking else memory.vacancies_for(spec, usages)
        amount = memory.default_memory(spec, nodes, ceilings, vacancies)
        spec.resources.amounts["mem"] = amount / MILLI

    async def _booking_of(
        self, spec: jobs_pb2.Spec, configs: admission.RoleConfigs
    ) -> Booking | None:
        if spec.booking:
            if booking := await self._facts.booking(spec.booking):
                return booking
            raise NotFound(f"there is no booking {quoted(spec.booking)}; see `prorata book list`")
        # Naming a booking's role must not be a way round its owner.
        for name in admission.bookings_that_may_own(spec.role, configs):
            booking = await self._facts.booking(name)
            if booking and is_within(spec.role, booking.task_role):
                return None if admission.is_over(booking) else booking
        return None


def _log_arrival(job: Job) -> None:
    _log.info("job %s of %s is queued in %s", job.id, job.owner, job.spec.role)
