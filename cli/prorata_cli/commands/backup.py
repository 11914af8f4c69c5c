"""`prorata backup`, `restore` and `reset-store`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from prorata_cli import options, output
from prorata_core.errors import Invalid, NotFound, quoted
from prorata_core.home import Home
from prorata_core.units import format_moment

if TYPE_CHECKING:
    from prorata_core.store_url import StoreUrl

app = typer.Typer()


@app.command()
def backup(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it.")],
    config: options.Config = None,
) -> None:
    """Copy the stores, working directories and credentials into one file."""
    from prorata_cluster.backups import taking
    from prorata_core.settings import load_settings, parse_settings

    options.clean_up_on_termination()
    home = Home.find()
    # A fault in the file must not stop the backups of a running cluster, which has its settings.
    config = None if home.cluster_file.exists() else options.settings_file(config)
    taking.back_up(home, file, load_settings(config) if config else parse_settings({}))
    output.say(f"Backed up {home.path} to {file}, which holds its tokens")


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What `prorata backup` wrote.")],
    config: options.Config = None,
) -> None:
    """Put a backup into a home that is down, and into the store that the settings name."""
    from prorata_cluster.backups import restoring

    options.clean_up_on_termination()
    url = _store_of(home := Home.find(), config)
    done = restoring.restore(home, file, url)
    output.say(f"Restored {home.path} as it was at {format_moment(done.taken_at)}")
    if url:
        output.say(f"Its stores are in {url}")
    if done.aside:
        output.say(f"What it replaced is in {done.aside}")
    if done.unfinished_jobs:
        jobs = output.count(done.unfinished_jobs, "job")
        output.say(f"{jobs} had not ended by then, and will be run after `prorata up`")
    output.say(f"The next job's id is {done.next_job_id}")


@app.command("reset-store")
def reset_store(
    name: Annotated[str, typer.Argument(metavar="STORE", help="master or jobs.")],
    config: options.Config = None,
) -> None:
    """Give up a store that is lost or damaged, and start it empty. Its files are kept aside."""
    from prorata_cluster import stores, teardown

    home = Home.find()
    if name not in stores.STORES:
        raise Invalid(f"there is no store {quoted(name)}; name {' or '.join(stores.STORES)}")
    if not home.path.exists():
        raise NotFound(f"{home.path} holds no cluster; check PRORATA_HOME")
    with teardown.locked(home):
        if old := stores.remembered(home):
            from prorata_cluster.backups import postgres  # psycopg is an extra

            aside = postgres.reset(home, _store_of(home, config) or old, name)
        else:
            aside = stores.reset(home, stores.STORES[name])
    output.say(f"The {name} store is empty", f"; its old files are in {aside}" if aside else "")


def _store_of(home: Home, config: Path | None) -> "StoreUrl | None":
    """As `up` would have it. With no settings at hand, the stores stay where they are."""
    from prorata_cluster import stores
    from prorata_core.settings import load_settings

    config = options.settings_file(config)
    return load_settings(config).store if config else stores.remembered(home)
