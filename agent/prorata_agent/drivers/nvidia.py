"""The parts of NVIDIA's driver that an image cannot bring, since they must match the kernel's."""

import os
import re
import shutil
import subprocess

from prorata_agent.supervisor.mounts import Step

# CUDA's images look here, and Mesos uses the same places.
LIBRARIES, PROGRAMS = "/usr/local/nvidia/lib64", "/usr/local/nvidia/bin"

_CACHE_ENTRY = re.compile(r"^\s*(\S+) \([^)]*64[^)]*\) => (.+)$", re.MULTILINE)


def driver_files() -> list[Step]:
    """The driver's libraries are those whose files end with the version that libcuda's has."""
    search_path = f"{os.environ.get('PATH', os.defpath)}:/sbin"
    if not (ldconfig := shutil.which("ldconfig", path=search_path)):
        return []
    cache = subprocess.run([ldconfig, "-p"], capture_output=True, errors="replace").stdout
    files = {name: os.path.realpath(path) for name, path in _CACHE_ENTRY.findall(cache)[::-1]}
    if "libcuda.so.1" not in files:
        return []
    version = files["libcuda.so.1"].rpartition(".so")[2]
    ours = {name: file for name, file in files.items() if file.endswith(f".so{version}")}
    steps = [Step("read", f"{LIBRARIES}/{name}", file) for name, file in sorted(ours.items())]
    if program := shutil.which("nvidia-smi"):
        steps.append(Step("read", f"{PROGRAMS}/nvidia-smi", program))
    return steps
