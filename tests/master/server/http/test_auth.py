from base64 import b64encode

import pytest

from prorata_master.server.http import mesos
from prorata_master.server.http.site import Site
from tests.mesos_client import SCHEDULER, Client, subscribe


@pytest.fixture
async def client(master):
    async with Client(master) as client:
        yield client


def basic(name, token):
    return f"Basic {b64encode(f'{name}:{token}'.encode()).decode()}"


async def test_only_the_routes_that_tell_nothing_go_without_a_credential(master, client):
    site = Site(master.engine, None, "127.0.0.1")
    open_paths = set()
    for route in mesos.routes(site):
        answer = await client.request(route.method.replace("*", "PUT"), route.path, principal=None)
        if answer.status != 401:
            open_paths.add(route.path.removeprefix("/master").partition("/{")[0])
    assert open_paths == {"/version", "/redirect", "/health"}


async def test_a_token_is_taken_as_bearer_or_as_the_basic_password(client):
    expected = {
        "Bearer token-of-admin": 200,
        basic("admin", "token-of-admin"): 200,
        basic("", "token-of-admin"): 200,
        basic("ads-team", "token-of-admin"): 401,
        basic("token-of-admin", ""): 401,
        "Bearer token-of-nobody": 401,
        "Basic not-base64": 401,
        "token-of-admin": 401,
    }
    for header, status in expected.items():
        answer = await client.request("GET", "/state", headers={"Authorization": header})
        assert answer.status == status, header
        if status == 401:
            assert answer.headers["WWW-Authenticate"].startswith("Basic")
            assert answer.text.count("\n") == 1
            assert "token-of" not in answer.text


@pytest.mark.parametrize("master_settings", [{"auth": "none"}])
async def test_without_auth_what_a_foreign_page_can_send_is_refused(master, client):
    port = master.http_port
    rebound = {"Host": f"pages.test:{port}", "Origin": f"http://pages.test:{port}"}
    for headers, status in [
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": "application/x-www-form-urlencoded"}, 415),
        ({"Origin": "http://pages.test"}, 403),
        ({"Origin": f"http://127.0.0.1:{port + 1}"}, 403),
        ({"Origin": "null"}, 403),
        (rebound, 403),
    ]:
        answer = await client.request(
            "POST", SCHEDULER, json=subscribe(), headers=headers, principal=None
        )
        assert answer.status == status, headers
    assert (await client.request("GET", "/state", headers={"Host": "pages.test"})).status == 403

    own = {"Host": f"localhost:{port}", "Origin": f"http://localhost:{port}"}
    state = await client.get("/state", headers=own, principal=None)
    assert state["frameworks"] == state["completed_frameworks"] == []


async def test_with_tokens_any_name_may_lead_here_but_other_sites_are_still_refused(client):
    assert await client.get("/state", headers={"Host": "cluster.test"})
    # A browser attaches the Basic credentials that it remembers.
    answer = await client.operate("GET_STATE", headers={"Origin": "http://pages.test"})
    assert answer.status == 403
