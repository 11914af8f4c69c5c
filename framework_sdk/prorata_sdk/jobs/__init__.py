"""The job queue's client."""

from prorata_core.wire.jobs_pb2 import Job, LogChunk, Page, State
from prorata_sdk.jobs.client import JobClient

__all__ = ["Job", "JobClient", "LogChunk", "Page", "State"]
