"""Moving a cluster between SQLite and PostgreSQL, and repairing it there, with no Ray."""

import shutil
from contextlib import closing
from pathlib import Path

import pytest

from prorata_cli.main import run
from prorata_cluster import stores
from prorata_cluster.backups.taking import copying_files
from prorata_core.errors import Conflict, StorageError
from prorata_core.records import row_key
from prorata_core.store import open_store
from prorata_core.store.interface import PAGE_ROWS
from tests.cluster.test_stores import home, refused  # noqa: F401
from tests.postgres import PASSWORD, sql

# ruff: noqa: F811


def configure(url):
    Path("prorata.yaml").write_text(f"store: {url.secret if url else ''}")


def opened(home, name):
    store = stores.STORES[name]
    return closing(open_store(stores.remembered(home), store.path(home), store.version))


def move(home, url):
    configure(url)
    with pytest.raises(Conflict, match="run `prorata backup FILE`, and then `prorata restore"):
        stores.prepare(home, url)
    assert (run(["backup", "copy"]), run(["restore", "copy"])) == (0, 0)
    stores.prepare(home, url)


def contents(home):
    found = []
    for name in stores.STORES:
        with opened(home, name) as store:
            found += [store.store_id, list(store.load().items()), list(store.rows("audit"))]
    return found


def test_a_cluster_moves_to_postgresql_and_back_whole(home, store_url, capsys):
    with opened(home, "master") as first:
        first.commit({row_key("audit", n, ""): {"n": n} for n in range(PAGE_ROWS + 1)})
    before = contents(home)
    archives = {path.name: path.read_bytes() for path in stores.archives_of(home).iterdir()}

    move(home, store_url)
    assert (contents(home), list(home.state.glob("*.db"))) == (before, [])
    assert dict(sql(store_url, "SELECT * FROM prorata_working_dirs")) == archives
    with opened(home, "master") as second, opened(home, "jobs") as jobs:
        jobs.commit({}, last_id=40)

    move(home, None)
    assert contents(home) == before
    assert {path.name: path.read_bytes() for path in stores.archives_of(home).iterdir()} == archives
    with opened(home, "master") as third, opened(home, "jobs") as jobs:
        assert (first.epoch < second.epoch < third.epoch, jobs.last_id) == (True, 40)
    assert PASSWORD not in str(capsys.readouterr())
    assert PASSWORD.encode() not in Path("copy").read_bytes()


def test_a_backup_has_no_row_that_is_later_than_its_records(home):
    with opened(home, "master") as master:
        master.commit({row_key("audit", 2, ""): {}})
        with copying_files(home) as items:
            master.commit({row_key("audit", 1, ""): {}, row_key("audit", 3, ""): {}})
            assert [len(item.rows) for item in items if item.kind == "rows"] == [1]


@pytest.mark.parametrize("lost", [False, True])
def test_an_older_backup_uses_no_id_again_and_what_it_replaces_can_be_had_back(
    home, postgres, store_url, lost
):
    move(home, store_url)
    with opened(home, "master") as master, opened(home, "jobs") as jobs:
        master.commit({("role", "late"): {}})
        jobs.commit({}, last_id=9)
    if lost:
        postgres.stop()
        configure(None)
    assert run(["restore", "copy"]) == 0
    with opened(home, "master") as restored, opened(home, "jobs") as jobs:
        assert ("role", "late") not in restored.load()
        assert (restored.epoch > master.epoch, jobs.last_id >= 9) == (True, True)
    if not lost:
        [replaced] = home.path.glob("replaced-*/postgresql.backup")
        assert run(["restore", str(replaced)]) == 0
        with opened(home, "master") as master:
            assert ("role", "late") in master.load()


@pytest.mark.parametrize("name", ["master", "jobs"])
def test_a_lost_store_is_refused_and_can_be_reset(home, refused, store_url, name):
    move(home, store_url)
    with opened(home, "jobs") as jobs:
        jobs.commit({}, last_id=(last_id := jobs.last_id + 3))
    sql(store_url, f"DELETE FROM prorata_stores WHERE name = '{name}'")
    assert f"`prorata reset-store {name}`" in refused("backup", "later")
    with pytest.raises(StorageError, match=f"{name} store in .* is missing"):
        stores.prepare(home, store_url)
    assert run(["reset-store", name]) == 0
    stores.prepare(home, store_url)
    with opened(home, "master") as master, opened(home, "jobs") as jobs:
        assert (bool(master.load()), bool(jobs.load())) == (name != "master", name != "jobs")
        assert jobs.last_id >= last_id


def test_an_empty_or_foreign_database_is_not_taken_for_ones_own(home, postgres, store_url):
    move(home, store_url)
    with pytest.raises(StorageError, match="is missing"):
        stores.prepare(home, other := postgres.new_url())
    stores.prepare(type(home)(home.path.with_name("other")), other)
    with pytest.raises(Conflict, match="not the store that this home had"):
        stores.prepare(home, other)
    assert stores.remembered(home) == store_url


def test_a_database_that_is_in_use_is_left_alone(home, refused, store_url):
    move(home, store_url)
    with opened(home, "jobs"):
        stores.prepare(home, store_url)
        assert "in use" in refused("reset-store", "master")
        shutil.rmtree(home.path)
        assert "in use" in refused("restore", "copy")
        with pytest.raises(Conflict, match="in use"):
            stores.prepare(home, store_url)
