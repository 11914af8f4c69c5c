"""A nanny in the foreground, which also starts its machine's Ray for the first time."""

import argparse
import os
from collections.abc import Sequence

from prorata_cluster.nanny.commands import SERVICE, Nanny, python_module
from prorata_cluster.nanny.loop import serve
from prorata_cluster.nanny.ray_node import RAYLET_PREFIX, RayNode
from prorata_core.errors import Invalid, quoted


def ray_node(ray_options: Sequence[str], up_options: Sequence[str]) -> RayNode:
    """From the options of `ray start`, and on the head those of `prorata up`."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--address", nargs="?", default="", const="")
    for switch in ("--head", "--block"):
        parser.add_argument(switch, nargs="?", const=True)
    given, _ = parser.parse_known_args(ray_options)
    if given.block:
        raise Invalid("the nanny itself waits for Ray; drop --block")
    if bool(given.head) == bool(given.address):
        raise Invalid("give Ray either --head, or its head's --address=HOST:PORT")
    if given.head:
        up = python_module("prorata_cli", "up", *up_options)
        return RayNode(ray_options, "", os.getcwd(), up)
    host, _, port = given.address.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65_536):
        raise Invalid(f"{quoted(given.address)} is not the head's address; write it as HOST:6379")
    if up_options:
        raise Invalid(f"{up_options[0]} is for the head; workers get their settings from there")
    return RayNode(ray_options, given.address, os.getcwd())


def run(nanny: Nanny, node: RayNode) -> None:
    """Return only when interrupted. What is running then runs on."""
    for name in nanny.names():
        if name.startswith(RAYLET_PREFIX):
            nanny.forget(name)
    # Ray's workers are the master and the agents, which must not yield to tasks.
    environment = {"RAY_worker_niceness": "0", **os.environ}
    nanny.store(SERVICE, node.command(nanny, SERVICE, environment))
    serve_in_foreground(nanny)


def serve_in_foreground(nanny: Nanny) -> None:
    try:
        serve(nanny, for_ever=True)
    finally:
        nanny.forget(SERVICE)
