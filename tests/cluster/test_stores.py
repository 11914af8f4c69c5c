"""`up`'s check of the stores, `backup`, `restore` and `reset-store`, with no Ray."""

import asyncio
import json
import os
import shutil
import threading
from contextlib import closing
from pathlib import Path

import pytest

from prorata_cli.main import run
from prorata_cluster import stores
from prorata_core.home import Home
from prorata_core.store import RecordStore
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.service.blobs import FileBlobs
from prorata_jobs.service.storage import Storage

RELEASED = Path(__file__).parents[1] / "data/state/0.1.0/home/state"


@pytest.fixture
def home(tmp_path, monkeypatch):
    """As the first release left it, with two jobs, of which one waits and has an archive."""
    home = Home(tmp_path / "home")
    shutil.copytree(RELEASED, home.state)
    home.tokens.mkdir()
    home.token_file.write_text("the admin's")
    (home.tokens / "ads-team").write_text("a team's")
    monkeypatch.setenv("PRORATA_HOME", str(home.path))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("prorata_core.ray_glue.embedded.create", lambda *_: pytest.fail("Ray"))
    monkeypatch.setattr("prorata_cli.options.clean_up_on_termination", lambda: None)
    (tmp_path / "prorata.yaml").write_text("{http_port: 0, grpc_port: 0}")
    return home


@pytest.fixture
def refused(capsys):
    def refused(*arguments):
        capsys.readouterr()
        assert run(arguments) == 1
        [line] = capsys.readouterr().err.splitlines()
        return line

    return refused


def opened(home, name):
    store = stores.STORES[name]
    return closing(RecordStore(store.path(home), store.version))


def queue_of(home):
    stores.archives_of(home).mkdir(exist_ok=True)
    store = RecordStore(stores.JOBS.path(home), stores.JOBS.version)
    storage = Storage(store, FileBlobs(stores.archives_of(home)))
    asyncio.run(storage.close())
    return storage.queue


def next_job_id(home):
    queue = queue_of(home)
    return queue.number_for(Spec())


def files(home):
    paths = [p for p in home.path.rglob("*") if p.is_file() and not p.name.endswith("lock")]
    return {path: path.read_bytes() for path in paths if path.parent != home.reserve}


@pytest.mark.parametrize("name", ["master", "jobs"])
@pytest.mark.parametrize("migrated", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [Path.unlink, lambda p: os.truncate(p, 0), lambda p: os.truncate(p, p.stat().st_size - 1)],
    ids=["missing", "empty", "short"],
)
def test_up_refuses_a_lost_store_and_its_advice_works(home, refused, name, migrated, spoil):
    assert run(["backup", "copy"]) == 0
    for each in stores.STORES if migrated else ():
        with opened(home, each):
            pass
    spoil(home.state / f"{name}.db")
    before = files(home)
    for command in (["up"], ["backup", "later"]):
        line = refused(*command)
        assert f"{name}.db is " in line
        assert f"`prorata reset-store {name}`" in line
    assert files(home) == before

    assert run(["reset-store", name]) == 0
    stores.prepare(home)
    assert len(queue_of(home).jobs) == (0 if name == "jobs" else 2)
    assert len(list(home.path.glob("**/working-dirs/*"))) == 1
    assert run(["restore", "copy"]) == 0
    stores.prepare(home)
    assert len(queue_of(home).jobs) == 2


def test_a_first_start_that_was_cut_short_can_be_finished(home):
    shutil.rmtree(home.state)
    stores.prepare(home)
    (home.state / "jobs.db").unlink()
    stores.prepare(home)
    assert next_job_id(home) == 1


def test_restore_puts_all_back_and_keeps_what_it_replaces(home):
    with opened(home, "master") as master:
        records = master.load()
        assert run(["backup", "copy"]) == 0
        master.commit({("role", "late"): {}})
    assert Path("copy").stat().st_mode & 0o777 == 0o600
    with opened(home, "master") as later, opened(home, "jobs") as jobs:
        jobs.commit({}, last_id=40)
    home.token_file.write_text("a new one")
    (log := home.path / "job-logs").write_text("stays")

    assert run(["restore", "copy"]) == 0
    with opened(home, "master") as master:
        assert (master.load(), master.epoch) == (records, later.epoch + 1)
    assert next_job_id(home) == 41
    assert (home.token_file.read_text(), log.read_text()) == ("the admin's", "stays")
    assert (home.tokens / "ads-team").stat().st_mode & 0o777 == 0o600
    assert len(list(stores.archives_of(home).iterdir())) == 1
    [aside] = map(Home, home.path.glob("replaced-*"))
    assert aside.token_file.read_text() == "a new one"
    with opened(aside, "master") as master:
        assert ("role", "late") in master.load()


