import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from prorata_core.errors import Conflict, StorageError
from prorata_core.store import RecordStore, file, writer
from tests.small_disk import SmallDisk, filled

RELEASED = Path(__file__).parents[2] / "data/state/0.1.0/home/state"


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "some state?" / "test.db"
    with closing(RecordStore(path, 1)) as store:
        store.commit({("role", f"r{n}"): {"weight": n, "pad": bytes(500)} for n in range(100)})
    return path


def test_records_outlast_the_process_and_the_epoch_grows(path):
    with closing(RecordStore(path, 1)) as store:
        store.commit({("role", "r0"): None, ("role", "r1"): {"weight": 7}})
    with closing(RecordStore(path, 1)) as store:
        records = store.load()
    assert (store.epoch, len(records)) == (3, 99)
    assert next(iter(records.items())) == (("role", "r1"), {"weight": 7})


def test_a_large_commit_takes_few_statements_and_keeps_the_seal_and_the_order(path):
    keys = [(kind, str(n)) for n in range(1_000, 0, -1) for kind in ("task", "agent")]
    statements = []
    with closing(RecordStore(path, 1)) as store:
        store._db.set_trace_callback(statements.append)
        store.commit({key: {"n": 1} for key in keys})
        store.commit({key: {"n": 2} if n % 3 else None for n, key in enumerate(keys)})
    with closing(RecordStore(path, 1)) as store:
        records = list(store.load().items())[100:]
    assert records == [(key, {"n": 2}) for n, key in enumerate(keys) if n % 3]
    assert len(statements) < 100


def test_a_second_writer_is_told_the_process_of_the_first(path):
    with closing(RecordStore(path, 1)), pytest.raises(Conflict, match=f"process {os.getpid()}"):
        RecordStore(path, 1)


def edit(statement):
    def apply(path):
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(statement)

    return apply


def swap(path):
    other = path.parent.parent / "other" / path.name
    RecordStore(other, 1).close()
    other.replace(path)


def files(directory):
    return {p: p.read_bytes() for p in directory.rglob("*") if p.is_file() and p.suffix != ".lock"}


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (edit("PRAGMA user_version = 3"), "format version 3"),
        (edit("PRAGMA user_version = 1"), "damaged"),
        (edit("UPDATE records SET body = x'c1' WHERE id = 'r5'"), "damaged .*'r5'"),
        (edit("UPDATE records SET id = 'other' WHERE id = 'r5'"), "damaged .*'other'"),
        (edit("DELETE FROM records WHERE id = 'r5'"), "damaged"),
        (edit("DELETE FROM records"), "damaged"),
        (edit("UPDATE writer SET epoch = 0"), "damaged"),
        (edit("DROP TABLE writer"), "damaged"),
        (edit("DELETE FROM writer"), "damaged"),
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged"),
        (lambda path: os.truncate(path, 20_000), "damaged"),
        (lambda path: os.truncate(path, path.stat().st_size - 1), "damaged"),
        (lambda path: os.truncate(path, 0), "damaged .it is empty"),
        (Path.unlink, "is missing"),
        (lambda path: shutil.rmtree(path.parent), "is missing"),
        (swap, "not the store that this home had"),
    ],
)
def test_a_newer_or_damaged_store_is_refused_by_name_and_left_as_it_is(path, spoil, complaint):
    spoil(path)
    before = files(path.parent.parent)
    with pytest.raises(StorageError, match=f"test.db .*{complaint}"):
        RecordStore(path, 1)
    assert files(path.parent.parent) == before


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [(Path.unlink, "cannot be written"), (lambda path: os.truncate(path, 0), "is damaged")],
)
def test_a_store_that_is_lost_while_open_says_so_and_takes_no_write(path, spoil, complaint):
    with closing(RecordStore(path, 1)) as store:
        spoil(path)
        assert complaint in store.tend()
        with pytest.raises(StorageError):
            store.commit({("role", "late"): {}})


def test_a_record_of_a_newer_version_is_refused(path):
    with pytest.raises(StorageError, match="format version 1"):
        RecordStore(path, 0)


def test_a_flipped_byte_is_refused_or_changes_nothing(tmp_path):
    path = tmp_path / "test.db"
    written = file.Contents(bodies={("role", f"r{n}"): b"\x92\x01\x81\xa1w\x07" for n in range(9)})
    file.create(path, written)
    whole, outcomes = path.read_bytes(), set()
    for index in (i for i, byte in enumerate(whole) if byte or i < 200):
        path.write_bytes(whole[:index] + bytes([whole[index] ^ 0x81]) + whole[index + 1 :])
        try:
            outcomes.add(writer.inspect(path, 1) == written)
        except StorageError as error:
            outcomes.add("test.db" in str(error) and "refused")
    assert outcomes == {True, "refused"}


