"""What a supervisor's successor learns from its journal, and when it must not believe it."""

import os

import pytest

from prorata_agent.supervisor import journal
from prorata_agent.supervisor.journal import Journal
from prorata_agent.supervisor.messages import Ended


@pytest.fixture
def path(tmp_path):
    return tmp_path / "journal"


def exit_codes(found):
    return {name: (pid, ended.exit_code) for name, (pid, ended) in found.outcomes.items()}


def test_each_successor_knows_what_succeeded_and_what_else_was_started(path):
    first = Journal(path)
    for name in "forgotten", "succeeded", "failed", "killed":
        first.note_start(name)
    first.note_end(7, Ended("forgotten", 0))
    first.note_end(8, Ended("succeeded", 0))
    first.note_end(9, Ended("failed", 137))
    first.note_end(10, Ended("killed", 0, signalled=True))
    first.forget("forgotten")
    first.note_start("running")
    for successor in Journal(path), Journal(path):
        assert successor.supervisor_id == first.supervisor_id
        assert exit_codes(successor) == {"succeeded": (8, 0)}
        assert successor.lost == {"failed", "killed", "running"}


def test_one_that_exits_well_as_the_supervisor_is_stopped_is_not_said_to_have_succeeded(path):
    first = Journal(path)
    first.note_start("a")
    first.is_stopping = True
    first.note_end(1, Ended("a", 0))
    assert Journal(path).lost == {"a"}


def test_it_stays_small_and_keeps_what_is_not_forgotten(path, monkeypatch):
    monkeypatch.setattr(journal, "_LEAST_REWRITE_BYTES", 4_000)
    first = Journal(path)
    first.note_start("long")
    for name in map(str, range(500)):
        first.note_start(name)
        first.note_end(1, Ended(name, 0))
        first.forget(name)
    assert path.stat().st_size < 5_000
    assert Journal(path).lost == {"long"}


def test_an_end_that_was_cut_short_counts_as_lost(path):
    first = Journal(path)
    first.note_start("a")
    first.note_end(1, Ended("a", 0))
    path.write_bytes(path.read_bytes()[:-2])
    successor = Journal(path)
    assert (successor.outcomes, successor.lost) == ({}, {"a"})


def test_it_is_not_believed_after_a_reboot(path, monkeypatch):
    first = Journal(path)
    monkeypatch.setattr(journal, "boot_id", lambda: "another")
    assert Journal(path).supervisor_id != first.supervisor_id


@pytest.mark.parametrize("damage", [b"\xc1", b"\x01", b"\x92\xa1x\x90"])
def test_it_is_not_believed_if_it_is_damaged(path, damage):
    first = Journal(path)
    path.write_bytes(path.read_bytes() + damage)
    assert Journal(path).supervisor_id != first.supervisor_id


def test_it_is_gone_while_the_disk_is_full_and_whole_afterwards(path):
    first = Journal(path)
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), first._descriptor)
    path.with_suffix(".new").symlink_to("/dev/full")
    first.note_start("a")
    first.note_start("b")
    assert not path.exists()
    path.with_suffix(".new").unlink()
    first.note_start("c")
    assert Journal(path).lost == {"a", "b", "c"}
