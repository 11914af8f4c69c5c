"""The `logs` section: how much of tasks' output is kept, and for how long."""

from typing import Annotated

from pydantic import Field

from prorata_core.settings.fields import Duration, Section, Size
from prorata_core.units import MILLI, size_in_bytes


class LogSettings(Section):
    stream_size: Annotated[Size, Field(ge=MILLI // 16)] = 64 * MILLI
    """The most that is kept of one task's stdout, and again of its stderr."""
    total_size: Annotated[Size, Field(gt=0)] = 10 * 1024 * MILLI
    """The most that is kept of all jobs' output, on the master's machine."""
    keep_for: Duration = 30 * 86_400.0

    @property
    def stream_bytes(self) -> int:
        return size_in_bytes(self.stream_size)

    @property
    def total_bytes(self) -> int:
        return size_in_bytes(self.total_size)
