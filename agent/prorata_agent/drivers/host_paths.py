"""The places on this host that matter to isolation: programs to show, and secrets to hide."""

import glob
import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from prorata_agent.node import Node
from prorata_core.settings import Settings

_PATH_VARIABLES = (
    *("PATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV", "CONDA_PREFIX", "JAVA_HOME", "CUDA_HOME"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE"),
)
# A worker's nanny may have a home other than the head's, and keeps Ray's environment there.
_SECRET_VARIABLES = (
    *("PRORATA_HOME", "RAY_TLS_SERVER_KEY", "PGPASSFILE", "PGSSLKEY"),
    *("XDG_RUNTIME_DIR", "SSH_AUTH_SOCK"),
)
# The rest of /run is hidden: its sockets take orders from whoever has the agent's user id.
_NEEDED_FROM_RUN = (
    *("/etc/resolv.conf", "/run/systemd/resolve", "/run/systemd/userdb", "/run/nscd"),
    *("/run/udev/data", "/run/nvidia*", "/run/opengl-driver", "/run/current-system"),
)
_TELL_PATH = "import os, sys; sys.stdout.buffer.write(b'\\0'.join(map(os.fsencode, sys.path)))"


def programs(environment: Mapping[str, str]) -> list[str]:
    """prorata's installation, and what the tasks' `environment` leads to. It starts a Python."""
    # The agent's own `sys.path` also has the directory from which it was started.
    told = subprocess.run([sys.executable, "-Pc", _TELL_PATH], env=environment, capture_output=True)
    paths = [sys.prefix, sys.base_prefix, *os.fsdecode(told.stdout).split("\0")]
    for name in _PATH_VARIABLES:
        for path in environment.get(name, "").split(os.pathsep):
            above = os.path.dirname(path.rstrip("/"))
            paths += [path, above] if _runs_from_above(path, above) else [path]
    needed = (path for pattern in _NEEDED_FROM_RUN for path in glob.glob(pattern))
    paths += [sys.executable, *(p for p in needed if _is_in_run(p))]
    return [path for path in dict.fromkeys(paths) if os.path.isabs(path) and os.path.exists(path)]


def secrets(settings: Settings, work_dir: Path, node: Node) -> list[str]:
    """`prorata up` adds its home, its settings file and its keys to `agent.hidden_paths`."""
    paths = [
        work_dir,
        *node.ray_paths,
        *settings.agent.hidden_paths,
        *settings.agent.registry_auth.values(),
        *(each.path / each.name for each in settings.providers if each.path),
        *map(os.environ.get, _SECRET_VARIABLES),
    ]
    return [os.path.abspath(path) for path in paths if path]


def _is_in_run(path: str) -> bool:
    return path.startswith("/run/") or os.path.realpath(path).startswith("/run/")


def _runs_from_above(directory: str, above: str) -> bool:
    """Whether its programs need what lies beside it, as in an environment or in pyenv."""
    marks = (os.path.join(above, name) for name in ("pyvenv.cfg", "conda-meta"))
    return os.path.basename(directory) == "shims" or any(map(os.path.exists, marks))
