"""What `run` says to those who mistype, against a real master, agent and queue."""

import asyncio
import json
import re

import pytest

from prorata_cli.main import run
from tests.jobs.conftest import cluster, master_settings, queue_store  # noqa: F401


@pytest.fixture
def prorata(master, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PRORATA_MASTER", master.address)
    monkeypatch.setenv("PRORATA_TOKEN", master.token("admin"))

    async def code_and_stderr(*arguments):
        return await asyncio.to_thread(run, arguments), capsys.readouterr().err

    return code_and_stderr


async def test_a_role_that_looks_misspelt_gets_a_warning_and_its_job(cluster, prorata):  # noqa: F811
    for role in ("eng/ads", "research", "team-a"):
        await cluster.operator.set_role(role, weight=2)
    warning = "warning: the role eng/adds has no settings; did you mean eng/ads?\n"
    for _ in range(2):  # The first job makes the role exist.
        assert await prorata("run", "-d", "--role", "eng/adds", "true") == (0, warning)
    for role in ("eng/ads", "eng", "research/x", "team-a/b"):
        assert await prorata("run", "-d", "--role", role, "true") == (0, "")


async def test_an_unknown_role_is_refused_in_one_line_until_it_is_set(cluster, prorata):  # noqa: F811
    await cluster.operator.set_role("eng", limit="cpus:1")
    code, said = await prorata("run", "-d", "--role", "Eng/ads", "true")
    assert (code, said.count("\n"), "did you mean eng/ads?" in said) == (1, 1, True)
    assert await prorata("role", "set", "Eng", "--weight", "1") == (0, "")
    assert await prorata("run", "-d", "--role", "Eng/ads", "true") == (0, "")
    assert await prorata("role", "reset", "Eng") == (0, "")
    assert (await prorata("run", "-d", "--role", "Eng/ads", "true"))[0] == 1


async def test_disk_is_a_resource_like_memory(cluster, prorata):  # noqa: F811
    assert await prorata("run", "-d", "--disk", "2GiB", "true") == (0, "")
    assert (await cluster.jobs.get("1")).spec.resources.amounts["disk"] == 2048
    code, said = await prorata("run", "--disk", "1GiB", "--resource", "disk:1", "true")
    assert (code, "given twice" in said) == (1, True)


async def test_a_node_that_fails_every_command_is_shown(cluster, prorata, capsys):  # noqa: F811
    async def listed():
        await asyncio.to_thread(run, ["agents", "--json"])
        return {agent["labels"]["zone"]: agent for agent in json.loads(capsys.readouterr().out)}

    await cluster.add_agents(2)
    await cluster.jobs.wait(await cluster.sh("true", "cpus:2", replicas=2, gang=True))
    bad = (await listed())["a"]["id"]
    job = await cluster.sh(f"[ $PRORATA_AGENT_ID != {bad} ] && sleep 0.1", replicas=60, retries=1)
    assert (await cluster.jobs.wait(job)).exit_code == 0
    agents = await listed()
    assert (agents["a"]["state"], agents["b"]["state"]) == ("quarantined", "active")
    reason = "jobs of admin fail there and not elsewhere (exit code 1)"
    assert agents["a"]["quarantines"][0]["reason"] == reason
    for command in ("status", "agents"):
        assert f"is quarantined: {reason}" in (await prorata(command))[1]
    await prorata("agents", "resume", bad)
    assert (await listed())["a"]["state"] == "active"


async def test_a_quoted_command_line_is_told_that_it_needs_a_shell(cluster, prorata):  # noqa: F811
    await cluster.add_agents()
    code, said = await prorata("run", "--", "echo a | wc")
    assert (code, said.splitlines()[-1]) == (127, "To have a shell read it: sh -c 'echo a | wc'")
    code, said = await prorata("run", "--", "sh", "-c", "exit 127")
    assert (code, "shell" in said) == (127, False)


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--replicas=-1", "replicas is -1; use 1 to 10,000"),
        ("--retries=-1", "retries is -1; use 0 to "),
        ("--min-replicas=-1", "min replicas is -1; use 1 to "),
        ("--priority=3000000000", "priority is 3000000000; use -2,147,483,648 to "),
    ],
)
def test_a_number_out_of_range_is_named(capsys, monkeypatch, tmp_path, option, message):
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path))
    assert run(["run", "--master", "127.0.0.1", option, "true"]) == 1
    assert message in capsys.readouterr().err


