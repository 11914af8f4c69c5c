"""`prorata down`."""

from typing import Annotated

import typer

from prorata_cli import output
from prorata_core.home import Home

app = typer.Typer()


@app.command()
def down(
    ray_address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Take prorata off this Ray, if its home is lost."),
    ] = None,
) -> None:
    """End what `up` started, tasks included. Stored state stays."""
    from prorata_cluster import teardown
    from prorata_core.ray_glue.record import ClusterRecord

    home = Home.find()
    if not ray_address and not home.path.exists():
        output.say(f"No cluster is up in {home.path}")
        return
    with teardown.locked(home):
        record = ClusterRecord.load(home)
        if ray_address and not (record and record.ray_address == ray_address):
            teardown.remove_actors(home, ClusterRecord(ray_address))
            output.say(f"prorata is off the Ray at {ray_address}")
        elif record:
            teardown.take_down(home, record)
            output.say(f"prorata is down; its state stays in {home.path}")
        elif teardown.leave_cluster(home):
            output.say("This machine's agent and tasks have ended")
        else:
            output.say(f"No cluster is up in {home.path}")
