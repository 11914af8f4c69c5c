"""The tokens and certificates of a cluster. Tokens are made once, and outlast `down`."""

import contextlib
import secrets
import ssl
from dataclasses import dataclass
from pathlib import Path

from prorata_core import limits
from prorata_core.access import ADMIN, AGENT, Keyring, Principal
from prorata_core.endpoint import Endpoint, check_token, join_address
from prorata_core.errors import Invalid
from prorata_core.home import Home, write_private
from prorata_core.settings import Settings, TlsSettings
from prorata_core.tls import client_context
from prorata_core.user_files import read_user_file

_SHORTEST_TOKEN = 16


@dataclass(frozen=True, slots=True, repr=False)
class Credentials:
    keyring: Keyring
    admin_token: str = ""
    agent_token: str = ""
    tokens: dict[str, Principal] | None = None
    """What the keyring was made from, for a master that must make its own."""


def make_credentials(home: Home, settings: Settings) -> Credentials:
    if settings.auth == "none":
        return Credentials(Keyring(None))
    home.tokens.mkdir(mode=0o700, exist_ok=True)
    tokens = {ADMIN: _own_token(home.token_file), AGENT: _own_token(home.tokens / AGENT.name)}
    for name, rights in settings.principals.items():
        token = read_token(file) if (file := rights.token_file) else _own_token(home.tokens / name)
        tokens[rights.principal(name)] = token
    principals: dict[str, Principal] = {}
    for principal, token in tokens.items():
        if (other := principals.setdefault(token, principal)) is not principal:
            raise Invalid(f"{other.name} and {principal.name} have one token; give each its own")
    return Credentials(Keyring(principals), tokens[ADMIN], tokens[AGENT], principals)


def local_endpoint(home: Home) -> Endpoint:
    """The admin's endpoint, from `home` alone: the environment may name another cluster."""
    return Endpoint(
        home.address_file.read_text().strip(),
        read_token(home.token_file) if home.token_file.exists() else "",
        home.ca_file.read_bytes() if home.ca_file.exists() else None,
    )


def admin_endpoint(settings: Settings, host: str, credentials: Credentials) -> Endpoint:
    """The masters' addresses, once their certificate is known to be good."""
    tls, hosts = settings.tls, settings.masters or [host]
    ca, *_ = [checked_ca(tls, each) if tls else None for each in hosts]
    address = ",".join(join_address(each, settings.grpc_port) for each in hosts)
    return Endpoint(address, credentials.admin_token, ca)


def read_token(path: Path) -> str:
    content = read_user_file(path, limits.CREDENTIAL_FILE_BYTES, "a token")
    try:
        token = check_token(content.decode("utf-8-sig").strip())
    except (UnicodeError, Invalid):
        raise Invalid(f"{path} is not a token; put one word of ASCII in it") from None
    if len(token) < _SHORTEST_TOKEN:
        raise Invalid(f"the token in {path} is short; use {_SHORTEST_TOKEN} characters or more")
    return token


def checked_ca(tls: TlsSettings, host: str) -> bytes:
    """What clients must trust, once a trial handshake shows that they would accept `host`."""
    ca = tls.ca or tls.cert
    for path in (tls.cert, tls.key, ca):
        if not path.is_file():
            raise Invalid(f"tls: there is no file {path}; check the path")
        read_user_file(path, limits.CREDENTIAL_FILE_BYTES, "a PEM file")
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    client = client_context()
    try:
        server.load_cert_chain(tls.cert, tls.key, password=lambda: "")
        client.load_verify_locations(ca)
        _shake_hands(client, server, host)
    except ssl.SSLCertVerificationError as error:
        raise Invalid(
            f"tls: clients would refuse {tls.cert}: {error.verify_message.rstrip('.')}; "
            "check ca, and set advertise to a name in the certificate"
        ) from None
    except OSError:
        raise Invalid(
            "tls: cannot use cert, key and ca; give PEM files, and the certificate's own key "
            "with no password"
        ) from None
    return ca.read_bytes()


def _own_token(path: Path) -> str:
    if not path.exists():
        write_private(path, secrets.token_hex(24) + "\n")
    return read_token(path)


def _shake_hands(client: ssl.SSLContext, server: ssl.SSLContext, host: str) -> None:
    there, back = ssl.MemoryBIO(), ssl.MemoryBIO()
    asking = client.wrap_bio(back, there, server_hostname=host.strip("[]"))
    answering = server.wrap_bio(there, back, server_side=True)
    for side in (asking, answering, asking):
        with contextlib.suppress(ssl.SSLWantReadError):
            side.do_handshake()