async def test_the_restarts_of_a_sweep_are_told_in_a_few_lines(cluster, prorata):  # noqa: F811
    await cluster.add_agents()
    sweep = "--replicas", "32", "--retries", "1", "--cpus", "0.5"
    code, said = await prorata("run", *sweep, "sh", "-c", "sleep 0.1; [ $PRORATA_ATTEMPT -gt 1 ]")
    assert code == 0
    assert 1 <= said.count("is queued again") <= 6


@pytest.fixture
def stdout_of(prorata, capsys):
    async def stdout(*arguments):
        assert await asyncio.to_thread(run, arguments) == 0
        return capsys.readouterr().out

    return stdout


async def test_the_flags_of_placement_and_lending_reach_the_queue(cluster, stdout_of):  # noqa: F811
    await stdout_of("run", "-d", "--gpus", "0.25", "--same", "rack", "--no-preemptible", "true")
    await stdout_of("run", "-d", "--spread", "zone", "true")
    first, second = [(await cluster.jobs.get(job_id)).spec for job_id in "12"]
    assert (first.resources.amounts["gpus"], first.same, second.spread) == (0.25, "rack", "zone")
    assert (first.HasField("preemptible"), second.HasField("preemptible")) == (True, False)


async def test_a_roles_times_are_set_shown_and_removed(cluster, stdout_of):  # noqa: F811
    flags = ("--default-time-limit", "1h", "--max-time-limit", "2d", "--min-run-time", "10m")
    await stdout_of("role", "set", "eng", *flags)
    assert "min run time 10m, default time limit 1h, max time limit 2d" in await stdout_of("roles")
    said = await stdout_of("role", "set", "eng", "--max-time-limit", "none", "--json")
    [config] = json.loads(said)["changed"]
    assert (config["default_time_limit_seconds"], config["max_time_limit_seconds"]) == (3600, None)


async def test_the_expected_start_is_in_why_and_jobs(cluster, stdout_of):  # noqa: F811
    await cluster.add_agents(1)
    first = await cluster.sh("sleep 600", "cpus:2", time_limit_seconds=7200)
    started_at = (await cluster.until(first, lambda job: job.running)).started_at
    second, third = [await cluster.sh("true", "cpus:2") for _ in range(2)]
    await cluster.until(second, lambda job: job.expected_start)
    for arguments in (("why", second), ("why", "*"), ("jobs", second)):
        assert re.search(r"(?i)expected start:? +in (2h|1h)", await stdout_of(*arguments))
    assert (await stdout_of("jobs")).count("expected to start in ") == 1
    shown = json.loads(await stdout_of("why", second, "--json"))
    assert shown["expected_start"] == pytest.approx(started_at + 7200, abs=60)
    assert json.loads(await stdout_of("why", third, "--json"))["expected_start"] is None


async def test_a_lease_is_a_duration_that_can_be_kept_or_never(cluster, prorata):  # noqa: F811
    for job_id, (typed, seconds) in enumerate([("5m", 300), ("never", float("inf"))], 1):
        assert await prorata("run", "-d", "--rerun-after", typed, "true") == (0, "")
        assert (await cluster.jobs.get(str(job_id))).spec.rerun_after_seconds == seconds
        assert await prorata("jobs", str(job_id)) == (0, "")
    for typed, cause in [("2s", "use 10s to"), ("soon", "is not a duration")]:
        code, said = await prorata("run", "-d", "--rerun-after", typed, "true")
        assert (code, said.count("\n"), cause in said) == (1, 1, True)
