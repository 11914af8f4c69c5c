"""One job's page: why it failed, what it asked for, and its output."""

import re
from pathlib import Path

from playwright.async_api import expect

from prorata_core import limits
from prorata_jobs.core import queue
from tests.mesos_client import Client

SMALL = "cpus:0.25;mem:64"
HOSTILE = "<img/src=x/onerror=document.title='owned'>"


def log(page, stream):
    return page.get_by_role("region", name=stream)


def fact(page, name):
    return page.locator(f'dd[data-key="{name}"]')


async def test_it_opens_on_the_replica_that_failed(cluster, page, visit):
    await cluster.add_agents()
    script = (
        'case $PRORATA_RANK in 21|23) echo "no shard $PRORATA_RANK" >&2; exit 3;; esac; echo ok'
    )
    await cluster.jobs.wait(await cluster.sh(script, SMALL, replicas=24))
    await visit("admin", "#/job?id=1")
    failure = page.locator(".failure")
    await expect(failure).to_contain_text(re.compile("Replica 21 failed on .* exit code 3"))
    await expect(failure).to_contain_text("2 of 24 replicas failed.Last on stderr: no shard 21")
    await expect(log(page, "stderr")).to_have_text("no shard 21")
    await expect(page.get_by_text("Nothing on stdout")).to_be_visible()
    rows = page.locator("tbody tr")
    await expect(rows.nth(1).locator("td")).to_contain_text(["replica 23", "1", "failed", "3"])
    await expect(page.get_by_text("20 of 24 launches")).to_be_visible()
    await expect(fact(page, "CPUs")).to_contain_text("used on average, of 0.25 asked")
    await expect(fact(page, "Memory")).to_contain_text("64\xa0MiB asked")

    await page.get_by_role("link", name="replica 23").click()
    await expect(log(page, "stderr")).to_have_text("no shard 23")
    await expect(failure).not_to_contain_text("no shard")
    await page.get_by_role("link", name="Last").click()
    await page.get_by_role("link", name="replica 22").click()
    await expect(log(page, "stdout")).to_have_text("ok")

    async with page.context.expect_page() as opened:
        await page.goto("/#/jobs")
        await page.get_by_role("link", name="1", exact=True).click(modifiers=["ControlOrMeta"])
    await expect(log(await opened.value, "stderr")).to_have_text("no shard 21")


async def test_every_attempt_is_reached_even_one_that_is_no_longer_listed(
    cluster, page, visit, monkeypatch
):
    monkeypatch.setattr(queue, "_ATTEMPTS_KEPT", 2)
    await cluster.add_agents()
    script = 'echo "try $PRORATA_ATTEMPT"; exit "1$PRORATA_ATTEMPT"'
    await cluster.jobs.wait(await cluster.sh(script, retries=2))
    await visit("admin", "#/job?id=1")
    await expect(page.locator(".failure")).to_contain_text("in attempt 3, with exit code 13")
    await expect(log(page, "stdout")).to_have_text("try 3")
    await expect(page.locator('td[data-title="Exit code"]')).to_have_text(["13", "12"])
    await page.get_by_role("link", name="replica 0").last.click()
    await expect(log(page, "stdout")).to_have_text("try 2")
    await expect(page.get_by_text("1 earlier launch not listed")).to_be_visible()
    await page.get_by_role("spinbutton", name="Attempt").press("ArrowDown")
    await expect(log(page, "stdout")).to_have_text("try 1")
    await page.goto("/#/job?id=1&replica=0&attempt=4")
    await expect(page.get_by_text("job 1 has no attempt 4 of replica 0")).to_be_visible()


async def test_a_waiting_job_shows_its_constraints_dependencies_and_start(cluster, page, visit):
    await cluster.add_agents()
    first = await cluster.sh("sleep 600", "cpus:2", name="prepare", time_limit_seconds=3000)
    await cluster.until(first, lambda job: job.running)
    await cluster.sh("true", constraints=["zone=a"], time_limit_seconds=60)
    await cluster.sh("true", after=[first])
    await visit("admin", "#/job?id=2")
    await expect(fact(page, "Constraints")).to_have_text("zone=a")
    await expect(fact(page, "Expected start")).to_contain_text(re.compile(r", in (49|50)m"))
    await page.goto("/#/job?id=3")
    await expect(fact(page, "Depends on")).to_have_text("1 prepare running must succeed")
    await fact(page, "Depends on").get_by_role("link").click()
    await expect(page.get_by_text("Nothing yet.")).to_be_visible()


