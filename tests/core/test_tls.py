"""Every client says that TLS is why it cannot connect, without waiting for the master to mend."""

import asyncio
import datetime
import re

import pytest
import trustme

from prorata_agent import master_link
from prorata_cli.main import run
from prorata_core.endpoint import Endpoint
from prorata_core.errors import Unavailable
from prorata_core.settings import parse_settings
from prorata_sdk import Driver, Framework, Operator
from prorata_sdk.jobs import JobClient
from tests.agent.scripted import until
from tests.live_master import LiveMaster

OURS, OTHER = trustme.CA(), trustme.CA()
LONG_AGO = {
    "not_before": datetime.datetime(2001, 1, 1),
    "not_after": datetime.datetime(2002, 1, 1),
}
# A client that waited for this long would fail the test.
HOUR = 3600


def settings_with(directory, name, **validity):
    certificate = OURS.issue_cert(name, **validity)
    certificate.private_key_and_cert_chain_pem.write_to_path(directory / "master.pem")
    return {"cert": str(directory / "master.pem"), "key": str(directory / "master.pem")}


@pytest.fixture(
    params=[
        ("127.0.0.1", {}, None, "uses TLS; set PRORATA_CA_FILE"),
        ("head.test", {}, OURS.cert_pem.bytes(), "TLS .* not valid for '127.0.0.1'; call"),
        ("127.0.0.1", {}, OTHER.cert_pem.bytes(), "TLS .* the CA that signed it"),
        ("127.0.0.1", LONG_AGO, OURS.cert_pem.bytes(), "TLS .* has expired; renew"),
        ("127.0.0.1", {}, b"not a certificate", "TLS holds no PEM certificate"),
        (None, {}, OURS.cert_pem.bytes(), "does not use TLS"),
    ],
    ids=["no CA", "wrong name", "wrong CA", "expired", "broken CA", "no TLS"],
)
async def mismatch(request, tmp_path):
    """A client's endpoint, and what it should say."""
    name, validity, ca, words = request.param
    tls = {"tls": settings_with(tmp_path, name, **validity)} if name else {}
    master = LiveMaster(parse_settings({"http_port": 0, "grpc_port": 0} | tls), tmp_path / "master")
    await master.start()
    yield Endpoint(master.address, master.token("admin"), ca), words
    await master.stop()


async def test_the_sdk_says_so_at_once(mismatch):
    endpoint, words = mismatch
    async with (
        Operator(endpoint, patience_seconds=HOUR) as operator,
        JobClient(endpoint, patience_seconds=HOUR) as jobs,
    ):
        driver = Driver(Framework("reports"), endpoint, patience_seconds=HOUR)
        for attempt in operator.master, lambda: anext(operator.events()), jobs.list, driver.run:
            with pytest.raises(Unavailable, match=words):
                await asyncio.wait_for(attempt(), 20)


@pytest.mark.parametrize("command", ["status", "jobs"])
async def test_a_command_says_so(mismatch, command, tmp_path, monkeypatch, capsys):
    endpoint, words = mismatch
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path / "home"))
    if endpoint.ca:
        (tmp_path / "ca.pem").write_bytes(endpoint.ca)
        monkeypatch.setenv("PRORATA_CA_FILE", str(tmp_path / "ca.pem"))
    assert await asyncio.to_thread(run, [command, "--master", endpoint.address])
    assert re.search(words, capsys.readouterr().err)


async def test_an_agent_logs_it(mismatch, monkeypatch, caplog):
    endpoint, words = mismatch
    monkeypatch.setattr(master_link, "_PATIENCE_SECONDS", 0.01)
    link = master_link.MasterLink(endpoint, lambda event: None)
    link.start()
    await until(lambda: caplog.text)
    await link.stop()
    assert re.search(words, caplog.text)


async def test_a_running_framework_outlasts_a_bad_certificate(tmp_path, caplog):
    tls = settings_with(tmp_path, "127.0.0.1")
    settings = parse_settings({"http_port": 0, "grpc_port": 0, "tls": tls})
    master = LiveMaster(settings, tmp_path / "master")
    await master.start()
    endpoint = Endpoint(master.address, master.token("admin"), OURS.cert_pem.bytes())
    driver = Driver(Framework("reports"), endpoint)
    running = asyncio.create_task(driver.run())
    await until(lambda: driver.connected)

    settings_with(tmp_path, "127.0.0.1", **LONG_AGO)
    await master.restart()
    await until(lambda: "has expired" in caplog.text)
    settings_with(tmp_path, "127.0.0.1")
    await master.restart()
    await until(lambda: driver.connected)
    driver.teardown()
    await running
    await master.stop()
