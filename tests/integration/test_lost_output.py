"""`prorata logs` once the node that a job ran on is gone."""

import shutil


def test_output_outlives_its_node_and_a_part_is_not_passed_off_as_the_whole(new_cluster):
    cluster = new_cluster(nodes=2)
    there = ("run", "--constraint", "prorata.io/node=node-2")
    script = "echo before >&2; echo over > /dev/stderr; rm -rf ./*; echo result"
    done = cluster.prorata(*there, "--", "sh", "-c", script)
    assert (done.stdout, done.stderr.splitlines()[-2:]) == ("result\n", ["before", "over"])
    running = cluster.ok(*there, "--detach", "--", "sh", "-c", "echo epoch 1; sleep 600").strip()
    cluster.until(lambda: list(cluster.home.job_logs.glob(f"*/{running}/*/stdout.*")))

    cluster.kill_node("node-2")
    shutil.rmtree(cluster.home.agents / "node-2")
    cluster.until(lambda: cluster.agents()["node-2"]["state"] != "active")
    cluster.ok("agents", "gone", "node-2")

    assert cluster.ok("logs", "1") == "result\n"
    part = cluster.prorata("logs", running)
    assert (part.returncode, part.stdout) == (1, "epoch 1\n")
    assert "its end may be missing" in part.stderr
