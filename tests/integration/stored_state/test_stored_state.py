"""What each released version stored opens, whole, in this one."""

import asyncio
import json
import shutil

import pytest

from prorata_sdk import Driver, Framework, OperationState
from tests.integration.stored_state.write import HOMES


class Successor(Framework):
    def __init__(self):
        super().__init__("keeper", roles="eng", key="keeper")

    async def on_operation(self, update):
        self.inherited = update
        self.driver.teardown()


@pytest.mark.parametrize("version", sorted(path.name for path in HOMES.iterdir()))
def test_a_released_home_opens_whole(new_cluster, monkeypatch, version):
    facts = json.loads((HOMES / version / "facts.json").read_text())
    cluster = new_cluster(facts["settings"], resources=facts["resources"], up=False)
    shutil.copytree(HOMES / version / "home", cluster.home.path)
    monkeypatch.setenv("TZ", "UTC")
    cluster.up()

    assert cluster.agents()["node-1"]["id"] == facts["agent_id"]
    roles = {role["role"]: role for role in cluster.json("roles")["roles"]}
    ads = [roles["eng/ads"][key] for key in ("weight", "guarantee", "limit", "burst")]
    assert ads == [2, {"cpus": 1}, {"cpus": 3}, "revocable"]
    assert (roles["eng"]["weight"], roles["eng"]["consumed"]) == (3, {"disk": 30, "seats": 1})
    assert (roles["sales"]["bookable"], roles["sales"]["on_expiry"]) == (True, "kill")

    weekly, cancelled = cluster.json("book", "list", "--all")["bookings"]
    assert (weekly["state"], cancelled["state"]) == ("pending", "cancelled")
    assert [slot["start"] for slot in weekly["slots"]] == [
        f"2090-01-{day:02}T08:00:00Z" for day in (2, 9, 16)
    ]
    volumes = [(v["id"], v["size"], v["shared"], v["provider"]) for v in cluster.json("volumes")]
    assert volumes == [("models", 20, True, "shelf"), ("notes", 10, False, None)]

    assert cluster.ok("logs", "1") == "written\n"
    assert cluster.prorata("wait", "1").returncode == 3
    reading = "--role eng --volume notes --volume models -- cat notes/file models/file"
    assert cluster.ok("run", *reading.split()) == "a note\na model\n"

    successor = Successor()
    asyncio.run(Driver(successor, cluster.endpoint()).run())
    assert successor.inherited.state is OperationState.FINISHED
    [seat] = successor.inherited.status.converted_resources
    assert (seat.name, seat.reservations[0].labels.labels[0].value) == ("seats", "nightly")

    cluster.add_node("node-2")
    assert cluster.ok("logs", "-f", "2") == "shipped\nkept\n"
