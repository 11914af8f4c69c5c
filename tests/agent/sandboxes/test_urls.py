"""What a server is asked for, byte by byte."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from prorata_agent.probes import Prober
from prorata_agent.sandboxes.fetching import fetch
from prorata_core.errors import ProrataError
from prorata_core.wire import common_pb2 as pb

SIGNED = [
    "/bucket/a%2Fb%3Ac?X-Amz-Credential=key%2F2026%2Fs3&se=12%3A00&sig=a%2Bb%3D",
    "/%7Euser/%41%2f/f?q=%7e+%20&list[]=a|b&rate=100%",
    "/a//b/../f;v=1?to=a:b/c",
]
CASES = [
    *((target, target) for target in SIGNED),
    ("/é f%2F?é= %3A", "/%C3%A9%20f%2F?%C3%A9=%20%3A"),
]


@pytest.fixture
async def server():
    async def answer(request):
        server.asked.append((request.raw_path, request.headers.get("Authorization")))
        if request.path == "/moved":
            return web.Response(status=302, headers={"Location": server.location})
        return web.Response(text="data")

    server = RawTestServer(answer, host="127.0.0.1")
    async with server:
        server.asked, server.base = [], f"http://127.0.0.1:{server.port}"
        yield server


def uri(value):
    return pb.CommandInfo.URI(value=value, output_file="out")


@pytest.mark.parametrize(("given", "sent"), CASES)
async def test_a_uri_a_redirect_and_a_health_check_are_sent_as_given(server, tmp_path, given, sent):
    await fetch(tmp_path, uri(f"{server.base}{given}#fragment"))
    server.location = server.base + given
    await fetch(tmp_path, uri(f"{server.base}/moved"))
    check = pb.HealthCheck(type="HTTP", http={"port": server.port, "path": given})
    assert await Prober(None).probe("task", check) == ""
    assert [target for target, _ in server.asked] == [sent, "/moved", sent, sent]
    assert (tmp_path / "out").read_text() == "data"


@pytest.mark.parametrize("same_origin", [True, False])
async def test_a_password_follows_a_redirect_only_to_the_same_server(server, tmp_path, same_origin):
    server.location = "f%2F?s=%3A" if same_origin else f"http://localhost:{server.port}/f%2F?s=%3A"
    await fetch(tmp_path, uri(f"http://me:p%40ss@127.0.0.1:{server.port}/moved"))
    basic = "Basic bWU6cEBzcw=="
    assert server.asked == [("/moved", basic), ("/f%2F?s=%3A", basic if same_origin else None)]


@pytest.mark.parametrize(
    ("location", "cause"),
    [("/moved", "answered 302"), ("file:///etc/hostname", "not a URL"), ("http://[", "not a URL")],
)
async def test_a_redirect_that_leads_nowhere_is_refused(server, tmp_path, location, cause):
    server.location = location
    with pytest.raises(ProrataError, match=cause):
        await fetch(tmp_path, uri(f"{server.base}/moved"))


@pytest.mark.parametrize("login", ["user:p€", "us%3Aer:p"])
async def test_a_login_that_cannot_be_sent_is_the_tasks_fault_and_not_the_nodes(site, login):
    uris = [{"value": f"http://{login}@127.0.0.1:{site.agent.info.port}/file"}]
    status = await site.run("task", {"value": "true", "uris": uris})
    assert (status.message.startswith("cannot fetch"), status.node_fault) == (True, False)
