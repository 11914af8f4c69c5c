"""The queue with its store and working directories in PostgreSQL."""

import asyncio

import pytest

from prorata_jobs.service.postgres.blobs import PostgresBlobs
from tests.agent.scripted import until
from tests.jobs.service.test_kept_files import check_outputs_and_checkpoints_outlive_their_node
from tests.postgres import sql, with_stores


@pytest.fixture
def queue_store(store_url):
    return with_stores(store_url, "jobs")


@pytest.fixture
def project(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "data").write_text("shipped")
    return tmp_path / "project"


async def test_a_working_directory_needs_no_file_of_the_queues(cluster, project):
    job_id = await cluster.sh("cat data", working_dir=project)
    await cluster.restart_queue()
    await cluster.add_agents()
    assert await cluster.output(job_id) == b"shipped"
    assert not cluster.state_dir.exists()


async def test_outputs_and_checkpoints_need_no_file_of_the_queues(cluster):
    await check_outputs_and_checkpoints_outlive_their_node(cluster)
    assert not cluster.state_dir.exists()


async def test_a_job_whose_working_directory_is_out_of_reach_waits(
    cluster, postgres, project, monkeypatch, caplog
):
    read = PostgresBlobs.read

    def read_in_an_outage(blobs, digest):
        monkeypatch.undo()
        postgres.stop()
        return read(blobs, digest)

    monkeypatch.setattr(PostgresBlobs, "read", read_in_an_outage)
    job_id = await cluster.sh("cat data", working_dir=project)
    await cluster.add_agents()
    await until(lambda: "waits for its working directory" in caplog.text)
    await asyncio.to_thread(postgres.start)
    assert await cluster.output(job_id) == b"shipped"


async def test_a_submission_during_an_outage_is_queued_once_after_it(cluster, postgres, caplog):
    postgres.stop()
    submitting = asyncio.create_task(cluster.sh("true"))
    await until(lambda: "starting nothing" in caplog.text)
    await asyncio.to_thread(postgres.start)
    job_id = await submitting
    stored = sql(cluster.store, "SELECT id FROM prorata_records WHERE kind = 'job'")
    assert stored == [(job_id.encode(),)]


async def test_the_audit_log_is_kept_there_too(cluster):
    job_id = await cluster.sh("true")
    await cluster.jobs.kill(job_id)
    await cluster.restart_queue()
    changes = await cluster.operator.audit(limit=2)
    assert [change.action for change in changes] == ["kill job", "submit job"]
