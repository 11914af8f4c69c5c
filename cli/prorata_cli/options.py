"""What commands have in common: their options, and running one that is a coroutine."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from typing import Annotated, Any, ParamSpec

import typer

P = ParamSpec("P")

Master = Annotated[
    str | None,
    typer.Option(
        "--master",
        metavar="HOST:PORT",
        help="The master's gRPC address. Default: PRORATA_MASTER, or the local cluster.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def blocking(command: Callable[P, Coroutine[Any, Any, None]]) -> Callable[P, None]:
    """Let typer call an async command. Ctrl-C cancels it, so its `finally` blocks run."""

    @functools.wraps(command)
    def run(*args: P.args, **kwargs: P.kwargs) -> None:
        asyncio.run(command(*args, **kwargs))

    return run
