"""What each replica of a Ray job runs: `python -m prorata_jobs.ray_job.replica GRANT COMMAND...`.

Rank 0 starts the head, waits for the rest of the gang, and runs the command as a driver. The
others each add a raylet. All of it stays in the task's cgroup, and its files in the task's private
directory: the sandbox is the user's, who may well have Ray upload all of it.
"""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prorata_core import accelerators
from prorata_core.endpoint import is_loopback, split_address
from prorata_core.errors import Invalid, ProrataError, Unavailable
from prorata_core.home import write_private
from prorata_core.ray_glue import loopback
from prorata_core.ray_glue.processes import ProcessId, descendants, kill_trees
from prorata_jobs.core.model import EXIT_NOT_RUN
from prorata_jobs.core.services import DASHBOARD, PORT_VARIABLES, RAY_CLIENT, SERVICE
from prorata_jobs.ray_job.daemons import POLL_SECONDS, Daemons, NodeFault, Stopped
from prorata_jobs.ray_job.python import driver_python
from prorata_jobs.ray_job.runtime_env import RuntimeEnv

_RANK_LABEL = "prorata.io/rank"
_SPARE_LABEL = "prorata.io/spare"
_SITE = Path(__file__).with_name("site")
_OBJECT_STORE_PART = 0.25
_GATHER_SECONDS = 600.0
_NOT_RAYS_TO_COUNT = ("cpus", "gpus", "mem", "disk", "ports")
_TUNING = {
    # It would judge by the machine's memory, and the task has a limit of its own.
    "RAY_memory_monitor_refresh_ms": "0",
    # Idle workers, one for each CPU, could use up that limit.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
    # Ray's own timeouts are too short for a busy machine.
    "RAY_gcs_server_port_wait_time_s": "120",
    "RAY_py_gcs_connect_timeout_s": "120",
    "RAY_worker_register_timeout_seconds": "180",
}


