import sqlite3
from contextlib import closing

import pytest

from prorata_core.errors import Conflict, StorageError
from prorata_core.store import RecordStore, Superseded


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


def test_a_second_writer_is_locked_out(path):
    with closing(RecordStore(path, 1)), pytest.raises(Conflict, match="in use by process"):
        RecordStore(path, 1)


def test_where_the_lock_fails_the_epoch_fences_out_the_first_writer(path):
    with closing(RecordStore(path, 1)) as first:
        path.with_suffix(".lock").unlink()
        with closing(RecordStore(path, 1)) as second:
            with pytest.raises(Superseded):
                first.commit({("role", "late"): {}})
            assert second.get(("role", "late")) is None


def edit(statement):
    def apply(path):
        with closing(sqlite3.connect(path)) as db, db:
            db.execute(statement)

    return apply


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (edit("PRAGMA user_version = 2"), "format version 2"),
        (edit("UPDATE records SET body = x'c1' WHERE id = 'r5'"), "damaged .*'r5'"),
        (edit("DROP TABLE writer"), "damaged"),
        (edit("DELETE FROM writer"), "damaged"),
        (lambda path: path.write_bytes(b"not a database" * 100), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "damaged"),
    ],
)
def test_a_newer_or_damaged_store_is_refused_by_name_and_left_as_it_is(path, spoil, complaint):
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(StorageError, match=f"test.db .*{complaint}"):
        RecordStore(path, 1)
    assert path.read_bytes() == before
