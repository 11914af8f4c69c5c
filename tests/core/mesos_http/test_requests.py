import gzip
import io

import pytest
from aiohttp import test_utils, web

from prorata_core import mesos_http
from prorata_core.mesos_http import JSON, PROTOBUF
from prorata_core.wire import common_pb2 as pb


@pytest.fixture
async def client():
    async def echo(request):
        label = await mesos_http.read_message(request, pb.Label)
        label.value = ":".join(mesos_http.credentials(request))
        return mesos_http.respond(request, label)

    application = web.Application(
        middlewares=[mesos_http.refusals, mesos_http.browser_guard(["Master.test"])]
    )
    application.router.add_post("/", echo)
    async with test_utils.TestClient(test_utils.TestServer(application)) as client:
        yield client


async def post(client, headers, body=b'{"key": "k"}'):
    return await client.post("/", data=body, headers={"Content-Type": JSON} | headers)


async def test_requests_are_refused_with_mesoss_status_codes(client):
    for headers, status in [
        ({"Content-Type": "application/json; charset=utf-8"}, 200),
        ({"Content-Type": "text/plain"}, 415),
        ({"Content-Type": PROTOBUF}, 400),
        ({"Accept": "text/html"}, 406),
        ({"Authorization": "Basic ///"}, 401),
        ({"Host": "master.test:5050", "Origin": "http://master.test:5050"}, 200),
        ({"Host": "[::1]:5050"}, 200),
        ({"Host": "rebound.test:5050", "Origin": "http://rebound.test:5050"}, 403),
        ({"Host": "localhost:5050", "Origin": "http://localhost:8000"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}, 403),
    ]:
        assert (await post(client, headers)).status == status, headers
    for body in b"{}", b"[]", b"\xff", b"[" * 100_000, b'{"key": 1}', b'{"key": "\\ud800"}':
        response = await post(client, {}, body)
        assert (response.status, (await response.text()).count("\n")) == (400, 1), body


async def test_the_answer_is_in_the_encoding_that_the_client_prefers(client):
    response = await post(client, {"Authorization": "Bearer token"})
    assert await response.json() == {"key": "k", "value": ":token"}
    headers = {"Accept": f"{JSON};q=0.5, */*", "Authorization": "Basic YWRzOnRvOmtlbg=="}
    response = await post(client, headers)
    assert pb.Label.FromString(await response.read()).value == "ads:to:ken"


async def test_a_body_over_the_limit_is_a_bad_request_however_it_comes(client):
    body = b" " * (2 << 20)

    async def in_chunks():
        yield body

    zipped = {"Content-Encoding": "gzip"}
    for headers, data in [({}, io.BytesIO(body)), ({}, in_chunks()), (zipped, gzip.compress(body))]:
        response = await post(client, headers, data)
        assert response.status == 400
        assert await response.text() == "the body is over the limit of 1 MiB; send less\n"
