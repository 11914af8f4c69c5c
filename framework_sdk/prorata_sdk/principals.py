"""The part of `Operator` that manages principals and reads the audit log."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import cast

from prorata_core.access import new_token, token_digest
from prorata_core.wire import jobs_pb2_grpc
from prorata_core.wire import principals_pb2 as pb
from prorata_core.wire.master_pb2 import Call, Response
from prorata_sdk.transport import Client


class PrincipalCalls(Client, ABC):
    @abstractmethod
    async def execute(self, call: Call) -> Response: ...

    async def principals(self, *names: str) -> list[pb.Listing.Account]:
        """These or all, by name. One that has been removed has `removed_at`."""
        call = Call(type=Call.GET_PRINCIPALS, get_principals=pb.ListQuery(names=names))
        return list((await self.execute(call)).get_principals.accounts)

    async def add_principal(
        self,
        name: str,
        *roles: str,
        operator: bool = False,
        lead: bool = False,
        user: str | None = None,
        reuse: bool = False,
    ) -> str:
        """Returns its token, which cannot be had again. `reuse` takes a removed one's name."""
        token = new_token()
        info = pb.PrincipalInfo(name=name, roles=roles, operator=operator, lead=lead, user=user)
        add = pb.Add(entry=pb.Entry(principal=info, token_sha256=token_digest(token)), reuse=reuse)
        await self.execute(Call(type=Call.ADD_PRINCIPAL, add_principal=add))
        return token

    async def set_principal(
        self,
        name: str,
        *,
        roles: Sequence[str] | None = None,
        operator: bool | None = None,
        lead: bool | None = None,
        user: str | None = None,
    ) -> None:
        """What is left out stays as it is, and so does its token. An empty `user` is removed."""
        listed = None if roles is None else pb.Update.Roles(roles=roles)
        update = pb.Update(name=name, roles=listed, operator=operator, lead=lead, user=user)
        await self.execute(Call(type=Call.UPDATE_PRINCIPAL, update_principal=update))

    async def rotate_token(self, name: str) -> str:
        """Returns the new token. The old one stops working at once."""
        token = new_token()
        rotate = pb.Rotate(name=name, token_sha256=token_digest(token))
        await self.execute(Call(type=Call.ROTATE_TOKEN, rotate_token=rotate))
        return token

    async def remove_principal(self, name: str) -> None:
        """Its token and those of its tasks stop working at once. Its jobs are held."""
        await self.execute(Call(type=Call.REMOVE_PRINCIPAL, remove_principal=pb.Remove(name=name)))

    async def audit(
        self,
        *,
        principal: str | None = None,
        since: float | None = None,
        until: float | None = None,
        limit: int = 100,
        jobs: bool = True,
    ) -> list[pb.AuditLog.Change]:
        """Who changed what, newest first. Without `jobs`, the job queue is not asked."""
        query = pb.AuditQuery(principal=principal, since=since, until=until, limit=limit)
        answer = await self.execute(Call(type=Call.GET_AUDIT, get_audit=query))
        changes = list(answer.get_audit.changes)
        if jobs:
            queue = cast("jobs_pb2_grpc.JobsAsyncStub", jobs_pb2_grpc.JobsStub(self._channel))
            changes += (await self._unary(queue.Audit, query)).changes
        return sorted(changes, key=lambda change: -change.at)[:limit]
