import pytest

from tests.interop.clients import PROGRAMS


# Whatever its options, Toil looks up this machine's public address and listens there for logs.
@pytest.mark.usefixtures("confined")
@pytest.mark.parametrize("auth", ["none"])  # Toil cannot send a credential
async def test_it_completes_a_workflow_of_dependent_jobs(master, client, run, tmp_path):
    (tmp_path / "work").mkdir()
    toil = await run(
        "frameworks",
        "python",
        PROGRAMS / "toil_workflow.py",
        f"file:{tmp_path}/jobs",
        "--batchSystem=mesos",
        f"--mesosEndpoint=127.0.0.1:{master.http_port}",
        "--publishWorkflowMetrics=no",
        "--mesosRole=eng",
        "--retryCount=0",
        "--disableChaining=true",
        f"--workDir={tmp_path}/work",
        f"--coordinationDir={tmp_path}/work",
        TOIL_HISTORY="false",
    )
    result = await toil.report()
    await toil.output()

    (framework,) = (await client.get("/frameworks"))["completed_frameworks"]
    assert result == {"sums": [10, 30, 100], "frameworks": [framework["id"]]}
    states = [task["state"] for task in framework["completed_tasks"]]
    assert len(states) >= 5
    assert set(states) == {"TASK_FINISHED"}
