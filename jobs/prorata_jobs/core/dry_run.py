"""When the jobs of a pipeline would start. The master forecasts it, from what this asks."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from prorata_core import limits
from prorata_core.wire import jobs_pb2
from prorata_core.wire.bookings_pb2 import Booking
from prorata_core.wire.master_pb2 import Call, Response
from prorata_jobs.core.dependencies import describe_wait, title, why_unmet
from prorata_jobs.core.model import Job, Schedule, Step
from prorata_jobs.core.pipelines import is_job_id
from prorata_jobs.core.spec import Requirements, dependencies_of
from prorata_jobs.core.views import Reason, wait_for_booking
from prorata_sdk.demand import demand_to_wire

# With any other code, the job would still not start once what it waits for had ended.
_PASSING = ("now", "fair_order", "no_room", "limit")


def delay_of(booking: Booking | None, schedule: Schedule | None, now: float) -> Reason | None:
    if schedule:
        text = f"its schedule is next due then, in {schedule.time_zone}"
        return Reason("schedule", text, expected_start=schedule.due_at)
    return wait_for_booking(booking, now)


class DryRun:
    def __init__(
        self,
        steps: Sequence[Step],
        owner: str,
        jobs: Mapping[str, Job],
        delays: Sequence[Reason | None],
    ) -> None:
        """`delays` has, for each step, the schedule or booking that puts off its start."""
        self._steps = steps
        self._owner = owner
        self._jobs = jobs
        self._delays = delays
        self._indexes = {step.spec.name: str(index) for index, step in enumerate(steps)}

    def questions(self) -> list[Call.Explain.WhatIf]:
        return [self._question(index, step.spec) for index, step in enumerate(self._steps)]

    def answers(
        self, said: Sequence[Response.Explain.Explanation], now: float
    ) -> list[jobs_pb2.Job]:
        by_index = {int(each.demand_id): each for each in said}
        messages = []
        for index, step in enumerate(self._steps):
            reason = self._reason(index, by_index[index], now)
            messages.append(
                jobs_pb2.Job(
                    owner=self._owner,
                    spec=step.spec,
                    state=jobs_pb2.WAITING,
                    reason_code=reason.code,
                    reason=reason.text,
                    remedy=reason.remedy or None,
                    expected_start=reason.expected_start,
                    waits_for=self._awaited(step.spec),
                )
            )
        return messages

    def _question(self, index: int, spec: jobs_pb2.Spec) -> Call.Explain.WhatIf:
        needs = Requirements.of(spec, str(index))
        groups = 1 if spec.gang else spec.replicas
        at_once = min(groups, spec.max_parallel or groups)
        if seconds := needs.duration_seconds:
            # A place that replicas take in turn is one long task.
            seconds = min(seconds * math.ceil(groups / at_once), limits.DURATION_SECONDS)
        demand = needs.demand(spec.role, str(index), at_once, spec.priority)
        awaited, delay = self._awaited(spec), self._delays[index]
        times = [_latest_end(self._jobs[each]) for each in awaited if is_job_id(each)]
        times += [delay.expected_start or math.inf] if delay else []
        times += [math.inf] if self._unmet(spec) else []
        return Call.Explain.WhatIf(
            role=spec.role,
            demand=demand_to_wire(replace(demand, owner=self._owner, duration_seconds=seconds)),
            after=[self._indexes[each] for each in awaited if not is_job_id(each)],
            not_before=max(times, default=None),
        )

    def _reason(self, index: int, said: Response.Explain.Explanation, now: float) -> Reason:
        spec, delay = self._steps[index].spec, self._delays[index]
        if unmet := self._unmet(spec):
            return Reason("dependency_failed", unmet)
        start = said.expected_start or None
        # Until a booking starts, the master knows of no room in its role.
        if said.code not in _PASSING and not (delay and spec.booking):
            return Reason(said.code, said.reason, said.remedy, start)
        if awaited := self._awaited(spec):
            named = [(title(self._jobs[k]) if is_job_id(k) else k, v) for k, v in awaited.items()]
            return Reason("dependency", describe_wait(named, len(named)), "", start)
        return delay or Reason(
            said.code, said.reason, said.remedy, now if said.code == "now" else start
        )

    def _awaited(self, spec: jobs_pb2.Spec) -> dict[str, str]:
        named = dependencies_of(spec).items()
        return {k: v for k, v in named if not (is_job_id(k) and self._jobs[k].result)}

    def _unmet(self, spec: jobs_pb2.Spec) -> str:
        named = ((self._jobs[k], v) for k, v in dependencies_of(spec).items() if is_job_id(k))
        return next(filter(None, (why_unmet(v, job) for job, v in named if job.result)), "")


def _latest_end(job: Job) -> float:
    """When its time limit ends a job, if all of it has started."""
    if job.waiting or job.withheld or not job.spec.time_limit_seconds:
        return math.inf
    started = max(launch.started_at for group in job.groups for launch in group.live_launches)
    return started + job.spec.time_limit_seconds
