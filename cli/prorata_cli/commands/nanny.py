"""`prorata nanny`."""

from pathlib import Path
from typing import Annotated

import typer

from prorata_cli import options, output
from prorata_core.home import Home

app = typer.Typer()


@app.command()
def nanny(
    ray_options: Annotated[
        list[str],
        typer.Argument(
            metavar="-- RAY_START_OPTIONS...", help="Such as --head, or --address=HOST:6379."
        ),
    ],
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="On the head, passed to `prorata up`.")
    ] = None,
    bind: Annotated[
        str | None, typer.Option(metavar="HOST", help="On the head, passed to `prorata up`.")
    ] = None,
) -> None:
    """Keep Ray and prorata running on this machine. This is what the systemd units run."""
    from prorata_cluster.nanny import Nanny, service
    from prorata_core.settings import load_settings

    up_options = ["--bind", bind] if bind else []
    if config:
        load_settings(config)  # A mistake is told here, and not only in a log.
        up_options += ["--config", str(config.absolute())]
    node = service.ray_node(ray_options, up_options)
    own = Nanny.of(Home.find())
    options.clean_up_on_termination()
    output.note(f"Keeping Ray running on this machine; the logs are in {own.directory}")
    service.run(own, node)
