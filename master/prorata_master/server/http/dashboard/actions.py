"""What the pages may change. Each sends the message that the CLI would, along the same way."""

from contextlib import aclosing

from aiohttp import web
from google.protobuf.message import Message

from prorata_core.access import Principal
from prorata_core.errors import Denied
from prorata_core.mesos_http import read_message
from prorata_core.presenters import Json
from prorata_core.wire import jobs_pb2
from prorata_core.wire.master_pb2 import Call
from prorata_master.server.http.site import Site

_ENDED = (jobs_pb2.SUCCEEDED, jobs_pb2.FAILED, jobs_pb2.KILLED)
_NODE_CALLS = (Call.DRAIN_AGENT, Call.DEACTIVATE_AGENT, Call.REACTIVATE_AGENT)


def job_actions(viewer: Principal, job: jobs_pb2.Job) -> list[str]:
    """The buttons that a job has. The queue still decides when one is pressed."""
    if job.state in _ENDED:
        return ["rerun"] if viewer.may_touch(job.owner) else []
    if not viewer.may_manage(job.owner, job.spec.role):
        return []
    if job.state == jobs_pb2.STOPPING:
        return ["kill"]
    if not job.held_by:
        return ["hold", "reprioritise", "kill"]
    return [*["release"] * viewer.may_lift_hold(job.held_by), "reprioritise", "kill"]


class Actions:
    """A sign-in may end while a slow body arrives, so the caller is looked up afterwards."""

    def __init__(self, site: Site) -> None:
        self._site = site

    async def control(self, request: web.Request) -> Json:
        change = await read_message(request, jobs_pb2.Change)
        changed = jobs_pb2.Changed.FromString(await self._ask_queue(request, "Control", change))
        return {"changed": list(changed.job_ids), "running": list(changed.running)}

    async def rerun(self, request: web.Request) -> Json:
        repetition = await read_message(request, jobs_pb2.Repetition)
        job = jobs_pb2.Job.FromString(await self._ask_queue(request, "Rerun", repetition))
        return {"id": job.id}

    async def operate(self, request: web.Request) -> Json:
        call = await read_message(request, Call)
        cancels = call.type == Call.BOOKINGS and call.bookings.type == call.bookings.CANCEL
        if not (cancels or call.type in _NODE_CALLS):
            raise Denied("the dashboard can only drain or resume a node, or cancel a booking")
        await self._site.engine.execute(self._site.principal(request), call)
        return {}

    async def _ask_queue(self, request: web.Request, method: str, message: Message) -> bytes:
        path, caller = f"/prorata.v1.jobs.Jobs/{method}", self._site.principal(request)
        async with aclosing(
            self._site.jobs.call(path, message.SerializeToString(), caller)
        ) as call:
            [answer] = [answer async for answer in call]
        return answer
