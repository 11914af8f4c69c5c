"""A node's memory as Ray's memory monitor sees it: the container's, or else the machine's."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_PERIOD_VARIABLE, _THRESHOLD_VARIABLE = (
    "RAY_memory_monitor_refresh_ms",
    "RAY_memory_usage_threshold",
)
_DEFAULT_THRESHOLD = 0.95
# The limit, the usage, the statistics, and the prefix of their totals, for cgroup v2 and v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ""),
    (
        "memory/memory.limit_in_bytes",
        "memory/memory.usage_in_bytes",
        "memory/memory.stat",
        "total_",
    ),
)


class NodeMemory(NamedTuple):
    total_bytes: int
    used_bytes: int
    """Cached files do not count."""

    @staticmethod
    def read(root: Path = Path("/")) -> "NodeMemory":
        machine = _table(root / "proc/meminfo")
        total_bytes = machine["MemTotal:"] << 10
        groups = root / "sys/fs/cgroup"
        for limit, usage, statistics, prefix in _CGROUP_FILES:
            with suppress(OSError, ValueError, KeyError):  # The limit may be `max`.
                if (limit_bytes := int((groups / limit).read_text())) < total_bytes:
                    table = _table(groups / statistics)
                    cached = table[f"{prefix}inactive_file"] + table[f"{prefix}active_file"]
                    return NodeMemory(limit_bytes, int((groups / usage).read_text()) - cached)
        return NodeMemory(total_bytes, total_bytes - (machine["MemAvailable:"] << 10))

    @property
    def threshold_bytes(self) -> int:
        """When more than this is used, Ray kills its workers, and our actors are among them."""
        fraction = os.environ.get(_THRESHOLD_VARIABLE, _DEFAULT_THRESHOLD)
        return int(self.total_bytes * float(fraction))


def is_monitored() -> bool:
    return os.environ.get(_PERIOD_VARIABLE) != "0"


def monitor_variables() -> dict[str, str]:
    """Those of this process that set the monitor up, for a child that is to see it alike."""
    names = _PERIOD_VARIABLE, _THRESHOLD_VARIABLE
    return {name: os.environ[name] for name in names if name in os.environ}


def _table(file: Path) -> dict[str, int]:
    rows = map(str.split, file.read_text().splitlines())
    return {row[0]: int(row[1]) for row in rows}
