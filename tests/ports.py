"""Ports for a server that starts later."""

from prorata_cluster.network import with_ports
from prorata_core.settings import Settings


def spare_port():
    """It is below the kernel's own range, from which Ray's processes take many as they start."""
    return with_ports(Settings(http_port=0, grpc_port=0)).grpc_port
