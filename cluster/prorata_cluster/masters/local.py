"""Starting and stopping the master of this machine, through its nanny."""

import contextlib
import json
import os
import signal
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from prorata_cluster import stores
from prorata_cluster.masters.spec import MasterSpec
from prorata_cluster.nanny.commands import STOP_SECONDS, Command, Nanny, python_module
from prorata_core.disk import replacing
from prorata_core.errors import Unavailable
from prorata_core.home import Home, write_private

_INHERITED = ("HOME", "LANG", "LD_LIBRARY_PATH", "PATH", "TZ")
_START_SECONDS = 120.0
# A predecessor may take a moment to let go of the ports.
_PATIENCE_SECONDS = 5.0
_POLL_SECONDS = 0.05


class _Report(NamedTuple):
    """What a master's process says of itself."""

    pid: int = 0
    is_ready: bool = False
    problem: str | None = None
    queue_has_stopped: bool = False


def start(spec: MasterSpec, revision: str, shared: Mapping[Path, bytes]) -> None:
    """Return once it leads or stands by. One that runs with the same spec is left as it is.

    `revision` is the spec's on the machine where `up` runs.
    """
    from prorata_cluster import database  # It says so if psycopg is missing here.

    assert spec.settings.store
    nanny, name = Nanny.of(spec.home), _name(spec.host)
    database.admit_master(spec.settings.store, spec.host, revision)
    share(spec.home, shared)
    environment = {key: os.environ[key] for key in _INHERITED if key in os.environ}
    command = Command(
        python_module("prorata_cluster.masters.process", *_files(nanny, name), revision),
        environment | {"PYTHONPATH": os.pathsep.join(sys.path)},
        revision=f"{revision} {spec.revision()}",
    )
    running = nanny.command(name)
    if (
        not running
        or running.revision != command.revision
        or _report(nanny, name).queue_has_stopped
    ):
        nanny.release(name)
        nanny.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        write_private(_files(nanny, name)[0], spec.to_json())
        nanny.store(name, command)
    nanny.ensure_running()
    _await_ready(nanny, name, spec)


def stop_queue(home: Home, host: str) -> None:
    nanny, name = Nanny.of(home), _name(host)
    if _report(nanny, name).pid and (process := nanny.process(name)):
        process.send(signal.SIGUSR1)
        deadline = time.monotonic() + STOP_SECONDS
        while process.alive and time.monotonic() < deadline:
            if _report(nanny, name).queue_has_stopped:
                return
            time.sleep(_POLL_SECONDS)


def stop(home: Home, host: str) -> None:
    nanny, name = Nanny.of(home), _name(host)
    nanny.release(name)
    for path in _files(nanny, name):
        path.unlink(missing_ok=True)
    if not home.cluster_file.exists():
        home.address_file.unlink(missing_ok=True)
        home.masters_file.unlink(missing_ok=True)


def share(home: Home, files: Mapping[Path, bytes]) -> None:
    """Let commands work here without Ray's head, unless this home has a cluster of its own."""
    if home.cluster_file.exists() or any(s.path(home).exists() for s in stores.STORES.values()):
        return
    home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    for revoked in set(home.tokens.glob("[!.]*")) - files.keys():
        revoked.unlink()
    for path, content in files.items():
        path.parent.mkdir(mode=0o700, exist_ok=True)
        with replacing(path) as file:
            file.write(content)


def _await_ready(nanny: Nanny, name: str, spec: MasterSpec) -> None:
    began_at = well_at = time.monotonic()
    while not (report := _report(nanny, name)).is_ready:
        now = time.monotonic()
        well_at = well_at if report.problem else now
        if now - well_at > _PATIENCE_SECONDS:
            raise Unavailable(f"the master cannot start: {report.problem}")
        if now - began_at > _START_SECONDS + spec.settings.leader_lease:
            raise Unavailable(f"the master did not start; see {nanny.log_file(name)}")
        time.sleep(_POLL_SECONDS)


def _report(nanny: Nanny, name: str) -> _Report:
    with contextlib.suppress(FileNotFoundError, ValueError):
        report = _Report(*json.loads(_files(nanny, name)[1].read_text()))
        if (process := nanny.process(name)) and process.pid == report.pid:
            return report
    return _Report()


def _name(host: str) -> str:
    return f"master-{host}"


def _files(nanny: Nanny, name: str) -> tuple[Path, Path]:
    return nanny.directory / f"{name}.spec", nanny.directory / f"{name}.report"
