import os

import pytest

from tests.interop.clients import PROGRAMS, bin_directory
from tests.interop.real_cluster import RealCluster
from tests.mesos_client import Client


# Whatever its options, Toil looks up this machine's public address and listens there for logs.
@pytest.fixture
def cluster(confined):
    """As docs/mesos.md says: Toil sends no credential, and names its executor without a path."""
    path = f"{bin_directory('frameworks')}:{os.defpath}"
    with RealCluster({"auth": "none", "agent": {"environment": {"PATH": path}}}) as cluster:
        yield cluster


async def test_it_completes_a_workflow_of_dependent_jobs(cluster, run, tmp_path):
    (tmp_path / "work").mkdir()
    toil = await run(
        "frameworks",
        "python",
        PROGRAMS / "toil_workflow.py",
        f"file:{tmp_path}/jobs",
        "--batchSystem=mesos",
        f"--mesosEndpoint=127.0.0.1:{cluster.http_port}",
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

    async with Client(cluster) as client:
        (framework,) = (await client.get("/frameworks", principal=None))["completed_frameworks"]
    assert result == {"sums": [10, 30, 100], "frameworks": [framework["id"]]}
    states = [task["state"] for task in framework["completed_tasks"]]
    assert len(states) >= 5
    assert set(states) == {"TASK_FINISHED"}
