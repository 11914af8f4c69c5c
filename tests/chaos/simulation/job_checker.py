"""Holds what the queue says of its jobs against what their processes really did."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from prorata_core.wire import jobs_pb2
from prorata_jobs.core.model import EXIT_TIMED_OUT, Job
from prorata_sim import Process
from tests.chaos.simulation.checker import require
from tests.chaos.simulation.ray_cluster import Machine


class JobChecker:
    def __init__(
        self, node_deaths: Mapping[str, Sequence[float]], machines: Mapping[str, Machine]
    ) -> None:
        self.machines = machines
        self.node_deaths = node_deaths
        self.accepted: dict[str, str] = {}
        """The id that each submitter was given, by the job's key."""
        self.kills_asked: set[str] = set()
        self.requeues_asked: set[str] = set()
        self.processes: dict[str, list[Process]] = defaultdict(list)
        """By job id."""

    def started(self, process: Process) -> None:
        earlier = self.processes[process.env["PRORATA_JOB_ID"]]
        in_gang = "PRORATA_LEADER" in process.env
        for other in earlier:
            same_rank, same_attempt = (
                _rank(other) == _rank(process),
                _attempt(other) == _attempt(process),
            )
            require(not (same_rank and same_attempt), "no attempt runs twice", (other, process))
            if same_rank or (in_gang and not same_attempt):
                require(not other.running, "no attempt runs beside a live one", (other, process))
        earlier.append(process)

    def check_kept(self, jobs: Mapping[str, Job]) -> None:
        keyed = [job for job in reversed(jobs.values()) if job.key]
        ids = {job.key: job.id for job in keyed}
        require(self.accepted.items() <= ids.items(), "no accepted job is lost", ids)
        # The jobs of a pipeline share its key.
        require(
            len({(job.key, job.spec.name) for job in keyed}) == len(keyed),
            "a key makes one job",
            ids,
        )

    def check_ends(self, jobs: Mapping[str, Job]) -> None:
        self.check_kept(jobs)
        unfinished = [job.id for job in jobs.values() if job.result is None]
        require(not unfinished, "every job ends", unfinished)
        for job_id, processes in self.processes.items():
            require(job_id in jobs, "only stored jobs run", processes)
            require(not any(p.running for p in processes), "no process is orphaned", processes)
        for job in jobs.values():
            processes = self.processes[job.id]
            require(self._is_true(job, processes), "a job's result is true", (job, processes))
            if not job.spec.gang:
                self._check_reruns(job, processes)

    def _is_true(self, job: Job, processes: list[Process]) -> bool:
        if job.unmet_dependency:
            return not processes
        if job.state == jobs_pb2.KILLED:
            return job.id in self.kills_asked
        if job.state == jobs_pb2.SUCCEEDED:
            last = {_rank(process): process for process in processes}
            whole = not job.spec.gang or len(set(map(_attempt, last.values()))) == 1
            return whole and sum(map(_succeeded, last.values())) == job.spec.replicas
        codes = [code for process in processes if (code := _failure(job, process))]
        return job.result.exit_code in codes and len(codes) > job.spec.retries

    def _check_reruns(self, job: Job, processes: list[Process]) -> None:
        for rank in range(job.spec.replicas):
            # An attempt that fails while it is being requeued uses no retry.
            failures, settled = -(job.id in self.requeues_asked), False
            for process in (each for each in processes if _rank(each) == rank):
                require(not settled, "only what failed or was lost runs again", processes)
                # An outcome can die with its node or its lease, but in no other way.
                deaths = [*self.node_deaths[process.agent_id]]
                if job.spec.rerun_after_seconds:
                    deaths.append(self.machines[process.agent_id].silence_ended_at)
                if not process.signalled and not any(t >= process.started_at for t in deaths):
                    failures += bool(process.exit_code)
                    settled = _succeeded(process) or failures > job.spec.retries


def _rank(process: Process) -> int:
    return int(process.env["PRORATA_RANK"])


def _attempt(process: Process) -> int:
    return int(process.env["PRORATA_ATTEMPT"])


def _succeeded(process: Process) -> bool:
    return process.exit_code == 0 and not process.signalled


def _failure(job: Job, process: Process) -> int:
    """The exit code with which it failed by its own fault, or 0."""
    if not process.signalled:
        return process.exit_code
    limit = job.spec.time_limit_seconds
    # Its limit runs from a little before its start, when its agent took it.
    return EXIT_TIMED_OUT if limit and process.ended_at - process.started_at > limit / 2 else 0
