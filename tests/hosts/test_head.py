"""The head loses power, and boots again with its disk."""

from tests.hosts.cluster import PLAIN_AGENT, RAYLET, UP, Cluster
from tests.hosts.network import HOME, until
from tests.hosts.witness import Witness


def test_with_ray_on_its_defaults_no_task_dies_and_the_workers_rejoin(hosts):
    cluster = Cluster(hosts(2)).start()
    head, (worker,) = cluster.head, cluster.workers
    ending, running = cluster.fill_workers()[worker]
    on_head = Witness(cluster.network, "on-head").submit(head)
    assert on_head.await_start().host == head.name
    agent_id = cluster.agents()[worker.name]["id"]

    head.crash()
    head.boot()
    until(lambda: worker.processes(PLAIN_AGENT), 400, "Ray has given up on the worker")
    until(lambda: not worker.processes(RAYLET), what="its raylet has ended too")
    ending.finish(7)
    head.start_ray()

    # A start that the worker could not find is refused.
    assert "add --ray-address" in head.prorata("up", check=False).stderr
    assert "add --bind" in head.prorata("up", "--ray-address", "auto", check=False).stderr
    head.prorata(*UP)
    cluster.assert_ran_once(ending, 7)
    cluster.await_return(worker)
    assert cluster.agents()[worker.name]["id"] == agent_id
    running.assert_first_attempt_lives()
    until(lambda: len(on_head.attempts()) == 2, what="the job that the head lost starts again")

    # Now it loses its state too, and is restored before the worker's raylet would have given up.
    head.prorata("backup", "/mnt/backup")
    head.crash()
    head.boot()
    head.shell("rm -r .prorata")
    head.prorata("restore", "/mnt/backup")
    head.start_ray()
    head.prorata(*UP)
    cluster.await_return(worker)
    running.finish(3)
    cluster.assert_ran_once(running, 3)


def test_with_rays_state_in_rocksdb_up_replaces_the_actors_and_keeps_the_tasks(hosts):
    stored = {
        "RAY_gcs_storage": "rocksdb",
        "RAY_gcs_storage_path": f"{HOME}/gcs",
        "RAY_gcs_rpc_server_reconnect_timeout_s": "3600",
    }
    cluster = Cluster(hosts(2)).start(**stored)
    head, (worker,) = cluster.head, cluster.workers
    ending, running = cluster.fill_workers()[worker]
    (raylet,) = worker.processes(RAYLET)

    head.crash()
    ending.finish(7)
    head.boot()
    head.start_ray(**stored)
    head.prorata(*UP)
    cluster.assert_ran_once(ending, 7)
    cluster.await_return(head, worker)
    assert raylet.is_running()
    running.finish(3)
    cluster.assert_ran_once(running, 3)
