"""Published Mesos clients against a real master and agent. `make test-interop` sets them up."""

import os
import shutil
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest

from tests.interop.clients import Runner, client_paths
from tests.mesos_client import Client, LiveAgent

_CONFINED = "PRORATA_INTEROP_CONFINED"


def pytest_configure(config):
    """Start again where only loopback exists, if the host allows: the clients are not our code.

    Where it does not, they have explicit addresses, and one that cannot be told is left out.
    """
    if _CONFINED in os.environ or not shutil.which("unshare"):
        return
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    confine = ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if subprocess.run([*confine, "true"], capture_output=True).returncode == 0:
        pytest_again = [sys.executable, "-m", "pytest", *config.invocation_params.args]
        os.execvpe("unshare", [*confine, *pytest_again], os.environ | {_CONFINED: "1"})


def pytest_report_header():
    confined = _CONFINED in os.environ
    return f"network: {'a namespace with loopback alone' if confined else 'the machine itself'}"


@pytest.fixture
def confined():
    if _CONFINED not in os.environ:
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("it needs a network namespace; install unshare and ip, and allow user namespaces")


@pytest.fixture
def auth():
    return "token"


@pytest.fixture
def master_settings(auth, tmp_path):
    tmp_path.chmod(0o777)
    return {
        "auth": auth,
        "allocation_interval": "0.1s",
        # mesoshttp sees an event only when the next one begins.
        "heartbeat_interval": "0.2s",
        "principals": {"ads-team": {"roles": ["eng"]}},
        "agent": {
            "resources": "cpus:4;mem:4096;disk:4096;ports:[31000-31009]",
            "readable_paths": client_paths(),
            "writable_paths": str(tmp_path),
        },
    }


@pytest.fixture
async def client(master):
    async with Client(master) as client:
        yield client


@pytest.fixture
async def agent(client, tmp_path):
    async with LiveAgent(client, tmp_path / "agent") as agent:
        yield agent


@pytest.fixture
async def run(tmp_path):
    async with AsyncExitStack() as stack:
        yield Runner(tmp_path, stack)
