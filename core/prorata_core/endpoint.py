"""How a client finds a master and proves who it is."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from prorata_core import limits, logins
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
        """From the arguments, then the environment, `prorata login`, and the local cluster.

        The variables are `PRORATA_MASTER`, `PRORATA_TOKEN` or `PRORATA_TOKEN_FILE`, and
        `PRORATA_CA_FILE`. A task is given them, so it acts as its owner.
        """
        home = Home.find()
        local = _read_if_there(home.address_file)
        saved = logins.load(home)
        named = master or os.environ.get("PRORATA_MASTER") or (saved[0].address if saved else local)
        if not named:
            raise Unavailable(
                f"no cluster is up in {home.path}; start one with `prorata up`, "
                "or name a master with `prorata login` or --master"
            )
        masters = split_addresses(named)
        address = ",".join(f"{host}:{port}" for host, port in masters)
        token = token or _token_from_environment()
        ca = _read(Path(file)) if (file := os.environ.get("PRORATA_CA_FILE")) else ""
        if login := next((each for each in saved if each.covers(address)), None):
            token, ca = token or login.token, ca or login.ca
        elif _is_local(masters, local):
            token, ca = token or _read_if_there(home.token_file), ca or _read_if_there(home.ca_file)
        return Endpoint(address, check_token(token), ca.encode() or None)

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


def _token_from_environment() -> str:
    token = os.environ.get("PRORATA_TOKEN", "").strip()
    file = os.environ.get("PRORATA_TOKEN_FILE")
    # An empty file must not leave a task to find the admin's token.
    if file and not (token := token or _read(Path(file))):
        raise Invalid(f"{file} is empty; put a token in it, or unset PRORATA_TOKEN_FILE")
    return token


def _is_local(masters: list[tuple[str, int]], local: str) -> bool:
    """The local cluster's token is not for another cluster's eyes."""
    known = {host for host, _ in split_addresses(local)} if local else None
    return known is None or all(is_loopback(host) or host in known for host, _ in masters)


def _read_if_there(path: Path) -> str:
    return _read(path) if path.exists() else ""


def _read(path: Path) -> str:
    content = read_user_file(path, limits.CREDENTIAL_FILE_BYTES, "the right file")
    try:
        return content.decode("utf-8-sig").strip()
    except UnicodeError as error:
        raise Invalid(f"cannot read {path}: {error}") from None
