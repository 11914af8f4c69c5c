"""What a job gets without asking: variables for its libraries, and memory."""

import os
import sys
from unittest import mock

import pytest

from prorata_agent.drivers.environment import base_environment
from prorata_cluster.nanny.agents import stand_by
from prorata_core.resources import Resources
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core.model import Attempt, Job, Launch
from prorata_jobs.core.spec import checked_spec
from prorata_jobs.core.tasks import task_for


def environments(command, amounts=None, **fields):
    """Of each replica of the first replica group, all on one host."""
    spec = checked_spec(Spec(command=command.split(), resources={"amounts": amounts}, **fields))
    group = Job(1, "owner", spec, 0.0).groups[0]
    launches = [
        Launch(rank, f"task-{rank}", "agent", "host", f"10.0.0.1:{20_000 + rank}", 0.0)
        for rank in group.ranks
    ]
    group.attempts = [Attempt(1, launches)]
    return [task_for(group, launch, Resources(), None).env for launch in launches]


def test_torchrun_and_plain_ddp_learn_their_place_in_the_gang():
    _, second = environments("torchrun train.py", {"gpus": 4}, gang=True, replicas=2)
    expected = {
        "PET_NNODES": "2",
        "PET_NODE_RANK": "1",
        "PET_NPROC_PER_NODE": "4",
        "PET_MASTER_ADDR": "10.0.0.1",
        "PET_MASTER_PORT": "20000",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "RANK": "1",
    }
    assert {name: second.get(name) for name in expected} == expected


def test_the_users_own_variables_win_and_their_synonyms_follow():
    own = {"MASTER_PORT": "7", "OMP_NUM_THREADS": "3", "PET_NNODES": "1:2"}
    [env, _] = environments("torchrun a.py", gang=True, replicas=2, environment=own)
    assert (env["PET_MASTER_PORT"], env["MKL_NUM_THREADS"], env["PET_NNODES"]) == ("7", "3", "1:2")


@pytest.mark.parametrize(
    ("command", "nodes"),
    [
        ("torchrun --standalone a.py", None),
        ("sh -c cd x;torchrun --nnodes=1 a.py", None),
        ("python -m torch.distributed.run --nnodes 1 a.py", None),
        ("torchrun --nnodes 12 a.py", "12"),
        ("torchrun a.py --standalone", "12"),
    ],
)
def test_torchrun_that_is_told_to_run_alone_hears_of_no_other_nodes(command, nodes):
    assert environments(command, gang=True, replicas=12)[1].get("PET_NNODES") == nodes


@pytest.mark.parametrize(
    ("command", "amounts", "threads"),
    [
        ("python a.py", {"cpus": 0.5}, "1"),
        ("python a.py", {"cpus": 8.5, "gpus": 2}, "8"),
        ("torchrun a.py", {"cpus": 8}, "8"),
        ("/venv/bin/torchrun a.py", {"cpus": 8, "gpus": 2}, "4"),
        ("torchrun --nproc_per_node=4 a.py", {"cpus": 8, "gpus": 2}, "2"),
        ("torchrun --nproc-per-node cpu a.py", {"cpus": 8}, "1"),
    ],
)
def test_thread_counts_follow_the_grant(command, amounts, threads):
    [env] = environments(command, amounts)
    assert {env[f"{name}_NUM_THREADS"] for name in ("OMP", "MKL", "OPENBLAS")} == {threads}


def test_a_replica_of_a_huge_gang_is_told_no_more_than_one_of_a_small_gang():
    def most_bytes(replicas):
        every = environments("true", gang=True, replicas=replicas)
        assert {env["MASTER_PORT"] for env in every} == {"20000"}
        return max(len(str(env)) for env in every)

    assert most_bytes(8_000) < most_bytes(10)
    assert environments("true", gang=True, replicas=1_024)[0]["PRORATA_PEERS"].count(",") == 1_023


def test_programs_installed_beside_prorata_are_found_last():
    path = base_environment({"PATH": "/opt/site"}, {})["PATH"]
    assert path.split(":") == ["/opt/site", os.path.dirname(sys.executable)]


async def test_default_memory_follows_the_agents_and_stays_within_a_limit(cluster):
    async def memory(shape, **options):
        job = await cluster.jobs.wait(await cluster.sh("true", shape, **options))
        assert job.exit_code == 0
        return job.spec.resources.amounts["mem"]

    await cluster.add_agents()
    assert await memory("cpus:1;mem:100") == 100
    assert [await memory(f"cpus:{cpus}") for cpus in (0.1, 1, 2)] == [256, 512, 1024]
    await cluster.operator.set_role("eng", limit="mem:600")
    assert await memory("cpus:1", role="eng", gang=True, replicas=2) == 300


async def test_default_memory_keeps_no_job_waiting_beside_a_reservation_or_a_neighbour(cluster):
    await cluster.add_agents()
    [agent] = (await cluster.operator.agents()).agents
    await cluster.operator.reserve(agent.agent_info.id.value, "db", "mem:1100")
    neighbour = await cluster.sh("echo up; sleep 99", "cpus:1;mem:600")
    await anext(cluster.jobs.logs(neighbour, follow=True))
    job = await cluster.jobs.wait(await cluster.sh("true", "cpus:1"))
    assert (job.exit_code, job.spec.resources.amounts["mem"]) == (0, 256)


@pytest.mark.parametrize("own", [{}, {"PYTHONPATH": "/opt/site"}])
def test_an_agent_that_the_nanny_runs_gives_tasks_the_same_environment(own, tmp_path):
    nanny = mock.Mock()
    with mock.patch.dict(os.environ, own, clear=True):
        stand_by(nanny, tmp_path)
    _, command = nanny.keep.call_args.args
    assert base_environment(command.environment, {}) == base_environment(own, {})
