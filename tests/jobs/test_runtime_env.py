"""Setting up a `runtime_env` in an isolated task, with the real pip and without starting Ray."""

import shlex
import sys

import pytest

from prorata_jobs.core import tasks
from tests.ray_jobs_client import RayJobs, wheel_files, wheel_name, zipped

AS_THE_DRIVER = """
import os, pathlib, sys
from prorata_jobs.ray_job.runtime_env import RuntimeEnv
runtime_env = RuntimeEnv.of_this_job(pathlib.Path(os.environ["PRORATA_PRIVATE_DIR"], "env"))
runtime_env.set_up()
os.environ["PATH"] = os.path.dirname(runtime_env.python) + ":" + os.environ["PATH"]
os.execvpe(sys.argv[2], sys.argv[2:], os.environ | runtime_env.for_driver())
"""
REPORT = """
import os, helpers, msgpack, psutil, wheeled
print(msgpack.VERSION, psutil.__name__, helpers.NAME, wheeled.VERSION, os.environ["WHO"])
print(sorted(name for name in os.listdir() if "py" in name))
"""


@pytest.fixture
async def team(cluster, monkeypatch):
    line = f'exec "$PRORATA_PYTHON" -Pc {shlex.quote(AS_THE_DRIVER)} "$@"'
    monkeypatch.setattr(tasks, "_RAY_NODE", line)
    await cluster.add_agents()
    return RayJobs(cluster.master, "ads-team")


async def test_a_library_replaces_the_nodes_own_and_the_others_stay(team):
    library = wheel_name("msgpack", "0.1")
    files = {"report.py": REPORT, library: zipped(wheel_files("msgpack", "0.1"))}
    runtime_env = {
        "working_dir": await team.upload("code.zip", files),
        "py_modules": [
            await team.upload("helpers.zip", {"helpers/__init__.py": "NAME = 'helpers'"}),
            await team.upload(wheel_name("wheeled", "2"), wheel_files("wheeled", "2")),
        ],
        "pip": {"packages": ["msgpack==0.1"]},
        "env_vars": {
            "WHO": "job ${PRORATA_JOB_ID}${UNSET}",
            "PIP_NO_INDEX": "1",
            "PIP_FIND_LINKS": "${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}",
        },
    }
    said = await team.follow(await team.submit("python report.py", runtime_env=runtime_env))
    assert said == f"0.1 psutil helpers 2 job 1\n{[library, 'report.py']}\n"


async def test_pip_may_not_replace_ray(team):
    files = {wheel_name("ray", "1"): zipped(wheel_files("ray", "1"))}
    pip = ["--no-index", "-f ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}", "ray==1"]
    runtime_env = {"working_dir": await team.upload("code.zip", files), "pip": pip}
    said = await team.follow(await team.submit("echo ran", runtime_env=runtime_env))
    assert "pip has installed another Ray" in said


async def test_remote_packages_are_fetched_by_the_replica_with_its_own_rights(cluster, team):
    files = {
        "main.zip": zipped(
            {"repo-main/report.py": "import helpers, wheeled; print(wheeled.VERSION)"}
        ),
        "helpers.zip": zipped({"top/helpers.py": ""}),
        wheel_name("wheeled", "2"): zipped(wheel_files("wheeled", "2")),
    }
    for name, data in files.items():
        (cluster.directory / name).write_bytes(data)
    code, *modules = [(cluster.directory / name).as_uri() for name in files]
    runtime_env = {"working_dir": code, "py_modules": modules}
    admin = RayJobs(cluster.master, "admin")
    assert (
        await admin.follow(await admin.submit("python report.py", runtime_env=runtime_env)) == "2\n"
    )
    # An isolated task has a /tmp of its own.
    said = await team.follow(await team.submit("echo ran", runtime_env=runtime_env))
    assert f"fetching {code} failed:" in said
    assert "FileNotFoundError" in said


async def test_a_script_whose_shell_has_died_of_sigterm_is_waited_for(cluster):
    await cluster.add_agents()
    driver = "(sleep 0.5; echo saved) & kill $$"
    replica = f"import os; print(run_driver(['sh', '-c', {driver!r}], os.environ))"
    replica = "from prorata_jobs.ray_job.replica import run_driver; " + replica
    job = await cluster.jobs.submit([sys.executable, "-c", replica])
    assert await cluster.output(job.id) == b"saved\n143\n"
