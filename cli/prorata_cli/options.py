"""What commands have in common: their options, and running one that is a coroutine."""

import asyncio
import functools
import os
import signal
import sys
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Annotated, Any, ParamSpec

import typer

from prorata_core.errors import Invalid

P = ParamSpec("P")

Master = Annotated[
    str | None,
    typer.Option(
        "--master",
        metavar="HOST:PORT",
        help="The master's gRPC address, or several with commas. "
        "Default: PRORATA_MASTER, or the local cluster.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Config = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="The settings. Default: ./prorata.yaml, if it exists."),
]


def settings_file(config: Path | None) -> Path | None:
    """One that exists is made absolute, since agents hide it from tasks by this name."""
    path = config or Path("prorata.yaml")
    return path.absolute() if os.path.exists(path) else config


def blocking(command: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Let typer call an async command. Ctrl-C cancels it, so its `finally` blocks run."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        asyncio.run(command(*args, **kwargs))

    return run


def has_subcommand(context: typer.Context) -> bool:
    """For a group that lists things by itself. Its options do not pass to a subcommand."""
    if context.invoked_subcommand and any(context.params.values()):
        raise Invalid(f"put the options after `{context.invoked_subcommand}`")
    return context.invoked_subcommand is not None


def clean_up_on_termination() -> None:
    """Make SIGTERM and SIGHUP run `finally` blocks, as Ctrl-C does, unless they are ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
