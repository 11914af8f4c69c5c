"""The tables of docs/mesos.md list all that there is, and say "refused" of just what is."""

import re
from pathlib import Path

from prorata_core.wire import common_pb2, master_pb2, scheduler_pb2
from prorata_master.server.http import mesos
from prorata_master.server.http.site import Site

MANUAL = Path(__file__).parents[5] / "docs" / "mesos.md"


def is_refused_by_row(heading):
    section = MANUAL.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `?(\S+?)`? \| (works|differs|refused) \|", section, re.MULTILINE)
    return {name: status == "refused" for name, status in rows}


def mesos_types(message):
    return [name for name, number in message.Type.items() if 0 < number < 1000]


async def test_scheduler_calls(client):
    refused = {}
    for kind in mesos_types(scheduler_pb2.Call):
        framework = await client.subscribe()
        refused[kind] = (await framework.call(kind)).status == 501
    assert is_refused_by_row("Scheduler calls") == refused


def test_operations():
    operations = mesos_types(common_pb2.Offer.Operation)
    assert is_refused_by_row("Operations") == dict.fromkeys(operations, False)


async def test_operator_calls(client):
    refused = {}
    for kind in mesos_types(master_pb2.Call):
        async with await client.open("POST", "/api/v1", json={"type": kind}) as response:
            refused[kind] = response.status == 501
    assert is_refused_by_row("Operator calls") == refused


async def test_endpoints(master, client):
    site = Site(master.engine, None, "127.0.0.1")
    methods = {route.path: route.method.replace("*", "GET") for route in mesos.routes(site)}
    refused = {
        path: (await client.request(method, path)).status == 501
        for path, method in methods.items()
        if "{" not in path and (path == "/master/health" or not path.startswith("/master/"))
    }
    assert is_refused_by_row("The master's endpoints") == refused
