"""Holds what tasks did against what frameworks were told. It asks the master nothing."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from prorata_cluster.chaos.event_log import Entry

NEVER_RAN = {"DROPPED", "ERROR", "UNKNOWN"}


@dataclass(slots=True)
class TaskHistory:
    launches: int = 0
    starts: list[Entry] = field(default_factory=list)
    exit: Entry | None = None
    ends: set[tuple[str, str]] = field(default_factory=set)
    """States and exit codes. Being told the same end again is allowed."""


def histories(entries: Iterable[Entry]) -> dict[str, TaskHistory]:
    """What became of each task, by its id."""
    found: dict[str, TaskHistory] = defaultdict(TaskHistory)
    for entry in entries:
        match entry.what, entry.details:
            case "launched", (task_id, *_):
                found[task_id].launches += 1
            case "started", (task_id, *_):
                found[task_id].starts.append(entry)
            case "exited", (task_id, *_):
                found[task_id].exit = entry
            case "told-end", (task_id, state, exit_code):
                found[task_id].ends.add((state, exit_code))
    return found


def outcomes(entries: Iterable[Entry]) -> Counter[str]:
    return Counter(state for history in histories(entries).values() for state, _ in history.ends)


def violations(entries: Sequence[Entry], cpus_per_agent: int) -> list[str]:
    """Every promise that the entries show to be broken. Each task takes one CPU."""
    by_task = histories(entries)
    found = [
        f"task {task} {fault}" for task, history in by_task.items() for fault in _faults(history)
    ]
    on_agent, in_seat = defaultdict(list), defaultdict(list)
    for history in by_task.values():
        for start in history.starts:
            # A task that was killed is known to have run only at its start.
            span = start.time, history.exit.time if history.exit else start.time
            _, agent, seat = start.details
            on_agent[agent].append(span)
            in_seat[seat].append(span)
    for agent, spans in on_agent.items():
        if (most := _most_at_once(spans)) > cpus_per_agent:
            found.append(f"agent {agent} ran {most} tasks at once on {cpus_per_agent} CPUs")
    for seat, spans in in_seat.items():
        if seat != "-" and (most := _most_at_once(spans)) > 1:
            found.append(f"seat {seat} was held by {most} tasks at once")
    return found


def _faults(history: TaskHistory) -> Iterator[str]:
    if history.launches != 1:
        yield f"was launched {history.launches} times"
    if len(history.starts) > 1:
        yield f"ran {len(history.starts)} times"
    if len(history.ends) != 1:
        yield f"reached {len(history.ends)} terminal states: {sorted(history.ends)}"
    for state, exit_code in history.ends:
        if state in NEVER_RAN and history.starts:
            yield f"ran, and was reported {state}"
        true_code = history.exit.details[1] if history.exit else "None"
        if state in ("FINISHED", "FAILED") and exit_code != true_code:
            yield f"exited with {true_code}, and was reported {state} with {exit_code}"
        if (state == "FINISHED") != (exit_code == "0") and state in ("FINISHED", "FAILED"):
            yield f"was reported {state} with exit code {exit_code}"


def _most_at_once(spans: Iterable[tuple[float, float]]) -> int:
    changes = sorted(change for start, end in spans for change in ((start, 0, 1), (end, 1, -1)))
    return max(accumulate((step for _, _, step in changes), initial=0))
