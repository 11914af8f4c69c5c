"""With `auth: none`, a page in a real browser tries every way that it has to launch a task."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.browser import chromium
from tests.mesos_client import SCHEDULER, call, launch, subscribe, task

POST = """async ([url, body, options]) => {
    try {
        return (await fetch(url, {method: "POST", body, ...options})).status;
    } catch {
        return "blocked";
    }
}"""
POST_UNTYPED = """async ([url, body]) => {
    await fetch(url, {method: "POST", mode: "no-cors", body: new Blob([body])});
}"""
# The form's one `name=value` line is valid JSON.
SUBMIT_FORM = """([url, body]) => {
    const form = Object.assign(document.createElement("form"), {action: url, method: "POST"});
    form.enctype = "text/plain";
    const name = body.slice(0, -1) + ', "padding": "';
    form.append(Object.assign(document.createElement("input"), {name, value: '"}'}));
    document.body.append(form);
    form.submit();
}"""
AS_JSON = {"Content-Type": "application/json"}


@pytest.fixture
def auth():
    return "none"


@pytest.fixture
async def page():
    async with chromium() as browser:
        yield await browser.new_page()


@pytest.fixture
async def other_port():
    async def blank(request):
        return web.Response(text="<body>another site</body>", content_type="text/html")

    app = web.Application()
    app.router.add_get("/", blank)
    async with TestServer(app, host="127.0.0.1") as server:
        yield server.port


async def test_only_a_page_of_the_master_itself_can_launch(
    master, client, agent, page, other_port, tmp_path
):
    # The page is handed what it could never learn, so that the guard alone stands in its way.
    framework = await client.subscribe()
    offer = await framework.offer()
    operations = [launch(task(offer, "t", f"touch {tmp_path}/ran"))]
    accept = call("ACCEPT", {"offer_ids": [offer["id"]], "operations": operations})
    launching = json.dumps(accept | {"framework_id": framework.id})
    with_stream = {"headers": AS_JSON | framework.headers}
    subscribing = json.dumps(subscribe(name="page"))
    url = client.url + SCHEDULER

    for host in ("pages.test", "127.0.0.1"):
        await page.goto(f"http://{host}:{other_port}/")
        assert await page.evaluate(POST, [url, launching, with_stream]) == "blocked"
        assert await page.evaluate(POST, [url, subscribing, {"headers": AS_JSON}]) == "blocked"
        for script, arguments in [
            (POST, [url, subscribing, {"mode": "no-cors", "headers": AS_JSON}]),
            (POST_UNTYPED, [url, subscribing]),
            (SUBMIT_FORM, [url, subscribing]),
        ]:
            async with page.expect_response(url) as response:
                await page.evaluate(script, arguments)
            assert (await response.value).status == 403
        await page.wait_for_url(url)

    # It stands for a name that its owner has pointed at this machine.
    await page.goto(f"http://rebound.test:{master.http_port}/version")
    assert await page.evaluate(POST, [SCHEDULER, launching, with_stream]) == 403
    assert await page.evaluate(POST, [SCHEDULER, subscribing, {"headers": AS_JSON}]) == 403
    assert await page.evaluate("async () => (await fetch('/state')).status") == 403

    (only,) = (await client.get("/frameworks"))["frameworks"]
    assert (only["name"], only["tasks"], only["completed_tasks"]) == ("reports", [], [])

    await page.goto(f"{client.url}/version")
    assert await page.evaluate(POST, [SCHEDULER, launching, with_stream]) == 202
    assert (await framework.status("t"))["state"] == "TASK_FINISHED"
