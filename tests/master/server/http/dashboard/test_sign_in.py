"""Signing in and out, in a browser and on the routes behind it."""

import asyncio
import os
import sys

import pytest
import trustme
from aiohttp import web
from playwright.async_api import expect

from prorata_core import limits
from prorata_core.endpoint import Endpoint
from prorata_core.errors import StorageError, Unauthenticated
from prorata_core.wire.jobs_pb2 import WAITING
from prorata_master.protocol.principals import sign_ins
from prorata_master.server.http import standby
from prorata_master.server.http.app import bind, serving
from prorata_sdk import Operator
from tests.mesos_client import Client

STATUS = "/dashboard/api/status"


async def link_for(master, principal, **variables):
    variables |= {"PRORATA_MASTER": master.address, "PRORATA_TOKEN": master.token(principal)}
    process = await asyncio.create_subprocess_exec(
        os.path.join(os.path.dirname(sys.executable), "prorata"),
        "dashboard",
        env=os.environ | variables,
        stdout=asyncio.subprocess.PIPE,
    )
    return (await process.communicate())[0].decode().strip()


class Routes:
    def __init__(self, master):
        self.master = master

    async def call(self, method, path, secret, **headers):
        async with Client(self.master) as client:
            headers |= {"Authorization": f"Bearer {secret}"}
            return await client.request(method, path, headers=headers)

    async def code(self, name="ads-team"):
        return (await self.call("POST", "/dashboard/api/codes", f"token-of-{name}")).json["code"]

    async def trade(self, code):
        return await self.call("POST", "/dashboard/api/sign-in", "", **{"X-Sign-In-Code": code})

    async def sign_in(self, name="ads-team"):
        return (await self.trade(await self.code(name))).json["secret"]

    async def viewer(self, secret):
        """Who is signed in, or why nobody is."""
        answer = await self.call("GET", STATUS, secret)
        return answer.json["viewer"] if answer.status == 200 else answer.text.strip()


@pytest.fixture
def routes(master):
    return Routes(master)


@pytest.fixture
async def operator(master):
    async with Operator(master.endpoint) as operator:
        yield operator


async def test_a_link_signs_in_once_for_every_tab_until_one_signs_out(master, cluster, page):
    job = await (await cluster.client_of("ads-team")).submit(["true"], name="ours")
    link = await link_for(master, "ads-team")
    await page.goto(link)
    await page.get_by_text("Signed in as ads-team").click()
    await expect(page.get_by_text("May use eng.")).to_be_visible()
    await page.keyboard.press("Escape")
    await expect(page.get_by_text("May use eng.")).to_be_hidden()
    assert "code=" not in page.url
    kept = await page.evaluate("JSON.stringify([localStorage, sessionStorage])")
    assert master.token("ads-team") not in link + kept
    assert await page.context.cookies() == []

    tab = await page.context.new_page()
    await tab.goto(f"/#/job?id={job.id}")
    await expect(tab.get_by_role("heading", name="ours")).to_be_visible()
    await page.goto(link)
    await expect(page.get_by_text("has been used. You are still signed in as ads")).to_be_visible()

    secret = await page.evaluate("localStorage.getItem('sign-in')")
    await page.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_label("Token")).to_be_focused()
    await expect(tab.get_by_label("Token")).to_be_visible()
    await expect(tab.get_by_text("ours")).to_have_count(0)
    assert await Routes(master).viewer(secret) == "you have been signed out"


async def test_what_has_expired_says_so_and_a_pasted_token_is_not_kept(
    master, routes, page, monkeypatch
):
    monkeypatch.setattr(sign_ins, "LINK_SECONDS", 0)
    await page.goto(f"/#code={await routes.code()}&to=%23/agents")
    await expect(page.get_by_role("alert")).to_have_text("This link has expired.")
    for token, seconds, notice in [
        ("wrong", 60, "The token is not this cluster's; ask the operator for one."),
        (master.token("admin"), 0, "Your sign-in has expired."),
        (master.token("admin"), 60, None),
    ]:
        monkeypatch.setattr(sign_ins, "SIGN_IN_SECONDS", seconds)
        await page.get_by_label("Token").fill(token)
        await page.keyboard.press("Enter")
        await expect(page.locator(".sign-in .banner")).to_have_text([notice] if notice else [])
    await expect(page.get_by_role("heading", name="Providers")).to_be_visible()
    assert token not in await page.evaluate("JSON.stringify([localStorage, sessionStorage])")


async def test_signing_out_does_not_wait_for_a_silent_master(page, visit):
    await visit("ads-team", "#/jobs")
    await page.route("**/api/sign-out", lambda route: None)
    await page.get_by_role("button", name="Sign out").click()
    assert await page.evaluate("localStorage.length") == 0
    await expect(page.get_by_label("Token")).to_be_visible()


async def test_the_page_follows_a_new_leader_and_stays_signed_in(master, routes, page):
    tab = await (await page.context.browser.new_context()).new_page()
    old_port = master.http_port
    await tab.goto(f"http://127.0.0.1:{old_port}/#code={await routes.code()}&to=%23/agents?q=a")
    await expect(tab.locator("#account")).to_contain_text("ads-team")
    before = await tab.evaluate("localStorage.getItem('sign-in')")
    expires_at = (await routes.viewer(before))["expires_at"]

    await master.stop()
    with bind("127.0.0.1", old_port) as listener:
        master.settings = master.settings.model_copy(update={"http_port": 0})
        await master.start()
        app = standby.application(lambda: "leader.test", master.http_port)
        async with serving(app, listener, None):
            await expect(tab).to_have_url(f"http://leader.test:{master.http_port}/#/agents?q=a")
    await expect(tab.locator("#account")).to_contain_text("ads-team")
    after = await tab.evaluate("localStorage.getItem('sign-in')")
    assert (await routes.viewer(after))["expires_at"] == expires_at
    assert await routes.viewer(before) == "you have been signed out"
    await tab.context.close()


