"""The `logs` section: how much of tasks' output and files is kept, and for how long."""

from typing import Annotated

from pydantic import Field

from prorata_core.settings.fields import Duration, Section, Size
from prorata_core.units import MILLI, size_in_bytes


class LogSettings(Section):
    stream_size: Annotated[Size, Field(ge=MILLI // 16)] = 64 * MILLI
    """The most that is kept of one task's stdout, and again of its stderr."""
    total_size: Annotated[Size, Field(gt=0)] = 10 * 1024 * MILLI
    """The most that is kept of all jobs' output, on the master's machine."""
    files_size: Annotated[Size, Field(gt=0)] = 2 * 1024 * MILLI
    """The most that is kept of one replica's outputs, and again of its checkpoint."""
    files_total_size: Annotated[Size, Field(gt=0)] = 20 * 1024 * MILLI
    """The most that is kept of these for unfinished jobs, and again for finished ones."""
    checkpoint_interval: Annotated[Duration, Field(gt=0)] = 300.0
    """How often a running replica's checkpoint is copied off its node, if it has changed."""
    keep_for: Duration = 30 * 86_400.0

    @property
    def stream_bytes(self) -> int:
        return size_in_bytes(self.stream_size)

    @property
    def total_bytes(self) -> int:
        return size_in_bytes(self.total_size)

    @property
    def files_bytes(self) -> int:
        return size_in_bytes(self.files_size)

    @property
    def files_total_bytes(self) -> int:
        return size_in_bytes(self.files_total_size)
