"""What the pages show of jobs. The queue is asked in the viewer's name."""

import asyncio
import shlex
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import TypeVar

from aiohttp import web
from google.protobuf.message import Message

from prorata_core import limits
from prorata_core.errors import Unavailable
from prorata_core.listing import found_from_wire, query_to_wire
from prorata_core.presenters import Json
from prorata_core.presenters.cluster import node_name
from prorata_core.presenters.jobs import job_json, launch_json
from prorata_core.wire import browse_pb2, jobs_pb2
from prorata_master.server.http.dashboard.actions import job_actions
from prorata_master.server.http.dashboard.lists import found_json, query_of, shortened, whole_number
from prorata_master.server.http.site import Site

M = TypeVar("M", bound=Message)

_BROWSE = "/prorata.v1.browse.Browse"
_PATIENCE_SECONDS = 15.0
_TRAITS = ("gang", "preemptible", "ray", "service", "interactive")


class JobData:
    def __init__(self, site: Site) -> None:
        self._site = site

    async def jobs(self, request: web.Request) -> Json:
        query = query_to_wire(query_of(request, ("state", "role", "owner")))
        found = await self._ask(request, "FindJobs", query, browse_pb2.FoundJobs)
        page = found_json(found_from_wire(found.extent, found.jobs), map(_row, found.jobs))
        return page | {"history": limits.FINISHED_REPLICAS}

    async def job(self, request: web.Request) -> Json:
        asked = browse_pb2.Inspection(
            job_id=request.query.get("id", ""),
            launches=query_to_wire(query_of(request, ("state", "host"))),
            rank=whole_number(request, "replica", 0) if request.query.get("replica") else None,
            attempt=whole_number(request, "attempt", 0),
            task_id=request.query.get("task"),
        )
        found = await self._ask(request, "Inspect", asked, browse_pb2.Inspected)
        job, spec, viewer = found.job, found.job.spec, self._site.principal(request)
        launches = found_from_wire(found.extent, job.launches)
        return job_json(job) | {
            "command": shlex.join(spec.command),
            "traits": [trait for trait in _TRAITS if getattr(spec, trait)],
            "constraints": list(spec.constraints),
            "volumes": [mount.volume_id for mount in spec.volumes],
            "retries": spec.retries,
            "restart_reason": job.restart_reason,
            "dependencies": [_dependency(each) for each in found.dependencies],
            "used": {f.name: getattr(found.used, f.name) for f in found.used.DESCRIPTOR.fields},
            "launches": found_json(launches, map(self._launch, job.launches)),
            "unlisted": found.unlisted,
            "culprit": self._launch(found.culprit) if found.HasField("culprit") else None,
            "failed_replicas": found.failed_replicas,
            "opened": self._launch(found.opened) if found.HasField("opened") else None,
            "attempts": found.attempts,
            "actions": job_actions(viewer, job),
            "readable": viewer.may_touch(job.owner),
        }

    def _launch(self, launch: jobs_pb2.Job.Launch) -> Json:
        """The queue knows a node by its host, and the other pages by its name."""
        agent = self._site.engine.core.state.agents.get(launch.agent_id)
        return launch_json(launch) | {"node": node_name(agent.info) if agent else launch.hostname}

    async def _ask(self, request: web.Request, method: str, asked: Message, kind: type[M]) -> M:
        answers = ask_queue(self._site, request, f"{_BROWSE}/{method}", asked, kind)
        [answer] = await all_of(answers)
        return answer


async def all_of(answers: AsyncGenerator[M, None]) -> list[M]:
    """It gives up before the browser does, which would blame the master."""
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS):
            return [answer async for answer in answers]
    except TimeoutError:
        raise Unavailable("the job queue is not answering") from None


async def ask_queue(
    site: Site, request: web.Request, method: str, asked: Message, kind: type[M]
) -> AsyncGenerator[M, None]:
    answers = site.jobs.call(method, asked.SerializeToString(), site.principal(request))
    async with aclosing(answers):
        async for answer in answers:
            yield kind.FromString(answer)


def _row(job: jobs_pb2.Job) -> Json:
    return job_json(job) | {"command": shortened(shlex.join(job.spec.command)), "ranks": None}


def _dependency(dependency: browse_pb2.Inspected.Dependency) -> Json:
    return {
        "id": dependency.job_id,
        "condition": dependency.condition,
        "name": dependency.name,
        "state": jobs_pb2.State.Name(dependency.state).lower(),
    }
