"""`prorata login`, `logout` and `whoami`."""

import getpass
import os
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_cli.views import principals as view
from prorata_core import limits, logins
from prorata_core.endpoint import Endpoint, check_token, is_loopback, split_addresses
from prorata_core.errors import Invalid, NotFound
from prorata_core.home import Home
from prorata_core.user_files import read_user_file
from prorata_sdk import Operator

app = typer.Typer()

_PATIENCE_SECONDS = 5.0
_OVERRIDES = ("PRORATA_MASTER", "PRORATA_TOKEN", "PRORATA_TOKEN_FILE")


@app.command()
@options.blocking
async def login(
    masters: Annotated[
        list[str] | None,
        typer.Argument(metavar="[HOST:PORT]...", help="The gRPC address of each master."),
    ] = None,
    ca: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The certificate to trust, for TLS.")
    ] = None,
    master: options.Master = None,
) -> None:
    """Save a cluster's address and your token, for every later command.

    The token is asked for, or read from stdin. With none, the one saved for the cluster is used.
    """
    home = Home.find()
    found = Endpoint.find(",".join(filter(None, [*(masters or ()), master])))
    saved = logins.load(home)
    earlier = next((each.token for each in saved if each.covers(found.address)), "")
    endpoint = replace(found, token=_read_token() or earlier, ca=_read_ca(ca) if ca else found.ca)
    async with Operator(endpoint, patience_seconds=_PATIENCE_SECONDS) as operator:
        info = await operator.principal()
    new = logins.Login(endpoint.address, endpoint.token, (endpoint.ca or b"").decode())
    logins.save(home, [new, *(each for each in saved if not new.covers(each.address))])
    output.say(f"Logged in to {endpoint.address} as {info.name}")
    if not (endpoint.ca or all(is_loopback(host) for host, _ in split_addresses(endpoint.address))):
        output.warn("this cluster has no TLS, so your token crosses the network as it is")
    for name in filter(os.environ.get, _OVERRIDES):
        output.warn(f"{name} is set, and comes before the login; unset it")


@app.command()
def logout(master: options.Master = None) -> None:
    """Forget a saved token. It stays valid: `prorata principal rotate` revokes it."""
    home = Home.find()
    saved = logins.load(home)
    address = Endpoint.find(master).address if master else ""
    gone = next((each for each in saved if not address or each.covers(address)), None)
    if gone is None:
        raise NotFound(f"no login is saved for {address or 'any cluster'}")
    logins.save(home, [each for each in saved if each is not gone])
    output.say(f"Logged out of {gone.address}")


@app.command()
@options.blocking
async def whoami(master: options.Master = None, as_json: options.Json = False) -> None:
    """Show which master commands go to, and as whom."""
    endpoint = Endpoint.find(master)
    async with Operator(endpoint) as operator:
        info = await operator.principal()
    saved = [each.address for each in logins.load(Home.find())]
    if as_json:
        where = {"task_id": info.task_id or None, "master": endpoint.address, "logins": saved}
        output.print_json(view.principal_json(info) | where)
    else:
        view.show_caller(info, endpoint, [each for each in saved if each != endpoint.address])


def _read_token() -> str:
    if sys.stdin.isatty():
        try:
            return check_token(getpass.getpass("Token: ").strip())
        except EOFError:
            raise typer.Abort from None
    typed = sys.stdin.buffer.read(limits.NAME_LENGTH * 16)
    return check_token(typed.decode("utf-8-sig", errors="replace").strip())


def _read_ca(path: Path) -> bytes:
    content = read_user_file(path, limits.CREDENTIAL_FILE_BYTES, "a PEM file")
    text = content.decode("utf-8-sig", errors="replace")
    if "-----BEGIN CERTIFICATE-----" not in text:
        raise Invalid(f"{path} holds no certificate; give a PEM file")
    return text.encode("ascii", errors="ignore")
