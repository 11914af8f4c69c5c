"""The archive's files: what is written in batches, and what is deleted on another thread."""

import asyncio
import shutil
import threading
from contextlib import closing

from prorata_jobs.service.logs.store import FileLogs, LaunchName
from tests.agent.scripted import until

FIRST, SECOND = LaunchName("1", "0.1.t"), LaunchName("2", "0.1.t")


async def test_rows_of_several_jobs_reach_their_indexes_in_order(tmp_path):
    with closing(FileLogs(tmp_path)) as logs:
        for name, row in (FIRST, [1]), (SECOND, [2]), (FIRST, [3]):
            logs.record(name, row)
        await asyncio.sleep(0)
        assert (logs.index("1"), logs.index("2")) == ([[1], [3]], [[2]])


async def test_a_row_that_is_not_yet_written_does_not_bring_a_removed_job_back(tmp_path):
    with closing(FileLogs(tmp_path)) as logs:
        logs.record(FIRST, [1])
        logs.remove_job("1")
        await asyncio.sleep(0)
        assert logs.jobs() == set()


async def test_a_slow_deletion_delays_nothing_and_spares_what_is_written_next(
    tmp_path, monkeypatch
):
    may_delete, delete = threading.Event(), shutil.rmtree

    def delete_late(path, **options):
        may_delete.wait(5)
        delete(path, **options)

    with closing(FileLogs(tmp_path)) as logs, monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", delete_late)
        await logs.append(FIRST, "stdout", 0, b"old", 100)
        logs.remove_output(FIRST)
        await logs.append(FIRST, "stdout", 3, b"new", 100)
        assert (logs.jobs(), len([*tmp_path.rglob("stdout.*")])) == ({"1"}, 2)
        may_delete.set()
        await until(lambda: [path.name for path in tmp_path.iterdir()] == ["1"])
        assert (await logs.read(FIRST, "stdout", 0, 100)).data == b"new"


async def test_the_next_start_deletes_what_was_only_moved_aside(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, closing(FileLogs(tmp_path)) as logs:
        patch.setattr(shutil, "rmtree", lambda path, **options: None)
        await logs.append(FIRST, "stdout", 0, b"old", 100)
        logs.remove_job("1")
    assert any(tmp_path.iterdir())
    with closing(FileLogs(tmp_path)):
        await until(lambda: not any(tmp_path.iterdir()))
