"""The operator API: the cluster's state, roles, agents, volumes and sandboxes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Self, TypeAlias, cast

import grpc

from prorata_core import rpc
from prorata_core.endpoint import check_token
from prorata_core.resources import Kind, Resources, parse_resources
from prorata_core.resources.messages import resources_to_wire
from prorata_core.units import MILLI, parse_amount
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import master_pb2_grpc
from prorata_core.wire.master_pb2 import Call, Event, Response, RoleConfig
from prorata_core.wire.principals_pb2 import PrincipalInfo
from prorata_sdk.demand import Shape, amounts_to_wire, to_quantities
from prorata_sdk.offer import reserved_to
from prorata_sdk.principals import PrincipalCalls
from prorata_sdk.task import agent_id_to_wire, to_nanoseconds
from prorata_sdk.transport import RETRY_SECONDS
from prorata_sdk.usage import UsageCalls

_Amounts: TypeAlias = Shape | None


class Operator(PrincipalCalls, UsageCalls):
    """A client of the master, to be used in `async with`. A refusal is a `ProrataError`."""

    _open: "master_pb2_grpc.OperatorAsyncStub | None" = None

    async def __aenter__(self) -> Self:
        self._channel = rpc.open_channel(self.endpoint)
        self._open = cast(
            "master_pb2_grpc.OperatorAsyncStub", master_pb2_grpc.OperatorStub(self._channel)
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._open = None
        await self._channel.close()

    @property
    def _stub(self) -> "master_pb2_grpc.OperatorAsyncStub":
        if self._open is None:
            raise RuntimeError("the client is not open; use `async with Operator() as operator`")
        return self._open

    async def execute(self, call: Call, *, token: str | None = None) -> Response:
        """Any call. One whose answer is lost in a restart of the master is sent again.

        With `token`, it is made with another principal's rights.
        """
        caller = None if token is None else replace(self.endpoint, token=check_token(token))
        # With an id, the master knows a call that it has already carried out.
        identified = Call(request_id=secrets.token_hex(16))
        identified.MergeFrom(call)
        return await self._unary(self._stub.Execute, identified, caller)

    async def _ask_master(self, call: Call) -> Response:
        return await self.execute(call)

    async def events(self) -> AsyncIterator[Event]:
        """SUBSCRIBED with the whole state, then its changes. A reconnection starts over."""
        give_up_at = time.monotonic() + self._patience_seconds
        while True:
            stream = self._stub.Subscribe(
                Call(type=Call.SUBSCRIBE), metadata=self.endpoint.metadata
            )
            heard = False
            try:
                async for batch in stream:
                    heard = True
                    for event in batch.events:
                        yield event
            except grpc.aio.AioRpcError as failure:
                if not heard:
                    await self._wait_or_raise(failure, give_up_at)
                    continue
            finally:
                stream.cancel()
            await asyncio.sleep(RETRY_SECONDS)
            give_up_at = time.monotonic() + self._patience_seconds

    async def master(self) -> Response.GetMaster:
        """The master's address, version and start time, and whether it is still recovering."""
        return (await self.execute(Call(type=Call.GET_MASTER))).get_master

    async def principal(self) -> PrincipalInfo:
        """Whose token this is."""
        return (await self.execute(Call(type=Call.GET_PRINCIPAL))).get_principal

    async def metrics(self) -> dict[str, float]:
        """The master's metrics by name, such as `master/cpus_total`."""
        response = await self.execute(Call(type=Call.GET_METRICS))
        return {metric.name: metric.value for metric in response.get_metrics.metrics}

    async def agents(self) -> Response.GetAgents:
        """In `agents`, `lost_agents`, and `recovered_agents` while a new master awaits them."""
        return (await self.execute(Call(type=Call.GET_AGENTS))).get_agents

    async def frameworks(self) -> Response.GetFrameworks:
        """In `frameworks` and `completed_frameworks`. Only an operator sees those of others."""
        return (await self.execute(Call(type=Call.GET_FRAMEWORKS))).get_frameworks

    async def tasks(
        self, framework_id: str | None = None, *, completed: bool = True, limit: int | None = None
    ) -> Response.GetTasks:
        """In `tasks`, `unreachable_tasks` and `completed_tasks`: the newest `limit` of each."""
        which = Call.GetTasks(
            framework_id=_framework(framework_id), completed=completed, limit=limit
        )
        return (await self.execute(Call(type=Call.GET_TASKS, get_tasks=which))).get_tasks

    async def roles(self) -> Response.GetRoleTree:
        """Each role's settings and use in `roles`, and the cluster's `total`."""
        return (await self.execute(Call(type=Call.GET_ROLE_TREE))).get_role_tree

    async def providers(self) -> list[Response.GetProviders.Provider]:
        """An external one once, and a local one once for each agent that runs it."""
        return list((await self.execute(Call(type=Call.GET_PROVIDERS))).get_providers.providers)

    async def volumes(self) -> list[Response.GetVolumes.Volume]:
        """The volumes of the caller's roles, including any whose agent or provider is away."""
        return list((await self.execute(Call(type=Call.GET_VOLUMES))).get_volumes.volumes)

    async def explain(
        self, *, framework_id: str | None = None, role: str | None = None
    ) -> list[Response.Explain.Explanation]:
        """Why a framework's demand, or all demand in a role's subtree, is waiting."""
        which = Call.Explain(framework_id=_framework(framework_id), role=role)
        response = await self.execute(Call(type=Call.EXPLAIN, explain=which))
        return list(response.explain.explanations)

    async def set_role(
        self,
        role: str,
        *,
        weight: float | None = None,
        guarantee: _Amounts = None,
        limit: _Amounts = None,
        burst_revocable: bool | None = None,
        bookable: bool | None = None,
        min_run_seconds: float | None = None,
        default_time_limit_seconds: float | None = None,
        max_time_limit_seconds: float | None = None,
        usage_half_life_seconds: float | None = None,
        job_defaults: _Amounts = None,
    ) -> Response.UpdateRoles:
        """What is left out stays as it is. An empty quota, or a time of 0, is removed."""
        config = RoleConfig(
            role=role,
            weight=weight,
            guarantee=amounts_to_wire(guarantee),
            limit=amounts_to_wire(limit),
            burst_revocable=burst_revocable,
            bookable=bookable,
            min_run_seconds=min_run_seconds,
            default_time_limit_seconds=default_time_limit_seconds,
            max_time_limit_seconds=max_time_limit_seconds,
            usage_half_life_seconds=usage_half_life_seconds,
            job_defaults=amounts_to_wire(job_defaults),
        )
        return await self.update_roles(config)

    async def update_roles(self, *roles: RoleConfig) -> Response.UpdateRoles:
        """Apply all of these roles' settings, or none."""
        call = Call(type=Call.UPDATE_ROLES, update_roles=Call.UpdateRoles(roles=roles))
        return (await self.execute(call)).update_roles

    async def reset_role(self, role: str) -> Response.UpdateRoles:
        """Clear its settings. Unless the settings file names it, it no longer counts as set."""
        call = Call(type=Call.UPDATE_ROLES, update_roles=Call.UpdateRoles(reset=[role]))
        return (await self.execute(call)).update_roles

    async def reserve(self, agent_id: str, role: str, resources: Shape | Resources) -> None:
        """Keep unreserved `resources`, such as `cpus:2;ports:[80-80]`, on an agent for `role`."""
        reserve = Call.ReserveResources(
            agent_id=pb.AgentID(value=agent_id), resources=_reserved(resources, role)
        )
        await self.execute(Call(type=Call.RESERVE_RESOURCES, reserve_resources=reserve))

    async def unreserve(self, agent_id: str, role: str, resources: Shape | Resources) -> None:
        """Undo `reserve`."""
        unreserve = Call.UnreserveResources(
            agent_id=pb.AgentID(value=agent_id), resources=_reserved(resources, role)
        )
        await self.execute(Call(type=Call.UNRESERVE_RESOURCES, unreserve_resources=unreserve))

    async def create_volume(
        self,
        volume_id: str,
        role: str,
        size: str | float,
        *,
        shared: bool = False,
        agent_id: str | None = None,
        provider: str | None = None,
    ) -> None:
        """Reserve disk and make a volume of it: by default, on the agent with the most free."""
        create = Call.CreateNamedVolume(
            id=volume_id,
            role=role,
            size=parse_amount("disk", size) / MILLI,
            shared=shared,
            agent_id=agent_id_to_wire(agent_id),
            provider=provider,
        )
        await self.execute(Call(type=Call.CREATE_NAMED_VOLUME, create_named_volume=create))

    async def destroy_volume(
        self, volume_id: str, *, role: str | None = None, agent_id: str | None = None
    ) -> None:
        """Delete a volume and its data. `role` and `agent_id` are needed only where ids repeat."""
        destroy = Call.DestroyNamedVolume(
            id=volume_id, role=role, agent_id=agent_id_to_wire(agent_id)
        )
        await self.execute(Call(type=Call.DESTROY_NAMED_VOLUME, destroy_named_volume=destroy))

    async def drain(self, agent_id: str, *, max_grace_seconds: float | None = None) -> None:
        """Stop an agent's offers and kill its tasks."""
        drain = Call.DrainAgent(agent_id=pb.AgentID(value=agent_id))
        if max_grace_seconds is not None:
            drain.max_grace_period.FromNanoseconds(to_nanoseconds(max_grace_seconds))
        await self.execute(Call(type=Call.DRAIN_AGENT, drain_agent=drain))

    async def deactivate(self, agent_id: str) -> None:
        """Stop an agent's offers, and let its tasks finish."""
        which = Call.DeactivateAgent(agent_id=pb.AgentID(value=agent_id))
        await self.execute(Call(type=Call.DEACTIVATE_AGENT, deactivate_agent=which))

    async def resume(self, agent_id: str) -> None:
        """Undo `drain` or `deactivate`."""
        which = Call.ReactivateAgent(agent_id=pb.AgentID(value=agent_id))
        await self.execute(Call(type=Call.REACTIVATE_AGENT, reactivate_agent=which))

    async def mark_gone(self, agent_id: str) -> None:
        """Vouch that the tasks of an agent that is away have ended, so that they may run again."""
        gone = Call.MarkAgentGone(agent_id=pb.AgentID(value=agent_id), may_rejoin=True)
        await self.execute(Call(type=Call.MARK_AGENT_GONE, mark_agent_gone=gone))

    async def teardown(self, framework_id: str) -> None:
        """End a framework and its tasks."""
        which = Call.Teardown(framework_id=pb.FrameworkID(value=framework_id))
        await self.execute(Call(type=Call.TEARDOWN, teardown=which))

    async def list_files(
        self, framework_id: str, task_id: str, path: str = ".", *, agent_id: str | None = None
    ) -> list[pb.FileInfo]:
        """A directory of a task's sandbox. `agent_id` is as for `read_file`."""
        which = Call.ListFiles(path=path, sandbox=_sandbox(framework_id, task_id, agent_id))
        response = await self.execute(Call(type=Call.LIST_FILES, list_files=which))
        return list(response.list_files.file_infos)

    async def read_file(
        self,
        framework_id: str,
        task_id: str,
        path: str = "stdout",
        *,
        offset: int = 0,
        length: int | None = None,
        agent_id: str | None = None,
        as_written: bool = False,
    ) -> Response.ReadFile:
        """Up to 1 MiB of a file in a task's sandbox, and the file's whole size.

        `agent_id` is needed once the task has left the master's history. With `as_written`, an
        offset in `stdout` or `stderr` counts what was cut too, and the answer has `skipped`.
        """
        sandbox = _sandbox(framework_id, task_id, agent_id)
        which = Call.ReadFile(path=path, offset=offset, length=length, sandbox=sandbox)
        which.as_written = as_written
        return (await self.execute(Call(type=Call.READ_FILE, read_file=which))).read_file


def _reserved(resources: Shape | Resources, role: str) -> list[pb.Resource]:
    if isinstance(resources, str):
        resources = parse_resources(resources)
    elif not isinstance(resources, Resources):
        resources = Resources.of((Kind(name), n) for name, n in to_quantities(resources).items())
    return resources_to_wire(reserved_to(resources, role))


def _framework(framework_id: str | None) -> pb.FrameworkID | None:
    return pb.FrameworkID(value=framework_id) if framework_id else None


def _sandbox(framework_id: str, task_id: str, agent_id: str | None) -> Call.Sandbox:
    return Call.Sandbox(
        framework_id=_framework(framework_id),
        task_id=pb.TaskID(value=task_id),
        agent_id=agent_id_to_wire(agent_id),
    )
