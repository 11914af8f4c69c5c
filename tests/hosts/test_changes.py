"""`up` changes a cluster of several machines while a job runs."""

import json

from tests.hosts.cluster import Cluster
from tests.hosts.standbys import Standbys
from tests.hosts.witness import Witness

ON_H2 = ("--cpus", "0.1", "--mem", "32MiB", "--constraint", "hostname=h2")


def test_standby_masters_and_their_agents_move_to_other_ports(hosts):
    network = hosts(3)
    head = network[3]
    cluster = Standbys(network, head=head)
    cluster.await_masters(head)
    running = Witness(network, "running").submit(head, *ON_H2)
    running.await_start()

    file = head.home / "prorata.yaml"
    changes = {"http_port": 6050, "grpc_port": 6052, "agent": {"environment": {"WORD": "new"}}}
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    assert "Changed http_port, grpc_port, agent.environment" in head.prorata("up").stdout

    cluster.await_masters(head)
    assert network[1].json("status")["master"]["address"].endswith(":6052")
    assert head.prorata("run", *ON_H2, "printenv", "WORD").stdout == "new\n"
    running.assert_first_attempt_lives()
    running.finish(3)
    Cluster(network).assert_ran_once(running, 3)
