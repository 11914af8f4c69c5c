"""Jobs and their output, in the forms that Ray's client reads."""

import codecs
import json
from collections.abc import AsyncIterator
from importlib.metadata import version

from prorata_core.presenters import Json
from prorata_core.queue_link import RAY_CONFIG_VARIABLE
from prorata_core.wire import jobs_pb2

_API_VERSION = "4"
_STATUSES = {
    jobs_pb2.WAITING: "PENDING",
    jobs_pb2.RUNNING: "RUNNING",
    jobs_pb2.STOPPING: "RUNNING",
    jobs_pb2.SUCCEEDED: "SUCCEEDED",
    jobs_pb2.FAILED: "FAILED",
    jobs_pb2.KILLED: "STOPPED",
}


def versions() -> Json:
    return {
        "version": _API_VERSION,
        "ray_version": version("ray"),
        "ray_commit": "",
        "session_name": "prorata",
    }


def details(job: jobs_pb2.Job, submission_id: str) -> Json:
    """Ray's `JobDetails`. Its `job_id` is the id that `prorata jobs` shows."""
    config = json.loads(job.spec.environment[RAY_CONFIG_VARIABLE])
    exited = job.state in (jobs_pb2.SUCCEEDED, jobs_pb2.FAILED) and job.HasField("started_at")
    return {
        "type": "SUBMISSION",
        "job_id": job.id,
        "submission_id": submission_id,
        "status": _STATUSES[job.state],
        "entrypoint": job.spec.command[-1],
        "message": message_of(job),
        "error_type": _error_type(job),
        # As in Ray, a job starts when it is submitted.
        "start_time": int(job.submitted_at * 1000),
        "end_time": int(job.ended_at * 1000) if job.HasField("ended_at") else None,
        "metadata": config.get("metadata", {}),
        "runtime_env": config.get("runtime_env", {}),
        "driver_exit_code": job.exit_code if exited else None,
    }


def message_of(job: jobs_pb2.Job) -> str:
    if job.reason:
        return "; ".join(filter(None, [job.reason, job.remedy]))
    if job.state == jobs_pb2.FAILED:
        return f"the entrypoint failed with exit code {job.exit_code}"
    verb = "has" if job.HasField("ended_at") else "is"
    return f"job {job.id} {verb} {_STATUSES[job.state].lower()}"


async def text_of(chunks: AsyncIterator[jobs_pb2.LogChunk]) -> AsyncIterator[str]:
    """Ray has one log, of text. A chunk may end in the middle of a character."""
    decoders: dict[tuple[int, int], codecs.IncrementalDecoder] = {}
    async for chunk in chunks:
        if (stream := (chunk.attempt, chunk.stream)) not in decoders:
            decoders[stream] = codecs.getincrementaldecoder("utf-8")("replace")
        yield decoders[stream].decode(chunk.data)
        if chunk.problem:
            yield f"prorata: {chunk.problem}\n"
    for decoder in decoders.values():
        yield decoder.decode(b"", final=True)


def _error_type(job: jobs_pb2.Job) -> str | None:
    if job.state != jobs_pb2.FAILED:
        return None
    ran = job.HasField("started_at")
    return "JOB_ENTRYPOINT_COMMAND_ERROR" if ran else "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE"
