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

_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[0-9a-fA-F:.]+\])(?::(?P<port>[0-9]{1,5}))?")
_TOKEN = re.compile(r"[!-~]*")


@dataclass(frozen=True, slots=True)
class Endpoint:
    address: str
    """The master's gRPC address, as `host:port`."""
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
        host, port = split_address(named)
        # The local cluster's token is not for another cluster's eyes.
        ours = not local or is_loopback(host) or host == split_address(local)[0]
        token = token or os.environ.get("PRORATA_TOKEN", "").strip()
        if not token and ours and home.token_file.exists():
            token = _read(home.token_file)
        ca_file = os.environ.get("PRORATA_CA_FILE") or (
            home.ca_file if ours and home.ca_file.exists() else None
        )
        ca = _read(Path(ca_file)).encode() if ca_file else None
        return Endpoint(f"{host}:{port}", check_token(token), ca)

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
