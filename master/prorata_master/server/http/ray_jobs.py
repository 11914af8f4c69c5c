"""The routes of Ray's Jobs API. The master says who is calling, and the job queue answers."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing

from aiohttp import web
from aiohttp.typedefs import Handler

from prorata_core import limits
from prorata_core.access import Principal
from prorata_core.errors import Denied, Invalid, OverLimit, ProrataError
from prorata_core.wire.ray_jobs_pb2 import Piece, Request
from prorata_master.server.http.site import Site

_SERVICE = "prorata.v1.ray_jobs.RayJobs"

_Texts = AsyncGenerator[str, None]
_Sender = Callable[[web.Request, str, _Texts], Awaitable[web.StreamResponse]]


def routes(site: Site) -> list[web.RouteDef]:
    def relay(method: str, send: _Sender = _as_body) -> Handler:
        async def handle(request: web.Request) -> web.StreamResponse:
            async with aclosing(_ask(site, site.principal(request), method, request)) as texts:
                # A refusal comes before the first piece, while it can still be the status.
                return await send(request, await anext(texts), texts)

        return handle

    return [
        web.get("/api/version", relay("Version")),
        web.get("/api/packages/gcs/{name}", relay("FindPackage")),
        web.put("/api/packages/gcs/{name}", relay("PutPackage")),
        web.post("/api/jobs/", relay("Submit")),
        web.get("/api/jobs/", relay("List")),
        web.get("/api/jobs/{name}", relay("Get")),
        web.delete("/api/jobs/{name}", relay("Delete")),
        web.post("/api/jobs/{name}/stop", relay("Stop")),
        web.get("/api/jobs/{name}/logs", relay("Logs")),
        web.get("/api/jobs/{name}/logs/tail", relay("Tail", _as_websocket), allow_head=False),
    ]


async def _ask(site: Site, caller: Principal, method: str, request: web.Request) -> _Texts:
    name = request.match_info.get("name", "").encode(errors="replace")
    call = Request(name=name.decode(), body=await _read(site, caller, request))
    answers = site.jobs.call(f"/{_SERVICE}/{method}", call.SerializeToString(), caller)
    try:
        async with aclosing(answers):
            async for answer in answers:
                yield Piece.FromString(answer).text
    except Denied as refusal:
        # Ray's client takes any 403 for a wrong token, and tells its user to replace that.
        raise Invalid(str(refusal)) from None


async def _read(site: Site, caller: Principal, request: web.Request) -> bytes:
    if not request.body_exists:
        return b""
    most = limits.WORKING_DIR_BYTES
    if (size := request.content_length or most) <= most:
        with site.jobs.uploading(caller, size):
            if len(body := await request.read()) <= most:
                return body
    raise OverLimit(
        f"the upload passes {most >> 20} MiB zipped; "
        "leave some out with `excludes`, or put data on a volume"
    )


async def _as_body(request: web.Request, first: str, rest: _Texts) -> web.StreamResponse:
    response = web.StreamResponse(headers={"X-Content-Type-Options": "nosniff"})
    response.content_type = "application/json"
    await response.prepare(request)
    if request.method != "HEAD":
        await response.write(first.encode())
        await _pass_on(request, rest, lambda text: response.write(text.encode()))
    return response


async def _as_websocket(request: web.Request, first: str, rest: _Texts) -> web.StreamResponse:
    socket = web.WebSocketResponse(compress=False)
    await socket.prepare(request)
    # Only reading notices that the client has closed its end.
    tasks = [
        asyncio.create_task(_pass_on(request, rest, socket.send_str)),
        asyncio.create_task(_until_closed(socket)),
    ]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    await socket.close()
    return socket


async def _until_closed(socket: web.WebSocketResponse) -> None:
    async for _ in socket:
        pass


async def _pass_on(
    request: web.Request, texts: _Texts, send: Callable[[str], Awaitable[None]]
) -> None:
    try:
        async for text in texts:
            if text:
                await send(text)
    except BaseException as error:
        # Ray's client takes any orderly close for the job's end, and would exit with 0.
        if request.transport:
            request.transport.abort()
        if not isinstance(error, ProrataError | ConnectionError):
            raise
