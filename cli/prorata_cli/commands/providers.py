"""`prorata providers`."""

import typer

from prorata_cli import options, output
from prorata_core.endpoint import Endpoint
from prorata_core.presenters.cluster import provider_json
from prorata_core.resources.messages import resources_from_wire
from prorata_core.wire.master_pb2 import Response
from prorata_sdk import Operator

app = typer.Typer()


@app.command()
@options.blocking
async def providers(master: options.Master = None, as_json: options.Json = False) -> None:
    """Show the resource providers, what they have, and how many agents reach them."""
    async with Operator(Endpoint.find(master)) as operator:
        found = await operator.providers()
    found.sort(key=lambda provider: (provider.info.name, provider.pool_id.value))
    if as_json:
        output.print_json([provider_json(provider) for provider in found])
        return
    output.table(
        ["name", "type", "scope", "state", "agents", "total", "allocated"],
        map(_as_row, found),
        empty="No providers. Add them under `providers` in prorata.yaml.",
    )
    if not all(provider.agent_ids for provider in found):
        output.note("No agent reports a provider that is down. The agents' logs say why.")


def _as_row(provider: Response.GetProviders.Provider) -> list[object]:
    row = provider_json(provider)
    return [
        *(row[key] for key in ("name", "type", "scope")),
        output.Styled(row["state"], "green" if provider.agent_ids else "red"),
        len(provider.agent_ids) if provider.info.external else provider.pool_id.value,
        output.amounts(resources_from_wire(provider.total_resources).quantities),
        output.amounts(resources_from_wire(provider.allocated_resources).quantities),
    ]
