import os
import re
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from prorata_agent.supervisor import cgroups
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.scripted import Site, is_dead, until
from tests.agent.test_tasks import both_isolations


def hold(mib, then="pass"):
    return f'"$PRORATA_PYTHON" -S -c "import os, time; x = b\'x\' * ({mib} << 20); {then}"'


def group_of(pid):
    tables = Path("/proc/self/mountinfo").read_text(), Path(f"/proc/{pid}/cgroup").read_text()
    return cgroups.locate(*tables, None)


@pytest.fixture
def confined(site):
    if not site.agent.info.isolation.startswith("cgroup"):
        pytest.skip("this host does not allow cgroups")
    return site


@both_isolations
async def test_passing_the_memory_limit_ends_the_whole_task_and_is_reported_as_that(site):
    shared = "os.fork(); os.fork(); print(flush=True); time.sleep(600)"
    site.send(orders.launch("forks", hold(40, shared), "mem:100"))
    await site.line("forks", "stdout")

    status = await site.run("greedy", f"{hold(100, 'time.sleep(600)')} & sleep 600", "mem:48")
    assert (status.state, status.reason) == (
        pb.TASK_FAILED,
        pb.TaskStatus.REASON_CONTAINER_LIMITATION_MEMORY,
    )
    peak, limit = map(float, re.findall(r"([0-9.]+) MiB", status.message))
    assert (limit, 48 <= peak < 150) == (48, True)
    assert [resource.name for resource in status.limitation.resources] == ["mem"]
    assert site.states("forks") == ["RUNNING"]

    # Each may be given the group of the one before.
    assert (await site.run("small", "true", "mem:48")).state == pb.TASK_FINISHED
    assert (await site.run("unlimited", hold(100), "cpus:1")).state == pb.TASK_FINISHED


@pytest.fixture
def shm():
    directory = tempfile.mkdtemp(dir="/dev/shm")
    yield directory
    shutil.rmtree(directory)


@both_isolations
@pytest.mark.parametrize(
    "script",
    [
        "head -c 300M /dev/zero > $SHM/file",
        "for n in $(seq 500); do head -c 2M /dev/zero > $SHM/$n; done",
        "exec 3> $SHM/hidden; rm $SHM/hidden; head -c 300M /dev/zero >&3",
        hold(1, "f = os.memfd_create('m'); [os.write(f, x) for _ in range(300)]; time.sleep(600)"),
    ],
    ids=["one file", "small files", "deleted", "memfd"],
)
async def test_shared_memory_counts_against_the_task_that_fills_it_and_no_other(site, shm, script):
    Path(shm, "dataset").write_bytes(bytes(100 << 20))
    reader = f"exec 3<> {shm}/dataset; cat <&3 > /dev/null; echo > {shm}/own; echo; sleep 600"
    site.send(orders.launch("reader", reader, "mem:64"))
    await site.line("reader", "stdout")
    status = await site.run("greedy", f"SHM={shm}; {script}; sleep 600", "mem:64")
    assert status.reason == pb.TaskStatus.REASON_CONTAINER_LIMITATION_MEMORY
    assert site.states("reader") == ["RUNNING"]


@pytest.mark.parametrize("agent_settings", [{"cgroup_parent": "/no/such/group"}])
async def test_the_operator_is_told_which_isolation_is_in_force(idle_site):
    register = await idle_site.start_agent()
    assert register.agent_info.isolation == "memory watched, no cgroups"
    assert "cannot use cgroups" in (idle_site.work_dir / "supervisor.log").read_text()


async def test_a_task_is_held_to_its_cpus_and_its_group_is_removed(confined):
    site = confined
    site.send(orders.launch("half", "sleep 600", "cpus:0.5"))
    dialect, group = group_of(await site.running("half"))
    await until(lambda: Path(group.cpu, dialect.quota).read_text().split()[0] == "50000")
    assert int(Path(group.cpu, dialect.weight).read_text()) == dialect.weight_per_cpu // 2
    assert group_of(site.agent.supervisor_pid) == group_of(os.getpid())

    site.send(orders.kill("half"))
    await site.ended("half")
    site.send(orders.launch("next", "sleep 600", "mem:64"))
    assert group_of(await site.running("next"))[1] == group
    assert Path(group.cpu, dialect.quota).read_text().split()[0] == dialect.unlimited

    await site.close()
    await until(lambda: is_dead(site.agent.supervisor_pid))
    assert not any(Path(directory).parent.exists() for directory in group.directories)


async def test_the_groups_of_a_killed_supervisor_are_removed_by_any_other(confined, tmp_path):
    async def root_of_another_agent(name):
        other = Site(tmp_path / name, {})
        await other.start()
        await other.start_agent()
        other.send(orders.launch("task", "cat /proc/self/cgroup"))
        await other.ended("task")
        tables = Path("/proc/self/mountinfo").read_text(), await other.read("task")
        return other, Path(cgroups.locate(*tables, None)[1].cpu).parent

    killed, abandoned = await root_of_another_agent("killed")
    await killed.agent.stop(keep_tasks=True)
    os.kill(killed.agent.supervisor_pid, signal.SIGKILL)
    await killed.close()
    await until(lambda: is_dead(killed.agent.supervisor_pid))

    later, _ = await root_of_another_agent("later")
    await later.close()
    assert not abandoned.exists()
    assert (await confined.run("spared", "true", "mem:64")).state == pb.TASK_FINISHED


@pytest.mark.parametrize(
    ("mounts", "membership", "parent", "dialect", "group"),
    [
        (
            "35 24 0:30 / /sys/fs/cgroup rw shared:9 - cgroup2 cgroup2 rw,nsdelegate",
            "0::/system.slice/ray.service",
            None,
            cgroups.V2,
            ["/sys/fs/cgroup/system.slice/ray.service"] * 2,
        ),
        (
            "35 24 0:30 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw",
            "0::/ray.service/daemons",
            "/ray.service/tasks",
            cgroups.V2,
            ["/sys/fs/cgroup/ray.service/tasks"] * 2,
        ),
        (
            "1 0 0:1 /box /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n"
            "2 0 0:2 /box /sys/fs/cgroup/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n"
            "3 0 0:3 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw",
            "4:memory:/box/inner\n2:cpu,cpuacct:/box\n0::/",
            None,
            cgroups.V1,
            ["/sys/fs/cgroup/memory/inner", "/sys/fs/cgroup/cpu,cpuacct"],
        ),
    ],
    ids=["v2", "v2 with a parent", "v1 in a container"],
)
def test_groups_are_found_on_each_kind_of_host(mounts, membership, parent, dialect, group):
    assert cgroups.locate(mounts, membership, parent) == (dialect, cgroups.Group(*group))


@pytest.mark.parametrize("agent_settings", [{"max_processes": 10}])
async def test_an_operators_task_is_held_to_its_number_of_processes(confined):
    script = "for n in $(seq 30); do sleep 600 > /dev/null 2>&1 & echo $n; done"
    assert (await confined.run("many", script)).state == pb.TASK_FAILED
    # The shepherd counts too, for the moment that it spends in the group to start the shell.
    assert (await confined.read("many")).split()[-1] in ("8", "9")
