import subprocess
from dataclasses import replace

import pytest

from prorata_core.errors import StorageError
from prorata_core.home import Home
from prorata_core.ray_glue.processes import ProcessId, descendants, kill_trees
from prorata_core.ray_glue.record import ClusterRecord, EmbeddedNode


@pytest.fixture
def family():
    """A shell with a child and a grandchild."""
    script = "(sleep 300 & echo; wait) & wait"
    with subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as shell:
        shell.stdout.readline()
        root = ProcessId.of(shell.pid)
        yield root
        kill_trees([root])


def test_a_whole_tree_is_killed(family):
    below = descendants([family])
    assert len(below) == 2
    kill_trees([family])
    assert not any(process.alive for process in {family, *below})


def test_a_pid_that_another_process_has_now_is_left_alone(family):
    boot, tick = family.started.split("/")
    for earlier in (f"{boot}/{int(tick) - 1}", f"another-boot/{tick}"):
        kill_trees([replace(family, started=earlier)])
    assert family.alive
    assert len(descendants([family])) == 2


def test_the_record_reads_back(tmp_path, family):
    home = Home(tmp_path)
    assert ClusterRecord.load(home) is None
    record = ClusterRecord("127.0.0.1:1", "/x", {"node-1": EmbeddedNode(family, [family], "ab")})
    record.save(home)
    assert ClusterRecord.load(home) == record


@pytest.mark.parametrize(
    ("content", "message"), [("", "damaged"), ("[]", "damaged"), ('{"version": 2}', "version")]
)
def test_a_record_that_cannot_be_trusted_is_refused(tmp_path, content, message):
    home = Home(tmp_path)
    home.cluster_file.write_text(content)
    with pytest.raises(StorageError, match=message):
        ClusterRecord.load(home)
