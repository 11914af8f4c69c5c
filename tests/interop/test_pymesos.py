import psutil
import pytest

from tests.interop.clients import PROGRAMS
from tests.mesos_client import eventually


@pytest.mark.parametrize("restarted", ["master", "agent"])
async def test_a_scheduler_and_its_executor_talk_on_after_a_restart(
    master, client, agent, run, restarted, tmp_path
):
    address, token = f"127.0.0.1:{master.http_port}", master.token("ads-team")
    program = PROGRAMS / "pymesos_scheduler.py"
    scheduler = await run("frameworks", "python", program, address, "ads-team", token)
    name, answer = (await scheduler.report()).split()
    assert answer == "HELLO"
    (framework,) = (await client.get("/frameworks"))["frameworks"]
    assert [executor["executor_id"] for executor in framework["executors"]] == ["shouter"]
    [sandbox] = tmp_path.glob("agent/sandboxes/shouter.*")
    processes = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(sandbox)]
    assert processes

    await (master if restarted == "master" else agent).restart()
    scheduler.go_on()
    assert await scheduler.report() == f"{name} STILL THERE?"
    registrations = await scheduler.report()
    assert registrations == (["1.11.0", "again"] if restarted == "master" else ["1.11.0"])
    await scheduler.output()

    (completed,) = (await client.get("/frameworks"))["completed_frameworks"]
    assert completed["id"] == framework["id"]
    assert [task["state"] for task in completed["completed_tasks"]] == ["TASK_FINISHED"]

    async def executor_has_ended():
        return not any(process.is_running() for process in processes)

    await eventually(executor_has_ended)


@pytest.mark.parametrize("auth", ["none"])  # its operator driver cannot send a credential
async def test_its_operator_driver_reads_changes_and_watches(master, client, agent, run):
    address = f"127.0.0.1:{master.http_port}"
    operator = await run("frameworks", "python", PROGRAMS / "pymesos_operator.py", address)

    answers = await operator.report()
    assert answers["GET_HEALTH"] == {"healthy": True}
    assert answers["GET_VERSION"]["version_info"]["version"] == "1.11.0"
    assert answers["GET_MASTER"]["master_info"]["port"] == master.http_port
    assert {"name": "master/cpus_total", "value": 4} in answers["GET_METRICS"]["metrics"]
    assert answers["GET_WEIGHTS"] == {"weight_infos": [{"role": "eng", "weight": 3}]}
    assert "eng" in [role["name"] for role in answers["GET_ROLES"]["roles"]]
    assert answers["GET_QUOTA"]["status"]["configs"][0]["guarantees"] == {"cpus": {"value": 1}}
    (listed,) = answers["GET_STATE"]["get_agents"]["agents"]
    (volume,) = (resource for resource in listed["total_resources"] if "disk" in resource)
    assert (volume["role"], volume["disk"]["persistence"]["id"]) == ("eng", "v")

    framework = await client.subscribe()
    await framework.launch("watched", "true")
    assert (await operator.report())["task_id"] == {"value": "watched"}
    await operator.output()
