"""What ran, as the tasks themselves wrote it down. The master's own figures play no part."""

import shlex
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

_CLOCK = Path("/proc/uptime")


@dataclass(slots=True)
class Run:
    role: str
    agent_id: str
    start: float
    end: float | None = None


def now() -> float:
    """The time on the clock that the tasks read."""
    return float(_CLOCK.read_text().split()[0])


class Timesheet:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._read_bytes = 0
        self._runs: dict[str, Run] = {}
        path.touch()

    def command(self, seconds: float) -> str:
        """A task that signs in, holds its CPU for `seconds`, and signs out."""
        line = '"$PRORATA_TASK_ID $PRORATA_ROLE $PRORATA_AGENT_ID $now"'
        sign = f"read now _ <{_CLOCK}; echo {line} >>{shlex.quote(str(self._path))}"
        return f"{sign}; sleep {seconds}; {sign}"

    def catch_up(self) -> None:
        with self._path.open("rb") as file:
            file.seek(self._read_bytes)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read_bytes += sum(map(len, lines))
        for line in lines:
            task_id, role, agent_id, time = line.decode().split()
            if run := self._runs.get(f"{role} {task_id}"):
                run.end = float(time)
            else:
                self._runs[f"{role} {task_id}"] = Run(role, agent_id, float(time))

    def __len__(self) -> int:
        return len(self._runs)

    def running(self) -> list[Run]:
        return [run for run in self._runs.values() if run.end is None]

    def shares(self, start: float, end: float) -> dict[str, float]:
        """Each role's part of all the time that tasks ran between `start` and `end`."""
        seconds: Counter[str] = Counter()
        for run in self._runs.values():
            overlap = min(run.end or end, end) - max(run.start, start)
            seconds[run.role] += round(max(0.0, overlap) * 1000)
        return {role: part / seconds.total() for role, part in seconds.items() if part}
