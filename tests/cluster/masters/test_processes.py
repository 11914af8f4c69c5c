"""Two masters and their queues as real processes on loopback, with an agent and without Ray."""

import asyncio
import signal
import socket
from dataclasses import replace

import psutil
import pytest

from prorata_agent.node import Node
from prorata_agent.service import AgentService
from prorata_cluster import launch, network, stores
from prorata_cluster.credentials import make_credentials
from prorata_cluster.masters import addresses, local, placing
from prorata_cluster.masters.spec import MasterSpec
from prorata_cluster.nanny import Nanny
from prorata_cluster.request import Request
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Conflict, Invalid, Unavailable
from prorata_core.home import Home
from prorata_core.settings import load_settings, parse_settings
from prorata_sdk import Operator
from prorata_sdk.jobs import JobClient
from tests.agent.scripted import until
from tests.hosts.network import ROOT

A, B = HOSTS = "127.0.0.1", "127.0.0.2"
STORE = "postgresql://db/prorata"


class Masters:
    def __init__(self, home, url):
        typed = {"store": url, "masters": HOSTS, "http_port": 0, "grpc_port": 0}
        typed["agent"] = {"resources": "cpus:2;mem:2048;disk:1024"}
        self.home, self.settings = home, network.with_ports(parse_settings(typed))
        stores.prepare(home, url)
        self.credentials = make_credentials(home, self.settings)
        address = ",".join(f"{host}:{self.settings.grpc_port}" for host in HOSTS)
        self.admin = Endpoint(address, self.credentials.admin_token)

    async def start(self):
        arguments = self.home, self.settings, self.credentials.tokens, self.admin
        await asyncio.to_thread(placing.start, *arguments)
        await placing.queue_ready(self.home, self.admin)

    def processes(self, host):
        """The master, and then its queue."""
        master = psutil.Process(Nanny.of(self.home).process(f"master-{host}").pid)
        return [master, *master.children()]


@pytest.fixture
def masters(tmp_path, store_url):
    masters = Masters(Home(tmp_path / "home"), store_url)
    yield masters
    placing.stop(masters.home)


async def test_jobs_outlast_a_frozen_leader_a_killed_one_and_a_killed_queue(masters, tmp_path):
    await masters.start()
    endpoint = replace(masters.admin, token=masters.credentials.agent_token)
    agent = AgentService(masters.settings, endpoint, tmp_path / "agent", Node(id="node"))
    await agent.start()
    script = f"echo ran >>{tmp_path}/ran; until [ -e {tmp_path}/end ]; do sleep 0.1; done; exit 3"
    patient = {"patience_seconds": 120}
    try:
        async with (
            JobClient(masters.admin, **patient) as jobs,
            Operator(masters.admin, **patient) as operator,
        ):

            async def a_job_runs():
                assert (await jobs.wait((await jobs.submit(["true"])).id)).exit_code == 0
                return (await operator.master()).master_info.hostname

            running = await jobs.submit(["sh", "-c", script])
            await until((tmp_path / "ran").exists)
            before = [masters.processes(host)[0] for host in HOSTS]
            await masters.start()
            assert all(process.is_running() for process in before)

            first = await a_job_runs()
            for process in (frozen := masters.processes(first)):
                process.send_signal(signal.SIGSTOP)
            try:
                second = await a_job_runs()
                assert second != first
            finally:
                for process in reversed(frozen):
                    process.send_signal(signal.SIGCONT)
            await until(lambda: not frozen[1].is_running())

            killed, orphan = masters.processes(second)
            killed.kill()
            third = await a_job_runs()
            await until(lambda: not orphan.is_running() or orphan.status() == "zombie")
            masters.processes(third)[1].kill()
            await a_job_runs()

            (tmp_path / "end").touch()
            assert (await jobs.wait(running.id)).exit_code == 3
            assert (tmp_path / "ran").read_text() == "ran\n"
            await asyncio.to_thread(placing.stop_queues, masters.home)
            assert len(masters.processes(third)) == 1
    finally:
        await agent.stop()


def switch_off(masters, host, monkeypatch):
    """`up` and `down` cannot reach it, so its master keeps the settings that it has."""
    monkeypatch.setattr(addresses, "is_this_machine", lambda name: name != host)


