"""From a submission to a job in the queue."""

import asyncio
import logging
import secrets
import time

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.errors import Invalid, NotFound, ProrataError, quoted
from prorata_core.roles import is_within
from prorata_core.units import MILLI
from prorata_core.wire import jobs_pb2
from prorata_core.wire.bookings_pb2 import Booking
from prorata_jobs.core import admission, memory
from prorata_jobs.core.model import Job
from prorata_jobs.core.spec import checked_spec
from prorata_jobs.service.cluster_facts import ClusterFacts
from prorata_jobs.service.scheduler import JobScheduler
from prorata_jobs.service.storage import Storage

_log = logging.getLogger("prorata.jobs")

_JUST_ASKED_SECONDS = 5.0


class Intake:
    def __init__(self, storage: Storage, scheduler: JobScheduler, facts: ClusterFacts) -> None:
        self._storage = storage
        self._scheduler = scheduler
        self._facts = facts
        self._under_way: dict[tuple[str, str], asyncio.Task[Job]] = {}

    async def submit(self, submission: jobs_pb2.Submission, caller: Principal) -> Job:
        """It runs to its end even if the caller goes, who may then ask again with the same key."""
        key = submission.key or secrets.token_hex(16)
        if not isinstance(key, str) or len(key) > limits.NAME_LENGTH:
            raise Invalid(f"a job's key is text of at most {limits.NAME_LENGTH} characters")
        if job := self._storage.queue.submitted(caller.name, key):
            return job
        which = caller.name, key
        if which not in self._under_way:
            self._under_way[which] = asyncio.create_task(self._take_in(submission, caller, key))
            self._under_way[which].add_done_callback(lambda _: self._under_way.pop(which))
        return await asyncio.shield(self._under_way[which])

    async def _take_in(self, submission: jobs_pb2.Submission, caller: Principal, key: str) -> Job:
        spec = checked_spec(submission.spec)
        booking = await self._admit(spec, caller)
        if "mem" not in submission.spec.resources.amounts:
            await self._choose_memory(spec, booking)
        archives = self._storage.archives
        digest = await archives.keep(submission.working_dir) if submission.working_dir else ""
        try:
            job = Job(
                self._storage.queue.number_for(spec),
                caller.name,
                spec,
                submitted_at=time.time(),
                key=key,
                working_dir=digest,
                booked_by=booking.owner if booking else "",
                ray_token=secrets.token_hex(32) if spec.ray else "",
            )
            await self._storage.add(job)
        except ProrataError:
            if digest:
                archives.release(digest)
            raise
        _log.info("job %s of %s is queued in %s", job.id, job.owner, spec.role)
        self._scheduler.pass_on_orders()
        if booking:
            self._facts.awaited_bookings[spec.role] = booking
        return job

    async def _admit(self, spec: jobs_pb2.Spec, caller: Principal) -> Booking | None:
        """Settle the job's role, and return its booking if it has one."""
        tree = await self._facts.role_tree.get()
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
            admission.check_volumes(spec, await self._facts.volumes.get())
        return booking

    async def _choose_memory(self, spec: jobs_pb2.Spec, booking: Booking | None) -> None:
        tree = await self._facts.role_tree.get(_JUST_ASKED_SECONDS)
        present, past, usages = await self._facts.node_types()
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
