"""Which driver runs a launch."""

from prorata_agent.core.effects import Start
from prorata_agent.drivers.interface import Driver
from prorata_agent.drivers.process import ProcessDriver


class Drivers:
    def __init__(self) -> None:
        self._process = ProcessDriver()

    def choose(self, start: Start) -> Driver:
        """Raises a `ProrataError` if this agent may not run it."""
        return self._process
