"""The job queue's client."""

from prorata_core.wire.jobs_pb2 import Changed, Job, LogChunk, Page, State
from prorata_sdk.jobs.client import JobClient
from prorata_sdk.jobs.options import JobRequest
from prorata_sdk.jobs.process import Process

__all__ = ["Changed", "Job", "JobClient", "JobRequest", "LogChunk", "Page", "Process", "State"]
