"""The dashboard in a real browser, on a real master, agent and queue."""

import asyncio
import os
import sys

import pytest
from playwright.async_api import expect

from prorata_core.access import ADMIN, AGENT
from prorata_core.errors import Denied
from prorata_core.wire import agent_link_pb2 as link_pb
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.protocol.state.events import AgentReported
from prorata_master.server.http import dashboard
from prorata_master.server.http.dashboard import cluster_data, sign_in
from prorata_master.server.http.dashboard.usage import UsageHistory
from tests.master.protocol.world import wire

HOSTILE = "<img/src=x/onerror=document.title='owned'>"


@pytest.fixture(autouse=True, scope="module")
def quick_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cluster_data, "SAMPLE_SECONDS", 0.2)
        yield


async def link_for(master, principal):
    variables = {"PRORATA_MASTER": master.address, "PRORATA_TOKEN": master.token(principal)}
    process = await asyncio.create_subprocess_exec(
        os.path.join(os.path.dirname(sys.executable), "prorata"),
        "dashboard",
        env=os.environ | variables,
        stdout=asyncio.subprocess.PIPE,
    )
    return (await process.communicate())[0].decode().strip()


async def test_the_link_signs_in_and_the_pages_follow_the_cluster(master, cluster, page):
    await cluster.add_agents()
    await cluster.operator.set_role("eng", limit="cpus:1")
    plan = {"role": "sales", "bookable": True, "guarantee": {"amounts": {"cpus": 1}}}
    await cluster.operator.execute(Call(type="UPDATE_ROLES", update_roles={"roles": [plan]}))
    stage = {"shape": {"amounts": {"cpus": 1}}, "duration_seconds": 3600}
    booking = {
        "type": "CREATE",
        "definition": {"name": "launch", "role": "sales", "stages": [stage]},
    }
    await cluster.operator.execute(Call(type="BOOKINGS", bookings=booking))
    first = await cluster.sh(f'echo "{HOSTILE}"; sleep 600', role="eng/<b>", name=HOSTILE)

    link = await link_for(master, "admin")
    assert master.token("admin") not in link
    await page.goto(link)
    await expect(page.locator(".tile", has_text="cpus")).to_contain_text("1 of 2")
    assert "code=" not in page.url
    await expect(page.get_by_role("row").filter(has_text="<b>")).to_contain_text("50%")
    await expect(page.locator(".plot polygon title")).to_have_text(["eng/<b>"])
    await expect(page.locator(".slot.active")).to_have_text("1 cpu")

    await cluster.sh("true", role="eng")
    await cluster.operator.set_role("ops", limit="mem:64")
    await cluster.sh("sleep 600", "cpus:0;mem:64", role="ops", replicas=3)
    await expect(page.get_by_text("eng is at its limit of 1 cpus")).to_be_visible()
    partly_running = page.get_by_role("row").filter(has_text="ops is at its limit")
    await expect(partly_running).to_contain_text("2 of 3")

    await page.get_by_role("link", name="Jobs", exact=True).click()
    await page.get_by_role("link", name=f"{first} {HOSTILE}").click()
    await expect(page.locator("pre")).to_have_text(HOSTILE)
    await page.get_by_role("link", name="Agents").click()
    await expect(page.get_by_role("row").filter(has_text="zone=a")).to_contain_text("1 / 2")
    await expect(page.get_by_role("row").filter(has_text="solver")).to_contain_text("external")
    assert await page.title() == "Agents · prorata"

    await master.stop()
    await expect(page.get_by_role("alert")).to_contain_text("not answering")
    await master.start()
    await expect(page.get_by_role("status")).to_have_text("Live")


async def test_a_quarantined_agent_is_shown_with_the_reason(master, cluster, page):
    await cluster.add_agents()
    sandboxes = cluster.directory / "agent-0/sandboxes"
    sandboxes.rmdir()
    sandboxes.touch()
    await cluster.sh("true", replicas=3)
    await page.goto(await link_for(master, "admin"))
    await page.get_by_role("link", name="Agents").click()
    row = page.get_by_role("row").filter(has_text="quarantined")
    await expect(row).to_contain_text("every launch fails")


async def test_a_stranger_sees_nothing_and_a_user_only_their_own_jobs(master, cluster, page):
    await cluster.sh("true", name="the admin's")
    await (await cluster.client_of("ads-team")).submit(["true"], role="eng", name="ours")
    await page.goto("/#code=guessed")
    await expect(page.get_by_role("alert")).to_contain_text("this link has expired")
    await page.get_by_label("Token").fill(master.token("ads-team"))
    await page.get_by_role("button", name="Sign in").click()
    await expect(page.locator("a.job")).to_have_text(["2 ours"])


async def test_ten_thousand_tasks_are_a_page_that_can_be_filtered(master, page):
    records = [
        {
            "name": "",
            "task_id": {"value": f"task-{n:05}"},
            "framework_id": {"value": "f"},
            "agent_id": {"value": "big"},
            "state": "TASK_RUNNING",
            "resources": wire("cpus:1"),
            "launch_id": str(n),
            "role": "eng",
        }
        for n in range(10_000)
    ]
    info = {"hostname": "big", "id": {"value": "big"}, "resources": wire("cpus:10000")}
    report = link_pb.Report(register={"agent_info": info, "tasks": [{"task": r} for r in records]})
    with master.engine.link() as link:
        master.engine.submit(AgentReported(link.id, AGENT, report))
        await page.goto(await link_for(master, ADMIN.name))
        await expect(page.get_by_text("10,000 on 1 agent")).to_be_visible()
        await page.get_by_role("link", name="Tasks").click()
        await expect(page.get_by_text("50 of 10,000 tasks")).to_be_visible()
        await page.get_by_label("Search tasks").fill("TASK-0004")
        await expect(page.locator("td code")).to_have_count(10)


def test_a_code_expires(monkeypatch):
    codes = dashboard.SignInCodes()
    assert codes.redeem(codes.issue("admin", "secret")) == "secret"
    monkeypatch.setattr(sign_in, "_LIFETIME_SECONDS", -1)
    with pytest.raises(Denied):
        codes.redeem(codes.issue("admin", "secret"))


def test_usage_counts_everything_once_and_its_history_is_bounded():
    held = {"eng": 10, "eng/ads": 6, "eng/ads/web": 6} | {f"r{n}": 1 for n in range(20)}
    roles = [
        {"config": {"role": r}, "allocated": {"amounts": {"cpus": n}}} for r, n in held.items()
    ]
    tree = Response.GetRoleTree(roles=roles, total={"amounts": {"cpus": 40}})
    history = UsageHistory()
    for second in range(0, 5000, 5):
        history.record(second, tree)
    everything = history.series("cpus", since=0)
    assert (len(everything), everything[0]["time"]) == (42, 0)
    assert len(history.series("cpus", since=4900)) == 20
    parts = everything[-1]["roles"]
    assert (parts["eng"], parts["eng/ads"], sum(parts.values()), len(parts)) == (4, 6, 30, 10)