async def await_outdated(masters, host):
    report = Nanny.of(masters.home).directory / f"master-{host}.report"
    await until(lambda: "has missed" in report.read_text())


@pytest.mark.parametrize("change", [{"offer_timeout": 7.0}, {"masters": (B,)}])
async def test_a_master_that_missed_a_change_does_not_lead_until_the_next_up(
    masters, monkeypatch, change
):
    await masters.start()
    masters.settings = masters.settings.model_copy(update=change)
    with monkeypatch.context() as patch:
        switch_off(masters, A, patch)
        await masters.start()
    await await_outdated(masters, A)
    async with Operator(masters.admin, patience_seconds=120) as operator:
        assert (await operator.master()).master_info.hostname == B
        assert addresses.started(masters.home) == [B]
        masters.settings = masters.settings.model_copy(update={"masters": HOSTS})
        await masters.start()
        local.stop(masters.home, B)
        assert (await operator.master()).master_info.hostname == A
    masters.home.masters_file.write_text(A)


async def test_a_master_that_missed_nothing_leads_on_and_one_that_missed_down_does_not(
    masters, monkeypatch
):
    await masters.start()
    switch_off(masters, A, monkeypatch)
    # It has had this principal from the store, and the default from its own settings.
    more = parse_settings({"principals": {"ads": {"roles": ["ads"]}}, "fairness": "hdrf"})
    masters.settings = masters.settings.model_copy(
        update={"principals": more.principals, "fairness": more.fairness}
    )
    masters.credentials = make_credentials(masters.home, masters.settings)
    try:
        await masters.start()
        assert addresses.started(masters.home) == [A, B]
        async with Operator(masters.admin, patience_seconds=120) as operator:
            await operator.master()
        await asyncio.to_thread(placing.stop, masters.home)
        await await_outdated(masters, A)
        async with Operator(masters.admin, patience_seconds=1) as operator:
            with pytest.raises(Unavailable):
                await operator.master()
    finally:
        local.stop(masters.home, A)


async def test_an_up_that_fails_on_a_standbys_machine_leaves_the_masters_alone(
    masters, monkeypatch
):
    await masters.start()
    before = [masters.processes(host)[0] for host in HOSTS]

    def refuse(_):
        raise Conflict("that Ray runs prorata already")

    monkeypatch.setattr(launch._Start, "on_our_ray", refuse)
    with pytest.raises(Conflict, match="already"):
        launch.bring_up(masters.home, Request(None, masters.settings))
    assert all(process.is_running() for process in before)
    assert masters.home.address_file.exists()


async def test_a_master_that_cannot_start_says_why(masters):
    with (
        socket.create_server((A, masters.settings.http_port)),
        pytest.raises(Unavailable, match=r"cannot start: cannot listen on .* change http_port"),
    ):
        await masters.start()


def test_a_masters_spec_comes_back_as_it_was(tmp_path):
    settings = load_settings(ROOT / "prorata.yaml")
    more = {"store": STORE, "masters": ["a"], "rerun_after": "never", "leader_lease": "2s"}
    settings = settings.model_copy(update={k: getattr(parse_settings(more), k) for k in more})
    tokens = make_credentials(Home(tmp_path), settings).tokens
    spec = MasterSpec("a", Home(tmp_path), addresses.with_bind(settings), tokens, b"ca")
    back = MasterSpec.from_json(spec.to_json())
    assert dict(back.settings) == dict(spec.settings) | {"roles": {}}
    assert (back.tokens, back.endpoint) == (tokens, spec.endpoint)


@pytest.mark.parametrize(
    ("typed", "complaint"),
    [
        ({"masters": ["a"]}, "add store"),
        ({"masters": ["a", "localhost"], "store": STORE}, "a cannot reach one on loopback"),
        ({"masters": ["a", "b"], "store": STORE, "bind": "a"}, "leave `bind` out"),
        ({"masters": ["a", "b"], "store": STORE, "auth": "none"}, "would let anyone"),
    ],
)
def test_masters_that_could_not_work_safely_are_refused(typed, complaint):
    with pytest.raises(Invalid, match=complaint):
        addresses.with_bind(parse_settings(typed))
