"""Workers that are cut off, with Ray's health checks and timeouts on their defaults."""

import time

from tests.hosts.cluster import MASTER_PORT, RAYLET, Cluster
from tests.hosts.network import RAY_PORT

BOTH_WAYS = {}
CANNOT_SEND = {"receiving": False}
CANNOT_RECEIVE = {"sending": False}

# For each worker, its cuts: from when until when, in seconds. All workers suffer at once.
CUTS = [
    [(0, 10, BOTH_WAYS), (30, 40, CANNOT_SEND), (60, 70, CANNOT_RECEIVE)],
    [(0, 75, BOTH_WAYS), (105, 180, {"port": MASTER_PORT})],
    [(0, 75, CANNOT_SEND), (105, 180, {"port": RAY_PORT})],
    [(0, 180, CANNOT_RECEIVE)],
    [(0, 180, BOTH_WAYS)],
]


def test_no_attempt_dies_or_is_repeated_and_every_worker_returns(hosts):
    cluster = Cluster(hosts(1 + len(CUTS))).start()
    jobs = cluster.fill_workers()
    ids = {name: agent["id"] for name, agent in cluster.agents().items()}
    longest = cluster.workers[-1]
    (first_raylet,) = longest.processes(RAYLET)

    steps = [(170, lambda: [ending.finish(7) for ending, _ in jobs.values()])]
    for worker, cuts in zip(cluster.workers, CUTS, strict=True):
        for start, end, how in cuts:
            steps += [(start, lambda w=worker, how=how: w.cut(**how)), (end, worker.heal)]
    began = time.monotonic()
    for second, step in sorted(steps, key=lambda step: step[0]):
        time.sleep(max(0, began + second - time.monotonic()))
        step()

    cluster.await_return(*cluster.workers)
    assert not first_raylet.is_running(), "the cuts were too mild to make Ray give up a node"
    assert {name: agent["id"] for name, agent in cluster.agents().items()} == ids
    for ended_while_cut_off, running in jobs.values():
        cluster.assert_ran_once(ended_while_cut_off, 7)
        running.assert_first_attempt_lives()
        running.finish(0)
        cluster.assert_ran_once(running, 0)
