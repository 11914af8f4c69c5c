"""What every gRPC link shares: options, credentials, batching and status codes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial
from typing import Any, Generic, TypeVar, cast

import grpc
from google.protobuf.message import Message

from prorata_core import errors, limits
from prorata_core.endpoint import Endpoint, join_address
from prorata_core.leader_channel import LeaderChannel
from prorata_core.linger import Linger

M = TypeVar("M", bound=Message)

# A frozen peer is noticed after one interval and one timeout.
_PING_INTERVAL_MS = 5_000
_PING_TIMEOUT_MS = 10_000
# Hearing a ping starts a side's interval again. The server's is longer, or both sides would ping.
_SERVER_PING_DELAY_MS = 500
_WINDOW_BYTES = 4 << 20
_LONGEST_WAIT_IN_LINE_SECONDS = 600
_BATCH_BYTES = 1 << 20

_SHARED_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MESSAGE_BYTES),
    ("grpc.http2.max_pings_without_data", 0),
    # To size the window, gRPC would follow a message on a quiet link with a ping and new settings.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", _WINDOW_BYTES),
]
_SERVER_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.keepalive_time_ms", _PING_INTERVAL_MS + _SERVER_PING_DELAY_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS - _SERVER_PING_DELAY_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS - _SERVER_PING_DELAY_MS),
    ("grpc.so_reuseport", 0),  # or two servers share a port in silence
    ("grpc.http2.min_ping_interval_without_data_ms", _PING_INTERVAL_MS // 2),
    ("grpc.http2.max_ping_strikes", 0),
    # After a restart all agents call at once. gRPC would turn away any past the first thousand, and
    # they would call again and again. Each method has a line of its own, so they delay no other.
    ("grpc.server.max_pending_requests", limits.AGENTS),
    ("grpc.server.max_pending_requests_hard_limit", limits.AGENTS),
    ("grpc.server_max_unrequested_time_in_server", _LONGEST_WAIT_IN_LINE_SECONDS),
]
_CHANNEL_OPTIONS = [
    *_SHARED_OPTIONS,
    ("grpc.keepalive_time_ms", _PING_INTERVAL_MS),
    ("grpc.keepalive_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.http2.ping_timeout_ms", _PING_TIMEOUT_MS),
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 500),
]
# With a standby to turn to, a silent master is given up sooner. gRPC's own threads answer pings, so
# a master that is only busy is not silent.
_FAILOVER_OPTIONS = {
    "grpc.keepalive_time_ms": 500,
    "grpc.keepalive_timeout_ms": 1_500,
    "grpc.http2.ping_timeout_ms": 1_500,
    "grpc.min_reconnect_backoff_ms": 3_000,  # which is the time that connecting may take
    "grpc.max_reconnect_backoff_ms": 200,
    "grpc.client_idle_timeout_ms": 5_000,  # after which a standby is no longer tried
}

_STATUS_CODES: dict[type[errors.ProrataError], grpc.StatusCode] = {
    errors.Invalid: grpc.StatusCode.INVALID_ARGUMENT,
    errors.NotFound: grpc.StatusCode.NOT_FOUND,
    errors.Conflict: grpc.StatusCode.FAILED_PRECONDITION,
    errors.Unauthenticated: grpc.StatusCode.UNAUTHENTICATED,
    errors.Denied: grpc.StatusCode.PERMISSION_DENIED,
    errors.OverLimit: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.Unsupported: grpc.StatusCode.UNIMPLEMENTED,
    errors.Unavailable: grpc.StatusCode.UNAVAILABLE,
    errors.StorageError: grpc.StatusCode.ABORTED,
    errors.ProrataError: grpc.StatusCode.INTERNAL,
}
_ERRORS = {code: cls for cls, code in _STATUS_CODES.items()}


def open_channel(endpoint: Endpoint) -> grpc.aio.Channel:
    """Calls on it must pass `metadata=endpoint.metadata`."""
    if len(endpoint.addresses) == 1:
        return _channel(endpoint.address, endpoint.ca, _CHANNEL_OPTIONS)
    options = list((dict(_CHANNEL_OPTIONS) | _FAILOVER_OPTIONS).items())
    channels = [_channel(address, endpoint.ca, options) for address in endpoint.addresses]
    return cast(grpc.aio.Channel, LeaderChannel(channels))


def _channel(address: str, ca: bytes | None, options: list[tuple[str, int]]) -> grpc.aio.Channel:
    if ca is None:
        channel = grpc.aio.insecure_channel(address, options)
    else:
        channel = grpc.aio.secure_channel(address, grpc.ssl_channel_credentials(ca), options)
    channel.stream_stream = partial(_stream_stream, channel.stream_stream)  # type: ignore[method-assign, assignment]
    return channel


def _stream_stream(plain: Callable[..., Any], *method: Any, **codecs: Any) -> Callable[..., Any]:
    start = plain(*method, **codecs)

    def call(*requests: Any, **options: Any) -> Any:
        started = start(*requests, **options)
        started._cython_call = _KeepingStatus(started._cython_call)
        return started

    return call


class _KeepingStatus:
    """gRPC's private half of a call, changed so that the server's refusal is never lost.

    A write fails once the server has ended the call, and grpc.aio then puts "Internal error from
    Core" in the place of the server's status. It has no public way to read the one it replaced.
    """

    def __init__(self, call: Any) -> None:
        self._call = call

    def __getattr__(self, name: str) -> Any:
        return getattr(self._call, name)

    def set_internal_error(self, _: str) -> None:
        """The failed write goes on to wait for the real status."""


def new_server() -> grpc.aio.Server:
    return grpc.aio.server(options=_SERVER_OPTIONS)


def listen(
    server: grpc.aio.Server,
    host: str,
    port: int,
    credentials: grpc.ServerCredentials | None = None,
) -> int:
    """Bind, and return the port, which the system picks if `port` is 0."""
    address = join_address(host, port)
    try:
        if credentials is None:
            return server.add_insecure_port(address)
        return server.add_secure_port(address, credentials)
    except RuntimeError:
        raise errors.Conflict(
            f"cannot listen on {address}; stop what is using it, or choose another port"
        ) from None


def bearer_token(context: "grpc.aio.ServicerContext[Any, Any]") -> str:
    """The token that came with a call, or nothing."""
    for key, value in context.invocation_metadata() or ():
        if key == "authorization" and isinstance(value, str):
            return value.removeprefix("Bearer ").strip()
    return ""


def status_code(error: errors.ProrataError) -> grpc.StatusCode:
    return next(code for cls, code in _STATUS_CODES.items() if isinstance(error, cls))


def error_from(failure: grpc.aio.AioRpcError) -> errors.ProrataError:
    """The refusal that the server raised. A broken connection is `Unavailable`."""
    return _ERRORS.get(failure.code(), errors.Unavailable)(failure.details() or "")


class Outbox(Generic[M]):
    """Messages waiting for a stream. All that gathers during one write goes out in the next."""

    def __init__(self) -> None:
        self.pending_bytes = 0
        self._pending: deque[tuple[M, int]] = deque()
        self._news = asyncio.Event()
        self._linger = Linger(self._wake)
        self._closed = False

    def put(self, message: M, *, can_wait: bool = False) -> None:
        """One that `can_wait` goes out with the next that cannot, or else after a moment."""
        size = message.ByteSize()
        self._pending.append((message, size))
        self.pending_bytes += size
        if can_wait:
            self._linger.start()
        else:
            self._news.set()

    def extend(self, messages: Iterable[M]) -> None:
        for message in messages:
            self.put(message)

    def close(self, *, discard: bool = False) -> None:
        """End `batches`, once what is waiting has gone unless `discard`."""
        if discard:
            self._pending.clear()
            self.pending_bytes = 0
        self._closed = True
        self._news.set()

    async def batches(self) -> AsyncIterator[list[M]]:
        while self._pending or not self._closed:
            await self._news.wait()
            if self._pending:
                yield self._next_batch()
            else:
                self._news.clear()

    def _wake(self) -> None:
        if self._pending:
            self._news.set()

    def _next_batch(self) -> list[M]:
        batch: list[M] = []
        room = _BATCH_BYTES
        while self._pending and (not batch or self._pending[0][1] <= room):
            message, size = self._pending.popleft()
            batch.append(message)
            room -= size
            self.pending_bytes -= size
        if not (self._pending or self._closed):
            self._news.clear()
        return batch


async def add_health_and_reflection(server: grpc.aio.Server, services: Iterable[str]) -> None:
    """These two answer without a credential: they tell nothing that the .proto files do not."""
    # Imported here because clients, which must start quickly, never need them.
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc
    from grpc_reflection.v1alpha import reflection

    names = [*services, health.SERVICE_NAME, reflection.SERVICE_NAME]
    checker = health.aio.HealthServicer()
    for name in names:
        await checker.set(name, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(checker, server)
    reflection.enable_server_reflection(names, server)
