"""The buttons of a job, and what the routes behind all buttons refuse."""

import pytest
from playwright.async_api import expect

from prorata_core.wire.jobs_pb2 import KILLED
from tests.master.server.http.dashboard.scenery import HOSTILE
from tests.mesos_client import Client


@pytest.fixture
def master_settings():
    rights = {"ann": {}, "bob": {}, "lee": {"lead": True}}
    return {"principals": {name: {"roles": ["eng"]} | more for name, more in rights.items()}}


async def test_an_owner_holds_releases_reprioritises_kills_and_reruns(cluster, page, visit):
    job = await (await cluster.client_of("ann")).submit(["true"], name=HOSTILE)
    await visit("ann", f"#/job?id={job.id}")
    dialog, said = page.get_by_role("dialog"), page.locator(".toast")

    await page.get_by_role("button", name="Hold").press("Enter")
    await expect(page.get_by_role("button", name="Release")).to_be_focused()
    assert (await cluster.jobs.get(job.id)).held_by == "ann"
    await page.keyboard.press("Enter")
    await expect(said).to_have_text("Job 1 is released.")

    await page.get_by_role("button", name="Reprioritise").click()
    await dialog.get_by_label("Priority").fill("-7")
    await page.keyboard.press("Enter")
    await expect(said).to_have_text("Job 1 has priority -7.")
    assert (await cluster.jobs.get(job.id)).spec.priority == -7

    await page.get_by_role("button", name="Kill").click()
    await expect(dialog.get_by_role("heading")).to_have_text(f"Kill job 1 ({HOSTILE})?")
    await page.keyboard.press("Escape")
    await page.get_by_role("button", name="Kill").click()
    await page.get_by_role("button", name="Kill the job").click()
    await page.get_by_role("button", name="Rerun").click()
    assert (await cluster.jobs.get(job.id)).state == KILLED
    await page.get_by_role("button", name="Submit it again").dblclick()
    await expect(page.get_by_role("heading", name="Job 2")).to_be_visible()

    changes = [each.action for each in reversed(await cluster.operator.audit(principal="ann"))]
    verbs = "submit", "hold", "release", "update", "kill", "submit"
    assert changes == [f"{verb} job" for verb in verbs]


async def test_only_the_replicas_that_failed_can_be_rerun(cluster, page, visit):
    await cluster.add_agents()
    job = await cluster.sh('test "$PRORATA_RANK" = 0', "cpus:0.5", replicas=2)
    await visit("admin", f"#/job?id={job}")
    await page.get_by_role("button", name="Rerun").click()
    await page.get_by_label("Only those that did not succeed").check()
    await page.get_by_role("button", name="Submit it again").click()
    await expect(page.get_by_role("heading", name="Job 2")).to_be_visible()
    assert (await cluster.jobs.get("2")).spec.ranks == [1]


async def test_a_refusal_is_shown_where_the_button_was_pressed(cluster, page, visit):
    job = await (await cluster.client_of("ann")).submit(["true"])
    await visit("lee", f"#/job?id={job.id}")
    await page.get_by_role("button", name="Kill").click()
    await cluster.operator.set_principal("lee", lead=False)
    await page.get_by_role("button", name="Kill the job").click()
    await expect(page.get_by_role("dialog").get_by_role("alert")).to_contain_text(
        "is ann's, not lee's"
    )
    await page.keyboard.press("Escape")
    await expect(page.get_by_role("button", name="Kill")).to_have_count(0)


async def test_a_button_is_offered_to_just_those_whom_the_queue_would_obey(master, cluster):
    ann, lee = await cluster.client_of("ann"), await cluster.client_of("lee")
    calls = {"kill": "KILL", "hold": "HOLD", "release": "RELEASE", "reprioritise": "UPDATE"}
    async with Client(master) as client:

        async def is_obeyed(name, action, job_id):
            change = {"action": calls.get(action), "selector": {"job_ids": [job_id]}, "priority": 1}
            path, body = ("rerun", {"job_id": job_id}) if action == "rerun" else ("control", change)
            answer = await client.request(
                "POST", f"/dashboard/api/{path}", json=body, principal=name
            )
            assert answer.status in (200, 403), answer.text
            return answer.status == 200

        for name in "ann", "bob", "lee", "admin":
            for action, before in [
                *[(action, None) for action in ("kill", "hold", "reprioritise")],
                ("release", ann.hold),
                ("release", lee.hold),
                ("rerun", ann.kill),
            ]:
                job = await ann.submit(["true"])
                if before:
                    await before(job.id)
                shown = await client.get(f"/dashboard/api/job?id={job.id}", principal=name)
                assert (action in shown["actions"]) == await is_obeyed(name, action, job.id)


async def test_the_routes_take_only_json_from_the_page_and_only_its_own_calls(master):
    drain = {"type": "DRAIN_AGENT", "drain_agent": {"agent_id": {"value": "none"}}}
    rotate = {"type": "ROTATE_TOKEN", "rotate_token": {"name": "ann", "token_sha256": "0" * 64}}
    other_port = {"Origin": f"http://127.0.0.1:{master.http_port + 1}"}
    async with Client(master) as client:
        for options, status in [
            ({"json": drain}, 404),
            ({"json": drain, "principal": "lee"}, 403),
            ({"json": drain, "headers": other_port}, 403),
            ({"json": drain, "headers": {"Content-Type": "text/plain"}}, 415),
            ({"json": rotate}, 403),
            ({"json": {"type": "BOOKINGS", "bookings": {"type": "CREATE"}}}, 403),
            ({"json": [1]}, 400),
        ]:
            answer = await client.request("POST", "/dashboard/api/operate", **options)
            assert answer.status == status, options
