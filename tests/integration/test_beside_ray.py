"""prorata and plain Ray work on one node, of a Ray with its default memory monitor and scores."""

import contextlib
import os
import signal
from pathlib import Path

import psutil
import pytest
import ray

from prorata_agent.node import Node
from prorata_agent.reservation import Reservation
from prorata_core.node_memory import NodeMemory
from prorata_core.settings import parse_settings
from tests.integration.their_ray import their_ray


@ray.remote
class Neighbour:
    def gpus(self):
        return ray.get_runtime_context().get_accelerator_ids()["GPU"]


def neighbour(**options):
    actor = Neighbour.options(**options).remote()
    return actor, ray.get(actor.gpus.remote(), timeout=120)


@pytest.fixture(autouse=True)
def rays_defaults(monkeypatch):
    monkeypatch.setenv("RAY_worker_oom_score_adjustment", "1000")
    monkeypatch.setenv("RAY_memory_monitor_refresh_ms", "250")
    # The workers are to import this module.
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), prepend=os.pathsep)


def offered(cluster):
    total = cluster.agents()["head"]["total"]
    return total.get("cpus", 0), total.get("gpus", 0)


def oom_score(pid):
    return int(Path(f"/proc/{pid}/oom_score_adj").read_text())


def our_actors(record):
    node = psutil.Process(record.nodes["head"].root.pid)
    titles = {}
    for child in node.children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):  # Tasks and idle workers end meanwhile.
            titles[" ".join(child.cmdline())] = child.pid
    kinds = "MasterActor", "QueueActor", "ControllerActor", "AgentActor"
    return [pid for kind in kinds for title, pid in titles.items() if f"ray::{kind}" in title]


def test_an_agent_offers_what_is_free_and_more_as_rays_work_ends(tmp_path, new_cluster):
    # KubeRay counts all the memory that there is.
    memory_bytes = NodeMemory.read().total_bytes
    with their_ray(tmp_path, num_cpus=4, num_gpus=3, memory=memory_bytes) as record:
        first, [first_gpu] = neighbour(num_cpus=0.1, num_gpus=1)
        second, [second_gpu] = neighbour(num_cpus=1, num_gpus=0.5)
        cluster = new_cluster({"agent": {"leave_for_ray": {"cpus": 0.5}}}, up=False)
        said = cluster.prorata("up", "--ray-address", record.ray_address).stderr
        assert "leave_for_ray" in said
        assert offered(cluster) == (2.9, 1)
        assert cluster.agents()["head"]["total"]["mem"] * 2**20 < 0.95 * memory_bytes - 2**30

        def devices(count):
            script = "echo $CUDA_VISIBLE_DEVICES"
            printed = cluster.ok("run", "--gpus", str(count), "--", "sh", "-c", script)
            return set(printed.strip().split(","))

        assert devices(1) == {"0", "1", "2"} - {first_gpu, second_gpu}

        ray.kill(second)
        cluster.until(lambda: offered(cluster) == (3.5, 2))
        assert devices(2) == {"0", "1", "2"} - {first_gpu}

        # An agent that comes back has the same, and Ray still has what was left to it.
        killed = cluster.agents()["head"]["pid"]
        os.kill(killed, signal.SIGKILL)
        cluster.until(lambda: cluster.agents()["head"]["pid"] != killed)
        assert offered(cluster) == (3.5, 2)
        assert ray.get(ray.remote(num_cpus=0.4)(lambda: "ran").remote(), timeout=120) == "ran"

        task_score = int(cluster.ok("run", "--", "cat", "/proc/self/oom_score_adj"))
        scores = [oom_score(pid) for pid in our_actors(record)]
        assert len(scores) == 4
        assert max(scores) <= oom_score(os.getpid()) < task_score

        cluster.ok("down")
        assert ray.get(first.gpus.remote()) == [first_gpu]
        cluster.until(lambda: ray.available_resources().get("CPU") == 3.9)


@pytest.mark.alone
def test_a_task_that_fills_the_node_ends_before_ray_kills_an_actor(
    tmp_path, new_cluster, monkeypatch
):
    memory = NodeMemory.read()
    threshold = (memory.used_bytes + (3 << 30)) / memory.total_bytes
    if threshold > 0.8:
        pytest.skip("this machine has too little memory to spare")
    monkeypatch.setenv("RAY_memory_usage_threshold", str(threshold))
    with their_ray(tmp_path, num_cpus=1) as record:
        cluster = new_cluster({"agent": {"resources": "mem:8GiB"}}, up=False)
        cluster.ok("up", "--ray-address", record.ray_address)
        before = our_actors(record)
        hog = "import time; x = [time.sleep(0.02) or b'x' * (20 << 20) for _ in range(300)]"
        script = f'"$PRORATA_PYTHON" -c "{hog}"'
        job = cluster.ok("run", "--detach", "--mem", "7GiB", "--", "sh", "-c", script).strip()

        log = cluster.home.agents / "head" / "agent.log"
        cluster.until(lambda: "its node ran short of memory" in log.read_text())
        cluster.prorata("kill", job)
        assert our_actors(record) == before


def test_an_agent_that_comes_back_reserves_the_gpus_that_its_tasks_use(tmp_path):
    def resume(**leave):
        settings = parse_settings({"agent": {"leave_for_ray": leave}}).agent
        reservation = Reservation(Node.from_ray(ray.nodes()[0]), settings)
        reservation.resume({"gpus": {"1", "3"}})
        return reservation.node.held["CPU"], sorted(reservation.node.device_ids["gpus"])

    with their_ray(tmp_path, num_cpus=4, num_gpus=4):
        assert resume(gpus=2) == (4, ["1", "3"])
        assert resume(gpus=2, cpus=1) == (3, ["1", "3"])
        assert sorted(neighbour(num_cpus=0, num_gpus=2)[1]) == ["0", "2"]
