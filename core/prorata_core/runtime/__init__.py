"""What runs a pure core: its clocks, and the one loop that steps, commits and sends."""

from prorata_core.runtime.clock import Clock
from prorata_core.runtime.runner import Runner, Writes

__all__ = ["Clock", "Runner", "Writes"]
