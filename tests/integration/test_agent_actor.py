import os
import signal

import ray

from prorata_agent.actor import retire_agent


def test_ray_cannot_book_what_agents_offer_even_while_one_is_dead(cluster, tmp_path):
    started, go = tmp_path / "started", tmp_path / "go"
    script = f"echo $PRORATA_AGENT_ID >> {started}; until [ -e {go} ]; do sleep 0.05; done; exit 5"
    job = cluster.ok("run", "--detach", "--", "sh", "-c", script).strip()
    agent_id = cluster.until(lambda: started.exists() and started.read_text().strip())

    def agent():
        return next(a for a in cluster.json("status")["agents"] if a["id"] == agent_id)

    killed_pid = agent()["pid"]
    with cluster.ray():
        assert ray.cluster_resources()["CPU"] == 12
        assert not retire_agent(agent()["node_id"])  # It has a task.
        wants_a_cpu = ray.remote(num_cpus=1)(lambda: "ran").remote()
        os.kill(killed_pid, signal.SIGKILL)
        go.touch()
        assert cluster.prorata("wait", job).returncode == 5
        assert agent()["pid"] != killed_pid

        # Ray does run what asks for nothing that agents hold.
        assert ray.get(ray.remote(num_cpus=0)(lambda: "ran").remote(), timeout=120) == "ran"
        assert ray.wait([wants_a_cpu], timeout=0)[0] == []
        assert "CPU" not in ray.available_resources()
        ray.cancel(wants_a_cpu)
    assert started.read_text() == f"{agent_id}\n"
