"""The job queue on real Ray nodes, mostly through the real commands."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from prorata_sdk import Operator
from prorata_sdk.jobs import JobClient

UNTIL_RELEASED = "until [ -e $T/go ]; do sleep 0.05; done"

CONFINED = """
import json, os, ray, sibling
ray.init()

@ray.remote(scheduling_strategy="SPREAD")
def where():
    return sibling.rank(), os.environ["HOME"]

@ray.remote(num_cpus=0)
def nested():
    return ray.get([where.remote() for _ in range(6)])

too_big = ray.util.placement_group([{"CPU": 1}] * 3)
facts = {"grant": ray.cluster_resources(), "places": ray.get(nested.remote())}
with open(os.environ["RAY_AUTH_TOKEN_PATH"]) as token:
    print(json.dumps(facts | {"too_big": too_big.wait(0.1), "token": token.read()}))
raise SystemExit(3)
"""

ELASTIC = """
import os, pathlib, time, ray
ray.init()
here = pathlib.Path(os.environ["T"])

@ray.remote
def work():
    (here / ("on-" + os.environ["PRORATA_RANK"])).touch()
    while not (here / "go").exists():
        time.sleep(0.05)
    return 1

print(sum(ray.get([work.remote(), work.remote()])))
"""


@pytest.fixture
def start(cluster):
    """Starts a command, whose output is read as bytes."""
    started = []

    def start(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        started.append(
            subprocess.Popen(cluster.command(*arguments), env=cluster.environment, **pipes)
        )
        return started[-1]

    yield start
    for process in started:
        with process:
            process.send_signal(signal.SIGINT)


def newest(cluster):
    return cluster.json("jobs", "--limit", "1")[0]


async def until(jobs, job, condition):
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(60):
            while not condition(job := await jobs.get(job.id)):
                await asyncio.sleep(0.05)
    assert condition(job), (job.id, job.reason)
    return job


def test_run_is_like_running_the_command_here_and_does_not_import_ray(cluster, start):
    script = 'printf "%s\\377" "$1"; printf err >&2; exit 3'
    run = start("run", "--", "sh", "-c", script, "sh", "$HOME --x")
    replicas = cluster.prorata(
        "run", "--replicas", "2", "sh", "-c", "echo $PRORATA_RANK", PYTHONPROFILEIMPORTTIME="1"
    )
    assert (*run.communicate(), run.returncode) == (b"$HOME --x\xff", b"err", 3)
    assert sorted(replicas.stdout.splitlines()) == ["[0] 0", "[1] 1"]
    imported = {line.rpartition("|")[2].strip() for line in replicas.stderr.splitlines()}
    assert ("grpc" in imported, "ray" in imported) == (True, False)


def test_run_says_why_it_waits_and_ctrl_c_stops_the_job(cluster, start):
    run = start("run", "--cpus", "5", "--", "true")
    # Until the master has heard of the demand, the job is only said to be in line.
    reason = next(line for line in run.stderr if b"it is in line" not in line)
    assert b"the largest agent has 4 of the 5 cpus needed" in reason
    assert "4 of the 5 cpus" in cluster.ok("why", newest(cluster)["id"])
    assert "4 of the 5 cpus" in cluster.ok("why", "*")
    run.send_signal(signal.SIGINT)
    assert run.wait() == 130
    assert newest(cluster)["state"] == "killed"


def test_an_attached_job_runs_once_through_the_death_of_the_queue(cluster, start, tmp_path):
    script = f"echo before; {UNTIL_RELEASED}; echo after; exit 7"
    run = start("run", "--env", f"T={tmp_path}", "--", "sh", "-c", script)
    assert run.stdout.readline() == b"before\n"
    os.kill(int((cluster.home.state / "jobs.lock").read_text()), signal.SIGKILL)
    (tmp_path / "go").touch()
    assert (run.stdout.read(), run.wait()) == (b"after\n", 7)
    job = newest(cluster)
    assert (job["restarts"], cluster.prorata("wait", job["id"]).returncode) == (0, 7)


def test_an_unchanged_ray_script_has_exactly_its_grant_and_leaves_nothing(cluster, tmp_path):
    (tmp_path / "train.py").write_text(CONFINED)
    (tmp_path / "sibling.py").write_text("import os\nrank = lambda: os.environ['PRORATA_RANK']\n")
    options = "--ray", "--replicas", "2", "--working-dir", str(tmp_path)
    run = cluster.prorata("run", *options, "--", "python", "train.py")
    assert run.returncode == 3, run.stderr
    facts = json.loads(run.stdout)
    grant = facts["grant"]
    assert (grant["CPU"], grant["node:127.0.0.1"], facts["too_big"]) == (2, 2, False)
    assert grant["memory"] + grant["object_store_memory"] == 3 << 30
    assert {rank for rank, _ in facts["places"]} <= {"0", "1"}
    assert {home for _, home in facts["places"]} == {os.environ["HOME"]}
    assert facts["token"] != Path(cluster.ray_environment["RAY_AUTH_TOKEN_PATH"]).read_text()
    # A supervisor stays in the last sandbox that it started a task in.
    assert not [
        process.info
        for process in psutil.process_iter(["cwd", "cmdline"], ad_value="")
        if str(process.info["cwd"]).startswith(str(cluster.home.agents))
        and "/sandboxes/job-" in process.info["cwd"]
        and "prorata_agent.supervisor" not in process.info["cmdline"]
    ]


async def test_an_elastic_job_gives_a_worker_back_and_goes_on(cluster, tmp_path):
    """The cluster has two seats. The job borrows the second, until its owner wants it."""
    seat, shared = "solver_seats:1", {"env": {"T": str(tmp_path)}}
    async with JobClient(cluster.endpoint()) as jobs, Operator(cluster.endpoint()) as operator:
        await operator.set_role("owner", guarantee=seat)
        sizes = {"ray": True, "replicas": 2, "min_replicas": 1}
        elastic = await jobs.submit(["python", "-c", ELASTIC], seat, **sizes, **shared)
        try:
            cluster.until((tmp_path / "on-1").exists, 120)
            owners = await jobs.submit(["sh", "-c", UNTIL_RELEASED], seat, role="owner", **shared)
            await until(jobs, owners, lambda job: job.running)
        finally:
            (tmp_path / "go").touch()
            await operator.set_role("owner", guarantee="")
        ended = await until(jobs, elastic, lambda job: job.ended_at)
        head, worker, *_ = ended.launches
        assert (ended.exit_code, head.attempt, worker.rank, worker.state) == (0, 1, 1, "lost")
        assert "2" in cluster.ok("logs", elastic.id).splitlines()
        assert (await jobs.wait(owners.id)).exit_code == 0


async def test_weights_of_three_and_one_get_three_quarters_and_one_of_the_cpu_time(
    cluster, tmp_path
):
    timed = f"a=$(date +%s.%N); sleep 0.2; echo $a $(date +%s.%N) >> {tmp_path}/$TEAM"
    async with JobClient(cluster.endpoint()) as jobs, Operator(cluster.endpoint()) as operator:
        # Nothing starts until both teams have queued.
        await operator.set_role("race", limit="cpus:0.5")
        for team, weight in {"heavy": 3, "light": 1}.items():
            await operator.set_role(f"race/{team}", weight=weight)
        gate = await jobs.submit(["sleep", "600"], "cpus:0.5", role="race/gate")
        await until(jobs, gate, lambda job: job.running)
        submitted = await asyncio.gather(
            *(
                jobs.submit(["sh", "-c", timed], "cpus:0.5", role=f"race/{t}", env={"TEAM": t})
                for t in ("heavy", "light")
                for _ in range(200)
            )
        )
        await jobs.kill(gate.id)
        await operator.set_role("race", limit="cpus:8")
        assert {(await jobs.wait(job.id)).exit_code for job in submitted} == {0}
        for role in ("race/heavy", "race/light", "race"):
            await operator.set_role(role, weight=1, limit="")

    spans = {
        team: [
            tuple(map(float, line.split())) for line in (tmp_path / team).read_text().splitlines()
        ]
        for team in ("heavy", "light")
    }
    both_waiting_until = min(max(start for start, _ in own) for own in spans.values())
    used = {
        team: sum(max(0, min(end, both_waiting_until) - start) for start, end in own)
        for team, own in spans.items()
    }
    assert [len(own) for own in spans.values()] == [200, 200]
    assert used["heavy"] / sum(used.values()) == pytest.approx(0.75, abs=0.05)
