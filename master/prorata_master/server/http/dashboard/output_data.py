"""The output of one launch: its end for the job's page, and all of one stream as a file."""

import re
from collections.abc import AsyncGenerator
from contextlib import aclosing

from aiohttp import web

from prorata_core.errors import Invalid, ProrataError
from prorata_core.presenters import Json
from prorata_core.wire.jobs_pb2 import LogChunk, LogQuery
from prorata_master.server.http.dashboard.job_data import all_of, ask_queue
from prorata_master.server.http.dashboard.lists import whole_number
from prorata_master.server.http.site import Site

_STREAMS = {"stdout": LogChunk.STDOUT, "stderr": LogChunk.STDERR}
_TAIL_BYTES = 64 << 10
_MOST_TAIL_BYTES = 1 << 20
_PART_OF_A_LINE = re.compile(rb"\A[^\r\n]{0,1000}[\r\n]")
_FILE_HEADERS = {
    "Content-Type": "application/octet-stream",
    "Content-Disposition": "attachment",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class OutputData:
    def __init__(self, site: Site) -> None:
        self._site = site

    async def tail(self, request: web.Request) -> Json:
        most = min(whole_number(request, "bytes", _TAIL_BYTES), _MOST_TAIL_BYTES)
        chunks = await all_of(self._chunks(request, most))
        data, size = b"".join(chunk.data for chunk in chunks), chunks[-1].end if chunks else 0
        if cut := size > most and bool(data):
            data = _PART_OF_A_LINE.sub(b"", data)
        return {
            "text": data.decode(errors="replace"),
            "size": size,
            "cut": cut,
            "problems": [chunk.problem for chunk in chunks if chunk.problem],
        }

    async def download(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers=_FILE_HEADERS)
        try:
            async with aclosing(self._chunks(request, None)) as chunks:
                async for chunk in chunks:
                    await response.prepare(request)
                    await response.write(chunk.data or _as_line(chunk.problem))
        except ProrataError:
            if not (response.prepared and request.transport):
                raise
            # Only a broken connection keeps the browser from saving a part as if it were all.
            request.transport.abort()
        return response

    def _chunks(self, request: web.Request, tail: int | None) -> AsyncGenerator[LogChunk, None]:
        if (stream := request.query.get("stream", "stdout")) not in _STREAMS:
            raise Invalid("stream must be stdout or stderr")
        query = LogQuery(
            job_id=request.query.get("id", ""),
            rank=whole_number(request, "replica", 0),
            attempt=whole_number(request, "attempt", 0) or 1,
            stream=_STREAMS[stream],
            tail_bytes=tail,
        )
        return ask_queue(self._site, request, "/prorata.v1.jobs.Jobs/Logs", query, LogChunk)


def _as_line(problem: str) -> bytes:
    """A file must not seem whole if it is not. A gap has a note in its data, and an end has not."""
    return f"\nprorata: {problem}\n".encode() if problem else b""
