"""`usage`, `jobs JOB` and `sim trace`, against a real master, agent and queue."""

import asyncio
import csv
import shlex
import sys
import time
from datetime import datetime

import pytest

from prorata_cli.times import parse_past, show_time
from prorata_cli.views import usage as view
from prorata_core import limits
from prorata_core.errors import Invalid
from prorata_core.wire.accounting_pb2 import Total
from prorata_core.wire.master_pb2 import Response
from prorata_sdk.jobs import JobClient
from prorata_sdk.usage import UsageCalls
from tests.cli.test_operator_commands import Prorata
from tests.jobs.conftest import cluster, master_settings, queue_store  # noqa: F401

# It holds 100 MiB, and computes for half a second in a child that it does not wait for.
WORK = """
import os, signal, time
signal.signal(signal.SIGCHLD, signal.SIG_IGN)
if not os.fork():
    held = b"x" * (100 << 20)
    while time.process_time() < 0.5:
        pass
    time.sleep(3)
    os._exit(0)
try:
    os.wait()
except ChildProcessError:
    pass
"""


@pytest.fixture
def prorata(master, monkeypatch, capsys, tmp_path):
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PRORATA_MASTER", master.address)
    monkeypatch.setenv("PRORATA_TOKEN", master.token("admin"))
    return Prorata(capsys)


async def test_a_running_job_shows_a_teammate_its_use_so_far(cluster, prorata, monkeypatch):  # noqa: F811
    await cluster.add_agents(1)
    work = "import time\nheld = b'x' * (100 << 20)\nwhile time.process_time() < 0.5: pass\n"
    command = shlex.join([sys.executable, "-c", work + "time.sleep(600)"])
    job_id = await cluster.sh(command, "cpus:1;mem:512", role="eng", replicas=2)
    teammate = await cluster.client_of("ads-team")
    async with asyncio.timeout(60):
        while True:
            launches = (await teammate.get(job_id, measure=True)).launches
            if sum(each.cpu_seconds > 0.45 for each in launches) == 2:
                break
            await asyncio.sleep(0.1)
    for launch in launches:
        assert (launch.state, launch.cpu_seconds < 2) == ("running", True)
        assert launch.measured_seconds > 0.4
        assert 100 << 20 < launch.peak_memory_bytes < 150 << 20
    assert not (await teammate.get(job_id)).launches[0].HasField("cpu_seconds")

    async def until_it_says(words):
        async with asyncio.timeout(60):
            while words not in " ".join((await prorata(f"jobs {job_id}")).split()):
                await asyncio.sleep(0.1)

    await until_it_says("mem at the peak so far submitted")
    monkeypatch.setattr(limits, "MEASURED_TASKS", 1)
    await until_it_says("so far; this covers 1 of 2 running launches")


async def test_a_job_is_measured_billed_to_those_who_may_see_it_and_replayed(
    cluster,  # noqa: F811
    master,
    prorata,
    monkeypatch,
):
    await cluster.add_agents(1)
    command = shlex.join([sys.executable, "-c", WORK])
    job = await cluster.jobs.wait(await cluster.sh(command, "cpus:2", role="lab/x"))
    [launch] = (await cluster.jobs.get(job.id)).launches
    assert 0.4 < launch.cpu_seconds < 2
    assert 100 << 20 < launch.peak_memory_bytes < 150 << 20
    assert "of 2 cpus on average" in await prorata(f"jobs {job.id}")

    [bill] = await prorata.json("usage --by job --since 1h")
    assert (bill["job"], bill["attempts"]) == (job.id, 1)
    assert 2 * 3 < bill["hours"]["cpus"] * 3600 < 2 * (job.ended_at - job.submitted_at)
    assert bill["cpu_hours_used"] * 3600 == pytest.approx(launch.cpu_seconds, abs=1e-3)
    assert "lab/x" in await prorata("usage")
    assert "finished" in await prorata("usage --by attempt")
    [row] = csv.DictReader((await prorata("usage --by attempt --csv")).splitlines())
    assert (row["job"], row["terms"], row["cpus"]) == (job.id, "firm", "2.0")
    [attempt] = await prorata.json("usage --by attempt")
    middle = show_time(int(attempt["launched_at"]) + 2)
    before, after = [
        float(row["seconds"])
        for side in ("until", "since")
        for row in csv.DictReader(
            (await prorata(f"usage --by attempt --csv --{side} {middle}")).splitlines()
        )
    ]
    assert 1 < before <= 2
    assert before + after == pytest.approx(float(row["seconds"]), abs=1e-4)
    with pytest.raises(Invalid, match="--owner is empty"):
        await cluster.jobs.usage(owner="")
    assert (await prorata.json("sim trace --since 1h"))["completed"] == 1
    assert "is not a time" in await prorata("usage --since soon", 1)

    await master.restart()
    assert await prorata.json("usage --by job") == [bill]
    async with JobClient(master.endpoint) as client:
        assert [total.name for total in await client.usage("owner")] == ["admin"]
    for name, role, lead, sees in (
        ("its-lead", "lab", True, 1),
        ("member", "lab", False, 0),
        ("other-lead", "lab/y", True, 0),
    ):
        monkeypatch.setenv(
            "PRORATA_TOKEN", await cluster.operator.add_principal(name, role, lead=lead)
        )
        assert len(await prorata.json("usage")) == sees
        assert len(await prorata.json("usage --by attempt")) == sees


@pytest.mark.parametrize(
    "name", ["=1+1", "+1", "-1", "@x", " =1", "\t=1", 'a",=1', "a;=1", "a; =1", "a\n=1"]
)
def test_no_name_becomes_a_formula_in_a_spreadsheet(name, capsys):
    view.print_totals_csv("owner", [Total(name=name, hours={name: 1.5})])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2
    for delimiter in ",;":
        cells = [cell.strip() for row in csv.reader(lines, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]


def test_a_date_or_a_time_of_day_is_never_taken_for_how_long_ago():
    assert parse_past("20300131") == parse_past("2030-01-31") == datetime(2030, 1, 31).timestamp()
    assert datetime.fromtimestamp(latest := parse_past("9:00")).strftime("%T") == "09:00:00"
    assert 0 <= time.time() - latest <= 25 * 3600
    assert parse_past(" 1h 30M") == pytest.approx(time.time() - 5400, abs=60, rel=0)
    for typed in "12-01", "30", "1893456000", "1:30:00", "":
        with pytest.raises(Invalid, match="is not a time"):
            parse_past(typed)


async def test_jobs_are_listed_in_the_order_of_their_numbers():
    class Ledger(UsageCalls):
        async def _ask_master(self, call):
            totals = [Total(name=name) for name in ("framework:a", "10", "9")]
            return Response(get_usage={"totals": totals})

    assert [total.name for total in await Ledger().usage("job")] == ["9", "10", "framework:a"]
