"""The gRPC service at which providers in other processes subscribe."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Mapping

import grpc

from prorata_agent.providers.remote import RemoteProvider
from prorata_agent.providers.roster import Roster, describe, log
from prorata_core import rpc
from prorata_core.endpoint import Endpoint, join_address
from prorata_core.errors import Conflict, Invalid, OverLimit, ProrataError, Unauthenticated
from prorata_core.mesos_http import mended
from prorata_core.provider_link import ENDPOINT_FILE
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.settings.providers import ProviderSettings, check_provider_name
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import resource_provider_pb2_grpc as service
from prorata_core.wire.resource_provider_pb2 import DESCRIPTOR, Call, Event

_HOST = "127.0.0.1"
_MOST_PROVIDERS = 100
_GRACE_SECONDS = 0.5


class ProviderServer(service.ResourceProvidersServicer):
    def __init__(self, configured: Mapping[str, ProviderSettings], roster: Roster) -> None:
        self._configured = configured
        self._roster = roster
        self._token = secrets.token_urlsafe()
        self._readers: dict[str, asyncio.Task[ProrataError | None]] = {}
        """Of each subscribed provider's stream, by name."""
        self._server: grpc.aio.Server | None = None

    async def start(self) -> Endpoint:
        self._server = server = rpc.new_server()
        service.add_ResourceProvidersServicer_to_server(self, server)
        names = [described.full_name for described in DESCRIPTOR.services_by_name.values()]
        await rpc.add_health_and_reflection(server, names)
        port = rpc.listen(server, _HOST, 0)
        await server.start()
        return Endpoint(join_address(_HOST, port), self._token)

    async def stop(self) -> None:
        for reader in self._readers.values():
            reader.cancel()
        if self._server is not None:
            await self._server.stop(_GRACE_SECONDS)

    async def Connect(
        self,
        request_iterator: AsyncIterator[Call],
        context: "grpc.aio.ServicerContext[Call, Event]",
    ) -> AsyncIterator[Event]:
        try:
            if not secrets.compare_digest(rpc.bearer_token(context).encode(), self._token.encode()):
                raise Unauthenticated(f"send the token in this agent's {ENDPOINT_FILE}")
            info = self._admit(await anext(request_iterator, Call()))
        except ProrataError as error:
            await context.abort(rpc.status_code(error), str(error))
        provider = RemoteProvider(info, self._roster)
        # The reader, unlike this generator, is sure to notice that the stream has ended.
        reader = asyncio.create_task(self._read(request_iterator, provider))
        self._readers[info.name] = reader
        context.add_done_callback(lambda _: reader.cancel())  # type: ignore[arg-type]
        reader.add_done_callback(lambda _: self._forget(provider))
        async for batch in provider.outbox.batches():
            for event in batch:
                yield event
        if not reader.cancelled() and (refusal := reader.result()):
            await context.abort(rpc.status_code(refusal), str(refusal))

    def _admit(self, call: Call) -> pb.ResourceProviderInfo:
        if call.type != Call.SUBSCRIBE or not call.HasField("subscribe"):
            raise Invalid("the first call must be SUBSCRIBE")
        info = _checked(call).subscribe.resource_provider_info
        name = info.id.value = check_provider_name(info.name)
        check_provider_name(info.type)
        quantities_from_wire(info.smallest_unit)
        settings = self._configured.get(name)
        if name in self._readers or (settings and settings.type != "command"):
            raise Conflict(f"there is already a provider named {name}; stop it, or rename one")
        if len(self._readers) >= _MOST_PROVIDERS:
            raise OverLimit(f"an agent takes at most {_MOST_PROVIDERS} providers")
        return describe(settings, info) if settings else info

    async def _read(
        self, calls: AsyncIterator[Call], provider: RemoteProvider
    ) -> ProrataError | None:
        try:
            async for call in calls:
                provider.receive(_checked(call))
        except ProrataError as error:
            log.warning("provider %s is refused: %s", provider.info.name, error)
            return error
        return None

    def _forget(self, provider: RemoteProvider) -> None:
        log.info("provider %s has disconnected", provider.info.name)
        del self._readers[provider.info.name]
        provider.close()


def _checked(call: Call) -> Call:
    if missing := call.FindInitializationErrors():  # type: ignore[attr-defined]
        raise Invalid(f"the call lacks {missing[0]}; set it")
    return mended(call)
