"""`prorata dashboard`."""

import ssl

import typer

from prorata_cli import options, output
from prorata_core.endpoint import Endpoint, split_address
from prorata_core.errors import ProrataError, Unavailable
from prorata_sdk import Operator

app = typer.Typer()


@app.command()
@options.blocking
async def dashboard(master: options.Master = None, as_json: options.Json = False) -> None:
    """Print a link to the dashboard that signs you in. It works once, within ten minutes."""
    endpoint = Endpoint.find(master)
    async with Operator(endpoint) as operator:
        info = (await operator.master()).master_info
    host, _ = split_address(endpoint.address_of(info.hostname))
    site = f"{'https' if endpoint.ca else 'http'}://{host}:{info.port}"
    link = f"{site}/#code={await _sign_in_code(site, endpoint)}" if endpoint.token else f"{site}/"
    if as_json:
        output.print_json({"url": link})
    else:
        print(link)


async def _sign_in_code(site: str, endpoint: Endpoint) -> str:
    import aiohttp  # slow to import, and no other command needs it

    trust = ssl.create_default_context(cadata=endpoint.ca.decode()) if endpoint.ca else True
    try:
        async with (
            aiohttp.ClientSession(headers=dict(endpoint.metadata)) as session,
            session.post(f"{site}/dashboard/api/codes", ssl=trust) as response,
        ):
            if not response.ok:
                raise ProrataError((await response.text()).strip())
            return str((await response.json())["code"])
    except aiohttp.ClientError as error:
        raise Unavailable(f"cannot reach {site} ({error}); is the HTTP port open?") from None