class _Replica:
    def __init__(self, grant: Mapping[str, Any], command: list[str], directory: Path) -> None:
        self._resources: Mapping[str, float] = grant["resources"]
        self._gang_size: int = grant["nodes"]
        self._driver_defaults: dict[str, str] = grant["driver_defaults"]
        self._command = command
        self._is_service: bool = grant["service"]
        self._rank = int(os.environ["PRORATA_RANK"])
        self._head = os.environ["PRORATA_LEADER"]
        self._real_directory = directory
        self._runtime_env = RuntimeEnv.of_this_job(directory / "runtime-env")
        self._told_to_stop = threading.Event()

    def run(self) -> int:
        # The agent signals every process of the task, so none is passed on from here.
        signal.signal(signal.SIGTERM, lambda *_: self._told_to_stop.set())
        _put_first_on_path(sys.executable)
        python = driver_python(self._command, os.environ["PATH"])
        self._make_directory()
        if not self._runtime_env:
            return self._run_in(python or sys.executable, wrapped=not python)
        try:
            self._runtime_env.set_up()
            return self._run_in(self._runtime_env.python, wrapped=True)
        except Invalid:
            if self._told_to_stop.is_set():
                raise Stopped from None
            raise
        finally:
            self._runtime_env.remove()

    def _run_in(self, python: str, *, wrapped: bool) -> int:
        _put_first_on_path(python)
        daemons = Daemons(python, self._daemon_environment(), self._told_to_stop)
        try:
            if self._rank:
                return self._work(daemons)
            daemons.start(self._order())
            # So that the script's first look at `ray.cluster_resources()` shows the whole grant.
            daemons.await_gang(_GATHER_SECONDS)
            return run_driver(self._command, self._driver_environment(wrapped=wrapped))
        finally:
            daemons.kill()
            kill_trees(descendants([ProcessId.of(os.getpid())]))
            loopback.token_file(self._directory).unlink(missing_ok=True)
            shutil.rmtree(self._directory / "spill", ignore_errors=True)

    def _make_directory(self) -> None:
        try:
            self._real_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            # This name is short enough for Unix sockets, and not even SIGKILL leaves it behind.
            descriptor = os.open(self._real_directory, os.O_RDONLY)
            self._directory = Path(f"/proc/{os.getpid()}/fd/{descriptor}")
            (self._directory / "spill").mkdir(exist_ok=True)
            loopback.prepare(self._directory)
            write_private(loopback.token_file(self._directory), os.environ.pop("PRORATA_RAY_TOKEN"))
        except OSError as error:
            raise NodeFault(f"the job's Ray has no place for its files: {error.strerror}") from None
        os.environ.pop("RAY_AUTH_TOKEN", None)
        os.environ["RAY_TMPDIR"] = str(self._directory)
        os.environ["PRORATA_USER_HOME"] = str(Path.home())

    def _daemon_environment(self) -> dict[str, str]:
        environment = _TUNING | loopback.daemon_environment(self._directory)
        # It would hide the TPUs that were granted. The order names the number of each accelerator.
        del environment["RAY_OVERRIDE_RESOURCES"]
        return self._in_this_cluster(environment)

    def _driver_environment(self, *, wrapped: bool) -> dict[str, str]:
        runtime_env = self._runtime_env
        environment = self._driver_defaults | dict(os.environ)
        environment |= runtime_env.for_driver() if runtime_env else {}
        environment |= _for_workers(self._command, runtime_env)
        if wrapped:
            environment["PRORATA_RAY_PREFIX"] = runtime_env.prefix if runtime_env else sys.prefix
        if self._is_service:
            environment["PRORATA_SERVE_PORT"] = os.environ[PORT_VARIABLES[SERVICE]]
            if not is_loopback(os.environ["PRORATA_HOST_IP"]):
                environment.setdefault("RAY_SERVE_DEFAULT_HTTP_HOST", "0.0.0.0")
        if wrapped or self._is_service:
            environment["PYTHONPATH"] = _before_pythonpath(_SITE, environment)
        return self._in_this_cluster(environment | loopback.driver_environment(self._directory))

    def _in_this_cluster(self, environment: dict[str, str]) -> dict[str, str]:
        if not is_loopback(os.environ["PRORATA_HOST_IP"]):
            del environment[loopback.LOOPBACK_ONLY]
        # Without an address, Ray's state API looks among the machine's processes for a cluster.
        return environment | {"RAY_ADDRESS": self._head}

    def _order(self) -> dict[str, Any]:
        # Ray would detect the machine's accelerators of any kind that it is not told of.
        amounts = dict.fromkeys(accelerators.NAMES, 0.0) | dict(self._resources)
        amounts |= {name: int(amounts[name]) for name in accelerators.NAMES}
        memory_bytes = int(amounts["mem"] * 2**20)
        store_bytes = int(memory_bytes * _OBJECT_STORE_PART)
        parameters = {
            "node_ip_address": os.environ["PRORATA_HOST_IP"],
            "gcs_server_port": None if self._rank else split_address(self._head)[1],
            "num_cpus": int(amounts.get("cpus", 0)),
            "num_gpus": amounts["gpus"],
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
        order = {"directory": str(self._directory), "head": self._head, "ray": parameters}
        if self._rank:
            return order
        if dashboard_port := os.environ.get(PORT_VARIABLES[DASHBOARD]):
            parameters["dashboard_port"] = int(dashboard_port)
            parameters["ray_client_server_port"] = int(os.environ[PORT_VARIABLES[RAY_CLIENT]])
        awaited = {"labels": {_SPARE_LABEL: "false"}, "count": self._gang_size}
        return order | {"head": None, "state_api": True, "awaited": awaited}

    def _work(self, daemons: Daemons) -> int:
        self._await_head()
        daemons.start(self._order())
        # On SIGTERM the raylet drains, for which it needs the head.
        while daemons.alive and (not self._told_to_stop.is_set() or self._head_answers()):
            time.sleep(2 * POLL_SECONDS)
        if self._told_to_stop.is_set():
            raise Stopped
        raise Unavailable(f"its raylet has ended; Ray's logs are in {self._real_directory}")

    def _await_head(self) -> None:
        give_up_at = time.monotonic() + _GATHER_SECONDS
        while not self._head_answers():
            if self._told_to_stop.wait(POLL_SECONDS):
                raise Stopped
            if time.monotonic() > give_up_at:
                raise NodeFault(f"the head of the job's Ray at {self._head} did not answer")

    def _head_answers(self) -> bool:
        host, port = split_address(self._head)
        try:
            socket.create_connection((host.strip("[]"), port), timeout=2).close()
        except OSError:
            return False
        return True


def run_driver(command: list[str], environment: Mapping[str, str]) -> int:
    """A shell dies of SIGTERM at once, while the script in it may need its libraries to save."""
    with subprocess.Popen(command, env=environment, process_group=0) as driver:
        code = driver.wait()
    with contextlib.suppress(ProcessLookupError):
        while code == -signal.SIGTERM:
            os.killpg(driver.pid, 0)
            time.sleep(POLL_SECONDS)
    return code if code >= 0 else 128 - code


def _put_first_on_path(python: str) -> None:
    directory, path = os.path.dirname(python), os.environ.get("PATH", os.defpath)
    others = [entry for entry in path.split(os.pathsep) if entry != directory]
    os.environ["PATH"] = os.pathsep.join([directory, *others])


def _before_pythonpath(directory: Path, environment: Mapping[str, str]) -> str:
    return os.pathsep.join(filter(None, [str(directory), environment.get("PYTHONPATH")]))


def _for_workers(command: list[str], runtime_env: RuntimeEnv | None) -> dict[str, str]:
    """Give workers the user's home back, and the modules beside the script on their own node."""
    scripts = [Path(word) for word in command if word.endswith(".py") and os.path.isfile(word)]
    beside = Path("${PRORATA_SANDBOX}", *(script.parent for script in scripts[:1]))
    variables = {
        "HOME": "${PRORATA_USER_HOME}",
        "PYTHONPATH": _before_pythonpath(beside, os.environ),
    }
    plain = {"runtime_env": {"env_vars": variables}}
    config = runtime_env.job_config(variables) if runtime_env else plain
    # As Ray's own job server does it. The script's runtime environment is laid over this one.
    return {
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config),
        "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
    }


def _exit_code(grant: str, command: list[str]) -> int:
    private = Path(os.environ["PRORATA_PRIVATE_DIR"])
    try:
        return _Replica(json.loads(grant), command, private / "ray").run()
    except Stopped:
        return 128 + signal.SIGTERM
    except OSError as error:
        print(f"cannot run {command[0]!r}: {error.strerror}", file=sys.stderr)
        return 127 if isinstance(error, FileNotFoundError) else 126
    except NodeFault as fault:
        # The agent looks for this file, and the job is then run again at no cost in retries.
        with contextlib.suppress(OSError):
            (private / "node-fault").write_text(f"{fault}\n")
        print(f"error: {fault}; Ray's logs are in {private / 'ray'}", file=sys.stderr)
    except ProrataError as error:
        print(f"error: {error}", file=sys.stderr)
    return EXIT_NOT_RUN


if __name__ == "__main__":
    sys.exit(_exit_code(sys.argv[1], sys.argv[2:]))
