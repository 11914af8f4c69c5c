"""`prorata status`."""

import typer

from prorata_cli import options, output
from prorata_cli.views.status import Status
from prorata_core.endpoint import Endpoint
from prorata_core.home import Home
from prorata_core.ray_glue.record import ClusterRecord
from prorata_sdk import Operator

app = typer.Typer()


@app.command()
@options.blocking
async def status(master: options.Master = None, as_json: options.Json = False) -> None:
    """Show the master, its agents and what is in use."""
    endpoint, home = Endpoint.find(master), Home.find()
    local = home.address_file.exists() and home.address_file.read_text().strip() == endpoint.address
    async with Operator(endpoint) as operator:
        found = await Status.read(operator, ClusterRecord.load(home) if local else None)
    if as_json:
        output.print_json(found.to_json())
    else:
        found.show()
