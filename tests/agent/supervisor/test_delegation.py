"""On the real cgroup v2 tree, which need have no controllers for this."""

import os
import subprocess
import uuid
from pathlib import Path

import psutil
import pytest

from prorata_agent.supervisor.delegation import LEAF, is_delegated, vacate


@pytest.fixture
def group():
    """A new group below this process's own, with one process in it."""
    mounts = [m.mountpoint for m in psutil.disk_partitions(all=True) if m.fstype == "cgroup2"]
    own = Path("/proc/self/cgroup").read_text().partition("0::/")[2].strip()
    if os.geteuid() or not mounts or not os.access(Path(mounts[0], own), os.W_OK):
        pytest.skip("this needs root, and a cgroup v2 tree that can be written")
    group = Path(mounts[0], own, f"test-{uuid.uuid4().hex}")
    group.mkdir()
    with subprocess.Popen(["sleep", "600"]) as member:
        (group / "cgroup.procs").write_text(str(member.pid))
        yield group
        member.kill()
    for directory, _, _ in os.walk(group, topdown=False):
        os.rmdir(directory)


def members(group):
    return (group / "cgroup.procs").read_text().split()


def test_a_delegated_groups_processes_move_to_a_leaf_once(group):
    before = members(group)
    os.setxattr(group, "trusted.delegate", b"1")
    assert vacate(str(group)) == vacate(str(group / LEAF)) == str(group)
    assert (members(group), members(group / LEAF)) == ([], before)


def test_any_other_group_is_left_alone(group):
    assert vacate(str(group)) == str(group)
    assert members(group)
    assert not (group / LEAF).exists()


def test_an_older_systemd_shows_delegation_only_by_the_owner(group, monkeypatch):
    (group / "below").mkdir()
    for directory in (group, group / "below"):
        os.chown(directory, 4242, 4242)
    monkeypatch.setattr(os, "geteuid", lambda: 4242)
    assert is_delegated(str(group))
    assert not is_delegated(str(group / "below"))
