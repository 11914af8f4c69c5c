"""The gRPC service `prorata.v1.browse.Browse`, which serves the dashboard."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from functools import partial
from operator import attrgetter

from prorata_core.access import Principal
from prorata_core.listing import Facet, Listing, extent_to_wire, query_from_wire
from prorata_core.roles import lineage
from prorata_core.wire import browse_pb2, browse_pb2_grpc, jobs_pb2
from prorata_jobs.core import rights, views
from prorata_jobs.core.inspection import Run, Survey
from prorata_jobs.core.model import Job
from prorata_jobs.core.queue import JobQueue
from prorata_jobs.core.rights import Right
from prorata_jobs.service.calls import Context, relayed
from prorata_jobs.service.cluster_facts import ClusterFacts

_REASON_SECONDS = 1.0
_GROUPS_AT_ONCE = 200
_SEARCHED_ARGUMENTS = 100
_STATES = {number: name.lower() for name, number in jobs_pb2.State.items()}


def _job_text(job: Job) -> str:
    """It has nothing from the environment, which teammates may not read."""
    spec = job.spec
    command = " ".join(spec.command[:_SEARCHED_ARGUMENTS])
    return f"{job.number} {spec.name} {job.owner} {spec.role} {spec.booking} {command}"


def _states(job: Job) -> str:
    """A job that runs some of its replicas may be waiting with the rest."""
    state = _STATES[job.state]
    if job.result:
        return state
    return state + " waiting" * bool(job.waiting) + " held" * bool(job.held_by)


def _seconds(job: Job) -> float:
    return (job.ended_at or time.time()) - (job.started_at or job.submitted_at)


def _run_text(run: Run) -> str:
    launch = run.launch
    return f"{launch.rank} {launch.hostname} {launch.agent_id} {launch.state} {launch.message}"


_JOBS = Listing[Job](
    text=_job_text,
    sorts={
        "id": attrgetter("number"),
        "name": lambda job: job.spec.name.casefold(),
        "state": lambda job: _STATES[job.state],
        "role": attrgetter("spec.role"),
        "owner": attrgetter("owner"),
        "priority": attrgetter("spec.priority"),
        "replicas": attrgetter("spec.replicas"),
        "time": _seconds,
    },
    default_sort="-id",
    facets={
        "state": Facet(_states, str.split),
        "role": Facet(attrgetter("spec.role"), lineage),
        "owner": Facet(attrgetter("owner")),
    },
)
_LAUNCHES = Listing[Run](
    text=_run_text,
    sorts={
        "state": attrgetter("concern"),
        "replica": attrgetter("launch.rank", "attempt"),
        "attempt": attrgetter("attempt"),
        "exit": lambda run: run.launch.exit_code or 0,
        "host": attrgetter("launch.hostname"),
        "time": lambda run: (run.launch.ended_at or time.time()) - run.launch.started_at,
        "cpu": attrgetter("cpu_seconds"),
        "memory": attrgetter("peak_memory_bytes"),
    },
    default_sort="state",
    facets={
        "state": Facet(attrgetter("launch.state")),
        "host": Facet(attrgetter("launch.hostname")),
    },
)


class BrowseService(browse_pb2_grpc.BrowseServicer):
    def __init__(self, queue: JobQueue, facts: ClusterFacts, relay_key: str) -> None:
        self._queue = queue
        self._facts = facts
        self._relay_key = relay_key

    async def FindJobs(self, request: browse_pb2.Query, context: Context) -> browse_pb2.FoundJobs:
        async with relayed(context, self._relay_key) as caller:
            newest_first = [*reversed(self._queue.jobs.values())]
            visible = partial(rights.allows, caller, right=Right.SEE)
            found = await _JOBS.find(newest_first, query_from_wire(request), visible)
            jobs = await self._summaries(found.items)
            return browse_pb2.FoundJobs(jobs=jobs, extent=extent_to_wire(found))

    async def Inspect(
        self, request: browse_pb2.Inspection, context: Context
    ) -> browse_pb2.Inspected:
        async with relayed(context, self._relay_key) as caller:
            job = views.find(self._queue, request.job_id, caller, Right.SEE)
            so_far = await self._facts.used_so_far(job)
            [summary] = await self._summaries([job])
            survey = Survey(job, request, so_far)
            for count, group in enumerate([*job.groups], 1):
                survey.add(group)
                if count % _GROUPS_AT_ONCE == 0:
                    await asyncio.sleep(0)
            answer = survey.result()
            found = await _LAUNCHES.find(survey.runs, query_from_wire(request.launches))
            answer.job.CopyFrom(summary)
            answer.job.launches.extend(run.message() for run in found.items)
            answer.extent.CopyFrom(extent_to_wire(found))
            answer.dependencies.extend(self._dependencies(job, caller))
            return answer

    def _dependencies(
        self, job: Job, caller: Principal
    ) -> Iterator[browse_pb2.Inspected.Dependency]:
        for condition in "after", "after_any", "after_failed":
            for job_id in getattr(job.spec, condition):
                entry = browse_pb2.Inspected.Dependency(job_id=job_id, condition=condition)
                other = self._queue.jobs.get(job_id)
                if other and rights.allows(caller, other, Right.SEE):
                    entry.name, entry.state = other.spec.name, other.state
                yield entry

    async def _summaries(self, jobs: Sequence[Job]) -> list[jobs_pb2.Job]:
        master_view = await self._facts.master_view(jobs, _REASON_SECONDS)
        summaries = [views.summary(self._queue, job, master_view) for job in jobs]
        for summary in summaries:
            summary.spec.ClearField("environment")
        return summaries