def test_an_older_copy_goes_on_from_the_latest_epoch_and_id(path):
    older = path.read_bytes()
    for _ in range(2):
        with closing(RecordStore(path, 1)) as store:
            store.commit({("job", "7"): {}}, last_id=7)
    path.write_bytes(older)
    with closing(RecordStore(path, 1)) as store:
        assert (store.epoch, store.last_id, len(store.load())) == (4, 7, 100)


def crash_after(path, statements):
    script = "import os, sqlite3, sys; db = sqlite3.connect(sys.argv[1], isolation_level=None); "
    script += "[db.execute(s) for s in sys.argv[2:]]; os._exit(0)"
    subprocess.run([sys.executable, "-c", script, path, *statements], check=True)


def test_a_commit_that_a_crash_cut_short_is_undone(path):
    before = path.read_bytes()
    spilled = ["PRAGMA cache_size = 1", "BEGIN", "UPDATE records SET body = zeroblob(90000)"]
    crash_after(path, spilled)
    assert path.read_bytes() != before
    with closing(RecordStore(path, 1)) as store:
        assert len(store.load()) == 100


@pytest.mark.parametrize("syncs", range(4))
def test_a_crash_while_it_is_made_leaves_no_store_that_is_refused(tmp_path, syncs):
    script = """if True:
        import itertools, os, pathlib, sys
        from prorata_core.store import RecordStore
        left = itertools.count(int(sys.argv[2]), -1)
        os.fsync = lambda _: next(left) or os._exit(9)
        RecordStore(pathlib.Path(sys.argv[1]), 1)"""
    path = tmp_path / "state" / "test.db"
    assert subprocess.run([sys.executable, "-c", script, path, str(syncs)]).returncode == 9
    RecordStore(path, 1).close()


def test_it_needs_no_shared_memory_which_a_network_file_system_lacks(path):
    with closing(RecordStore(path, 1)) as store, closing(sqlite3.connect(path)) as db:
        store.commit({("role", "new"): {}})
        assert db.execute("PRAGMA journal_mode").fetchone() != ("wal",)
        assert not list(path.parent.glob("*-shm"))


class TestReleasedStore:
    @pytest.fixture
    def path(self, tmp_path):
        return shutil.copytree(RELEASED, tmp_path / "state") / "jobs.db"

    def test_it_is_migrated_with_its_log_and_checked_from_then_on(self, path):
        crash_after(path, ["INSERT INTO records VALUES ('late', '', x'920180')"])
        with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as db:
            keys = db.execute("SELECT kind, id FROM records ORDER BY rowid").fetchall()
            store_id, epoch = db.execute("SELECT * FROM writer").fetchone()
        with closing(RecordStore(path, 1)) as store:
            assert (store.store_id, store.epoch, list(store.load())) == (store_id, epoch + 1, keys)
        assert keys[-1] == ("late", "")
        edit("DELETE FROM records WHERE kind = 'late'")(path)
        with pytest.raises(StorageError, match="damaged"):
            RecordStore(path, 1)

    def test_the_loss_of_its_log_is_noticed(self, path):
        crash_after(path, ["INSERT INTO records VALUES ('late', '', x'920180')"])
        path.with_name("jobs.db-wal").unlink()
        with pytest.raises(StorageError, match=r"jobs\.db-wal, which is missing"):
            RecordStore(path, 1)

    def test_the_loss_of_its_last_byte_is_noticed(self, path):
        os.truncate(path, path.stat().st_size - 1)
        before = files(path.parent)
        with pytest.raises(StorageError, match="damaged"):
            RecordStore(path, 1)
        assert files(path.parent) == before


def live_on_the_reserve(disk):
    path, record = Path(disk, "state", "test.db"), {"pad": bytes(1000)}
    RecordStore(path, 1).close()
    for turn in range(2):
        with filled(Path(disk)), closing(RecordStore(path, 1)) as store:
            count = 0
            with pytest.raises(StorageError, match="disk is full"):  # noqa: PT012
                while True:
                    store.commit({(f"{turn}", f"{count}/{n}"): record for n in range(20)})
                    count += 20
                    assert "living on its reserve" in store.tend()
            assert count > 2000
            assert sum(kind == f"{turn}" for kind, _ in store.load()) == count
        with closing(RecordStore(path, 1)) as store:
            assert store.tend() is None


def test_on_a_full_disk_it_opens_and_works_from_a_reserve_which_it_regains(tmp_path):
    script = f"from tests.core.store.test_store import *; live_on_the_reserve({str(tmp_path)!r})"
    with SmallDisk(tmp_path, "24m") as disk:
        command = [*disk.entering, sys.executable, "-c", script]
        subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
