"""What a worker's nanny does when the raylet ends, and when it must do nothing."""

from tests.hosts.cluster import NANNY, PLAIN_AGENT, RAYLET, SUPERVISOR, UP, Cluster
from tests.hosts.network import RAY_PORT, until
from tests.hosts.witness import Witness


def has_nothing_of_ours(host) -> bool:
    ours = (NANNY, PLAIN_AGENT, SUPERVISOR, ".attempt")
    return not any(host.processes(text) for text in ours)


def test_a_killed_raylet_comes_back_as_it_was_and_a_stopped_one_does_not(hosts):
    cluster = Cluster(hosts(2))
    head, (worker,) = cluster.head, cluster.workers
    options = ('--resources={"licences": 3}', "--labels=rack=r1", "--num-gpus=2")
    head.start_ray("--num-cpus=0")
    worker.start_ray(*options, head=head, MADE_BY="hand")
    head.prorata(*UP)
    first, second = cluster.fill_workers()[worker]
    before = cluster.ray_nodes()[worker.name]

    # Even the nanny may die. While Ray is out of reach, jobs still end and start.
    (nanny,) = worker.processes(NANNY)
    nanny.kill()
    until(lambda: set(worker.processes(NANNY)) - {nanny})
    worker.cut(port=RAY_PORT)
    (helper,) = worker.processes("ray::RuntimeEnvAgent")
    helper.suspend()  # As in the middle of a request, it then keeps its port.
    worker.processes(RAYLET)[0].kill()
    first.finish(7)
    cluster.assert_ran_once(first, 7)
    third = Witness(cluster.network, "third").submit(head, "--gpus", "2")
    assert third.await_start().host == worker.name
    assert worker.processes(PLAIN_AGENT)
    assert helper.status() == "stopped"

    worker.heal()
    until(lambda: not helper.is_running(), what="the dead raylet's helper has made way")
    cluster.await_return(worker)
    after = cluster.ray_nodes()[worker.name]
    assert after["NodeID"] != before["NodeID"]
    assert after["Labels"] == before["Labels"] | {"ray.io/node-id": after["NodeID"]}
    assert {name: after["Resources"][name] for name in ("CPU", "GPU", "licences", "memory")} == {
        name: before["Resources"][name] for name in ("CPU", "GPU", "licences", "memory")
    }
    (raylet,) = worker.processes(RAYLET)
    assert raylet.environ()["MADE_BY"] == "hand"

    # An operator who does not know that it has rejoined starts Ray there, on other ports.
    ports = (
        "dashboard-agent-grpc",
        "dashboard-agent-listen",
        "runtime-env-agent",
        "metrics-export",
    )
    others = [f"--{name}-port={6490 + n}" for n, name in enumerate(ports)]
    worker.start_ray(*options, *others, head=head)
    until(lambda: not raylet.is_running(), what="the nanny's raylet has made way")
    cluster.await_return(worker)
    assert len(head.json("agents")) == 2

    # SIGTERM is what `ray stop` sends. The tasks run on until `down` is run there.
    assert "on its head" in worker.prorata("down", check=False).stderr
    worker.processes(RAYLET)[0].terminate()
    logs = worker.home / ".prorata/nanny" / worker.name
    until(lambda: not list(logs.glob("raylet-*.command")), what="the nanny has given it up")
    assert not worker.processes(RAYLET)
    second.assert_first_attempt_lives()
    third.assert_first_attempt_lives()
    assert "have ended" in worker.prorata("down").stdout
    until(lambda: has_nothing_of_ours(worker))


def test_up_and_down_name_a_worker_that_is_cut_off_and_it_follows_when_it_can(hosts):
    cluster = Cluster(hosts(3))
    reached, away = cluster.workers
    away.cut(port=5052)
    cluster.head.start_ray()
    for worker in cluster.workers:
        worker.start_ray(head=cluster.head)
    up = cluster.head.prorata(*UP)
    assert " of 3 agents" in up.stdout
    assert away.ip in up.stderr.partition("no agent has registered from")[2]
    away.heal()

    cluster.fill_workers()
    away.cut()
    away.processes(RAYLET)[0].kill()
    until(lambda: away.name not in cluster.ray_nodes(), every_seconds=5)

    assert f"could not reach {away.name}," in cluster.head.prorata("down").stderr
    until(lambda: has_nothing_of_ours(cluster.head) and has_nothing_of_ours(reached))
    assert reached.processes(RAYLET), "the operator's Ray is not ours to end"
    assert away.processes(".attempt")
    away.heal()
    until(lambda: has_nothing_of_ours(away))
    assert not away.processes(RAYLET)
