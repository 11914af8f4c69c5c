"""From steps that name one another to jobs, and from a job that has ended to its repetition."""

import difflib
import graphlib
import hashlib
import heapq
from collections.abc import Iterator, Sequence

from prorata_core.errors import Conflict, Invalid, quoted
from prorata_core.wire import jobs_pb2
from prorata_jobs.core.model import Job, Step
from prorata_jobs.core.spec import CONDITIONS, dependencies_of

_NAMES_SHOWN = 8


def is_job_id(reference: str) -> bool:
    return reference.isascii() and reference.isdecimal()


def order_of(specs: Sequence[jobs_pb2.Spec]) -> list[int]:
    """Their indexes, each after those that it depends on, and otherwise as they were given."""
    indexes: dict[str, list[int]] = {}
    for index, spec in enumerate(specs):
        indexes.setdefault(spec.name, []).append(index)
    graph = graphlib.TopologicalSorter[int]()
    for index, spec in enumerate(specs):
        references = dependencies_of(spec)
        graph.add(index, *(i for each in references for i in _named(each, spec, indexes)))
    try:
        graph.prepare()
    except graphlib.CycleError as error:
        names = [specs[index].name for index in reversed(error.args[1])]
        names[_NAMES_SHOWN:-1] = ["..."] * (len(names) > _NAMES_SHOWN + 1)
        raise Invalid(f"the jobs wait in a cycle: {' after '.join(names)}; drop one link") from None
    order: list[int] = []
    ready: list[int] = []
    while graph.is_active():
        for index in graph.get_ready():
            heapq.heappush(ready, index)
        order.append(heapq.heappop(ready))
        graph.done(order[-1])
    return order


def _named(reference: str, spec: jobs_pb2.Spec, indexes: dict[str, list[int]]) -> list[int]:
    """The index of the step that `spec` refers to, or none for a job that exists."""
    found = indexes.get(reference, [])
    who = quoted(spec.name) if spec.name else "the job"
    if len(found) + is_job_id(reference) > 1:
        raise Invalid(f"{who} waits for {quoted(reference)}, which could mean two jobs; rename one")
    if not (found or is_job_id(reference)):
        close = difflib.get_close_matches(reference, indexes.keys() - {spec.name}, n=1)
        fix = f"did you mean {quoted(close[0])}?" if close else "give a job's id"
        raise Invalid(f"{who} waits for {quoted(reference)}, and there is no such job; {fix}")
    return found


def jobs_from(steps: Sequence[Step], first: int, owner: str, now: float, secret: str) -> list[Job]:
    return list(each_job_from(steps, first, owner, now, secret))


def each_job_from(
    steps: Sequence[Step], first: int, owner: str, now: float, secret: str
) -> Iterator[Job]:
    """Number steps that are in order from `first`. Their Ray tokens are derived from `secret`."""
    ids = {step.spec.name: str(number) for number, step in enumerate(steps, first)}
    for number, step in enumerate(steps, first):
        spec = copy_of(step.spec)
        for condition in CONDITIONS:
            if references := getattr(spec, condition):
                references[:] = [each if is_job_id(each) else ids[each] for each in references]
        job = Job(number, owner, spec, now, working_dir=step.working_dir, booked_by=step.booked_by)
        if spec.ray:
            job.ray_token = hashlib.sha256(f"{secret}/{number}".encode()).hexdigest()
        yield job


def spec_to_repeat(job: Job, repetition: jobs_pb2.Repetition) -> jobs_pb2.Spec:
    if job.schedule:
        raise Conflict(f"job {job.id} is a schedule; rerun one of the jobs that it submitted")
    if job.result is None:
        raise Conflict(f"job {job.id} has not ended; wait for it, or see `prorata requeue`")
    if repetition.failed and job.state == jobs_pb2.SUCCEEDED:
        raise Conflict(f"no replica of job {job.id} failed; drop --failed to run it all again")
    spec = copy_of(job.spec)
    for condition in CONDITIONS:
        getattr(spec, condition)[:] = getattr(repetition, condition)
    if repetition.failed and not spec.gang:
        failed = (group for group in job.groups if group.result is None or group.result.exit_code)
        ranks = [rank for group in failed for rank in group.ranks]
        spec.ranks[:] = ranks if len(ranks) < spec.replicas else []
    return spec


def copy_of(spec: jobs_pb2.Spec) -> jobs_pb2.Spec:
    copy = jobs_pb2.Spec()
    copy.CopyFrom(spec)
    return copy
