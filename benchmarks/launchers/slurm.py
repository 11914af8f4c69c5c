"""An array job on a Slurm of one node, which is set to schedule without delay.

Its daemons run as this user, with their own key, ports and directory.
"""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.launchers import PROGRAM, Run

_PATH = f"{os.environ.get('PATH', os.defpath)}:/usr/sbin"
_PROGRAMS = ("munged", "slurmctld", "slurmd", "sbatch", "squeue", "sinfo")
_START_SECONDS = 60
# `sbatch --wait` would look only every few seconds.
_POLL_SECONDS = 0.05

_CONFIGURATION = """
ClusterName=peers
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={directory}/munge
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
MaxArraySize=1000001
MaxJobCount=2000000
NodeName={host} NodeAddr=127.0.0.1 CPUs={at_once}
PartitionName=all Nodes=ALL Default=YES
"""


def missing() -> str:
    found = all(shutil.which(program, path=_PATH) for program in _PROGRAMS)
    return "" if found else "Slurm (Debian: slurmctld slurmd slurm-client munge)"


@contextmanager
def started(at_once: int) -> Iterator[Run]:
    with tempfile.TemporaryDirectory(prefix="slurm-") as directory, ExitStack() as daemons:
        environment = {"PATH": _PATH, "SLURM_CONF": _configure(Path(directory), at_once)}

        def ask(*command: str) -> str:
            return subprocess.check_output(command, env=environment, cwd=directory, text=True)

        def start(*command: str) -> None:
            with open(f"{directory}/{command[0]}.log", "w") as log:
                daemon = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            daemons.enter_context(daemon)
            daemons.callback(daemon.terminate)

        def run(count: int) -> None:
            job = ask("sbatch", "--parsable", f"--array=1-{count}", "--wrap", PROGRAM).strip()
            while ask("squeue", "--noheader"):
                time.sleep(_POLL_SECONDS)
            states = ask("squeue", "--noheader", "--states=all", "--format=%T", f"--jobs={job}")
            assert set(states.split()) == {"COMPLETED"}, set(states.split())

        files = [f"--{name}-file={directory}/munge.{name}" for name in ("key", "pid", "seed")]
        start("munged", "--foreground", "--force", f"--socket={directory}/munge", *files)
        _wait_for("munged", Path(directory, "munge").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        _wait_for("Slurm", lambda: "idle" in ask("sinfo", "--noheader", "--format=%T").split())
        yield run


def _configure(directory: Path, at_once: int) -> str:
    (directory / "munge.key").write_bytes(os.urandom(128))
    (directory / "munge.key").chmod(0o600)
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = a.getsockname()[1], b.getsockname()[1]
    host, user = socket.gethostname().partition(".")[0], getpass.getuser()
    path = directory / "slurm.conf"
    path.write_text(
        _CONFIGURATION.format(
            host=host, ports=ports, user=user, directory=directory, at_once=at_once
        )
    )
    return str(path)


def _wait_for(name: str, is_up: Callable[[], bool]) -> None:
    give_up_at = time.monotonic() + _START_SECONDS
    while not is_up():
        if time.monotonic() > give_up_at:
            raise TimeoutError(f"{name} did not start")
        time.sleep(_POLL_SECONDS)
