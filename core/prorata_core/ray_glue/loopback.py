"""The environment that keeps a Ray of our own on this machine.

Left alone, Ray opens a socket toward a public address to learn its own, asks cloud metadata
services where it runs, and posts a usage report.
"""

import os
import secrets
import site
from pathlib import Path

from prorata_core.home import write_private

LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
VARIABLES = {
    # Despite its name, this is what makes a node's address 127.0.0.1. Ray reads it on import.
    LOOPBACK_ONLY: "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled://",
    "RAY_OVERRIDE_RESOURCES": '{"TPU":0}',
    # Under `uv run`, Ray would upload the directory and build a second environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


def prepare(directory: Path) -> None:
    """Make `directory` the home of one Ray cluster's daemons, with a new token."""
    # Ray probes the cloud unless this file tells it which one it is in.
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    write_private(token_file(directory), secrets.token_hex(32))


def token_file(directory: Path) -> Path:
    return directory / "token"


def driver_environment(directory: Path) -> dict[str, str]:
    """What a process needs, besides the address, to connect to that cluster."""
    token = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(token_file(directory))}
    return VARIABLES | token


def daemon_environment(directory: Path) -> dict[str, str]:
    """The whole environment of its daemons: this process's, less what names other clusters."""
    foreign = ("RAY_ADDRESS", "RAY_AUTH_TOKEN", "RAY_REDIS_ADDRESS", "PRORATA_TOKEN")
    inherited = {name: value for name, value in os.environ.items() if name not in foreign}
    # Packages installed with `pip install --user` are found through HOME.
    home = {"HOME": str(directory), "PYTHONUSERBASE": site.getuserbase()}
    return inherited | home | driver_environment(directory)
