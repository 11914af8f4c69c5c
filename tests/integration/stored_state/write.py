"""Adds this version's home to tests/data/state: `python -m tests.integration.stored_state.write`.

The cluster runs on a test host, which needs root, so that nothing names this machine. A power cut
ends it. The home of a released version is never written again.
"""

import contextlib
import os
import shutil
import sqlite3
import sys
import tempfile
from pathlib import Path

from prorata_core import __version__
from tests.hosts.network import ROOT, Network

HOMES = ROOT / "tests" / "data" / "state"
# Credentials, logs, locks, spare room and the ids of processes say nothing of the formats.
_LEFT_OUT = shutil.ignore_patterns(
    *("token*", "logs", "*.log", "*lock", "*journal", "reserve"),
    *("node", "nanny", "address", "cluster.json", "endpoint.json", "spec.json"),
)


def copy_files(home, target):
    """Git keeps no empty directory, so the test must not see one."""
    for directory, subdirectories, names in os.walk(home):
        left_out = _LEFT_OUT(directory, subdirectories + names)
        subdirectories[:] = set(subdirectories) - left_out
        for file in (Path(directory, name) for name in set(names) - left_out):
            if file.is_file() and not file.is_symlink():
                copy = target / file.relative_to(home)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)


def main():
    target = HOMES / __version__
    assert not target.exists(), f"{target} is there already; raise the version first"
    with tempfile.TemporaryDirectory() as disks, Network(Path(disks), 1) as network:
        host = network[1]
        host.shell("echo 0123456789abcdef0123456789abcdef > /etc/machine-id")
        filling = "tests.integration.stored_state.fill"
        facts = host.run("env", "-C", ROOT, sys.executable, "-m", filling).stdout
        host.crash()
        [home] = host.disk.glob("tmp/prorata-scratch-*/home")
        for store in home.glob("state/*.db"):
            with contextlib.closing(sqlite3.connect(store)) as db:
                db.execute("VACUUM")  # Its reserve is megabytes of free pages.
        copy_files(home, target / "home")
    (target / "facts.json").write_text(facts)
    for file in filter(Path.is_file, target.rglob("*")):
        for name in (str(ROOT), sys.base_prefix, disks):
            assert name.encode() not in file.read_bytes(), f"{file} names {name}"


if __name__ == "__main__":
    main()
