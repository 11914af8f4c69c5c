"""What each released version stored opens, whole, in this one."""

import asyncio
import json
import shutil
import time
from contextlib import closing

import pytest

from prorata_agent.checkpoint import Checkpoint
from prorata_core import __version__
from prorata_core.runtime.audit_log import read_audit_log
from prorata_core.settings import Settings
from prorata_core.store.writer import RecordStore
from prorata_core.wire.common_pb2 import MasterInfo
from prorata_core.wire.principals_pb2 import AuditQuery
from prorata_jobs.core import records
from prorata_master.protocol import master
from prorata_master.protocol.principals import sign_ins
from prorata_master.protocol.tasks import quarantine
from prorata_sdk import Driver, Framework, OperationState
from tests.integration.stored_state.fill import NOWHERE, PACKAGE, as_master
from tests.integration.stored_state.write import HOMES
from tests.ray_jobs_client import RayJobs

LATER_VERSIONS = sorted(path.name for path in HOMES.iterdir() if path.name != "0.1.0")
KINDS = {
    "master": {*master._RESTORERS, "role", "plan", "booking", "demotion", "renewal", sign_ins.KIND},
    "jobs": {"counter", "job", "end", records.GROUP_KIND, records.KEPT_KIND, records.PACKAGE_KIND},
    "agent": {"master", "task", "executor", "past"},
}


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
    if version in LATER_VERSIONS:
        check_what_came_after_the_first_release(cluster, facts)

    assert cluster.agents()["node-1"]["id"] == facts["agent_id"]
    roles = {role["role"]: role for role in cluster.json("roles")["roles"]}
    ads = [roles["eng/ads"][key] for key in ("weight", "guarantee", "limit", "burst")]
    assert ads == [2, {"cpus": 1}, {"cpus": 3}, "revocable"]
    assert (roles["eng"]["weight"], roles["eng"]["consumed"]) == (3, {"disk": 30, "seats": 1})
    assert (roles["sales"]["bookable"], roles["sales"]["on_expiry"]) == (True, "kill")

    bookings = cluster.json("book", "list", "--all", "--role", "sales")["bookings"]
    weekly, cancelled = bookings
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


def check_what_came_after_the_first_release(cluster, facts):
    assert cluster.agents()["faulty"]["state"] == "gone"
    [web] = [role for role in cluster.json("roles")["roles"] if role["role"] == "web"]
    times = ("min_run", "usage_half_life", "default_time_limit", "max_time_limit")
    assert [web[f"{time}_seconds"] for time in times] == [60, 7 * 86_400, 3600, 7200]
    assert web["job_defaults"] == {"mem": 64}

    principals = {each["name"]: each for each in cluster.json("principal", "list")}
    assert (principals["ann"]["roles"], principals["lee"]["lead"]) == (["eng"], True)
    assert "--reuse" in cluster.refused("principal", "add", "bob")

    jobs = {job["name"]: job for job in cluster.json("jobs")}
    kept = jobs["kept"]["id"]
    shutil.rmtree(next(cluster.home.agents.glob(f"node-1/sandboxes/job-{kept}-*")))
    cluster.ok("cp", f"{kept}:out", ".", PRORATA_TOKEN=facts["token_of_ann"])
    assert (cluster.directory / "out").read_text() == "a result\n"
    schedule = jobs["minutely"]["schedule"] | {"held_by": jobs["minutely"]["held_by"]}
    assert [schedule[key] for key in ("time_zone", "held_by")] == ["Asia/Tokyo", "admin"]
    assert schedule["runs"]
    cluster.ok("release", jobs["held"]["id"])
    assert cluster.ok("logs", "-f", jobs["held"]["id"]) == "saved\n7\n"

    # The power cut ended these, and each is run once more.
    assert jobs["leased"]["rerun_after_seconds"] == 3600
    for name in "promoted", "leased", "gang":
        assert cluster.prorata("logs", "-f", jobs[name]["id"]).stdout.count("again") == 1
    assert cluster.ok("logs", "-f", jobs["dependent"]["id"]) == "afterwards\n"

    ledger = {row["job"]: row for row in reversed(cluster.json("usage", "--by", "attempt"))}
    assert (ledger["1"]["exit_code"], ledger[kept]["owner"]) == (3, "ann")
    for name, borrowed in ("promoted", [True, False]), ("demoted", [False, True]):
        first = ledger[jobs[name]["id"]]
        assert [phase["borrowed"] for phase in first["phases"]] == borrowed
        assert first["outcome"] == "lost"

    ray = RayJobs(as_master(cluster), "admin")
    assert asyncio.run(ray.info("by-ray"))["status"] == "PENDING"
    asyncio.run(ray.submit(runtime_env={"working_dir": f"gcs://{PACKAGE}"}, metadata=NOWHERE))


@pytest.fixture
def newest(tmp_path):
    return shutil.copytree(HOMES / __version__ / "home", tmp_path / "home")


def test_this_versions_home_has_every_kind_of_record(newest):
    stores = {
        "master": RecordStore(newest / "state/master.db", master.STORE_VERSION),
        "jobs": RecordStore(newest / "state/jobs.db", records.VERSION),
        "agent": Checkpoint(newest / "agents/node-1/checkpoint"),
    }
    for name, store in stores.items():
        with closing(store):
            assert {kind for kind, _ in store.load()} == KINDS[name]


@pytest.mark.parametrize("version", LATER_VERSIONS)
async def test_its_audit_log_can_be_read(tmp_path, version):
    """Without a cluster, which would erase the entries once they are old."""
    home, actions = shutil.copytree(HOMES / version / "home", tmp_path / "home"), set()
    for name, newest in ("master", master.STORE_VERSION), ("jobs", records.VERSION):
        with closing(RecordStore(home / f"state/{name}.db", newest)) as store:
            log = await read_audit_log(store, AuditQuery(until=1e10, limit=1000))
        actions |= {(change.principal, change.action) for change in log.changes}
    assert {("admin", "remove principal"), ("ann", "submit job"), ("admin", "hold job")} <= actions


@pytest.mark.parametrize("version", LATER_VERSIONS)
def test_its_quarantine_is_restored(tmp_path, version):
    """Without a cluster, in which the node would be gone, and so forgiven."""
    home = shutil.copytree(HOMES / version / "home", tmp_path / "home")
    with closing(RecordStore(home / "state/master.db", master.STORE_VERSION)) as store:
        info = MasterInfo(id="next")
        state = master.Master(Settings(), info, store.store_id, store.load(), time.time()).state
    [faulty] = [agent for agent in state.agents.values() if agent.id.startswith("faulty")]
    assert "not elsewhere" in quarantine.views(state, faulty)[0].reason
