"""`usage`, `jobs JOB` and `sim trace`, against a real master, agent and queue."""

import csv
import shlex
import sys

import pytest

from prorata_cli.views import usage as view
from prorata_core.wire.accounting_pb2 import Total
from prorata_sdk.jobs import JobClient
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
    "name", ["=1+1", "+1", "-1", "@x", " =1", "\t=1", 'a",=1', "a;=1", "a\n=1"]
)
def test_no_name_becomes_a_formula_in_a_spreadsheet(name, capsys):
    view.print_totals_csv("owner", [Total(name=name, hours={name: 1.5})])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2
    for delimiter in ",;":
        cells = [cell.strip() for row in csv.reader(lines, delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(("=", "+", "-", "@"))]
