"""The copy of jobs' output that outlives their nodes.

A job's directory has one for each launch that wrote anything, and an index of how much each wrote
in all. The index stays when the output is let go, so that a reader can say what is missing.
"""

import json
import os
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from prorata_core.disk import DiskSpace
from prorata_core.errors import StorageError
from prorata_core.settings.logs import LogSettings
from prorata_core.stream_log import STREAMS, StreamLog
from prorata_jobs.core.model import Job
from prorata_jobs.core.retention import Retention

_INDEX = "index.v1.jsonl"
_PART_OF_THE_DISK = 8
_LARGEST_STREAMS_KEPT = 4


class LaunchKey(NamedTuple):
    job: Job
    rank: int
    attempt: int
    task_id: str
    """After a restore, an attempt's number can come again."""


class Totals(NamedTuple):
    """What a launch that has ended wrote in all."""

    sizes: tuple[int, ...]
    """What it wrote to each stream."""
    copied: bool
    """Whether all that could be had of that has been fetched."""
    certain: bool = True
    """If not, `sizes` are only what its node was found to have."""


class LogArchive:
    def __init__(self, directory: Path, settings: LogSettings, jobs: Mapping[str, Job]) -> None:
        """`jobs` is a live view of the queue's."""
        self._directory = directory
        self._keep_seconds = settings.keep_for
        self._jobs = jobs
        disk = DiskSpace.of(directory)
        self._limit_bytes = min(settings.total_bytes, disk.total // _PART_OF_THE_DISK)
        self._stream_bytes = min(settings.stream_bytes, self._limit_bytes // _LARGEST_STREAMS_KEPT)
        self._totals: dict[Job, dict[LaunchKey, Totals]] = {}
        self._kept = Retention[LaunchKey]()
        for job in jobs.values():
            self._load(job)

    def knows(self, job: Job) -> bool:
        return job.id in self._jobs

    def totals(self, key: LaunchKey) -> Totals | None:
        return self._totals.get(key.job, {}).get(key)

    def ended_launches(self, job: Job) -> dict[tuple[int, int], LaunchKey]:
        """The job's ended launches by rank and attempt, further back than its own record goes."""
        return {(key.rank, key.attempt): key for key in self._totals.get(job, ())}

    def stream(self, key: LaunchKey, stream: str) -> StreamLog:
        return StreamLog(self._path(key), stream, is_new=key not in self._kept)

    def append(self, key: LaunchKey, stream: str, offset: int, data: bytes) -> None:
        """Add to a stream's copy, unless that would take the last of the disk from the stores."""
        if DiskSpace.of(self._directory).is_critical:
            raise StorageError(f"the disk of {self._directory} is nearly full")
        try:
            log = self.stream(key, stream)
            known_bytes = max(0, log.size - offset)
            log.append(offset + known_bytes, data[known_bytes:], self._stream_bytes)
        except OSError as error:
            raise StorageError(f"cannot write to {self._directory}: {error.strerror}") from None
        finally:
            self._account_for(key)
        while self._kept.total > self._limit_bytes:
            victim = self._kept.pop_victim(is_in_use=self._is_growing)
            shutil.rmtree(self._path(victim), ignore_errors=True)

    def record(self, key: LaunchKey, totals: Totals) -> None:
        """What cannot be written is asked of the agent again after a restart."""
        self._totals.setdefault(key.job, {})[key] = totals
        if key in self._kept:  # Its age counts from its end.
            self._kept.discard(key)
            self._account_for(key)
        directory = self._directory / key.job.id
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True, mode=0o700)
            with open(directory / _INDEX, "a") as index:
                # The newline comes first, so that a row which was cut short spoils no other.
                index.write("\n" + json.dumps([*key[1:], *totals]))

    def expire(self, now: float) -> None:
        """Remove old output, and all that is kept of the jobs that the queue has forgotten."""
        too_old = now - self._keep_seconds
        for key in list(self._kept):
            if not self.knows(key.job) or (key.job.ended_at or now) < too_old:
                self._kept.discard(key)
                shutil.rmtree(self._path(key), ignore_errors=True)
        forgotten = {job.id for job in self._totals if not self.knows(job)}
        self._totals = {job: rows for job, rows in self._totals.items() if self.knows(job)}
        # A job that was never known is of a store that a restore has put aside, and may return.
        for name in {path.name for path in self._directory.glob("*")} - self._jobs.keys():
            if name in forgotten or (self._directory / name).stat().st_mtime < too_old:
                shutil.rmtree(self._directory / name, ignore_errors=True)

    def _is_growing(self, key: LaunchKey) -> bool:
        return not (totals.copied if (totals := self.totals(key)) else key.job.result)

    def _path(self, key: LaunchKey) -> str:
        return f"{self._directory}/{key.job.id}/{key.rank}.{key.attempt}.{key.task_id}"

    def _account_for(self, key: LaunchKey) -> None:
        kept_bytes = sum(StreamLog(self._path(key), stream).kept_bytes for stream in STREAMS)
        self._kept.put(key, kept_bytes, key.job.owner, key.job.spec.role)

    def _load(self, job: Job) -> None:
        directory = self._directory / job.id
        with suppress(FileNotFoundError):
            for name in sorted(os.listdir(directory)):
                with suppress(ValueError):
                    rank, attempt, task_id = name.split(".", 2)
                    self._account_for(LaunchKey(job, int(rank), int(attempt), task_id))
            for row in (directory / _INDEX).read_bytes().splitlines():
                with suppress(ValueError):
                    *which, sizes, copied, certain = json.loads(row)
                    key = LaunchKey(job, *which)
                    self._totals.setdefault(job, {})[key] = Totals(tuple(sizes), copied, certain)
