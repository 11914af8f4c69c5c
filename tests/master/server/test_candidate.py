"""Two masters in this process, on one PostgreSQL. tests/hosts has them on machines that fail."""

import asyncio
import contextlib
import socket

import aiohttp
import pytest

from prorata_core.access import ADMIN, Keyring
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Unavailable
from prorata_core.settings import parse_settings
from prorata_core.wire.master_pb2 import Call, RoleConfig
from prorata_master.server.candidate import Candidate
from prorata_sdk import Operator
from tests.agent.scripted import until
from tests.postgres import sql, with_stores

A, B = HOSTS = "127.0.0.1", "127.0.0.2"


class Masters:
    def __init__(self, url):
        with socket.create_server((A, 0)) as one, socket.create_server((A, 0)) as other:
            ports = {"http_port": one.getsockname()[1], "grpc_port": other.getsockname()[1]}
        self.settings = parse_settings({"store": url, "masters": HOSTS, "leader_lease": 5} | ports)
        self.endpoint = Endpoint(",".join(f"{host}:{ports['grpc_port']}" for host in HOSTS))
        self.candidates, self._running = {}, {}

    def start(self, host):
        self.candidates[host] = Candidate(self.settings.bound_to(host), Keyring(None), host)
        self._running[host] = asyncio.create_task(self.candidates[host].run())
        return self.candidates[host]

    async def start_both(self):
        for host in HOSTS:
            candidate = self.start(host)
            await until(lambda: candidate.is_ready)  # noqa: B023

    async def stop(self, *hosts):
        for host in hosts or list(self._running):
            (task := self._running.pop(host)).cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task

    async def http(self, host, path, method="GET"):
        url = f"http://{host}:{self.settings.http_port}{path}"
        async with (
            aiohttp.ClientSession() as session,
            session.request(method, url, allow_redirects=False) as response,
        ):
            return response.status, response.headers.get("Location")


@pytest.fixture
async def masters(store_url):
    masters = Masters(with_stores(store_url, "master"))
    yield masters
    await masters.stop()


def set_role(name):
    roles = Call.UpdateRoles(roles=[RoleConfig(role=name, weight=2)])
    return Call(type=Call.UPDATE_ROLES, update_roles=roles)


async def test_a_standby_redirects_and_then_takes_over_with_all_that_was_stored(masters):
    await masters.start_both()
    leader = f"//{A}:{masters.settings.http_port}"
    assert await masters.http(B, "/api/v1?a=%20", "POST") == (307, f"{leader}/api/v1?a=%20")
    assert await masters.http(B, "/redirect") == (307, leader)
    assert await masters.http(B, "/health") == (200, None)
    await until(lambda: masters.candidates[A].server.engine.info.standbys[0].ready)
    async with Operator(masters.endpoint) as operator:
        await operator.execute(set_role("ads"))
        before = (await operator.master()).master_info
        await masters.stop(A)
        after = (await operator.master()).master_info
        assert "ads" in [role.config.role for role in (await operator.roles()).roles]
    assert (before.hostname, after.hostname, after.epoch > before.epoch) == (A, B, True)
    await until(lambda: not masters.candidates[B].server.engine.info.standbys[0].ready)


async def test_without_the_database_nobody_leads_and_with_it_one_does_again(masters, postgres):
    await masters.start_both()
    postgres.stop()
    await until(lambda: not any(each.server for each in masters.candidates.values()))
    assert await masters.http(B, "/state") == await masters.http(B, "/health") == (503, None)
    await asyncio.to_thread(postgres.start)
    async with Operator(masters.endpoint, patience_seconds=120) as operator:
        await operator.execute(set_role("ads"))
    assert sum(bool(each.server) for each in masters.candidates.values()) == 1


@pytest.mark.parametrize("call", [set_role("late"), Call(type=Call.GET_MASTER)])
async def test_a_master_that_has_not_yet_seen_its_term_end_writes_and_answers_nothing(
    masters, store_url, call
):
    await masters.start_both()
    server = masters.candidates[A].server
    server._term.ends_at = 0
    with pytest.raises(Unavailable):
        await server.engine.execute(ADMIN, call)
    assert not sql(store_url, "SELECT id FROM prorata_records WHERE id = 'late'")


async def test_what_waits_to_be_sent_when_a_term_ends_is_not(masters):
    await masters.start_both()
    server = masters.candidates[A].server
    with server.engine.link() as link:
        link.outbox.put(Call())
        server._term.ends_at = 0
        with pytest.raises(Unavailable):
            await anext(link.batches())


async def test_a_master_that_cannot_serve_says_why_and_leaves_the_lead_to_another(masters):
    with socket.create_server((A, masters.settings.grpc_port)):
        blocked = masters.start(A)
        await until(lambda: blocked.problem)
        other = masters.start(B)
        await until(lambda: other.server)
        assert "change grpc_port" in blocked.problem
    await until(lambda: blocked.is_ready)
