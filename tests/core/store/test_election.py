import time
from contextlib import ExitStack, closing, suppress

import pytest

from prorata_core.errors import StorageError
from prorata_core.store import term
from prorata_core.store.postgres import election
from prorata_core.store.postgres.election import Election
from tests.postgres import sql, with_stores


@pytest.fixture
def clock(monkeypatch):
    """The masters' time, which passes only when a test says so."""
    now = [0.0]
    for module in (election, term):
        monkeypatch.setattr(module, "steady", lambda: now[0])
    return now


@pytest.fixture
def master(store_url):
    with_stores(store_url)
    with ExitStack() as stack:
        yield lambda host, lease=100: stack.enter_context(closing(Election(store_url, host, lease)))


def end_connection_of_leader(url):
    sql(
        url,
        "SELECT pg_terminate_backend(pid, 60000) FROM pg_locks "
        "WHERE classid = 'prorata_stores'::regclass",
    )


def test_a_leader_that_renews_stays_and_both_know_it(master, clock):
    a, b = master("a"), master("b")
    for clock[0] in range(0, 1000, 50):
        a.take_turn()
        b.take_turn()
        assert (a.term.holds(), b.term) == (True, None)
    assert (b.masters.leader, sorted(a.masters.versions)) == ("a", ["a", "b"])


@pytest.mark.parametrize("fault", ["connection", "server"])
def test_the_lock_alone_makes_no_leader_until_the_last_has_stopped(
    master, clock, postgres, store_url, fault
):
    a, b = master("a"), master("b", lease=50)
    for each in (a, b, a):
        each.take_turn()
    if fault == "server":
        postgres.stop()
        postgres.start()
    else:
        end_connection_of_leader(store_url)
    leaders = []
    for clock[0] in range(0, 150, 5):
        b.take_turn()
        a.take_turn()
        leaders.append("a" * a.term.holds() + "b" * bool(b.term and b.term.holds()))
    assert leaders == ["a"] * 18 + [""] * 2 + ["b"] * 10
    assert b.term.number == a.term.number + 1


def test_a_leader_that_is_first_back_after_a_restart_keeps_its_term(master, clock, postgres):
    a = master("a")
    a.take_turn()
    postgres.stop()
    with pytest.raises(StorageError):
        a.take_turn()
    postgres.start()
    clock[0] = 80
    a.take_turn()
    clock[0] = 160
    assert (a.term.holds(), a.term.number) == (True, 1)


def test_a_term_that_has_run_out_is_not_renewed(master, clock):
    a = master("a")
    a.take_turn()
    clock[0] = 95
    a.take_turn()
    assert not a.term.holds()


def test_after_a_resignation_nobody_waits(master, clock):
    a, b = master("a"), master("b")
    a.take_turn()
    a.resign()
    a.take_turn(standing=False)
    b.take_turn()
    assert (a.term, b.term.holds()) == (None, True)


def test_the_server_takes_the_lock_from_a_leader_that_is_frozen(master):
    a, b = master("a", lease=1), master("b")
    while not a.term:
        a.take_turn()
    while not b.term:
        time.sleep(0.05)
        with suppress(StorageError):
            b.take_turn()
    assert not a.term.holds()
