"""The production job queue on a simulated cluster, with a store that outlives each run."""

import asyncio
from pathlib import Path
from unittest.mock import Mock

from prorata_core.store import MemoryStore
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core.model import Job
from prorata_jobs.service.blobs import FileBlobs
from prorata_jobs.service.logs.collector import LogCollector
from prorata_jobs.service.scheduler import JobScheduler
from prorata_jobs.service.storage import Storage
from prorata_sim import Cluster
from prorata_sim.clock import VirtualClock


class SimulatedQueue:
    """Its methods run on the cluster's loop, so a test calls them through `Cluster.wait`."""

    def __init__(self, cluster: Cluster, store: MemoryStore | None = None) -> None:
        self.cluster = cluster
        self.store = store or MemoryStore()
        self.starts = 0

    async def start(self) -> None:
        self.starts += 1
        clock = VirtualClock(asyncio.get_running_loop())
        self.storage = Storage(self.store, FileBlobs(Path("simulated")), clock, f"{self.starts:04}")
        self.queue = self.storage.queue
        # A simulated task has no output to collect.
        self.logs = Mock(LogCollector, is_behind=lambda agent_id: False)
        self.scheduler = JobScheduler(self.storage, self.logs, "127.0.0.1:1")
        self.cluster.start(self.scheduler)

    async def submit(self, spec: Spec, owner: str = "admin", key: str = "") -> Job:
        """As `Intake` does with a job that it has admitted."""
        job = Job(self.queue.number_for(spec), owner, spec, self.cluster.now, key)
        await self.storage.add(job)
        self.scheduler.pass_on_orders()
        return job
