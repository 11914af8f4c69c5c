"""What every HTTP handler works with."""

from dataclasses import dataclass

from aiohttp import web

from prorata_core.access import Principal
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.server.engine import Engine
from prorata_master.server.http.auth import authenticate
from prorata_master.server.jobs_relay import JobsRelay


@dataclass(frozen=True, slots=True)
class Site:
    engine: Engine
    jobs: JobsRelay
    host: str
    """The name by which others reach the master."""

    def principal(self, request: web.Request) -> Principal:
        return authenticate(self.engine, request)

    async def ask(self, request: web.Request, kind: "Call.Type.ValueType") -> Response:
        """A query that takes no arguments, in the caller's name."""
        return await self.engine.execute(self.principal(request), Call(type=kind))
