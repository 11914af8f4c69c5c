"""Ports for a server that starts later."""

from prorata_cluster import network


def spare_port():
    """It is below the kernel's own range, from which Ray's processes take many as they start."""
    return network.spare_port()
