"""The `prorata` program: finds the command, runs it, and turns each way it can end into a code."""

import gc
import importlib
import os
import pkgutil
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from prorata_cli import commands, output
from prorata_cli.conversion import convert_only_as_needed
from prorata_cluster.progress import progress
from prorata_core import __version__
from prorata_core.errors import ProrataError
from prorata_core.garbage import collect_seldom

# The order of `--help`. A module that is not named here comes last.
_ORDER = (
    "demo",
    "up",
    "down",
    "status",
    "run",
    "submit",
    "shell",
    "jobs",
    "why",
    "control",
    "usage",
    "roles",
    "role",
    "book",
    "agents",
)
# These everyday commands share a module, and should not wait while the others are searched.
_MODULES = {"logs": "jobs", "wait": "jobs"}
_MODULES |= dict.fromkeys(("kill", "hold", "release", "requeue", "update"), "control")


def main() -> None:
    # gRPC's core writes to stderr about things that a command then reports in its own words.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    collect_seldom()
    code = run(sys.argv[1:])
    gc.freeze()  # Or Python would walk all that was imported, several times, as it exits.
    sys.exit(code)


def run(arguments: Sequence[str]) -> int:
    """Run one command line, and return its exit code."""
    progress.handlers = [output.Progress()]
    try:
        code = _invoke(list(arguments) or ["--help"])
        sys.stdout.flush()
    except ProrataError as error:
        output.error(str(error))
        return 1
    except typer.TyperException as error:
        context = getattr(error, "ctx", None)
        command = context.command_path if context else "prorata"
        output.error(f"{error.format_message().rstrip('.')} (see `{command} --help`)")
        return error.exit_code
    except (KeyboardInterrupt, typer.Abort):
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes once more as it exits, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except OSError as error:
        output.error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        return 1
    return code


def _invoke(arguments: list[str]) -> int:
    program = typer.main.get_command(_program_with(arguments[0]))
    convert_only_as_needed(program)
    try:
        with program.make_context("prorata", arguments) as context:
            program.invoke(context)
    except typer.Exit as end:
        return end.exit_code
    return 0


def _program_with(command: str) -> typer.Typer:
    """The program, with as few modules loaded as it takes to find `command`."""
    program = typer.Typer(add_completion=False, rich_markup_mode=None)
    program.callback(context_settings={"help_option_names": ["-h", "--help"]})(_prorata)
    for app in _apps(first=command) if command != "--version" else ():
        program.add_typer(app)
        if command in typer.main.get_group(app).commands:
            break
    return program


def _apps(first: str) -> Iterator[typer.Typer]:
    order = (_MODULES.get(first, first), *_ORDER)
    names = [module.name for module in pkgutil.iter_modules(commands.__path__)]
    for name in sorted(names, key=lambda name: order.index(name) if name in order else len(order)):
        if app := getattr(importlib.import_module(f"{commands.__name__}.{name}"), "app", None):
            yield app


def _show_version(wanted: bool) -> None:
    if wanted:
        output.say(f"prorata {__version__}")
        raise typer.Exit


def _prorata(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Share one Ray cluster between teams. Try `prorata demo`, or `prorata up` and `run`."""
