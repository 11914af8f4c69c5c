"""Connecting this process to the Ray cluster that prorata runs on."""

import contextlib
import logging
import os
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import AuthenticationError

from prorata_core.errors import Invalid, NotFound, Unauthenticated, Unavailable, quoted
from prorata_core.ray_glue import NAMESPACE, loopback, private
from prorata_core.ray_glue.record import ClusterRecord

_CONNECT_TIMEOUT_SECONDS = 5.0


def connect(record: ClusterRecord, *, show_output: bool = True) -> None:
    """`ray.init` with the address and the token of the recorded cluster.

    `show_output` is for what this driver's actors print. Raises `NotFound` if no Ray is there.
    """
    if record.embedded:
        os.environ.pop("RAY_AUTH_TOKEN", None)
        private.adopt_environment(loopback.driver_environment(Path(record.ray_directory)))
    address = record.ray_address
    if address != "auto":
        _check_listening(address)
    try:
        ray.init(
            address, namespace=NAMESPACE, logging_level=logging.ERROR, log_to_driver=show_output
        )
    except AuthenticationError:
        raise Unauthenticated(
            f"the Ray at {address} wants its token; set RAY_AUTH_TOKEN_PATH as for `ray status`"
        ) from None
    except (ConnectionError, RuntimeError) as error:
        if address == "auto" and isinstance(error, ConnectionError):
            raise NotFound(
                "no Ray runs on this machine; start one with `ray start --head`"
            ) from None
        cause = str(error).strip().splitlines()[0]
        raise Unavailable(
            f"cannot join the Ray at {address}: {cause.rstrip('.')}; run this on its head node"
        ) from None


@contextlib.contextmanager
def connected(record: ClusterRecord) -> Iterator[None]:
    """Be a silent driver for the length of the block, and then restore Ray's variables."""
    before = {name: value for name, value in os.environ.items() if name.startswith("RAY_")}
    try:
        connect(record, show_output=False)
        private.mute_notices()
        yield
    finally:
        ray.shutdown()
        for name in [name for name in os.environ if name.startswith("RAY_")]:
            del os.environ[name]
        private.adopt_environment(before)


def all_nodes() -> list[dict[str, Any]]:
    """`ray.nodes()`: the living and the lately dead."""
    return list(ray.nodes())  # type: ignore[no-untyped-call]


def living_nodes() -> list[dict[str, Any]]:
    return [node for node in all_nodes() if node["Alive"]]


def _check_listening(address: str) -> None:
    """Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65_536) or "://" in address:
        raise Invalid(
            f"{quoted(address)} is not a Ray cluster's address; "
            "write its head's host and port, as in 127.0.0.1:6379, or auto"
        )
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_SECONDS).close()
    except (OSError, UnicodeError):
        raise NotFound(
            f"no Ray answers at {address}; check the address, or start one with `ray start --head`"
        ) from None
