"""What each replica of a Ray job runs: `python -m prorata_sdk.jobs.ray_node GRANT COMMAND...`.

Rank 0 starts the head, waits for the rest of the gang, and runs the command as a driver. The
others each add a raylet. All of it stays in the task's cgroup and sandbox.
"""

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from prorata_core.endpoint import is_loopback, split_address
from prorata_core.errors import ProrataError, Unavailable
from prorata_core.home import write_private
from prorata_core.ray_glue import loopback
from prorata_core.ray_glue.processes import ProcessId, descendants, kill_trees
from prorata_sdk.jobs.core.model import EXIT_NOT_RUN

_DIRECTORY = ".ray"
_RANK_LABEL = "prorata.io/rank"
_SPARE_LABEL = "prorata.io/spare"
_LOOPBACK_ONLY = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_OBJECT_STORE_PART = 0.25
_GATHER_SECONDS = 600.0
_POLL_SECONDS = 0.1
_NOT_RAYS_TO_COUNT = ("cpus", "gpus", "mem", "disk", "ports")
_TUNING = {
    # It would judge by the machine's memory, and the task has a limit of its own.
    "RAY_memory_monitor_refresh_ms": "0",
    # Idle workers, one for each CPU, could use up that limit.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}


class _Replica:
    def __init__(self, grant: Mapping[str, Any]) -> None:
        self._resources: Mapping[str, float] = grant["resources"]
        self._gang_size: int = grant["nodes"]
        self._rank = int(os.environ["PRORATA_RANK"])
        self._head = os.environ["PRORATA_PEERS"].split(",")[0]
        # The sandbox, by a name short enough for Unix sockets. So not even SIGKILL leaves litter.
        self._directory = Path(f"/proc/{os.getpid()}/cwd", _DIRECTORY)
        self._told_to_stop = threading.Event()

    def run(self, command: list[str]) -> int:
        # The agent signals every process of the task, so none is passed on from here.
        signal.signal(signal.SIGTERM, lambda *_: self._told_to_stop.set())
        driver_environment = self._prepare(command)
        try:
            if self._rank:
                return self._work()
            with self._quietly():
                self._start_node()
                self._gather()
            return _drive(command, driver_environment)
        finally:
            kill_trees(descendants([ProcessId.of(os.getpid())]))
            shutil.rmtree(self._directory / "spill", ignore_errors=True)

    def _prepare(self, command: list[str]) -> dict[str, str]:
        """Set the daemons' environment, which Ray reads on import. Returns the driver's."""
        (self._directory / "spill").mkdir(parents=True, exist_ok=True)
        loopback.prepare(self._directory)
        write_private(loopback.token_file(self._directory), os.environ.pop("PRORATA_RAY_TOKEN"))
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ["RAY_TMPDIR"] = str(self._directory)
        # A driver must have the same Python and Ray as its cluster.
        os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ.get('PATH', os.defpath)}"
        os.environ["PRORATA_USER_HOME"] = str(Path.home())
        driver = dict(os.environ) | loopback.driver_environment(self._directory)
        daemons = _TUNING | loopback.daemon_environment(self._directory)
        if not is_loopback(os.environ["PRORATA_HOST_IP"]):
            del driver[_LOOPBACK_ONLY], daemons[_LOOPBACK_ONLY]
        os.environ.clear()
        os.environ.update(daemons)
        return driver | {"RAY_ADDRESS": self._head} | _for_workers(command)

    def _start_node(self) -> list[ProcessId]:
        from prorata_core.ray_glue import private

        amounts = self._resources
        memory_bytes = int(amounts["mem"] * 2**20)
        store_bytes = int(memory_bytes * _OBJECT_STORE_PART)
        parameters = {
            "node_ip_address": os.environ["PRORATA_HOST_IP"],
            "gcs_server_port": None if self._rank else split_address(self._head)[1],
            "num_cpus": int(amounts.get("cpus", 0)),
            "num_gpus": int(amounts.get("gpus", 0)),
            "memory": memory_bytes - store_bytes,
            "object_store_memory": store_bytes,
            "object_spilling_directory": str(self._directory / "spill"),
            "resources": {n: a for n, a in amounts.items() if n not in _NOT_RAYS_TO_COUNT},
            "labels": {
                _RANK_LABEL: str(self._rank),
                _SPARE_LABEL: "true" if self._rank >= self._gang_size else "false",
            },
            "include_log_monitor": True,
        }
        head = self._head if self._rank else None
        started = private.start_node(self._directory, head, parameters)
        return [ProcessId.of(pid) for pid in started.daemon_pids]

    def _gather(self) -> None:
        """So that the script's first look at `ray.cluster_resources()` shows the whole grant."""
        if self._gang_size == 1:
            return
        import ray

        from prorata_core.ray_glue.driver import living_nodes

        def missing() -> set[str]:
            joined = {node["Labels"].get(_RANK_LABEL) for node in living_nodes()}
            return set(map(str, range(self._gang_size))) - joined

        ray.init(self._head, logging_level=logging.ERROR, log_to_driver=False)
        try:
            self._wait_for(lambda: not missing(), "not every replica joined its Ray cluster")
        finally:
            ray.shutdown()
            signal.signal(signal.SIGTERM, lambda *_: self._told_to_stop.set())  # Ray took it

    def _work(self) -> int:
        with self._quietly():
            import ray  # noqa: F401  While the head is starting, and not after.

            self._wait_for(self._head_answers, f"its Ray head at {self._head} did not answer")
            daemons = self._start_node()
        # On SIGTERM the raylet drains, for which it needs the head.
        while all(daemon.alive for daemon in daemons):
            if self._told_to_stop.is_set() and not self._head_answers():
                break
            time.sleep(2 * _POLL_SECONDS)
        if self._told_to_stop.is_set():
            return 128 + signal.SIGTERM
        raise Unavailable("its raylet has ended")

    def _head_answers(self) -> bool:
        host, port = split_address(self._head)
        try:
            socket.create_connection((host.strip("[]"), port), timeout=2).close()
        except OSError:
            return False
        return True

    def _wait_for(self, condition: Callable[[], bool], failure: str) -> None:
        give_up_at = time.monotonic() + _GATHER_SECONDS
        while not (self._told_to_stop.is_set() or condition()):
            if time.monotonic() > give_up_at:
                raise Unavailable(failure)
            time.sleep(_POLL_SECONDS)
        if self._told_to_stop.is_set():
            sys.exit(128 + signal.SIGTERM)

    @contextlib.contextmanager
    def _quietly(self) -> Iterator[None]:
        """The task's output is the script's alone."""
        saved = {number: os.dup(number) for number in (1, 2)}
        with open(self._directory / "start.log", "ab") as log:
            for number in saved:
                os.dup2(log.fileno(), number)
        try:
            yield
        finally:
            for number, original in saved.items():
                os.dup2(original, number)
                os.close(original)


def _for_workers(command: list[str]) -> dict[str, str]:
    """Give workers the user's home back, and the modules beside the script on their own node."""
    scripts = [Path(word) for word in command if word.endswith(".py") and Path(word).is_file()]
    beside = [str("${PRORATA_SANDBOX}" / script.parent) for script in scripts[:1]]
    paths = [*(beside or ["${PRORATA_SANDBOX}"]), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = {"HOME": "${PRORATA_USER_HOME}", "PYTHONPATH": os.pathsep.join(paths)}
    # As Ray's own job server does it. The script's runtime environment is laid over this one.
    return {
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps({"runtime_env": {"env_vars": variables}}),
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
    }


def _drive(command: list[str], environment: dict[str, str]) -> int:
    try:
        code = subprocess.call(command, env=environment)
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    return code if code >= 0 else 128 - code


def main() -> None:
    grant, *command = sys.argv[1:]
    try:
        sys.exit(_Replica(json.loads(grant)).run(command))
    except ProrataError as error:
        print(f"error: {error}; Ray's logs are in {Path.cwd() / _DIRECTORY}", file=sys.stderr)
        sys.exit(EXIT_NOT_RUN)


if __name__ == "__main__":
    main()
