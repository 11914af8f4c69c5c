"""PyTorch and Ray's libraries on real clusters, with no flag that their users would not give."""

import json
import re
from pathlib import Path

import psutil
import pytest

from prorata_cluster.scratch import ScratchCluster
from prorata_core.endpoint import is_loopback
from tests.interop.clients import PROGRAMS

ROOT = Path(__file__).parents[2]


def python_of(environment):
    path = ROOT / f".venv-{environment}" / "bin" / "python"
    if not path.exists():
        pytest.fail(f"{path.parents[1]} is missing; run tests/interop/setup-ml")
    return str(path)


class Cluster(ScratchCluster):
    """Of the prorata in another environment, which is not activated."""

    def __init__(self, environment, settings=None, resources="cpus:4;gpus:4;mem:8GiB;disk:4GiB"):
        super().__init__(settings, resources=resources)
        self._python = python_of(environment)

    def command(self, *arguments):
        return [self._python, *super().command(*arguments)[1:]]

    def close(self):
        self.prorata("down")  # Only its own Python can join its Ray.
        super().close()

    def reports(self, options, *command):
        """The lines of JSON that a job prints."""
        run = self.prorata("run", "--working-dir", str(PROGRAMS), *options.split(), "--", *command)
        assert run.returncode == 0, run.stdout + run.stderr
        return [json.loads(x) for x in re.findall(r'^(?:\[\d+\] )?(\{".*\})$', run.stdout, re.M)]


class TestWithTheLibraries:
    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        with Cluster("ml") as cluster:
            yield cluster

    @pytest.mark.parametrize(
        ("options", "launcher", "local_ranks", "threads"),
        [
            ("", "python", [0, 0], 1),
            ("", "torchrun", [0, 0], 1),
            ("--cpus 2 --gpus 2", "torchrun", [0, 1, 0, 1], 1),
        ],
    )
    def test_a_gang_is_one_training(self, cluster, options, launcher, local_ranks, threads):
        program = python_of("ml") if launcher == "python" else launcher
        reports = cluster.reports(f"--gang --replicas 2 {options}", program, "ddp.py")
        reports.sort(key=lambda report: report["rank"])
        assert [report["local_rank"] for report in reports] == local_ranks
        assert {(r["world_size"], r["threads"]) for r in reports} == {(len(local_ranks), threads)}
        assert all(report["weights"] == reports[0]["weights"] for report in reports)

    def test_torchruns_own_flags_win(self, cluster):
        reports = cluster.reports("--gang --replicas 2", "torchrun", "--standalone", "ddp.py")
        assert [report["world_size"] for report in reports] == [1, 1]

    def test_ray_train(self, cluster):
        assert cluster.reports("--ray --cpus 2", "python", "ray_train.py") == [{"workers": 2}]

    def test_ray_tune_and_data(self, cluster):
        reports = cluster.reports("--ray --cpus 2", "python", "ray_tune_and_data.py")
        assert reports == [{"squares": 328_350, "best": 2}]

    def test_all_of_ray_listens_on_loopback_alone(self, cluster):
        hold = "import ray, time; ray.init(); print('{}', flush=True); time.sleep(600)"
        job = cluster.prorata("run", "--detach", "--ray", "--", "python", "-c", hold).stdout.strip()
        with psutil.Popen(
            cluster.command("logs", "-f", job), env=cluster.environment, stdout=-1
        ) as logs:
            assert logs.stdout.readline() == b"{}\n"
            pids = {process.pid for process in cluster.processes("node-1")}
            listening = [c for c in psutil.net_connections() if c.pid in pids and not c.raddr]
            cluster.prorata("kill", job)
        hosts = {c.laddr.ip.removeprefix("::ffff:") for c in listening}
        assert hosts
        assert all(map(is_loopback, hosts)), listening


class TestOnCondaForgesPython:
    """It has no `os.pidfd_open`, a minimal Ray, and another version than the libraries' Python."""

    @pytest.fixture(scope="class")
    @staticmethod
    def cluster():
        with Cluster("conda") as cluster:
            yield cluster

    def test_a_job_runs(self, cluster):
        run = cluster.prorata("run", "--", "sh", "-c", "echo hi; exit 3")
        assert (run.stdout, run.returncode) == ("hi\n", 3)

    def test_a_job_in_another_python_has_its_own_workers_and_state_api(self, cluster):
        [report] = cluster.reports("--ray --replicas 2", python_of("ml"), "ray_state.py")
        assert report == {
            "from_driver": ["Witness"],
            "from_worker": ["Witness"],
            "jobs": 1,
            "without_token": 401,
            "prefix": str(ROOT / ".venv-ml"),
        }

    def test_with_a_minimal_ray_the_state_api_says_what_to_install(self, cluster):
        script = "from ray.util.state import list_actors; list_actors()"
        run = cluster.prorata("run", "--ray", "--", "python", "-c", script)
        assert run.returncode == 1
        assert "ray[default]" in run.stderr.splitlines()[-1]
