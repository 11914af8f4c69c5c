"""Real clusters, started by the real `prorata up`.

They keep Ray on loopback by their own settings, and have homes and ports of their own.
"""

import contextlib
import io
import json
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest

from prorata_cli.main import run
from prorata_cluster.scratch import ScratchCluster

SHARED_SETTINGS = {
    "reclaim_grace": "2s",
    "agent": {"kill_grace": "2s"},
    "roles": {
        "eng": {"weight": 3},
        "eng/ads": {"weight": 2},
        "eng/build": {"weight": 1},
        "sales": {"guarantee": {"cpus": 2}, "bookable": True},
    },
    "principals": {"ads-team": {"roles": ["eng/ads"]}, "sales-team": {"roles": ["sales"]}},
    "providers": [
        {"name": "solver", "type": "pool", "scope": "external", "resources": {"solver_seats": 2}},
        {
            "name": "scratch",
            "type": "directory",
            "scope": "external",
            "path": "scratch",
            "capacity": "1GiB",
        },
    ],
}


def wait_until(condition: Callable[[], object], timeout_seconds: float = 60):
    """Returns the first true value of `condition`."""
    deadline = time.monotonic() + timeout_seconds
    pause_seconds = 0.02
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still {value!r} after {timeout_seconds} s"
        time.sleep(pause_seconds)
        pause_seconds = min(pause_seconds * 1.5, 0.5)
    return value


class Cluster(ScratchCluster):
    until = staticmethod(wait_until)

    def __init__(self, settings=None, nodes=1, resources="cpus:2;mem:2GiB;disk:4GiB"):
        if nodes == 1:
            # The usual ports are left to the shared cluster, whose jobs run at the same time.
            worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
            first = 21_000 + 200 * worker
            resources += f";ports:[{first}-{first + 199}]"
        super().__init__(settings, nodes, resources)

    def ok(self, *arguments: str, **variables: str) -> str:
        """The output of a command that must succeed."""
        result = self.prorata(*arguments, **variables)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def refused(self, *arguments: str, **variables: str) -> str:
        """The one line of a command that must fail."""
        result = self.prorata(*arguments, **variables)
        assert result.returncode != 0, result.stdout
        [line] = result.stderr.splitlines()
        return line

    def json(self, *arguments: str):
        """In this process, except for `up`: tests poll with it, and starting Python is slow."""
        if arguments[0] == "up":
            return super().json(*arguments)
        with (
            mock.patch.dict(os.environ, self.environment, clear=True),
            contextlib.redirect_stdout(io.StringIO()) as printed,
            ThreadPoolExecutor() as thread,  # A command runs an event loop, and so may the test.
        ):
            assert thread.submit(run, [*arguments, "--json"]).result() == 0
        return json.loads(printed.getvalue())

    def agents(self) -> dict[str, dict]:
        """What `prorata agents --all` says of each, by node name."""
        return {agent["name"]: agent for agent in self.json("agents", "--all")}

    def until_agent(self, name: str, state: str) -> dict:
        return self.until(lambda: (a := self.agents().get(name)) and a["state"] == state and a)


@pytest.fixture(scope="session")
def cluster() -> Iterator[Cluster]:
    """Three nodes of 4 CPUs, 8 GiB and 4 GiB of disk. Leave it as you found it."""
    shared = Cluster(SHARED_SETTINGS, nodes=3, resources="cpus:4;mem:8GiB;disk:4GiB")
    (shared.directory / "scratch").mkdir()
    with shared:
        yield shared


@pytest.fixture
def new_cluster() -> Iterator[Callable[..., Cluster]]:
    """Makes a cluster from the arguments of `ScratchCluster`, and clears it away afterwards.

    With `up=False` it is only prepared.
    """
    made = []

    def make(*arguments, up: bool = True, **keywords) -> Cluster:
        made.append(Cluster(*arguments, **keywords))
        if up:
            made[-1].up()
        return made[-1]

    yield make
    for own in made:
        own.close()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items: list[pytest.Function]) -> None:
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker("ray")
            # Tests that share a cluster run in one worker, so that it is started once.
            group = "shared" if "cluster" in item.fixturenames else item.path.stem
            item.add_marker(pytest.mark.xdist_group(group))
