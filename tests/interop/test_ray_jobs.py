"""Ray's own `ray job` and `JobSubmissionClient`, as two teams whose tasks are isolated."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from prorata_core.ray_glue import loopback
from tests.interop.clients import PROGRAMS
from tests.interop.test_ml import Cluster, python_of
from tests.ports import spare_port
from tests.ray_jobs_client import wheel_files, wheel_name, zipped

SETTINGS = {
    "agent": {"kill_grace": "2s"},
    "roles": {"ads": {"job_defaults": {"mem": "2GiB", "replicas": 2}}, "search": {}},
    "principals": {"ann": {"roles": ["ads"]}, "bob": {"roles": ["search"]}},
}
WITH_THE_SDK = """
import asyncio, json
from ray.job_submission import JobSubmissionClient

async def follow(job):
    return "".join([text async for text in client.tail_job_logs(job)])

client = JobSubmissionClient()
job = client.submit_job(entrypoint="echo $A; exit 3", runtime_env={"env_vars": {"A": "$((1))"}})
followed, info = asyncio.run(follow(job)), client.get_job_info(job)
logs = client.get_job_logs(job)
print(json.dumps([logs, followed.endswith(logs), info.status, info.driver_exit_code]))
"""


@pytest.fixture(scope="module")
def cluster():
    port = spare_port()
    with Cluster("ml", SETTINGS | {"http_port": port}) as cluster:
        cluster.url = f"http://127.0.0.1:{port}"
        yield cluster


def run_as(cluster, principal, program, *arguments, cwd=None):
    """With nothing but the master's address and a token."""
    variables = {
        "RAY_ADDRESS": cluster.url,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": cluster.endpoint(principal).token,
    }
    return subprocess.run(
        [Path(python_of("ml")).with_name(program), *arguments],
        env=os.environ | loopback.VARIABLES | variables,
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def ray_job(cluster, principal, *arguments, code=0, cwd=None):
    done = run_as(cluster, principal, "ray", "job", *arguments, cwd=cwd)
    assert done.returncode == code, done.stdout
    return done.stdout


def build_wheel(directory, name, version):
    (path := directory / wheel_name(name, version)).write_bytes(zipped(wheel_files(name, version)))
    return str(path)


@pytest.mark.parametrize(("principal", "version", "nodes"), [("ann", "1.0", 2), ("bob", "2.0", 1)])
def test_each_team_has_its_own_runtime_env(cluster, tmp_path, principal, version, nodes):
    for directory in (project := tmp_path / "project", helpers := tmp_path / "helpers"):
        directory.mkdir()
    shutil.copy(PROGRAMS / "ray_versions.py", project)
    (project / "data.txt").write_text(principal)
    (project / "hook.py").write_text("import os\ndef run(): os.environ['HOOKED'] = 'hooked'")
    (helpers / "__init__.py").write_text("NAME = 'package'")
    for each in ("1.0", "2.0"):
        build_wheel(project, "teamlib", each)
    runtime_env = {
        "working_dir": "project",
        "py_modules": ["helpers", build_wheel(tmp_path, "wheeled", version)],
        "pip": ["--no-index", "-f ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}", f"teamlib=={version}"],
        "env_vars": {"GREETING": f"hello {principal}"},
        "worker_process_setup_hook": "hook.run",
    }
    options = ["--submission-id", "versions", "--runtime-env-json", json.dumps(runtime_env)]
    command = ["--", "python", "ray_versions.py"]
    said = ray_job(cluster, principal, "submit", *options, *command, cwd=tmp_path)
    found = [version, version, "package", f"hello {principal}", principal]
    [report] = re.findall(r'^\{"driver.*', said, re.M)
    assert json.loads(report) == {"driver": found, "workers": [[*found, "hooked"]] * nodes}
    assert "Job 'versions' succeeded" in said
    assert report in ray_job(cluster, principal, "logs", "versions")


def test_a_waiting_job_says_why_and_is_stopped_and_deleted(cluster):
    size = ["--metadata-json", '{"prorata.gpus": "64"}']
    ray_job(cluster, "bob", "submit", "--submission-id", "big", "--no-wait", *size, "--", "true")
    assert re.search("PENDING\n.*message: .*gpus", ray_job(cluster, "bob", "status", "big"))
    assert "'big'" in ray_job(cluster, "bob", "list")
    assert "ann has no submission 'big'" in ray_job(cluster, "ann", "stop", "big", code=1)
    assert "Job 'big' was stopped" in ray_job(cluster, "bob", "stop", "big")
    ray_job(cluster, "bob", "delete", "big")
    assert "'big'" not in ray_job(cluster, "bob", "list")


def test_the_sdk(cluster):
    done = run_as(cluster, "bob", "python", "-c", WITH_THE_SDK)
    assert done.returncode == 0, done.stdout
    assert json.loads(done.stdout.splitlines()[-1]) == ["$((1))\n", True, "FAILED", 3]


def test_a_requirement_that_cannot_be_met_fails_the_job_and_says_so(cluster):
    runtime_env = json.dumps({"pip": ["--no-index", "teamlib==3"]})
    said = ray_job(
        cluster, "bob", "submit", "--runtime-env-json", runtime_env, "--", "true", code=1
    )
    assert re.search("runtime_env: pip install failed:.*teamlib==3", said, re.S)


def test_an_oversized_upload_gets_its_line(cluster, tmp_path):
    (tmp_path / "data").write_bytes(os.urandom(70 << 20))
    said = ray_job(cluster, "bob", "submit", "--working-dir", str(tmp_path), "--", "true", code=1)
    assert "the upload passes 30 MiB zipped" in said
