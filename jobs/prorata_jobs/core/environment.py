"""The variables that tell a replica its place in the job, by the names that its libraries read."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import dropwhile, takewhile

from prorata_core import accelerators
from prorata_core.wire import jobs_pb2
from prorata_jobs.core.model import Job, Launch, ReplicaGroup
from prorata_jobs.core.services import PORT_VARIABLES

# A list of all for each would cost the square of a gang's size, and pass the kernel's limit.
LISTED_PEERS = 1_024

# Each time that a worker is given back, the Ray tasks on it use up a retry. Ray allows them 3.
_ELASTIC_TASK_RETRIES = 20
_THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_MAX_THREADS",
    "NUMEXPR_NUM_THREADS",
    "NUMBA_NUM_THREADS",
    "RAYON_NUM_THREADS",
    "POLARS_MAX_THREADS",
)
_TORCHRUN = re.compile(r"(.*[/;&|(])?torchrun|torch\.distributed\.(run|launch)")
_ONE_NODE = re.compile(r"--(standalone|nnodes[= ]1(:1)?)( |$)")
_PROCESSES_PER_NODE = re.compile(r"--nproc[\w-]*[= ](\S+)")


def environment_for(group: ReplicaGroup, launch: Launch) -> dict[str, str]:
    """The user's own variables replace the defaults, but not the facts."""
    job, spec = group.job, group.job.spec
    defaults, chosen = _shared_variables(job)
    facts = {
        "PRORATA_JOB_ID": job.id,
        "PRORATA_RANK": str(launch.rank),
        "PRORATA_REPLICAS": str(spec.replicas),
        "PRORATA_ATTEMPT": str(group.attempt_count),
    }
    for name, port in launch.ports.items():
        facts[PORT_VARIABLES[name]] = str(port)
    if spec.gang:
        peers = job.groups[0].attempts[-1].launches
        facts["PRORATA_LEADER"] = peers[0].address
        if len(peers) <= LISTED_PEERS:
            facts["PRORATA_PEERS"] = ",".join(peer.address for peer in peers)
    if spec.ray:
        facts["PRORATA_RAY_TOKEN"] = job.ray_token
    elif spec.gang:
        defaults = {**defaults, **_rendezvous(spec, launch.rank, facts["PRORATA_LEADER"])}
    return {**defaults, **chosen, **facts}


@lru_cache(maxsize=1)
def _shared_variables(job: Job) -> tuple[Mapping[str, str], Mapping[str, str]]:
    """The defaults and the user's own. It is cached, since replicas are launched in a row."""
    spec = job.spec
    # Into a pipe, Python would hold back its output until it exits.
    defaults = {"PYTHONUNBUFFERED": "1"}
    # Two teams' Ray Serve would otherwise share port 8000, and take turns at its requests.
    defaults["SERVE_SOCKET_REUSE_PORT_ENABLED"] = "0"
    if spec.ray:
        if len(job.groups) > 1:
            defaults["RAY_TASK_MAX_RETRIES"] = str(_ELASTIC_TASK_RETRIES)
    else:
        defaults |= thread_counts(spec)
        if (devices := _device_count(spec)) > 1:
            defaults["PET_NPROC_PER_NODE"] = str(devices)
    return defaults, dict(spec.environment)


def thread_counts(spec: jobs_pb2.Spec) -> dict[str, str]:
    """Left alone, each numerical library starts a thread for every core of the machine."""
    # Most of them read OpenMP's variable last, so the user's choice is copied to their own.
    count = _whole_number(spec.environment.get("OMP_NUM_THREADS", ""))
    count = count or max(1, int(spec.resources.amounts.get("cpus", 0)) // _process_count(spec))
    return dict.fromkeys(_THREAD_COUNTS, str(count))


def _rendezvous(spec: jobs_pb2.Spec, rank: int, leader: str) -> Mapping[str, str]:
    host, _, port = leader.rpartition(":")
    variables = {
        "MASTER_ADDR": spec.environment.get("MASTER_ADDR", host.strip("[]")),
        "MASTER_PORT": spec.environment.get("MASTER_PORT", port),
        "RANK": str(rank),
        "WORLD_SIZE": str(spec.replicas),
        # A replica sees only its own devices, so it is a node of its own even on a shared host.
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "NODE_RANK": str(rank),
        "GROUP_RANK": str(rank),
    }
    # Told to run alone, torchrun would still wait for the nodes that these speak of.
    if _ONE_NODE.search(_torchrun_flags(spec.command) or ""):
        return variables
    return variables | {
        "PET_NNODES": str(spec.replicas),
        "PET_NODE_RANK": str(rank),
        "PET_MASTER_ADDR": variables["MASTER_ADDR"],
        "PET_MASTER_PORT": variables["MASTER_PORT"],
    }


def _process_count(spec: jobs_pb2.Spec) -> int:
    """How many training processes share a replica's CPUs, as far as its command shows."""
    flags = _torchrun_flags(spec.command)
    if flags is None:
        return 1
    flag = _PROCESSES_PER_NODE.search(flags)
    asked = flag[1] if flag else spec.environment.get("PET_NPROC_PER_NODE")
    if asked is None:
        return _device_count(spec) or 1
    # A word such as `auto` means one for each device, or failing those for each CPU.
    cpus = int(spec.resources.amounts.get("cpus", 0))
    return _whole_number(asked) or _device_count(spec) or cpus or 1


def _torchrun_flags(command: Sequence[str]) -> str | None:
    """What stands between torchrun and its script, also inside a shell's line."""
    words = dropwhile(lambda word: not _TORCHRUN.fullmatch(word), " ".join(command).split())
    if next(words, None) is None:
        return None
    return " ".join(takewhile(lambda word: not word.endswith(".py"), words))


def _device_count(spec: jobs_pb2.Spec) -> int:
    return int(max(spec.resources.amounts.get(name, 0) for name in accelerators.NAMES))


def _whole_number(text: str) -> int:
    """The number in `text`, or 0 if it is not a whole number."""
    return int(text) if re.fullmatch(r"[0-9]{1,6}", text) else 0
