"""The ports that the master listens on, and the name by which others reach it."""

import errno
import ipaddress
import random
import socket
from collections.abc import Collection, Mapping, Sequence

from prorata_core.endpoint import is_loopback, join_address
from prorata_core.errors import Conflict, Invalid, quoted
from prorata_core.home import Home
from prorata_core.ray_glue.record import ClusterRecord
from prorata_core.settings import Settings

# Clear of Ray's ports, of those offered to tasks, and of those that the system hands out.
_SPARE_PORTS = range(6_400, 8_000)


def with_ports(
    settings: Settings, earlier: Mapping[str, int] | None = None, *, running: bool = False
) -> Settings:
    """Check both ports. A 0 becomes a free port, so that a restarted master has the same one.

    The `earlier` one is tried first: a crashed cluster's agents and frameworks look there.
    If that cluster is `running`, its own ports count as free.
    """
    ports = {"http_port": settings.http_port, "grpc_port": settings.grpc_port}
    for key, port in ports.items():
        # Masters outside Ray may be running already, and each checks its own machine's ports.
        if settings.masters and (known := port or (earlier or {}).get(key)):
            ports[key] = known
            continue
        if running and earlier and (own := port or earlier[key]) in earlier.values():
            _is_free(settings.bind, 0)
            ports[key] = own
            continue
        if port:
            if not _is_free(settings.bind, port):
                raise Conflict(
                    f"{join_address(settings.bind, port)} is in use; stop what listens "
                    f"there, or set {key} in prorata.yaml to another port (0 picks a free one)"
                )
            continue
        last = (earlier or {}).get(key)
        if last and last not in ports.values() and _is_free(settings.bind, last):
            ports[key] = last
        else:
            ports[key] = spare_port(settings.bind, but=ports.values())
    return settings.model_copy(update=ports)


def spare_port(host: str = "127.0.0.1", but: Collection[int] = ()) -> int:
    """A free port for a server that starts later. Nobody else gets it while this process lives."""
    for port in random.sample(_SPARE_PORTS, len(_SPARE_PORTS)):
        # A name in Linux's abstract namespace is the claim, since it ends with its process.
        with socket.socket(socket.AF_UNIX) as claim:
            try:
                claim.bind(f"\0prorata-port-{port}")
            except OSError:
                continue
            if port not in but and _is_free(host, port):
                claim.detach()
                return port
    raise Conflict(
        f"every port of {host} from {_SPARE_PORTS[0]} to {_SPARE_PORTS[-1]} is in use; "
        "set http_port and grpc_port in prorata.yaml"
    )


def last_ports(home: Home, record: ClusterRecord | None) -> dict[str, int]:
    if not (record and record.http_url and home.address_file.exists()):
        return {}
    last = {"http_port": record.http_url, "grpc_port": home.address_file.read_text()}
    return {key: int(address.rpartition(":")[2]) for key, address in last.items()}


def master_host(settings: Settings, head_ip: str = "127.0.0.1") -> str:
    if settings.masters:
        return settings.masters[0]
    return settings.advertise or (head_ip if _is_wildcard(settings.bind) else settings.bind)


def check_on_head(head_ip: str) -> None:
    """The master runs on Ray's head, and keeps its state in this machine's home."""
    try:
        _is_free(head_ip, 0)
    except Invalid:
        raise Invalid(f"Ray's head is {head_ip}; run `prorata up` on that machine") from None


def check_reachable(settings: Settings, head_ip: str, node_ips: Sequence[str]) -> None:
    remote = [ip for ip in node_ips if ip != head_ip and not is_loopback(ip)]
    if remote and is_loopback(settings.bind):
        raise Invalid(
            f"the master would listen on {settings.bind}, out of reach of the Ray node at "
            f"{remote[0]}; add --bind 0.0.0.0"
        )


def _is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_unspecified
    except ValueError:
        return False


def _is_free(host: str, port: int) -> bool:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host.strip("[]"), port), family=family).close()
    except (OSError, TypeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            return False
        if code == errno.EACCES:
            raise Invalid(f"only root may listen on port {port}; use one from 1024") from None
        raise Invalid(
            f"cannot listen on {quoted(host)}; set bind to an address of this machine"
        ) from None
    return True
