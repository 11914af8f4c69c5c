async def test_a_framework_from_before_multi_role_runs_each_kind_of_task(master, agent, run):
    address = f"127.0.0.1:{master.http_port}"
    scheduler = await run("go", "mesos-go", address, "ads-team", master.token("ads-team"))

    seen = await scheduler.report()
    await scheduler.output()
    assert sorted(seen.pop("listed")) == ["command", "custom", "grouped"]
    assert seen == {
        "command": ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"],
        "grouped": ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"],
        "custom": ["TASK_RUNNING", "TASK_FINISHED"],
        "stranger": ["TASK_GONE"],
    }
