"""How a client finds a master and proves who it is."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from prorata_core import limits
from prorata_core.errors import Invalid, Unavailable, quoted
from prorata_core.home import Home
from prorata_core.user_files import read_user_file

DEFAULT_HTTP_PORT = 5050
DEFAULT_GRPC_PORT = 5052
MOST_MASTERS = 7

_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>[0-9]{1,5}))?")
_TOKEN = re.compile(r"[!-~]*")


@dataclass(frozen=True, slots=True)
class Endpoint:
    address: str
    """The master's gRPC address, as `host:port`, or those of all masters with commas between."""
    token: str = field(default="", repr=False)
    ca: bytes | None = field(default=None, repr=False)
    """With it the connection uses TLS, and trusts these PEM certificates."""

    @staticmethod
    def find(master: str | None = None, token: str | None = None) -> Endpoint:
        """From the arguments, then the environment, then the files of the local cluster.

        The variables are `PRORATA_MASTER`, `PRORATA_TOKEN` and `PRORATA_CA_FILE`.
        """
        home = Home.find()
        local = _read(home.address_file) if home.address_file.exists() else ""
        named = master or os.environ.get("PRORATA_MASTER") or local
        if not named:
            raise Unavailable(
                f"no cluster is up in {home.path}; start one with `prorata up`, "
                "or name a master with --master"
            )
        masters = split_addresses(named)
        # The local cluster's token is not for another cluster's eyes.
        known = {host for host, _ in split_addresses(local)} if local else None
        ours = known is None or all(is_loopback(host) or host in known for host, _ in masters)
        token = token or os.environ.get("PRORATA_TOKEN", "").strip()
        if not token and ours and home.token_file.exists():
            token = _read(home.token_file)
        ca_file = os.environ.get("PRORATA_CA_FILE") or (
            home.ca_file if ours and home.ca_file.exists() else None
        )
        ca = _read(Path(ca_file)).encode() if ca_file else None
        return Endpoint(",".join(f"{h}:{port}" for h, port in masters), check_token(token), ca)

    @property
    def addresses(self) -> list[str]:
        return self.address.split(",")

    def address_of(self, leader: str) -> str:
        """The address of the master that calls itself `leader`, as this client reaches it."""
        if len(self.addresses) == 1:
            return self.address
        ports = {host.strip("[]"): port for host, port in split_addresses(self.address)}
        return join_address(leader, ports.get(leader) or next(iter(ports.values())))

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        """What every gRPC call carries."""
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address.strip())
    port = int(match["port"] or DEFAULT_GRPC_PORT) if match else 0
    if not match or not 0 < port < 65_536:
        raise Invalid(
            f"{quoted(address)} is not a master's address; "
            f"write its host and gRPC port, as in 127.0.0.1:{DEFAULT_GRPC_PORT}"
        )
    return match["host"], port


def split_addresses(addresses: str) -> list[tuple[str, int]]:
    parts = [part for part in addresses.split(",") if part.strip()] or [addresses]
    if len(parts) > MOST_MASTERS:
        raise Invalid(f"{len(parts):,} masters are named; a cluster has at most {MOST_MASTERS}")
    return list(dict.fromkeys(map(split_address, parts)))


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host and not host.startswith("[") else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host == "localhost"


def check_token(token: str) -> str:
    if not _TOKEN.fullmatch(token):
        raise Invalid("the token holds spaces or non-ASCII characters; copy it again, on one line")
    return token


def _read(path: Path) -> str:
    content = read_user_file(path, limits.CREDENTIAL_FILE_BYTES, "the right file")
    try:
        return content.decode("utf-8-sig").strip()
    except UnicodeError as error:
        raise Invalid(f"cannot read {path}: {error}") from None
