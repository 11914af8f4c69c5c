"""What every `FencedStore` must do, wherever it keeps its records."""

from contextlib import ExitStack, closing
from itertools import islice

import pytest

from prorata_core.errors import Conflict, StorageError
from prorata_core.records import row_key
from prorata_core.store import MemoryStore, Superseded, open_store
from prorata_core.store.interface import PAGE_ROWS
from tests.postgres import sql, with_stores

durable = pytest.mark.parametrize("place", ["sqlite", "postgresql"], indirect=True)


class Place:
    def __init__(self, path, url, memory):
        self._path, self._url, self._memory = path, url, memory

    def open(self, version=1):
        return closing(self._memory or open_store(self._url, self._path, version))

    def break_lock(self):
        if self._url:
            locks = "pg_locks WHERE classid = 'prorata_stores'::regclass"
            sql(self._url, f"SELECT pg_terminate_backend(pid) FROM {locks}")
        else:
            self._path.with_suffix(".lock").unlink()


@pytest.fixture(params=["memory", "sqlite", "postgresql"])
def place(request, tmp_path):
    kind = request.param
    url = (
        with_stores(request.getfixturevalue("store_url"), "test") if kind == "postgresql" else None
    )
    return Place(tmp_path / "state" / "test.db", url, MemoryStore() if kind == "memory" else None)


@pytest.fixture
def reopen(place):
    """Closes the store, if it is open, and opens it as the next process would."""
    with ExitStack() as stack:

        def reopen():
            stack.close()
            return stack.enter_context(place.open())

        yield reopen


@durable
def test_a_second_writer_is_locked_out(place):
    with place.open() as first:
        with pytest.raises(Conflict, match="in use by"):
            place.open()
        first.commit({("role", "a"): {}})


@durable
def test_where_the_lock_fails_the_epoch_fences_out_the_first_writer(place):
    with place.open() as first:
        place.break_lock()
        with place.open() as second:
            assert (second.epoch > first.epoch, second.store_id) == (True, first.store_id)
        with pytest.raises(Superseded):
            first.commit({("role", "late"): {}, row_key("audit", 1, ""): {}}, last_id=9)
    with place.open() as third:
        assert (third.load(), list(third.rows("audit")), third.last_id) == ({}, [], 0)


@durable
def test_a_record_of_a_newer_version_is_refused(place):
    with place.open(version=2) as store:
        store.commit({("role", "a"): {}})
    with pytest.raises(StorageError, match="format version 2"), place.open() as store:
        store.load()


def test_any_text_is_a_key_and_a_commit_is_whole_or_nothing(reopen):
    store, key = reopen(), ("role", "'; \\ %s \0 \N{SNOWMAN}")
    store.commit({key: {}})
    with pytest.raises(TypeError):
        store.commit({key: None, ("role", "b"): {"no": object()}})
    assert store.load() == {key: {}}


def test_records_come_back_in_the_order_of_their_first_writing(reopen):
    store = reopen()
    store.commit({("role", name): {"n": 1} for name in "zayb"})
    store.commit({("role", "z"): {"n": 2, 3: b"\0"}, ("role", "a"): None, ("role", "never"): None})
    store.commit({("role", "a"): {}}, last_id=7)
    store = reopen()
    assert [name for _, name in store.load()] == list("zyba")
    assert (store.load()["role", "z"], store.last_id) == ({"n": 2, 3: b"\0"}, 7)


def test_rows_are_read_by_time_and_never_loaded(reopen):
    writes = {row_key("audit", at, "x"): {"n": at} for at in (100, 9.5, 20, 1_800_000_000.25)}
    reopen().commit(writes | {row_key("audit2", 20, "x"): {}, ("role", "a"): {}})
    store = reopen()
    store.commit(writes)  # as after a commit whose answer was lost
    assert list(store.load()) == [("role", "a")]
    assert [row.at for row in store.rows("audit")] == [9.5, 20, 100, 1_800_000_000.25]
    assert [row.record for row in store.rows("audit", 20, 100)] == [{"n": 20}]
    assert [row.at for row in store.rows("audit", until=101, newest_first=True)] == [100, 20, 9.5]


@pytest.mark.parametrize("newest_first", [False, True])
def test_pages_of_rows_of_one_moment_neither_overlap_nor_leave_gaps(reopen, newest_first):
    store, numbers = reopen(), range(2 * PAGE_ROWS + 1)
    store.commit({row_key("usage", 5, f"{'Aaé'[n // PAGE_ROWS]}{n:04}"): {"n": n} for n in numbers})
    first = list(islice(store.rows("usage", newest_first=newest_first), 7))
    rest = store.rows("usage", newest_first=newest_first, after=first[-1].id)
    assert [row.record["n"] for row in [*first, *rest]] == sorted(numbers, reverse=newest_first)


def test_old_rows_expire_from_one_series_only(reopen):
    store, count = reopen(), PAGE_ROWS + 5
    store.commit({row_key(series, at, ""): {} for series in "ab" for at in range(count)})
    store.expire_rows("a", before=count - 2)
    assert [row.at for row in store.rows("a")] == [count - 2, count - 1]
    assert len(list(store.rows("b"))) == count
