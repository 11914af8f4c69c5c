import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from prorata_master.protocol.state.events import StoreChanged
from tests.jobs.conftest import cluster, master_settings, queue_store  # noqa: F401


async def fetch(master, path, headers=()):
    url = f"http://127.0.0.1:{master.http_port}{path}"
    async with aiohttp.request("GET", url, headers=dict(headers)) as response:
        return response.status, await response.text()


async def test_health_needs_no_credential_and_fails_with_the_store(master):
    assert await fetch(master, "/health") == (200, "ok\n")
    master.engine.submit(StoreChanged("the disk is full"))
    assert (await fetch(master, "/health"))[0] == 503


async def test_prometheus_reads_tasks_resources_and_roles(master, cluster):  # noqa: F811
    await cluster.add_agents()
    await cluster.operator.set_role('eng/"quoted"', guarantee="cpus:1", limit="gpus:0")
    await cluster.output(await cluster.sh("exit 1"))
    assert (await fetch(master, "/metrics"))[0] == 401
    _, text = await fetch(master, "/metrics", master.endpoint.metadata)
    values = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert values["prorata_agents", "connected"] == 1
    assert values["prorata_resources", "cpus"] == 2
    assert values["prorata_unsettled_cycles_total",] == 0
    assert values["prorata_tasks_ended_total", "failed"] == 1
    assert values["prorata_role_guarantee", "cpus", "eng"] == 1
    assert values["prorata_role_limit", "gpus", 'eng/"quoted"'] == 0


async def test_the_log_follows_a_task_from_offer_to_exit(cluster, caplog):  # noqa: F811
    caplog.set_level("INFO", "prorata.master")
    await cluster.add_agents()
    job_id = await cluster.sh("exit 3")
    await cluster.output(job_id)
    (launch,) = (await cluster.jobs.get(job_id)).launches
    logged = "\n".join(caplog.messages).splitlines()
    lines = [line for line in logged if line.startswith(f"task {launch.task_id} of")]
    assert "from offer" in lines[0]
    assert "TASK_RUNNING" in lines[1]
    assert "TASK_FAILED" in lines[2]
    assert "3" in lines[2].partition("TASK_FAILED")[2]
