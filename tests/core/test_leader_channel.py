"""Clients that know several masters."""

import socket
from contextlib import aclosing, nullcontext

import pytest

from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid, TlsMismatch, Unavailable
from prorata_core.home import Home
from prorata_core.settings import parse_settings
from prorata_sdk import Operator
from tests.core.test_tls import OURS, settings_with
from tests.live_master import LiveMaster


@pytest.fixture
def absent():
    """The addresses of a master that refuses, as a standby does, and of one that is frozen."""
    with socket.socket() as standby, socket.create_server(("127.0.0.1", 0)) as frozen:
        standby.bind(("127.0.0.1", 0))
        yield [f"127.0.0.1:{each.getsockname()[1]}" for each in (standby, frozen)]


def knowing(master, *addresses):
    return Endpoint(",".join(addresses), master.token("admin"))


async def test_the_first_call_goes_to_the_master_that_answers(master, absent):
    async with Operator(knowing(master, *absent, master.address), patience_seconds=0) as operator:
        assert (await operator.master()).master_info.id == master.engine.info.id


async def test_calls_and_streams_follow_the_lead_there_and_back(master, tmp_path):
    other = LiveMaster(parse_settings({"http_port": 0, "grpc_port": 0}), tmp_path / "b" / "state")
    await other.start()
    await other.stop()
    async with (
        Operator(knowing(master, master.address, other.address)) as operator,
        aclosing(operator.events()) as events,
    ):
        assert (await anext(events)).HasField("subscribed")
        for old, new in [(master, other), (other, master)]:
            await old.stop()
            await new.start()
            assert (await operator.master()).master_info.id == new.engine.info.id
            while not (await anext(events)).HasField("subscribed"):
                pass


async def test_with_tls_the_leader_is_checked_by_the_name_that_it_answers_to(absent, tmp_path):
    tls = settings_with(tmp_path, "127.0.0.1")
    master = LiveMaster(
        parse_settings({"http_port": 0, "grpc_port": 0, "tls": tls}), tmp_path / "s"
    )
    await master.start()
    misnamed = master.address.replace("127.0.0.1", "localhost")
    try:
        for leader, outcome in [
            (master.address, nullcontext()),
            (misnamed, pytest.raises(TlsMismatch, match="localhost")),
        ]:
            endpoint = Endpoint(
                f"{absent[0]},{leader}", master.token("admin"), OURS.cert_pem.bytes()
            )
            async with Operator(endpoint) as operator:
                with outcome:
                    await operator.master()
    finally:
        await master.stop()


async def test_with_no_leader_the_refusal_names_every_master(master, absent):
    await master.stop()
    async with Operator(knowing(master, absent[0], master.address), patience_seconds=0) as operator:
        with pytest.raises(Unavailable, match=f"answers at {absent[0]},{master.address}"):
            await operator.master()


def test_masters_are_named_with_commas_and_only_ours_get_our_token(tmp_path, monkeypatch):
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path))
    monkeypatch.delenv("PRORATA_TOKEN", raising=False)
    Home.find().address_file.write_text("a:5052,b:5052\n")
    Home.find().token_file.write_text("secret")
    assert Endpoint.find(" b, a:7 ,b,") == Endpoint("b:5052,a:7", "secret")
    assert Endpoint.find("b,a:7").address_of("a") == "a:7"
    assert Endpoint.find("a,stranger").token == ""
    for typed in (",", "a b", ",".join("abcdefgh")):
        with pytest.raises(Invalid):
            Endpoint.find(typed)
