"""Finding things, and what a team may find."""

import re

import pytest
from playwright.async_api import expect

from prorata_core.access import AGENT
from prorata_core.wire import agent_link_pb2 as link_pb
from prorata_core.wire.master_pb2 import RoleConfig
from prorata_master.protocol.state.events import AgentReported
from prorata_sdk.jobs import JobRequest
from tests.master.protocol.world import wire

HOSTILE = "<img/src=x/onerror=document.title='owned'>"
SMALL = "cpus:0.1;mem:32"


@pytest.fixture
def master_settings():
    teams = {"ann": ["eng"], "bob": ["eng"], "eve": ["ops"]}
    return {
        "allocation_interval": 0.05,
        "agent": {"kill_grace": 1},
        "principals": {name: {"roles": roles} for name, roles in teams.items()},
        "providers": [
            {"name": "solver", "type": "pool", "scope": "external", "resources": {"seats": 1}}
        ],
    }


def card(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def column(within, title):
    return within.locator(f'td[data-title="{title}"]')


async def test_jobs_are_searched_filtered_sorted_and_paged_by_keyboard(cluster, page, visit):
    jobs = [
        JobRequest(["train", f"--seed={n}"], name=f"run-{n}", role=f"eng/t{n % 4}", priority=n % 7)
        for n in range(1, 121)
    ]
    await cluster.jobs.submit_all(jobs)
    await cluster.jobs.kill("3")
    await visit("ann", "#/jobs")
    await expect(page.get_by_text("1\N{EN DASH}50 of 120 jobs")).to_be_visible()
    await page.get_by_role("link", name="Next").press("Enter")
    await expect(column(page, "Job").first).to_have_text("70")
    await page.keyboard.press("Enter")
    await expect(column(page, "Job")).to_have_count(20)
    await expect(page.get_by_role("link", name="Next")).to_be_focused()

    await page.keyboard.press("/")
    await page.keyboard.type("RUN-11 train")
    await expect(page.get_by_text("11 jobs found among 120")).to_be_visible()
    await expect(page.get_by_label("Search jobs")).to_be_focused()
    await page.get_by_label("Role", exact=True).select_option("eng/t3")
    await expect(column(page, "Job")).to_have_text(["119", "115", "111", "11"])
    await page.get_by_role("link", name="Priority").click()
    await expect(column(page, "Job")).to_have_text(["111", "11", "115", "119"])

    await page.reload()
    await expect(column(page, "Job")).to_have_text(["111", "11", "115", "119"])
    await expect(page.get_by_label("Search jobs")).to_have_value("RUN-11 train")
    await page.go_back()
    await expect(column(page, "Job")).to_have_text(["119", "115", "111", "11"])
    await page.get_by_role("link", name="Show all").click()
    await expect(page.get_by_label("Search jobs")).to_have_value("")
    await page.get_by_label("Search jobs").focus()
    await page.go_back()
    await expect(page.get_by_label("Search jobs")).to_have_value("RUN-11 train")
    await page.go_forward()
    await expect(page.get_by_label("Role", exact=True)).to_have_value("")
    await page.get_by_role("link", name="Killed 1").click()
    await expect(column(page, "Name")).to_have_text(["run-3"])

    # A new row above them takes neither the focus nor the selection.
    await page.goto("/#/jobs")
    await page.get_by_text("run-119").evaluate("name => getSelection().selectAllChildren(name)")
    await page.get_by_role("link", name="120", exact=True).focus()
    focused = await page.evaluate_handle("document.activeElement")
    await cluster.sh("true", role="eng", name=HOSTILE)
    await expect(column(page, "Name").first).to_have_text(HOSTILE)
    assert await page.evaluate("String(getSelection())") == "run-119"
    assert await focused.evaluate("link => link.matches('a') && link === document.activeElement")
    assert await page.title() == "Jobs · prorata"

    await page.goto("/#/jobs?sort=colour")
    await expect(page.get_by_text("Cannot sort by 'colour'")).to_be_visible()


async def test_a_team_finds_its_own_work_and_no_trace_of_anothers(cluster, page, visit):
    await cluster.add_agents()
    for owner, role in ("ann", "eng/ads"), ("bob", "eng/web"), ("eve", "ops/takeover"):
        client, command = await cluster.client_of(owner), ["sleep", "600"]
        job = await client.submit(command, SMALL, role=role, name=f"{owner}s", env={"K": "hunter2"})
        await cluster.until(job.id, lambda job: job.running)
    answers = []
    page.on(
        "response", lambda r: re.search(r"/(jobs?|tasks|frameworks)\?", r.url) and answers.append(r)
    )

    await visit("ann", "#/tasks")
    await expect(column(page, "Of")).to_have_text(["job 2 bobs", "job 1 anns"])
    await page.get_by_role("link", name="job 2 bobs").click()
    await expect(page.get_by_text("Only bob and operators may read")).to_be_visible()
    await expect(page.locator("main button")).to_have_count(0)
    for name in "job", "task":
        await page.goto(f"/#/{name}s")
        await expect(page.get_by_text(re.compile(f"^2 {name}s"))).to_be_visible()
        for narrowing in "q=eves", "q=hunter2", "role=ops", "owner=eve":
            async with page.expect_response(re.compile(f"/{name}s.*{narrowing}")) as answer:
                await page.goto(f"/#/{name}s?{narrowing}")
            found = await (await answer.value).json()
            assert (found["matches"], found["total"]) == (0, 2)
            await expect(page.get_by_text(f"No {name} matches")).to_be_visible()
    await page.goto("/#/job?id=3")
    await expect(page.get_by_text("ann has no job '3'")).to_be_visible()
    said = "".join([await answer.text() for answer in answers])
    assert "eng/web" in said
    assert not re.search(r"\beves?\b|\bops\b|hunter2", said)


async def test_roles_fold_show_their_paths_and_leave_waiting_jobs_in_view(cluster, page, visit):
    await cluster.add_agents()
    names = [f"team{n:02}/{leaf}" for n in range(25) for leaf in ("prod", "dev", "<b>")]
    await cluster.operator.update_roles(*(RoleConfig(role=name, weight=2) for name in names))
    await cluster.operator.set_role("team01/prod", limit="cpus:1")
    await cluster.sh("sleep 600", role="team01/prod", replicas=3)
    await cluster.jobs.submit_all([JobRequest(["true"], role="team01/prod") for _ in range(6)])
    await visit("admin")
    waiting, roles = card(page, "Waiting jobs"), card(page, "Roles, by cpus")
    await expect(waiting.locator("tbody tr").first).to_contain_text(
        re.compile("2 of 3.*at its limit")
    )
    await expect(waiting).to_contain_text("The oldest 4 of 7")
    await expect(waiting).to_be_in_viewport()
    await expect(page.locator(".tile", has_text="cpus")).to_contain_text("1 of 2")
    await expect(roles).to_contain_text("20 of 25 roles, and 75 folded away")

    fold = page.get_by_role("button", name="3 roles below team01")
    await fold.press("Enter")
    await expect(roles.get_by_role("row").filter(has_text="team01/prod")).to_contain_text("50%")
    await expect(roles.get_by_text("team01/<b>")).to_be_visible()
    await expect(fold).to_be_focused()
    await page.get_by_label("Search roles").fill("prod")
    await expect(column(roles, "Role")).to_have_text([f"team{n:02}/prod" for n in range(20)])
    await roles.get_by_role("link", name="Holds").click()
    await expect(column(roles, "Role").first).to_have_text("team01/prod")


async def test_agents_providers_and_volumes(cluster, page, visit):
    await cluster.add_agents(2)
    for name in "data", "scratch":
        await cluster.operator.create_volume(name, "eng", 1)
    sandboxes = cluster.directory / "agent-0/sandboxes"
    sandboxes.rmdir()
    sandboxes.touch()
    await cluster.sh("true", SMALL, replicas=3, constraints=["zone=a"])
    await visit("admin", "#/agents")
    agents = card(page, "Agents").locator("tbody tr")
    await expect(agents.filter(has_text="quarantined")).to_contain_text("every launch fails")
    await expect(card(page, "Providers").locator("tbody tr")).to_contain_text(["external"])
    await page.get_by_label("Search agents").fill("zone=b")
    await page.get_by_label("Search volumes").fill("scr")
    await expect(agents).to_have_text([re.compile("zone=b.*active.*0 / 2")])
    await expect(column(page, "Volume")).to_have_text(["scratch"])


async def test_ten_thousand_tasks_are_a_page_that_can_be_searched(master, page, visit):
    task = {"name": "", "state": "TASK_RUNNING", "resources": wire("cpus:1"), "role": "eng"}
    task |= {"framework_id": {"value": "f"}, "agent_id": {"value": "big"}}
    tasks = [
        {"task": task | {"task_id": {"value": f"task-{n:05}"}, "launch_id": str(n)}}
        for n in range(10_000)
    ]
    info = {"hostname": "big", "id": {"value": "big"}, "resources": wire("cpus:10000")}
    report = link_pb.Report(register={"agent_info": info, "tasks": tasks})
    with master.engine.link() as link:
        master.engine.submit(AgentReported(link.id, AGENT, report))
        await visit("admin", "#/tasks")
        await expect(page.get_by_text("50 of 10,000 tasks")).to_be_visible()
        await page.get_by_label("Search tasks").fill("TASK-0004")
        await expect(column(page, "Task")).to_have_count(10)


@pytest.mark.parametrize("browser_options", [{"viewport": {"width": 360, "height": 740}}])
async def test_nothing_is_wider_than_a_phone_and_both_themes_are_whole(cluster, page, visit):
    await cluster.add_agents()
    long = "w" * 200
    await cluster.jobs.wait(await cluster.sh(f"echo {long}; exit 1", name=long, role=f"eng/{long}"))
    await cluster.sh("true", name="waits", constraints=[f"zone={long}"])
    await visit("admin")
    pages = {"": "Waiting jobs", "job?id=1": "Output", "agents": "Volumes", "tasks": "Frameworks"}
    for address, title in (pages | {"jobs": "Jobs"}).items():
        await page.goto(f"/#/{address}")
        await expect(page.get_by_role("heading", name=title, exact=True)).to_be_visible()
        widths = "[...document.querySelectorAll('html, .scroll')].map(each => each.scrollWidth)"
        assert max(await page.evaluate(widths)) <= 360, address
    await page.get_by_label("Sort by").select_option("id")
    await expect(column(page, "Job")).to_have_text(["1", "2"])
    await expect(card(page, "Jobs")).to_have_css("background-color", "rgb(255, 255, 255)")
    await page.emulate_media(color_scheme="dark")
    await expect(card(page, "Jobs")).to_have_css("background-color", "rgb(25, 28, 37)")
    await expect(card(page, "Jobs")).to_have_css("color", "rgb(230, 232, 238)")
