"""POST /api/v1 and /files. The agent holds no keys, so it asks the master about each caller."""

import asyncio
import re
import stat
from typing import Any

import grpc
from aiohttp import web

from prorata_agent.core import Agent
from prorata_agent.core.history import Subject
from prorata_agent.sandboxes import reading
from prorata_agent.sandboxes.layout import Sandbox, Sandboxes
from prorata_core import limits, mesos_http, rpc
from prorata_core.endpoint import Endpoint, check_token
from prorata_core.errors import Invalid, NotFound, Unauthenticated, Unsupported, quoted
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import master_pb2
from prorata_core.wire.agent_pb2 import Call, Response
from prorata_core.wire.master_pb2_grpc import OperatorStub

_VIRTUAL_PATH = re.compile(r"/frameworks/([^/]+)/executors/([^/]+)/runs/latest(?:/(.*))?", re.S)
_MASTER_TIMEOUT_SECONDS = 30.0
# What a task wrote must never run as a page of this origin.
_INERT = {"X-Content-Type-Options": "nosniff", "Content-Security-Policy": "sandbox"}


class OperatorApi:
    def __init__(self, core: Agent, sandboxes: Sandboxes, master: Endpoint) -> None:
        self._core = core
        self._sandboxes = sandboxes
        self._master = master

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/api/v1", self._call),
            web.route("*", "/health", _health),
            web.route("*", "/version", _version),
            web.route("*", "/files/read", self._read),
            web.route("*", "/files/browse", self._browse),
            web.route("*", "/files/download", self._download),
        ]

    async def _call(self, request: web.Request) -> web.Response:
        await self._ask_master(request, master_pb2.Call(type=master_pb2.Call.GET_VERSION))
        call = await mesos_http.read_message(request, Call)
        if call.type == Call.GET_HEALTH:
            response = Response(type=Response.GET_HEALTH)
            response.get_health.healthy = True
        elif call.type == Call.GET_VERSION:
            response = Response(type=Response.GET_VERSION)
            response.get_version.version_info.version = mesos_http.MESOS_VERSION
        elif call.type == Call.LIST_FILES:
            response = Response(type=Response.LIST_FILES)
            response.list_files.SetInParent()
            response.list_files.file_infos.extend(await self._list(request, call.list_files.path))
        elif call.type == Call.READ_FILE:
            asked = call.read_file
            length = asked.length if asked.HasField("length") else limits.FILE_READ_BYTES
            place = await self._locate(request, asked.path)
            response = Response(type=Response.READ_FILE)
            part = await asyncio.to_thread(reading.read_part, *place, asked.offset, length)
            response.read_file.size, response.read_file.data = part.size, part.data
        else:
            raise Unsupported("an agent serves GET_HEALTH, GET_VERSION, LIST_FILES and READ_FILE")
        return mesos_http.respond(request, response)

    async def _read(self, request: web.Request) -> web.Response:
        """With no offset, or -1, the answer's offset is the size of the file."""
        place = await self._locate(request, request.query.get("path", ""))
        offset, length = _number(request, "offset"), _number(request, "length")
        length = 0 if offset < 0 else limits.FILE_READ_BYTES if length < 0 else length
        _, data, size = await asyncio.to_thread(reading.read_part, *place, max(offset, 0), length)
        offset = size if offset < 0 else min(offset, size)
        answer = {"data": data.decode(errors="replace"), "offset": offset}
        return web.json_response(answer, headers=_INERT)

    async def _browse(self, request: web.Request) -> web.Response:
        entries = await self._list(request, request.query.get("path", ""))
        return web.json_response([_as_ls_shows(entry) for entry in entries], headers=_INERT)

    async def _download(self, request: web.Request) -> web.StreamResponse:
        sandbox, path = await self._locate(request, request.query.get("path", ""))
        name = re.sub(r"[^A-Za-z0-9_.-]", "_", path.rpartition("/")[2])
        disposition = {"Content-Disposition": f'attachment; filename="{name}"'}
        response = web.StreamResponse(headers=_INERT | disposition)
        response.content_type = "application/octet-stream"
        offset, most = 0, limits.FILE_READ_BYTES
        part = await asyncio.to_thread(reading.read_part, sandbox, path, offset, most)
        await response.prepare(request)
        while part.data and request.method != "HEAD":
            await response.write(part.data)
            offset += len(part.data)
            part = await asyncio.to_thread(reading.read_part, sandbox, path, offset, most)
        return response

    async def _list(self, request: web.Request, asked: str) -> list[pb.FileInfo]:
        sandbox, path = await self._locate(request, asked)
        entries = await asyncio.to_thread(reading.list_directory, sandbox, path)
        top = asked.removesuffix(path).rstrip("/")
        for entry in entries:
            entry.path = f"{top}/{entry.path.removeprefix('./')}"
        return entries

    async def _locate(self, request: web.Request, asked: str) -> tuple[Sandbox, str]:
        """The sandbox and the path in it, if the master lets the caller see that sandbox."""
        subject, sandbox, path = self._resolve(asked)
        if subject is None or sandbox is None:
            await self._ask_master(request, master_pb2.Call(type=master_pb2.Call.GET_VERSION))
            raise NotFound(f"{quoted(asked, 200)} is in no sandbox of this agent")
        call = master_pb2.Call(type=master_pb2.Call.LIST_FILES)
        call.list_files.path = path
        call.list_files.sandbox.framework_id.value = subject.framework_id
        call.list_files.sandbox.task_id.value = subject.id
        call.list_files.sandbox.agent_id.value = self._core.info.id.value
        await self._ask_master(request, call)
        return self._sandboxes[sandbox], path

    def _resolve(self, asked: str) -> tuple[Subject | None, str | None, str]:
        if match := _VIRTUAL_PATH.fullmatch(asked):
            subject = Subject(match[1], match[2])
            return subject, self._core.sandbox_of(match[1], match[2]), match[3] or ""
        sandbox, _, path = asked.removeprefix(self._sandboxes[""].files).partition("/")
        return self._core.sandbox_subject(sandbox), sandbox, path

    async def _ask_master(self, request: web.Request, call: master_pb2.Call) -> None:
        """Make the call with the caller's token, only to see whether it is refused."""
        token = check_token(mesos_http.credentials(request)[1])
        caller = Endpoint(self._master.address, token, self._master.ca)
        try:
            async with rpc.open_channel(caller) as channel:
                execute: Any = OperatorStub(channel).Execute
                await execute(call, metadata=caller.metadata, timeout=_MASTER_TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as failure:
            error = rpc.error_from(failure)
            unknown = isinstance(error, Unauthenticated)
            raise mesos_http.token_refusal(token) if unknown else error from None


async def _health(request: web.Request) -> web.Response:
    return web.Response()


async def _version(request: web.Request) -> web.Response:
    return web.json_response({"version": mesos_http.MESOS_VERSION})


def _number(request: web.Request, name: str) -> int:
    text = request.query.get(name, "-1")
    if not re.fullmatch(r"-1|[0-9]{1,18}", text):
        raise Invalid(f"{name} is {quoted(text)}; use a number of bytes")
    return int(text)


def _as_ls_shows(entry: pb.FileInfo) -> dict[str, Any]:
    seconds = entry.mtime.nanoseconds // 10**9
    return mesos_http.to_json(entry) | {"mode": stat.filemode(entry.mode), "mtime": seconds}
