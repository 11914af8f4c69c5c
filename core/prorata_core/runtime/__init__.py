"""What runs a pure core: its clocks, and the one loop that steps, commits and sends."""

from prorata_core.runtime.clock import Alarm, Clock
from prorata_core.runtime.runner import Runner, Writes

__all__ = ["Alarm", "Clock", "Runner", "Writes"]
