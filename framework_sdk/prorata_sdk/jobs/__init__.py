"""The job queue: `JobClient` for its users, and the actor that `prorata up` starts."""

from prorata_core.wire.jobs_pb2 import Job, LogChunk, Page, State
from prorata_sdk.jobs.actor import start_queue, stop_queue
from prorata_sdk.jobs.client import JobClient

__all__ = ["Job", "JobClient", "LogChunk", "Page", "State", "start_queue", "stop_queue"]