async def test_output_holds_still_while_it_is_read_and_downloads_whole(cluster, page, visit):
    await cluster.add_agents()
    steps = "for n in 1 2; do until [ -e $T/$n ]; do sleep 0.05; done; seq 99; echo step $n; done"
    job = await cluster.sh(f"seq 20000; {steps}; sleep 600", role="eng", name="long")
    await visit("admin", f"#/job?id={job}")
    out = log(page, "stdout")
    await expect(out).to_contain_text("20000")
    await expect(page.get_by_text("only the end of 106\xa0KiB")).to_be_visible()

    async def print_more(step):
        """It returns once a refresh has begun after the output, and has been drawn."""
        (cluster.directory / str(step)).touch()
        async for chunk in cluster.jobs.logs(job, follow=True, tail_bytes=20):
            if chunk.data.endswith(f"{step}\n".encode()):
                break
        await cluster.jobs.update(job, priority=step)
        # On a busy machine the page would otherwise pause for long before its next refresh.
        await page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")
        await expect(fact(page, "Priority")).to_have_text(str(step))

    await out.press("PageUp")
    await expect(page.get_by_role("button", name="Paused")).to_be_visible()
    before = await out.evaluate("log => log.textContent")
    await print_more(1)
    assert await out.evaluate("log => log.scrollTop < 0 && log.textContent") == before
    await page.get_by_role("button", name="Paused").click()
    await expect(out).to_contain_text("step 1")

    await out.locator("pre").evaluate("pre => getSelection().selectAllChildren(pre)")
    await print_more(2)
    assert (await page.evaluate("String(getSelection())")).strip().endswith("step 1")
    await page.get_by_role("link", name="Show more").click()
    await expect(out).to_contain_text(re.compile(r"^1\s2\s3\s.*step 2", re.DOTALL))
    async with page.expect_download() as download:
        await page.get_by_role("button", name="Download").click()
    saved = Path(await (await download.value).path()).read_bytes()
    assert saved == b"".join([chunk.data async for chunk in cluster.jobs.logs(job)])


async def test_a_download_says_so_if_its_end_is_out_of_reach(master, cluster):
    await cluster.add_agents()
    job = await cluster.sh("sleep 600")
    await cluster.jobs.wait_until_running(job)
    await cluster.agents[0].stop(keep_tasks=True)
    async with Client(master) as client:
        saved = await client.request("GET", f"/dashboard/api/download?id={job}")
    await cluster.add_agents()  # It adopts the task, and ends it when the test is over.
    assert "prorata: its end may be missing" in saved.text


async def test_colours_and_progress_bars_become_text(cluster, page, visit):
    await cluster.add_agents()
    printed = rf"\033[1;31mred\033[0m \377\n 10%%|#  |\r100%%|###|\n{HOSTILE}"
    await cluster.jobs.wait(await cluster.sh(f'printf "{printed}"'))
    await visit("admin", "#/job?id=1")
    await expect(log(page, "stdout")).to_have_text(f"red \ufffd 100%|###| {HOSTILE}")
    red = log(page, "stdout").get_by_text("red", exact=True)
    await expect(red).to_have_css("--colour", "#ff8589")

    cases = {
        "crlf\r\nlines\r\n": "crlf\nlines\n",
        "a long line\rshort": "shortg line",
        "a long line\rshort\x1b[K": "short",
        "gone\x1b[2K\rnew": "new",
        "12%\b\b\b99%": "99%",
        "outer 1\n\rinner 1\x1b[A\router 2\n\rinner 2": "outer 2\ninner 2",
        "\x1b]8;;javascript:x\x1b\\link\x1b]8;;\x1b\\ \x1b]0;title\x07\x1b[?25l\x1b(B": "link ",
        "\x1b[38;5;196ma\x1b[48;2;1;2;3mb\x1b[mc\x1b[3": "abc",
        "kept\n\x1b[2J\x1b[Hmore\x1b[999999999B\x1b[999999999C.": f"kept\nmore{' ' * 196}.",
    }
    render = """async cases => {
        const { terminal } = await import("/dashboard/static/terminal.js");
        return cases.map(text => terminal(text).map(node => node.textContent ?? node).join(""));
    }"""
    assert await page.evaluate(render, [*cases]) == [*cases.values()]


async def test_a_running_job_shows_its_use_so_far(cluster, page, visit, monkeypatch):
    monkeypatch.setattr(limits, "MEASURED_TASKS", 1)
    await cluster.add_agents(1)
    await cluster.sh("exec sleep 600", SMALL, replicas=2)
    await visit("admin", "#/job?id=1")
    await expect(fact(page, "CPUs")).to_contain_text("used on average so far, of 0.25 asked")
    await expect(fact(page, "Memory")).to_contain_text("used at the peak so far, of 64")
    await expect(fact(page, "Measured")).to_have_text("1 of 2 launches")