class TestWithTls:
    @pytest.fixture
    def master_settings(self, tmp_path):
        authority = trustme.CA()
        certificate = authority.issue_cert("127.0.0.1")
        tls = {name: str(tmp_path / f"{name}.pem") for name in ("cert", "key", "ca")}
        authority.cert_pem.write_to_path(tls["ca"])
        certificate.cert_chain_pems[0].write_to_path(tls["cert"])
        certificate.private_key_pem.write_to_path(tls["key"])
        return {"tls": tls}

    @pytest.mark.parametrize("browser_options", [{"ignore_https_errors": True}])
    async def test_the_link_signs_in(self, master, page):
        link = await link_for(master, "admin", PRORATA_CA_FILE=str(master.settings.tls.ca))
        assert link.startswith("https://")
        await page.goto(link)
        await page.get_by_role("button", name="Sign out").click()
        await expect(page.get_by_label("Token")).to_be_visible()


@pytest.mark.parametrize("master_settings", [{"auth": "none"}])
async def test_without_auth_another_ports_page_still_changes_nothing(master, cluster, page):
    await page.goto("/")
    await expect(page.locator("#account")).to_have_text("No sign-in is needed")

    async def blank(request):
        return web.Response(text="<p>A job's own server", content_type="text/html")

    job, app = await cluster.sh("true"), web.Application()
    app.add_routes([web.get("/", blank)])
    send = """([url, body]) => fetch(url, {method: "POST", mode: "no-cors", body})"""
    kill = f'{{"action": "KILL", "selector": {{"job_ids": ["{job}"]}}}}'
    with bind("127.0.0.1", 0) as listener:
        async with serving(app, listener, None):
            tab = await (await page.context.browser.new_context()).new_page()
            await tab.goto(f"http://127.0.0.1:{listener.getsockname()[1]}/")
            url = f"http://127.0.0.1:{master.http_port}/dashboard/api/control"
            async with tab.expect_response(url) as answered:
                await tab.evaluate(send, [url, kill])
            assert (await answered.value).status == 403
            await tab.context.close()
    assert (await cluster.jobs.get(job)).state == WAITING


async def test_a_restart_keeps_sign_ins_and_brings_back_none_that_ended(master, routes):
    used, unused = await routes.code(), await routes.code()
    kept, ended = (await routes.trade(used)).json["secret"], await routes.sign_in()
    await routes.call("POST", "/dashboard/api/sign-out", ended)
    await master.restart()
    assert (await routes.viewer(kept))["name"] == "ads-team"
    assert await routes.viewer(ended) == "you have been signed out"
    assert [(await routes.trade(code)).status for code in (used, unused)] == [403, 200]
    stored = repr(master.engine._store.load())
    assert not any(secret in stored for secret in (kept, unused))


async def test_a_sign_in_has_its_principals_rights_and_ends_with_the_token(routes, operator):
    ads, build = await routes.sign_in("ads-team"), await routes.sign_in("build-team")
    code = await routes.code("ads-team")
    await operator.set_principal("ads-team", roles=["sales"])
    assert (await routes.viewer(ads))["roles"] == ["sales"]
    await operator.rotate_token("ads-team")
    assert "the token of ads-team has been replaced" in await routes.viewer(ads)
    assert "has been replaced" in (await routes.trade(code)).text
    await operator.remove_principal("build-team")
    assert "build-team has been removed" in await routes.viewer(build)
    await operator.add_principal("build-team", reuse=True)
    assert "has ended" in await routes.viewer(build)


async def test_a_sign_in_is_no_token_and_a_code_is_no_sign_in(master, routes):
    secret = await routes.sign_in("admin")
    for method, path, status in [
        ("GET", "/state", 401),
        ("POST", "/api/v1", 401),
        ("GET", "/api/jobs/", 401),
        ("POST", "/dashboard/api/codes", 403),
        ("POST", "/dashboard/api/sign-in-with-token", 403),
    ]:
        assert (await routes.call(method, path, secret)).status == status, path
    with pytest.raises(Unauthenticated):
        async with Operator(Endpoint(master.address, secret)) as operator:
            await operator.master()
    assert (await routes.call("GET", STATUS, await routes.code())).status == 401


async def test_one_who_signs_in_again_and_again_signs_nobody_else_out(master, routes, monkeypatch):
    monkeypatch.setattr(limits, "SIGN_INS", 4)
    other = await routes.sign_in("build-team")
    first, *_, last = [await routes.sign_in() for _ in range(6)]
    assert [(await routes.viewer(each))["name"] for each in (other, last)] == [
        "build-team",
        "ads-team",
    ]
    assert await routes.viewer(first) == "you have been signed out"
    assert sum(kind == sign_ins.KIND for kind, _ in master.engine._store.load()) == 4


async def test_a_failing_store_keeps_nobody_from_seeing_that_it_fails(master, routes, operator):
    master.engine._store._db.execute("PRAGMA query_only = ON")
    with pytest.raises(StorageError):
        await operator.set_role("any", weight=2)
    status = await routes.call("GET", STATUS, await routes.sign_in())
    assert "cannot write" in status.json["problems"][0]
