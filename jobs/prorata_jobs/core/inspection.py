"""What a job's launches add up to: which of them explains a failure, and what they have used."""

from typing import NamedTuple

from prorata_core.errors import NotFound
from prorata_core.wire import jobs_pb2
from prorata_core.wire.browse_pb2 import Inspected, Inspection
from prorata_jobs.core import views
from prorata_jobs.core.model import Job, Launch, ReplicaGroup
from prorata_jobs.core.retries import culprit_of

_FAILED = ("node_failed", "failed")
_BY_CONCERN = (*_FAILED, "unreachable", "lost", "starting", "running", "stopped", "succeeded")


class Run(NamedTuple):
    """A launch, with its place in its job."""

    launch: Launch
    attempt: int
    group: ReplicaGroup
    so_far: views.Used | None = None
    """It is set only if the launch runs."""

    @property
    def cpu_seconds(self) -> float:
        return (self.so_far or self.launch).cpu_seconds or 0

    @property
    def peak_memory_bytes(self) -> int:
        return (self.so_far or self.launch).peak_memory_bytes or 0

    @property
    def concern(self) -> tuple[int, bool, int, int]:
        """Orders launches by how much they need looking at, the most first."""
        superseded = self.attempt < self.group.attempt_count
        state = max(1, _BY_CONCERN.index(self.launch.state))
        return state, superseded, self.launch.rank, -self.attempt

    def message(self) -> jobs_pb2.Job.Launch:
        return views.launch_message(self.launch, self.attempt, self.so_far)


class Survey:
    """It takes a job's replica groups one by one, so that its caller can pause between them."""

    def __init__(self, job: Job, asked: Inspection, so_far: views.UsedSoFar) -> None:
        self.runs: list[Run] = []
        self._job, self._asked, self._so_far = job, asked, so_far
        self._culprit: Run | None = None
        self._named: Run | None = None
        self._asked_group: ReplicaGroup | None = None
        self._found = Inspected()

    def add(self, group: ReplicaGroup) -> None:
        if not group.attempts:
            return
        if self._asked.rank in group.ranks:
            self._asked_group = group
        self._found.unlisted += (group.attempts[0].number - 1) * len(group.ranks)
        for attempt in group.attempts:
            for launch in attempt.launches:
                so_far = self._so_far.get(launch.task_id) if launch.live else None
                self.runs.append(run := Run(launch, attempt.number, group, so_far))
                self._measure(run)
                if self._is_asked_for(run):
                    self._named = run
        if not group.spare:
            self._judge(group)

    def result(self) -> Inspected:
        found, asked = self._found, self._asked
        if self._culprit:
            found.culprit.CopyFrom(self._culprit.message())
        if asked.HasField("rank") and not self._named:
            found.attempts = self._asked_group.attempt_count if self._asked_group else 0
            if asked.rank >= self._job.spec.replicas or asked.attempt > found.attempts:
                what = f"attempt {asked.attempt} of " * bool(asked.attempt)
                raise NotFound(f"job {self._job.id} has no {what}replica {asked.rank}")
            found.opened.rank, found.opened.attempt = asked.rank, asked.attempt
        elif opened := self._named or self._culprit or self._latest_of_first_replica():
            found.opened.CopyFrom(opened.message())
            found.attempts = opened.group.attempt_count
        return found

    def _is_asked_for(self, run: Run) -> bool:
        asked = self._asked
        if not asked.HasField("rank"):
            return run.launch.task_id == asked.task_id
        attempt = asked.attempt or run.group.attempt_count
        return (run.launch.rank, run.attempt) == (asked.rank, attempt)

    def _latest_of_first_replica(self) -> Run | None:
        if not self.runs:
            return None
        group = self.runs[0].group
        return Run(group.attempts[-1].launches[0], group.attempt_count, group)

    def _judge(self, group: ReplicaGroup) -> None:
        attempt = group.attempts[-1]
        culprit = culprit_of(attempt)
        if culprit is None or (group.result and group.result.exit_code == 0):
            return
        self._found.failed_replicas += sum(x.state in _FAILED for x in attempt.launches)
        # A Ray job's driver has the traceback, whichever replica fell first.
        if self._job.spec.ray and attempt.launches[0].state == "failed":
            culprit = attempt.launches[0]
        # One that will not be tried again matters more than one that will.
        if self._culprit is None or (group.result and not self._culprit.group.result):
            self._culprit = Run(culprit, attempt.number, group)

    def _measure(self, run: Run) -> None:
        launch, used = run.launch, self._found.used
        if run.so_far:
            seconds = run.so_far.run_seconds
            used.running += 1
        elif launch.cpu_seconds is not None and launch.ended_at is not None:
            seconds = max(0.0, launch.ended_at - launch.started_at)
        else:
            return
        used.launches += 1
        used.run_seconds += seconds
        used.cpu_seconds += run.cpu_seconds
        used.longest_seconds = max(used.longest_seconds, seconds)
        used.peak_memory_bytes = max(used.peak_memory_bytes, run.peak_memory_bytes)
