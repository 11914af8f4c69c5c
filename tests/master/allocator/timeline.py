"""Jobs with lengths on a virtual clock, which jumps from one event to the next."""

import math
from collections import Counter
from dataclasses import dataclass, field

from tests.master.allocator.cluster import Cluster

MINUTE, HOUR = 60, 3600


@dataclass
class Job:
    role: str
    seconds: float
    submitted: float
    starts: list[float] = field(default_factory=list)

    @property
    def wait(self):
        return self.starts[0] - self.submitted if self.starts else math.inf


class Timeline(Cluster):
    def __init__(self, *agents, **more):
        super().__init__(*agents, **more)
        self.jobs = {}
        self.ends = {}
        self.used = Counter()

    def submit(self, role, shape, seconds, count=1, limited=False, **more):
        """With `limited`, its time limit is its true length."""
        demand_id = self.want(role, shape, count, duration=seconds if limited else None, **more)
        job = self.jobs[demand_id] = Job(role, seconds, self.now)
        self._start()
        return job

    def advance(self, seconds):
        until = self.now + seconds
        while self.now < until:
            wake = self.allocator.next_wake()
            then = min([until, *self.ends.values(), math.inf if wake is None else wake])
            for task in self.tasks:
                self.used[task.role] += task.resources.scalars["cpus"] * max(then - self.now, 0)
            self.now = max(then, self.now)
            for task in [task for task, end in self.ends.items() if end <= self.now]:
                del self.ends[task]
                self.finish(task)
            self._start()

    def share_of(self, role):
        """Its part of the CPU time that has been used."""
        return self.used[role] / self.used.total()

    def agents_of(self, role):
        return sorted(task.pool_id for task in self.of(role))

    def _start(self):
        self._settle()
        for task in [task for task in self.tasks if task not in self.ends]:
            job = self.jobs[task.demand_id]
            job.starts.append(self.now)
            self.ends[task] = self.now + job.seconds
