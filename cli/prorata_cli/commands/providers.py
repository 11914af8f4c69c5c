"""`prorata providers`."""

from typing import Any

import typer

from prorata_cli import options, output
from prorata_core.endpoint import Endpoint
from prorata_core.resources.messages import quantities_from_wire, resources_from_wire
from prorata_core.wire.master_pb2 import Response
from prorata_sdk import Operator

app = typer.Typer()

_Provider = Response.GetProviders.Provider


@app.command()
@options.blocking
async def providers(master: options.Master = None, as_json: options.Json = False) -> None:
    """Show the resource providers, what they have, and how many agents reach them."""
    async with Operator(Endpoint.find(master)) as operator:
        found = await operator.providers()
    found.sort(key=lambda provider: (provider.info.name, provider.pool_id.value))
    if as_json:
        output.print_json([_as_json(provider) for provider in found])
        return
    output.table(
        ["name", "type", "scope", "state", "agents", "total", "allocated"],
        map(_as_row, found),
        empty="No providers. Add them under `providers` in prorata.yaml.",
    )
    if not all(provider.agent_ids for provider in found):
        output.note("No agent reports a provider that is down. The agents' logs say why.")


def _as_row(provider: _Provider) -> list[object]:
    return [
        provider.info.name,
        provider.info.type,
        _scope(provider),
        output.Styled(_state(provider), "green" if provider.agent_ids else "red"),
        len(provider.agent_ids) if provider.info.external else provider.pool_id.value,
        output.amounts(resources_from_wire(provider.total_resources).quantities),
        output.amounts(resources_from_wire(provider.allocated_resources).quantities),
    ]


def _as_json(provider: _Provider) -> dict[str, Any]:
    return {
        "name": provider.info.name,
        "type": provider.info.type,
        "scope": _scope(provider),
        "state": _state(provider),
        "agent_id": provider.pool_id.value,
        "agents": sorted(agent.value for agent in provider.agent_ids),
        "total": resources_from_wire(provider.total_resources).quantities.to_floats(),
        "allocated": resources_from_wire(provider.allocated_resources).quantities.to_floats(),
        "smallest_unit": quantities_from_wire(provider.info.smallest_unit).to_floats(),
    }


def _scope(provider: _Provider) -> str:
    return "external" if provider.info.external else "local"


def _state(provider: _Provider) -> str:
    return "up" if provider.agent_ids else "down"
