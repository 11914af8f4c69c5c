"""Sharing the node's disk.

A process may keep as much as its `disk` grant or, with none, the agent's default. When the disk
runs low, ended launches' files go first. If that is not enough and tasks are what fills it, so does
the one that holds the most that was not granted.
"""

from collections.abc import Mapping
from typing import NamedTuple

from prorata_agent.core.events import DiskMeasured, DiskUse
from prorata_agent.core.runs import Executor, Task, TerminalStatus
from prorata_agent.core.state import AgentState, Status, held_by
from prorata_core.disk import DiskSpace
from prorata_core.errors import quoted
from prorata_core.resources.messages import resources_from_wire
from prorata_core.units import format_size, size_in_bytes
from prorata_core.wire import common_pb2 as pb


class VolumeGrant(NamedTuple):
    size_bytes: int
    shared: bool


class DiskGrant(NamedTuple):
    sandbox: str
    granted_bytes: int
    limit_bytes: int
    volumes: Mapping[str, VolumeGrant]
    """Those that it may write to, by their paths in the sandbox."""


def grants(state: AgentState, disk_bytes: int) -> dict[str, DiskGrant]:
    """Of every launch that has a process. `disk_bytes` is the size of the file system."""
    offered_bytes = size_in_bytes(resources_from_wire(state.config.info.resources).scalars["disk"])
    half_bytes = min(offered_bytes or disk_bytes, disk_bytes) // 2
    default_bytes = size_in_bytes(state.config.settings.default_disk or 0) or half_bytes
    runs = [run for run in state.runs() if run.supervisor is not None and not run.waits]
    return {run.launch_id: _grant(run, default_bytes) for run in runs}


def on_measured(
    state: AgentState, measured: DiskMeasured
) -> list[tuple[Task | Executor, TerminalStatus]]:
    """Free what can be freed, and return the runs that must end."""
    space, granted = measured.space, grants(state, measured.space.total)
    uses = {launch_id: use for launch_id, use in measured.running.items() if launch_id in granted}
    causes = {i: cause for i, use in uses.items() if (cause := _overrun(granted[i], use))}
    excess = {launch_id: _excess(granted[launch_id], use) for launch_id, use in uses.items()}
    if not space.is_critical or state.excess_before_shortage is None:
        state.excess_before_shortage = excess
    # The files of a run that is being ended are the first to go, so those of others can wait.
    if space.free < space.low_mark and not causes:
        freed_bytes = state.history.free(space, measured.ended, state.now, state.effects)
        after = space._replace(free=space.free + freed_bytes)
        if victim := _victim(after, excess, state.excess_before_shortage):
            causes[victim] = (
                f"the node's disk ran short, and it held the most that was not granted, "
                f"{format_size(excess[victim])}; ask for disk"
            )
    if causes and space.is_full:
        state.disk_overrun_at = state.now
    reason = Status.REASON_CONTAINER_LIMITATION_DISK
    runs = [(run, causes[run.launch_id]) for run in state.runs() if run.launch_id in causes]
    return [(run, TerminalStatus(pb.TASK_FAILED, cause, reason)) for run, cause in runs]


def _victim(space: DiskSpace, excess: Mapping[str, int], before: Mapping[str, int]) -> str | None:
    """Nobody is ended for what something else has written: that would only take the room too."""
    growth = {launch_id: max(0, n - before.get(launch_id, 0)) for launch_id, n in excess.items()}
    lacking_bytes = space.critical_mark - space.free
    if lacking_bytes <= 0 or 2 * sum(growth.values()) < max(lacking_bytes, space.critical_mark / 2):
        return None
    candidates = [i for i in excess if growth[i] or excess[i] > space.low_mark]
    return max(candidates, key=excess.__getitem__)


def _grant(run: Task | Executor, default_bytes: int) -> DiskGrant:
    granted, volumes = 0, {}
    for kind, amount in held_by(run).items():
        if kind.sandbox_path and not (kind.volume and kind.volume.read_only):
            volumes[kind.sandbox_path] = VolumeGrant(size_in_bytes(kind.size), kind.shared)
        elif kind.name == "disk" and not (kind.volume or kind.provider) and isinstance(amount, int):
            granted += size_in_bytes(amount)
    return DiskGrant(run.sandbox, granted, granted or default_bytes, volumes)


def _overrun(grant: DiskGrant, use: DiskUse) -> str:
    if use.sandbox_bytes > grant.limit_bytes:
        limit = format_size(grant.limit_bytes)
        allowed = f"its {limit}" if grant.granted_bytes else f"the default of {limit}"
        return (
            f"it used {format_size(use.sandbox_bytes)} of disk, more than {allowed}; ask for more"
        )
    for path, volume in grant.volumes.items():
        # Any of a shared volume's users may have been the one to fill it.
        if not volume.shared and (used_bytes := use.volume_bytes.get(path, 0)) > volume.size_bytes:
            return (
                f"it filled the volume at {quoted(path)} to {format_size(used_bytes)}, more than "
                f"its {format_size(volume.size_bytes)}; delete some of it, or use a larger one"
            )
    return ""


def _excess(grant: DiskGrant, use: DiskUse) -> int:
    volumes = [use.volume_bytes.get(path, 0) - v.size_bytes for path, v in grant.volumes.items()]
    own = use.sandbox_bytes + use.output_bytes - grant.granted_bytes
    return sum(max(0, each) for each in (own, *volumes))
