"""What the pages say while the master or its agents are not well."""

import asyncio
import re

from playwright.async_api import expect

from prorata_sdk.jobs import State
from tests.mesos_client import Client

UNTRUE = re.compile("No agent|no tasks|not running|not serving|Guarantees exceed", re.IGNORECASE)


async def test_a_restart_is_not_taken_for_an_empty_cluster(master, cluster, page, visit):
    await cluster.add_agents()
    await cluster.operator.set_role("eng", guarantee="cpus:2")
    await cluster.until(await cluster.sh("sleep 600", role="eng"), lambda job: job.running)
    await visit("admin", "#/jobs")
    pulse, notices = page.locator("#pulse"), page.locator("#notices")
    await expect(pulse).to_have_text("Live")

    await master.stop()
    await expect(notices).to_contain_text("The master is not answering. This page is as it was at")
    await expect(pulse).to_have_text("Not live")
    await expect(page.locator("main.stale")).to_contain_text("running")

    # The agent and the queue look for it on the old port, so it goes on waiting for them.
    usual = master.settings
    master.settings = usual.model_copy(update={"grpc_port": 0})
    await master.start()
    await expect(notices).to_contain_text("is waiting for the job queue")
    async with Client(master) as client:
        refusal = await client.request("POST", "/dashboard/api/rerun", json={"job_id": "1"})
    assert "is waiting for the job queue" in refusal.text
    shown = {"": "Not yet known", "agents": "recovering", "tasks": "Not known until"}
    for address, words in shown.items():
        await page.goto(f"/#/{address}")
        await expect(page.locator("main")).to_contain_text(words)
        await expect(pulse).to_have_text("Recovering")
        await expect(notices).to_contain_text("waiting for 1 agent and the job queue")
        assert not UNTRUE.search(await page.locator("body").inner_text())

    await master.stop()
    master.settings = usual
    await master.start()
    await expect(pulse).to_have_text("Live")
    await expect(page.get_by_role("link", name="job 1")).to_be_visible()


async def test_without_the_queue_only_its_part_is_missing(cluster, page, visit):
    await cluster.queue.stop()
    await visit("admin", "#/jobs")
    await expect(page.locator("#notices")).to_contain_text("The job queue is not running")
    await expect(page.locator("main")).to_be_empty()
    await page.get_by_role("link", name="Overview").click()
    await expect(page.locator('[data-key="Waiting jobs"]')).to_contain_text("is not running")
    await expect(page.locator("#pulse")).to_have_text("Unhealthy")


async def test_a_master_that_is_silent_is_not_live(master, page, visit, monkeypatch):
    await visit("admin", "#/agents")
    await expect(page.locator("#pulse")).to_have_text("Live")
    thawed, execute = asyncio.Event(), master.engine.execute

    async def frozen(*arguments):
        await thawed.wait()
        return await execute(*arguments)

    monkeypatch.setattr(master.engine, "execute", frozen)
    # The time counts from a refresh, and on a busy machine the next one may be far off.
    await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
    await expect(page.locator("#pulse")).to_have_text("Not live", timeout=15_000)
    thawed.set()
    await expect(page.locator("#pulse")).to_have_text("Live")
    await expect(page.locator("main.stale")).to_have_count(0)


async def test_a_page_that_has_slept_is_not_live_until_it_is_answered(page, visit):
    await visit("admin", "#/agents")
    await expect(page.locator("#pulse")).to_have_text("Live")
    wake = """() => {
        const now = Date.now;
        Date.now = () => now() + 3_600_000;
        document.dispatchEvent(new Event("visibilitychange"));
        return [document.querySelector("#pulse").textContent, !!document.querySelector(".stale")];
    }"""
    word, is_greyed = await page.evaluate(wake)
    assert word != "Live"
    assert is_greyed
    await expect(page.locator("#pulse")).to_have_text("Live")


async def test_a_member_is_not_told_that_nobody_waits(cluster, page, visit):
    await cluster.sh("true", role="ops")
    await visit("ads-team")
    await expect(page.locator("[data-key='Waiting jobs']")).to_contain_text("None of yours")
    await page.get_by_role("link", name="Jobs", exact=True).click()
    await expect(page.get_by_text("There are no jobs that you may see.")).to_be_visible()


async def test_overview_shows_a_drain_and_what_it_has_cost(cluster, page, visit):
    await cluster.add_agents(2)
    node = cluster.agents[0].info.id.value

    async def run_and_drain(*roles):
        options = {"constraints": ["zone=a"]}
        jobs = [await cluster.sh("echo; sleep 600", role=role, **options) for role in roles]
        for job in jobs:
            await cluster.jobs.wait_until_running(job)
        await cluster.operator.drain(node)
        for job in jobs:
            await cluster.until(job, lambda job: job.state == State.WAITING)
            await cluster.jobs.kill(job)

    await run_and_drain("eng")
    await cluster.operator.resume(node)
    await run_and_drain("eng", "ops")
    await visit("admin")
    row = page.locator('[data-key="Out of service"] tbody tr')
    await expect(row).to_contain_text(re.compile("drained2\xa0cpus.*The drain stopped 2 tasks"))
    await expect(page.locator(".tile", has_text="cpus")).to_contain_text("2 out of service")
    await page.get_by_role("button", name="Sign out").click()
    await visit("ads-team")
    await expect(row).to_contain_text("The drain stopped 1 task of yours or your teams'")
    await cluster.operator.resume(node)
    await expect(row).to_have_count(0)
