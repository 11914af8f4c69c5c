"""What lets a job on an unreachable node start again: its lease, an operator, or a new boot."""

from tests.hosts.cluster import Cluster
from tests.hosts.network import until
from tests.hosts.witness import Witness


def test_a_job_starts_again_only_once_its_attempt_has_surely_ended(hosts):
    cluster = Cluster(hosts(3)).start()
    head, (cut, crashed) = cluster.head, cluster.workers
    until(lambda: [agent["state"] for agent in cluster.agents().values()] == 3 * ["active"])

    def start(name, host, *options):
        job = Witness(cluster.network, name)
        where = ("--constraint", f"hostname~{host.name}|{head.name}")
        job.submit(head, "--cpus", "0.5", "--mem", "64MiB", *where, *options)
        assert job.await_start().host == host.name
        return job

    def await_second_attempt(job):
        until(lambda: len(job.attempts()) == 2, 300, f"{job.name} has started again")

    head.prorata("agents", "drain", head.name, "--let-finish")
    leased = start("leased", cut, "--rerun-after", "30s")
    released, rebooted = start("released", cut), start("rebooted", crashed)
    head.prorata("agents", "resume", head.name)
    assert "is connected" in head.prorata("agents", "gone", cut.name, check=False).stderr

    # The cut is one-sided: the worker still hears the master, which no longer hears it.
    cut.cut(receiving=False)
    crashed.crash()
    await_second_attempt(leased)
    assert not leased.overlaps()
    until(lambda: set(cluster.ray_nodes()) == {head.name}, 300, "Ray has lost both", 5)
    for job in (rebooted, released):
        until(lambda job=job: head.json("why", job.job_id)["reason_code"] == "unreachable")
    released.assert_first_attempt_lives()
    assert len(rebooted.attempts()) == 1

    command = f"`prorata agents gone {cluster.agents()[cut.name]['id']}`"
    assert command in head.prorata("why", released.job_id).stdout
    assert command in head.prorata("status").stderr
    assert "`prorata agents gone " in head.prorata("jobs").stderr

    crashed.boot()
    crashed.start_ray(head=head)
    await_second_attempt(rebooted)

    # The operator is wrong, so the node ends what was released as soon as it is back.
    head.prorata("agents", "gone", cut.name)
    await_second_attempt(released)
    assert cut.processes("released")
    cut.heal()
    cluster.await_return(cut)
    until(lambda: not cut.processes("released"), what="the released attempt has been killed")
    for job in (leased, released, rebooted):
        job.finish(0)
        assert head.prorata("wait", job.job_id).returncode == 0
        assert [attempt.exit_code for attempt in job.attempts()] == [None, 0]
