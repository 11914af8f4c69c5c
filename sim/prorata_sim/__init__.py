"""The production master and agent cores under a virtual clock."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from prorata_sim.cluster import Cluster
    from prorata_sim.network import Faults
    from prorata_sim.process import Process

__all__ = ["Cluster", "Faults", "Process"]

_MODULES = {"Cluster": "cluster", "Faults": "network", "Process": "process"}


def __getattr__(name: str) -> object:
    # On first use, since every run of pytest on the machine imports this package for its plugin.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
