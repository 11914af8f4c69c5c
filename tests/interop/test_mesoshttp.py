from tests.interop.clients import PROGRAMS


async def test_it_launches_commands_kills_one_and_tears_down(master, client, agent, run, tmp_path):
    # mesoshttp has no setting for Basic authentication, but `requests` reads it from the URL.
    url = f"http://ads-team:{master.token('ads-team')}@127.0.0.1:{master.http_port}"
    greeting = tmp_path / "greeting"
    scheduler = await run(
        "frameworks", "python", PROGRAMS / "mesoshttp_scheduler.py", url, greeting
    )

    states = await scheduler.report()
    await scheduler.output()
    assert states == {
        "works": ["TASK_STARTING", "TASK_RUNNING", "TASK_FINISHED"],
        "fails": ["TASK_STARTING", "TASK_RUNNING", "TASK_FAILED"],
        "endless": ["TASK_STARTING", "TASK_RUNNING", "TASK_KILLED"],
    }
    assert greeting.read_text() == "hello\n"
    listed = await client.get("/frameworks")
    assert listed["frameworks"] == []
    assert [(f["name"], f["principal"]) for f in listed["completed_frameworks"]] == [
        ("commands", "ads-team")
    ]
