"""A whole master in this process: its store, its engine and its ports."""

import asyncio
import ipaddress
import logging
import os
from contextlib import AsyncExitStack
from pathlib import Path

import grpc

from prorata_core import __version__, rpc
from prorata_core.access import Keyring
from prorata_core.endpoint import join_address
from prorata_core.errors import Invalid
from prorata_core.open_files import allow_most_open_files
from prorata_core.runtime import Clock
from prorata_core.runtime.audit_log import EXPIRY_INTERVAL_SECONDS
from prorata_core.settings import Settings, TlsSettings
from prorata_core.store import open_store
from prorata_core.store.term import Term
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.tunnels_pb2_grpc import add_TunnelsServicer_to_server
from prorata_master.protocol import STORE_VERSION
from prorata_master.server import intake
from prorata_master.server.engine import Engine
from prorata_master.server.grpc_services import SERVICE_NAMES, add_services
from prorata_master.server.http.app import application, bind, serving
from prorata_master.server.http.site import Site
from prorata_master.server.jobs_relay import QUEUE_SERVICES, JobsRelay
from prorata_master.server.tunnels import TUNNELS_SERVICE, Tunnels

log = logging.getLogger("prorata.master")

STORE_FILE = "master.db"

_TEND_SECONDS = 0.5


class MasterServer:
    engine: Engine
    address: str
    """The address of the gRPC port, as `host:port`."""
    http_port: int

    def __init__(
        self,
        settings: Settings,
        keyring: Keyring,
        state_dir: Path,
        host: str = "127.0.0.1",
        term: Term | None = None,
    ) -> None:
        """`host` is the name by which others reach it. If it was elected, it has a `term`."""
        self._term = term
        self._settings = settings
        self._keyring = keyring
        self._state_dir = state_dir
        self._host = host
        self._running = AsyncExitStack()

    async def start(self) -> None:
        """Raises a `ProrataError`, with nothing left open, if the store or a port is in the way."""
        settings, term = self._settings, self._term
        allow_most_open_files()  # Each agent's connection is one.
        async with AsyncExitStack() as stack:
            store = await asyncio.to_thread(
                open_store,
                settings.store,
                self._state_dir / STORE_FILE,
                STORE_VERSION,
                term.number if term else None,
            )
            stack.callback(store.close)
            server = intake.new_server()
            stack.push_async_callback(server.stop, 0.2)
            http_socket = stack.enter_context(bind(settings.bind, settings.http_port))
            self.http_port = http_socket.getsockname()[1]
            info = _describe(self._host, self.http_port)
            self.engine = Engine(settings, info, store, Clock(), term, self._keyring)
            self.engine.every(_TEND_SECONDS, self.engine.tend_store)
            self.engine.every(EXPIRY_INTERVAL_SECONDS, self.engine.expire_audit_log)
            stack.push_async_callback(self.engine.stop)

            relay = JobsRelay(self.engine)
            stack.push_async_callback(relay.close)
            server.add_generic_rpc_handlers([relay])
            add_services(server, self.engine)
            add_TunnelsServicer_to_server(Tunnels(self.engine, relay), server)
            services = [*SERVICE_NAMES, *QUEUE_SERVICES, TUNNELS_SERVICE]
            await rpc.add_health_and_reflection(server, services)
            port = rpc.listen(server, settings.bind, settings.grpc_port, _credentials(settings.tls))
            self.address = join_address(self._host, port)
            await server.start()
            site = Site(self.engine, relay, self._host)
            await stack.enter_async_context(serving(application(site), http_socket, settings.tls))
            # It stops first, or closing the ports would look like frameworks leaving.
            stack.push_async_callback(self.engine.stop)
            self._running = stack.pop_all()
        log.info("master %s serves on %s, epoch %d", self.engine.info.id, self.address, store.epoch)

    async def stop(self) -> None:
        await self._running.aclose()


def _describe(host: str, http_port: int) -> pb.MasterInfo:
    try:
        ip = ipaddress.IPv4Address(host)
    except ValueError:
        ip = ipaddress.IPv4Address(0)
    capability = pb.MasterInfo.Capability
    return pb.MasterInfo(
        ip=int.from_bytes(ip.packed, "little"),  # as Mesos has it
        port=http_port,
        pid=f"master@{host}:{http_port}",
        hostname=host,
        version=__version__,
        address=pb.Address(hostname=host, ip=str(ip) if int(ip) else None, port=http_port),
        capabilities=[capability(type=t) for t in (capability.AGENT_DRAINING, capability.QUOTA_V2)],
        process_id=os.getpid(),
    )


def _credentials(tls: TlsSettings | None) -> grpc.ServerCredentials | None:
    if tls is None:
        return None
    try:
        return grpc.ssl_server_credentials([(tls.key.read_bytes(), tls.cert.read_bytes())])
    except OSError as error:
        raise Invalid(f"cannot read {error.filename}: {error.strerror}; check `tls`") from None
