"""A Ray that prorata did not start, on loopback."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import ray

from prorata_core.home import Home
from prorata_core.ray_glue import driver, embedded, private
from prorata_core.ray_glue.record import ClusterRecord

OBJECT_STORE = {"object_store_memory": 80 << 20}


@contextlib.contextmanager
def their_ray(directory: Path, **parameters) -> Iterator[ClusterRecord]:
    """A head with these `RayParams`, to which this process is connected."""
    home, record = Home(directory), ClusterRecord()
    embedded.create(home, record)
    try:
        head = embedded.StartingNode(home, record, "head")
        head.begin(OBJECT_STORE | parameters)
        head.wait()
        with driver.connected(record):
            yield record
    finally:
        embedded.destroy(home, record)


def workers() -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"] and not private.is_head(node)]
