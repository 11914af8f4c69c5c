"""`prorata roles`."""

import typer

from prorata_cli import options, output
from prorata_cli.views import roles as view
from prorata_core.endpoint import Endpoint
from prorata_core.presenters.cluster import role_tree_json
from prorata_sdk import Operator

app = typer.Typer()


@app.command()
@options.blocking
async def roles(master: options.Master = None, as_json: options.Json = False) -> None:
    """Show the role tree: weights, shares, quota and headroom.

    SHARE is the part of the cluster that a role holds, by its dominant resource, and DUE is what
    weights give it among the roles that want something. NEED is what is being kept free for its
    guarantee.
    """
    async with Operator(Endpoint.find(master)) as operator:
        tree = await operator.roles()
    if as_json:
        output.print_json(role_tree_json(tree))
    else:
        view.show(tree)
