"""The commands that only talk to the master, against a real one with real agents and no Ray."""

import asyncio
import json
import sys

import pytest

from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_cli.main import run
from prorata_sdk import Driver
from prorata_sdk.testing import Service


@pytest.fixture
def master_settings():
    return {
        "agent": {"resources": "cpus:4;mem:2GiB;disk:1GiB;licence:2", "isolation": "watch"},
        "principals": {"ads-team": {"roles": ["eng/ads"]}},
    }


class Prorata:
    def __init__(self, capsys):
        self._capsys = capsys

    async def __call__(self, line: str, code: int = 0) -> str:
        """What it prints, on both streams."""
        result = await asyncio.to_thread(run, line.split())
        printed = self._capsys.readouterr()
        assert result == code, printed.err
        self.out = printed.out
        return printed.out + printed.err

    async def json(self, line: str):
        await self(f"{line} --json")
        return json.loads(self.out)

    async def until(self, line: str, condition):
        async with asyncio.timeout(60):
            while not condition(answer := await self.json(line)):
                await asyncio.sleep(0.05)
        return answer


@pytest.fixture
def prorata(master, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PRORATA_MASTER", master.address)
    monkeypatch.setenv("PRORATA_TOKEN", master.token("admin"))
    return Prorata(capsys)


@pytest.fixture
async def agent(master, prorata, tmp_path):
    node = Node(hostname="host-a", labels={"prorata.io/node": "node-1"})
    service = AgentService(master.settings, master.agent_endpoint, tmp_path / "agent", node)
    await service.start()
    await prorata.until("agents", len)
    yield
    await service.stop()


@pytest.fixture
async def service(master, prorata, agent):
    framework = Service("sleep 300", 2, role="eng/ads", name="[red]web\x1b[2J")
    driver = Driver(framework, master.endpoint)
    running = asyncio.create_task(driver.run())
    await prorata.until("tasks", lambda tasks: [t["state"] for t in tasks] == ["running"] * 2)
    yield
    driver.stop()
    await asyncio.gather(running, return_exceptions=True)


def cells(table: str, first: str) -> list[str]:
    return next(line.split() for line in table.splitlines() if line.split()[:1] == [first])


async def test_role_set_changes_what_is_given_and_keeps_the_rest(prorata):
    await prorata("role set eng --weight 2 --guarantee cpus:1 --limit cpus:8 --limit gpus:0")
    said = await prorata("role set eng --guarantee mem:1GiB --burst revocable")
    assert said.startswith("Set eng: weight 2, guarantee mem:1GiB, limit cpus:8;gpus:0, burst rev")
    assert "warning: the guarantees exceed the cluster by mem:1GiB" in said
    assert "that way already" in await prorata("role set eng --weight 2")
    [role] = (await prorata.json("role set eng --limit none"))["changed"]
    assert (role["guarantee"], role["limit"]) == ({"mem": 1024}, {})
    assert await prorata("role reset eng") == "Set eng: weight 1\n"
    assert (await prorata.json("roles"))["roles"] == []


async def test_the_masters_refusals_are_one_line(prorata, master, monkeypatch):
    await prorata("role set eng --guarantee cpus:4")
    assert "above its guarantee of 4" in await prorata("role set eng/a --guarantee cpus:5", 1)
    monkeypatch.setenv("PRORATA_TOKEN", master.token("ads-team"))
    assert "ads-team may not" in await prorata("role set eng/ads --weight 9", 1)
    monkeypatch.setenv("PRORATA_TOKEN", "wrong")
    assert (await prorata("status", 1)).startswith("error: the token is not this cluster's")


async def test_the_listings_agree_on_what_runs(prorata, service):
    await prorata("role set eng --weight 3 --guarantee cpus:3")
    assert "quota on cpu, which no agent has; is it cpus?" in await prorata(
        "role set ops --limit cpu:1"
    )
    roles = await prorata("roles")
    assert cells(roles, "eng")[1:] == [
        "3",
        "50%",
        "100%",
        "cpus:3",
        "-",
        "cpus:2;mem:64MiB",
        "cpus:1",
        "-",
    ]
    assert "\n  eng/ads " in roles
    assert cells(roles, "Required") == ["Required", "headroom", "cpus:1"]
    assert cells(roles, "Available")[2].startswith("cpus:2;")

    row = cells(await prorata("agents"), "node-1")
    assert row[2:] == ["active", "2", "2/4", "64MiB/2GiB", "0/1GiB", "licence:0/2"]
    assert cells(await prorata("status"), "Tasks") == ["Tasks", "2"]
    assert len(await prorata.json("tasks --role eng")) == 2
    assert await prorata.json("tasks --role en") == []
    for listing in ("tasks", "frameworks"):
        assert r"[red]web\x1b[2J" in await prorata(listing)

    [framework] = await prorata.json("frameworks")
    assert (framework["roles"], framework["allocated"]["cpus"]) == (["eng/ads"], 2)
    await prorata(f"frameworks teardown {framework['id']}")
    await prorata.until("tasks", lambda tasks: not tasks)
    assert [f["state"] for f in await prorata.json("frameworks --all")] == ["ended"]


async def test_an_agent_drains_and_resumes(prorata, service):
    assert "no agent is called 'node-9'" in await prorata("agents drain node-9", 1)
    said = await prorata("agents drain node-1 --let-finish")
    assert said == "node-1 is deactivated, with 2 tasks\n"
    said = await prorata("agents drain host-a --grace 1s --wait")
    assert said == "node-1 is drained, with 0 tasks\n"
    assert [task["state"] for task in await prorata.json("tasks --all")] == ["killed"] * 2
    assert (await prorata.json("agents resume node-1"))["state"] == "active"
    await prorata.until("tasks", lambda tasks: len(tasks) == 2)


async def test_none_of_them_imports_ray_or_the_master(prorata):
    lines = ["status", "roles", "agents", "tasks", "frameworks", "role set eng --weight 2"]
    code = f"""if True:
        import sys
        from prorata_cli.main import run
        assert not any(run(line.split()) for line in {lines})
        assert not {{"ray", "prorata_master", "prorata_agent"}} & sys.modules.keys()"""
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code)
    assert await process.wait() == 0
