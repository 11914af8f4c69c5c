"""What other processes spend."""

import time
from pathlib import Path

import psutil


def cpu_seconds(pid: int) -> float:
    """Of all its threads, from the scheduler, which counts in nanoseconds."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


def resident_mib(pid: int) -> float:
    return psutil.Process(pid).memory_info().rss / 2**20


def idle_percent(pids: dict[str, int], seconds: float) -> dict[str, float]:
    """Of one core, over the next `seconds`."""
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    time.sleep(seconds)
    return {name: 100 * (cpu_seconds(pid) - before[name]) / seconds for name, pid in pids.items()}
