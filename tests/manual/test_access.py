"""Reaching into jobs and services, on the shared cluster."""

import pytest

ADDRESS = {"10.0.0.7": "127.0.0.1"}
SERVE = """
from ray import serve

@serve.deployment
def answer(request):
    return "served"

app = answer.bind()
"""
CLIENT = """
import ray
ray.init("ray://127.0.0.1:10001")
print("it has", ray.cluster_resources()["CPU"])
"""


def fetch(user, url):
    return user.until(f"curl --silent --fail --location '{url}'")


@pytest.mark.shows("access.md#getting-in-and-out")
def test_a_shell_a_command_a_port_and_a_file(user, commands):
    user.write("~/bin/nvidia-smi", "#!/bin/sh\necho sees GPU $CUDA_VISIBLE_DEVICES")
    user.run("chmod +x ~/bin/nvidia-smi")
    work = "mkdir out; echo weights > out/model.pt; python -m http.server 6006 --bind 127.0.0.1"
    job = user.submit(f"--gpus 1 -- sh -c '{work}'")
    fetch(user, "http://127.0.0.1:6006/out/model.pt")
    shell, execute, forward, copy = commands
    assert "sees GPU " in user.type(shell, keys="nvidia-smi; exit")
    assert "sees GPU " in user.type(execute, {"7": job})
    address = user.leave_running(forward, {"7": job}).split()[0]
    assert fetch(user, f"http://{address}/out/model.pt") == "weights\n"
    user.type(copy, {"7": job})
    assert user.read("model.pt") == "weights\n"


@pytest.mark.shows("access.md#ports")
def test_a_notebook(user, commands):
    user.run("export JUPYTER_TOKEN=secret")
    user.type_all(commands, ADDRESS)
    assert "Jupyter" in fetch(user, "http://127.0.0.1:8888/tree?token=secret")


@pytest.mark.shows("access.md#a-jobs-ray")
def test_a_jobs_dashboard_and_ray_client(user, commands):
    user.write("train.py", "import time; time.sleep(600)")
    user.type_all(commands)
    assert "Ray Dashboard" in fetch(user, "http://127.0.0.1:8265/")
    assert "it has 1.0" in user.run("python", keys=CLIENT)
    [proxy] = user.host.processes("--mode=proxy")
    assert proxy.environ()["GRPC_ENABLE_FORK_SUPPORT"] == "0"


@pytest.mark.shows("access.md#outputs")
def test_outputs_are_kept(user, commands):
    user.write("train.py", "import os; os.mkdir('model'); open('metrics.json', 'w').write('{}')")
    user.type_all(commands)
    user.run(f"prorata cp {max(int(job['id']) for job in user.json('jobs'))}:metrics.json .")
    assert user.read("metrics.json") == "{}"


@pytest.mark.shows("services.md#services")
def test_a_service(user, commands):
    user.type_all(commands, ADDRESS)
    assert "Directory listing" in fetch(user, "http://127.0.0.1:8080/")


@pytest.mark.shows("services.md#ray-serve")
def test_ray_serve(user, commands):
    user.write("app.py", SERVE)
    user.type_all(commands)
    assert fetch(user, "http://127.0.0.1:8000/") == "served\n"