def test_an_empty_home_skips_all_that_could_have_been_counted_since(home, monkeypatch, refused):
    monkeypatch.setattr("time.time", lambda: 1000.0)
    assert run(["backup", "copy"]) == 0
    shutil.rmtree(home.path)
    monkeypatch.setattr("time.time", lambda: 999.0)
    assert "set the clock" in refused("restore", "copy")
    monkeypatch.setattr("time.time", lambda: 1060.0)
    assert run(["restore", "copy"]) == 0
    assert next_job_id(home) == 60_003
    with opened(home, "master") as master:
        assert master.epoch > 60_000
    assert not list(home.path.glob("replaced-*"))


def test_a_file_that_is_not_a_whole_backup_changes_nothing(home, refused):
    assert run(["backup", "copy"]) == 0
    whole, before = Path("copy").read_bytes(), files(home)
    spoiled = [whole + b"\0", (home.state / "jobs.db").read_bytes()]
    for index in (*range(0, len(whole), len(whole) // 20), 15, len(whole) - 1):
        spoiled += [whole[:index], whole[:index] + bytes([whole[index] ^ 1]) + whole[index + 1 :]]
    for data in spoiled:
        Path("copy").write_bytes(data)
        assert refused("restore", "copy").startswith(("error: copy is dam", "error: copy is not"))
    assert "not a backup" in refused("restore", ".")
    assert "No such file" in refused("restore", "absent")
    assert files(home) == before


def test_a_store_that_is_in_use_is_not_replaced(home, refused):
    assert run(["backup", "copy"]) == 0
    with opened(home, "jobs"):
        assert "in use" in refused("restore", "copy")
        assert "in use" in refused("reset-store", "master")


@pytest.mark.parametrize("target", ["home/state/jobs.db", "home/token", ".", "no/where"])
def test_a_backup_is_not_written_just_anywhere(home, refused, target):
    before = files(home)
    assert target.partition("/")[0] in refused("backup", target)
    assert files(home) == before


@pytest.mark.parametrize("named_in", ["the file", "the store"])
def test_a_backup_is_not_left_where_the_tasks_of_an_ordinary_agent_could_read_it(
    home, refused, monkeypatch, tmp_path, named_in
):
    def settings(**agent):
        principals = {"ann": {"roles": ["a"]}} if named_in == "the file" else {}
        agent |= {"readable_paths": ["."]}
        Path("prorata.yaml").write_text(json.dumps({"principals": principals, "agent": agent}))

    if named_in == "the store":
        with opened(home, "master") as store:
            store.load()
            store.commit({("principal", "ann"): {}})
    Path("backups").mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: 4242)
    settings()
    assert f"add {tmp_path}/backups to agent.hidden_paths" in refused("backup", "backups/copy")
    assert not os.listdir("backups")
    assert run(["backup", "home/copy"]) == 0
    settings(hidden_paths=["backups"])
    assert run(["backup", "backups/copy"]) == 0


def test_a_backup_replaces_only_an_earlier_backup(home, refused):
    assert [run(["backup", "copy"]) for _ in range(2)] == [0, 0]
    Path("notes").write_text("precious")
    assert "is no backup" in refused("backup", "notes")
    assert Path("notes").read_text() == "precious"


def test_a_backup_of_busy_stores_is_of_one_moment(home, monkeypatch):
    done = threading.Event()

    def count(master, jobs):
        number = 0
        while not done.wait(0.001):
            number += 1
            for store in (master, jobs):
                store.commit({("count", ""): {"n": number}})

    with opened(home, "master") as master, opened(home, "jobs") as jobs:
        for store in (master, jobs):
            store.commit({("count", ""): {"n": 0}})
        (thread := threading.Thread(target=count, args=(master, jobs))).start()
        codes = [run(["backup", f"copy-{n}"]) for n in range(5)]
        done.set()
        thread.join()
    assert codes == 5 * [0]
    for n in range(5):
        assert run(["restore", f"copy-{n}"]) == 0
        with opened(home, "master") as master, opened(home, "jobs") as jobs:
            assert master.load()["count", ""]["n"] - jobs.load()["count", ""]["n"] in (0, 1)
