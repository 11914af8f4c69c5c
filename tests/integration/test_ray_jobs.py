"""A job's own Ray: where its files go, which Python it runs in, and a start that goes badly."""

import json
import os
import select
import site
import socket
import subprocess
import sys
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.ports import spare_port

LOOK_AROUND = """
import json, os, ray
ray.init(runtime_env={"working_dir": "."})

@ray.remote(resources={"TPU": 1}, num_cpus=0)
def look():
    return os.listdir(), os.environ["TPU_VISIBLE_CHIPS"], os.environ["OMP_NUM_THREADS"]

logs = os.listdir(os.environ["PRORATA_PRIVATE_DIR"] + "/ray/session/logs")
facts = {"worker": ray.get(look.remote()), "driver": os.listdir(), "logs": "raylet.out" in logs}
print(json.dumps(facts | {"threads": os.environ["OMP_NUM_THREADS"]}))
"""

WHICH_PYTHON = """
import ray, sys
print(sys.prefix, ray.get(ray.remote(lambda: sys.prefix).remote()))
"""

# Every Python of the job runs this first. It holds up or ends one of the raylet's helpers.
SABOTAGE = """
import os, pathlib, sys, time
if any(word.endswith("runtime_env/agent/main.py") for word in sys.orig_argv):
    tries = pathlib.Path(os.environ["PRORATA_PRIVATE_DIR"], "tries")
    with tries.open("a") as file:
        file.write(".")
    {}
"""


@pytest.fixture
def other(tmp_path):
    """A virtual environment that has this one's libraries, and no prorata."""
    venv.create(tmp_path / "other", symlinks=True)
    [packages] = tmp_path.glob("other/lib/*/site-packages")
    (packages / "libraries.pth").write_text(site.getsitepackages()[0])
    script = tmp_path / "other/bin/train"
    script.write_text(f"#!{script.with_name('python')}\n{WHICH_PYTHON}")
    script.chmod(0o755)
    return tmp_path / "other"


def test_nothing_of_ours_lies_in_the_working_directory_and_tpus_are_the_jobs(new_cluster, tmp_path):
    cluster = new_cluster(resources="cpus:4;mem:8GiB;disk:4GiB;TPU:2")
    holder = cluster.ok("run", "--detach", "--resource", "TPU:1", "--", "sleep", "600").strip()
    cluster.until(lambda: cluster.json("jobs", holder)["running"])
    (tmp_path / "look.py").write_text(LOOK_AROUND)
    options = "--ray", "--cpus", "2", "--resource", "TPU:1", "--working-dir", str(tmp_path)
    assert json.loads(cluster.ok("run", *options, "--", "python", "look.py")) == {
        "worker": [["look.py"], "1", "1"],
        "driver": ["look.py"],
        "logs": True,
        "threads": "2",
    }


@pytest.mark.parametrize(
    "command",
    [
        ["{}/bin/python", "-c", WHICH_PYTHON],
        ["{}/bin/train"],
        ["sh", "-c", ". {}/bin/activate; python {}/bin/train"],
    ],
    ids=["named", "console script", "wrapper"],
)
def test_workers_run_in_the_drivers_python(cluster, other, command):
    words = [word.replace("{}", str(other)) for word in command]
    assert cluster.ok("run", "--ray", "--", *words) == f"{other} {other}\n"


@pytest.mark.parametrize(
    ("ray", "words"),
    [("__version__ = '2.9.0'", "has Ray 2.9.0"), ("import nothing", "cannot import Ray")],
)
def test_a_python_with_another_ray_is_refused(cluster, other, ray, words):
    [packages] = other.glob("lib/*/site-packages")
    (packages / "ray.py").write_text(ray)
    run = cluster.prorata("run", "--ray", "--", f"{other}/bin/python", "-c", "pass")
    assert run.returncode == 125
    assert f"{other}/bin/python {words}, and jobs here need Ray 2." in run.stderr.splitlines()[0]


def start_with(sabotage, directory, amounts=None, **variables):
    """Runs what a replica runs, with no cluster round it."""
    (directory / "sitecustomize.py").write_text(SABOTAGE.format(sabotage))
    resources = {"mem": 1536, **(amounts or {})}
    grant = {"resources": resources, "nodes": 1, "driver_defaults": {}, "service": False}
    variables |= {
        "PYTHONPATH": str(directory),
        "PRORATA_PRIVATE_DIR": str(directory / ("private" * 20)),
        "PRORATA_RANK": "0",
        "PRORATA_LEADER": f"127.0.0.1:{spare_port()}",
        "PRORATA_HOST_IP": "127.0.0.1",
        "PRORATA_RAY_TOKEN": "secret",
    }
    command = [
        sys.executable,
        "-m",
        "prorata_jobs.ray_job.replica",
        json.dumps(grant),
        "echo",
        "ran",
    ]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    return run, Path(variables["PRORATA_PRIVATE_DIR"])


def test_a_helper_that_dies_is_tried_again_and_a_slow_one_is_given_time(tmp_path):
    # The raylet's own patience ends at 15 s.
    sabotage = "os._exit(1) if tries.read_text() == '.' else time.sleep(17)"
    run, private = start_with(sabotage, tmp_path)
    assert (run.returncode, run.stdout, run.stderr) == (0, "ran\n", "")
    assert (private / "tries").read_text() == ".."


def test_a_ray_with_tpus_asks_no_metadata_service_about_them(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as proxy, ThreadPoolExecutor() as thread:
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        variables = {"http_proxy": address, "no_proxy": "127.0.0.1"}
        started = thread.submit(start_with, "pass", tmp_path, {"TPU": 4}, **variables)
        requests = []
        while not started.done():
            if select.select([proxy], [], [], 0.05)[0]:
                with proxy.accept()[0] as connection:
                    requests.append(connection.recv(100))
    assert (started.result()[0].stdout, requests) == ("ran\n", [])


def test_a_ray_that_never_starts_is_the_nodes_fault_in_one_line(tmp_path):
    run, private = start_with("os._exit(1)", tmp_path)
    [line] = run.stderr.splitlines()
    assert (run.returncode, run.stdout) == (125, "")
    assert (private / "node-fault").read_text().startswith("the job's Ray did not start in 3 tries")
    assert line.endswith(f"Ray's logs are in {private / 'ray'}")
