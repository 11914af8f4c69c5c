"""A notebook, `ray://`, Ray's dashboard and Ray Serve, each through `prorata forward`."""

import asyncio
import contextlib
import json
import os
import subprocess
import urllib.error
import urllib.request

import aiohttp
import pytest

from prorata_core.ray_glue import loopback
from tests.interop.clients import PROGRAMS
from tests.interop.test_ml import Cluster, python_of

pytestmark = pytest.mark.timeout(900)

PYTHON = "services"
TEAMS = ("ads", "build")


class Team:
    """It has only the master's address and a token."""

    def __init__(self, cluster, name, home):
        self._command, endpoint = cluster.command, cluster.endpoint(name)
        given = {"PRORATA_MASTER": endpoint.address, "PRORATA_TOKEN": endpoint.token}
        self._environment = os.environ | given | {"PRORATA_HOME": str(home)}

    def said(self, options, *command):
        line = self._command(*options.split(), *command)
        done = subprocess.run(
            line, env=self._environment, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    @contextlib.contextmanager
    def service(self, options, *command):
        """Yields the job's id, once it is ready."""
        checks = "--health-interval 1s --health-grace 8m"
        job = self.said(f"run -d {checks} --working-dir {PROGRAMS} {options} --", *command)
        try:
            self.said(f"service {job} --wait")
            yield job
        finally:
            print(self.said(f"logs {job}"), self.said(f"jobs {job}"))
            self.said(f"kill {job}")

    @contextlib.contextmanager
    def forward(self, *arguments):
        line = self._command("forward", *arguments)
        with subprocess.Popen(line, env=self._environment, stdout=subprocess.PIPE) as process:
            try:
                yield process.stdout.readline().decode().strip()
            finally:
                process.terminate()


@pytest.fixture(scope="module")
def teams(tmp_path_factory):
    settings = {
        "roles": {name: {} for name in TEAMS},
        "principals": {name: {"roles": [name]} for name in TEAMS},
    }
    with Cluster(PYTHON, settings, resources="cpus:8;mem:12GiB;disk:4GiB") as cluster:
        yield [Team(cluster, name, tmp_path_factory.mktemp(name)) for name in TEAMS]


def get(address, path="", token=""):
    headers = {"Authorization": f"Bearer {token}"}
    request = urllib.request.Request(f"http://{address}/{path}", headers=headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return response.read().decode()


async def run_a_cell(address, code):
    headers = {"Authorization": "token secret"}
    async with aiohttp.ClientSession(f"http://{address}", headers=headers) as session:
        kernel = await (await session.post("/api/kernels")).json()
        async with session.ws_connect(f"/api/kernels/{kernel['id']}/channels") as socket:
            header = {"msg_id": "1", "msg_type": "execute_request", "version": "5.3"}
            empty = {"parent_header": {}, "metadata": {}, "channel": "shell"}
            content = {"code": code, "silent": False}
            await socket.send_json(empty | {"header": header, "content": content})
            while (message := await socket.receive_json())["msg_type"] != "stream":
                pass
    return message["content"]["text"].strip()


def test_a_notebook(teams):
    line = f"exec {python_of(PYTHON)} -m notebook --no-browser --port $PORT"
    options = "--name lab --mem 1GiB --env JUPYTER_TOKEN=secret --health-check http:/api"
    with teams[0].service(options, "sh", "-c", line) as job, teams[0].forward("lab") as address:
        assert "Jupyter" in get(address, "tree?token=secret")
        cell = "import os; print(os.environ['PRORATA_JOB_ID'])"
        assert asyncio.run(run_a_cell(address, cell)) == job


def test_ray_client_and_the_dashboard(teams, tmp_path):
    team, options = teams[0], "--ray --dashboard --mem 4GiB --health-check cmd:true<up"
    with team.service(options, "sh", "-c", "touch up; sleep 900") as job:
        token = team.said(f"exec {job} -- printenv RAY_AUTH_TOKEN")
        with team.forward(job, "8265") as address:
            assert "Ray Dashboard" in get(address)
            nodes = json.loads(get(address, "nodes?view=summary", token))
            assert len(nodes["data"]["summary"]) == 1
            with pytest.raises(urllib.error.HTTPError, match=r"40[13]"):
                get(address, "nodes?view=summary")
        with team.forward(job, "ray") as address:
            given = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token, "HOME": str(tmp_path)}
            client = subprocess.run(
                [python_of(PYTHON), PROGRAMS / "ray_client.py", address],
                env=os.environ | loopback.VARIABLES | given,
                capture_output=True,
                text=True,
            )
            assert f"ran in job {job}" in client.stdout, client.stderr


def test_two_teams_each_run_ray_serve_on_one_node(teams):
    options = "--ray --cpus 2 --mem 3GiB --name model --restart always --health-check http:/"
    with contextlib.ExitStack() as stack:
        for name, team in zip(TEAMS, teams, strict=True):
            stack.enter_context(team.service(options, "python", "serve_app.py", name))
        for name, team in zip(TEAMS, teams, strict=True):
            with team.forward("model", "8000") as address:
                assert {get(address) for _ in range(20)} == {name}
            found = team.said(f"run -- {python_of(PYTHON)} -m prorata_cli service model")
            assert {get(found) for _ in range(20)} == {name}
