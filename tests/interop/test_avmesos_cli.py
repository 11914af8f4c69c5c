import json


async def test_it_lists_agents_frameworks_and_tasks(master, client, agent, run, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(
        f'[master]\naddress = "http://127.0.0.1:{master.http_port}"\n'
        f'principal = "ads-team"\nsecret = "{master.token("ads-team")}"\n'
    )

    async def mesos(*arguments):
        return await (await run("cli", "mesos-cli", *arguments, MESOS_CLI_CONFIG=config)).output()

    async def rows(*arguments):
        return sorted(line.split() for line in (await mesos(*arguments)).splitlines()[1:])

    framework = await client.subscribe("ads-team", role="eng", hostname="reports-host")
    framework_id = framework.id["value"]
    await framework.launch("done", "true")
    await framework.status("done")
    agent_id = (await framework.launch("busy", "sleep 600"))["agent_id"]["value"]
    await framework.running("busy")

    assert await rows("agent", "list") == [[agent_id, "localhost", "True"]]
    assert await rows("framework", "list") == [[framework_id, "True", "reports-host", "reports"]]
    busy, done = ["busy", "TASK_RUNNING", framework_id], ["done", "TASK_FINISHED", framework_id]
    assert await rows("task", "list") == [busy]
    assert await rows("task", "list", "--all") == [busy, done]
    assert json.loads(await mesos("task", "inspect", "busy"))["slave_id"] == agent_id
    assert json.loads(await mesos("framework", "inspect", framework_id))["role"] == "eng"
