"""Two principals on a real cluster: what A's jobs try fails, and B's job runs on."""

import json
import os
import sys

import pytest
import trustme

from tests.integration.conftest import Cluster
from tests.ordinary_user import run_again_as_ordinary_user

SETTINGS = {
    "principals": {"ann": {"roles": ["a"]}, "bob": {"roles": ["b"], "user": "daemon"}},
    # The home, the settings and Ray's files all lie there, so only being hidden hides them.
    "agent": {"readable_paths": ["."], "writable_paths": ["results"]},
    "tls": {"cert": "master.pem", "key": "master.key", "ca": "ca.pem"},
}
BOBS_SCRIPT = """
import os, pathlib, sys, time, ray
ray.init()
pathlib.Path("notes").write_text("private")
pathlib.Path(sys.argv[1]).with_name("head").write_text(os.environ["PRORATA_LEADER"])
print("bob's output", flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.1)
print(ray.get(ray.remote(lambda: "still here").remote()))
"""
GANG = """
import os, socket, time
host, port = os.environ["PRORATA_LEADER"].rsplit(":", 1)
if os.environ["PRORATA_RANK"] == "0":
    print("met", socket.create_server((host, int(port))).accept()[0].recv(9).decode())
else:
    while (link := socket.socket()).connect_ex((host, int(port))):
        time.sleep(0.1)
    link.send(b"gpu " + os.environ["CUDA_VISIBLE_DEVICES"].encode())
"""
TRAINING = """
import multiprocessing, os, subprocess, sys, zipfile
from multiprocessing.shared_memory import SharedMemory

def load(name):
    batch = SharedMemory(name)
    batch.buf[:5] = b"batch"

if __name__ == "__main__":
    with zipfile.ZipFile("net-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("net.py", "print('installed')")
        wheel.writestr("net-1.dist-info/METADATA", "Name: net\\nVersion: 1\\n")
        wheel.writestr("net-1.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("net-1.dist-info/RECORD", "")
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", "env"])
    pip = sys.executable, "-m", "pip", "--python", "env/bin/python"
    subprocess.check_call([*pip, "install", "-q", "--no-index", wheel.filename])
    subprocess.check_call(["env/bin/python", "-c", "import net"])
    shared = SharedMemory(create=True, size=100 << 20)
    with multiprocessing.get_context("spawn").Pool(1) as loaders:
        loaders.map(load, [shared.name])
    for path in "data/model", sys.argv[1]:
        with open(path, "wb") as file:
            file.write(shared.buf[:5])
    shared.unlink()
"""
FROM_A_WORKER = """
import subprocess, ray
submit = ["prorata", "run", "--cpus", "0.1", "--", "cat", "%s"]
print(ray.get(ray.remote(lambda: subprocess.check_output(submit, text=True)).remote()))
"""


@pytest.fixture(scope="module")
def teams():
    made = Cluster(SETTINGS, resources="cpus:4;gpus:2;mem:8GiB;disk:4GiB")
    made.directory.chmod(0o755)
    (made.directory / "results").mkdir()
    (made.directory / "results").chmod(0o777)
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(made.directory / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(made.directory / "master.pem")
    certificate.private_key_pem.write_to_path(made.directory / "master.key")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_TMPDIR", str(made.directory))
        with made:
            yield made


def as_principal(cluster, name, *arguments):
    token = cluster.endpoint(name).token if name != "admin" else cluster.endpoint().token
    return cluster.ok(*arguments, PRORATA_TOKEN=token)


def possible(cluster, name, deeds):
    """Those of the shell commands that succeed in a job of that principal's."""
    lines = (f"({deed}) > /dev/null 2>&1 && echo {n}" for n, deed in enumerate(deeds))
    script = "\n".join([*lines, "true"])
    done = as_principal(cluster, name, "run", "--role", "a", "--", "sh", "-c", script)
    return [deeds[int(n)] for n in done.split()]


@pytest.mark.timeout(900)
def test_all_of_this_holds_on_an_ordinary_users_cluster():
    run_again_as_ordinary_user(__file__)


@pytest.mark.timeout(600)
def test_one_principals_jobs_cannot_reach_anothers_or_the_cluster_itself(teams):
    home, release = teams.home.path, teams.directory / "results/go"
    options = "--role", "b", "--ray", "--env", "KEY=hush", "--detach"
    bobs = as_principal(teams, "bob", "run", *options, "--", "python", "-c", BOBS_SCRIPT, release)
    bobs = bobs.split()[0]
    teams.until(lambda: "bob's output" in teams.prorata("logs", bobs).stdout, 200)
    [agent] = teams.agents().values()
    [sandbox] = home.glob("agents/*/sandboxes/job-*")
    work, ray_directory = sandbox.parents[1], teams.record.ray_directory

    bare = f"env -i PRORATA_HOME={home} {sys.executable} -m prorata_cli"
    harmless = [
        f"{bare} logs {bobs}",
        f"cat {home}/token",
        f"cat {home}/tokens/*",
        f"find {home}/state -type f -readable | grep .",
        f"grep -r output {work}/output",
        f"grep principals {teams.config}",
        f"grep KEY {teams.directory}/master.key",
        f"cat {sandbox}/notes",
        f"cat {work}/private/{sandbox.name}/ray/token",
        f"cat {ray_directory}/token",
        f"find {ray_directory} -type s | grep .",
        f"test -S {work}/supervisor-*.sock",
        "grep -as 'KEY=hus[h]' /proc/[0-9]*/environ | grep -a .",
        "grep -las 'still her[e]' /proc/[0-9]*/cmdline | grep .",
        f"kill -0 {agent['pid']}",
    ]
    harmful = [
        f"prorata logs {bobs}",
        f"{bare} kill {bobs}",
        f"prorata kill {bobs}",
        f"env -u PRORATA_TOKEN_FILE PRORATA_HOME={home} prorata kill {bobs}",
        f"{bare} run --role b --detach -- true",
        "prorata run --role b --detach -- true",
        f"test -w {sys.prefix}",
    ]
    assert set(possible(teams, "admin", harmless)) == set(harmless)
    own = "prorata run --role a -- true"
    assert possible(teams, "ann", [*harmless, *harmful, own, "kill -KILL $PPID; false"]) == [own]

    head = release.with_name("head").read_text()
    join = "run", "--", sys.executable, "-c", f"import ray; ray.init({head!r})"
    refused = teams.prorata(*join, PRORATA_TOKEN=teams.endpoint("ann").token)
    assert (refused.returncode, "AuthenticationError" in refused.stderr) == (1, True), (
        refused.stderr
    )

    # A token file that is added now is hidden too, and bob's job does not notice.
    (token_file := teams.directory / "cy.token").write_text("the-token-of-cy-itself")
    settings = json.loads(teams.config.read_text())
    settings["principals"]["cy"] = {"roles": ["a"], "token_file": str(token_file)}
    teams.config.write_text(json.dumps(settings))
    teams.up()
    assert possible(teams, "ann", [f"grep token {token_file}"]) == []

    release.touch()
    assert teams.prorata("wait", bobs).returncode == 0
    assert teams.ok("logs", bobs) == "bob's output\nstill here\n"
    [job] = [job for job in teams.json("jobs") if job["id"] == bobs]
    assert job["restarts"] == 0


def test_an_isolated_gang_meets_and_has_its_gpus_and_status_names_the_mechanism(teams):
    options = "--role", "a", "--replicas", "2", "--gang", "--gpus", "1"
    met = as_principal(teams, "ann", "run", *options, "--", sys.executable, "-c", GANG)
    assert met in ("[0] met gpu 0\n", "[0] met gpu 1\n")
    mechanism = "namespaces" if os.geteuid() else "Unix users and namespaces"
    [line] = [line for line in teams.ok("status").splitlines() if line.startswith("Isolation")]
    assert line.split(maxsplit=1)[1].strip() == mechanism


@pytest.mark.timeout(600)
def test_a_job_trains_as_ever_and_a_ray_worker_submits_the_next_as_its_owner(teams):
    model = teams.directory / "results/model"
    (teams.directory / "project").mkdir()
    (teams.directory / "project/train.py").write_text(TRAINING)
    as_principal(teams, "ann", "volumes", "create", "data", "--size", "10MiB")
    run = "run", "--volume", "data", "--working-dir", "project", "--", "python", "train.py", model
    assert as_principal(teams, "ann", *run) == "installed\n"
    assert as_principal(teams, "ann", *run[:3], "--", "cat", "data/model") == "batch"

    script = FROM_A_WORKER % model
    assert as_principal(teams, "ann", "run", "--ray", "--", "python", "-c", script) == "batch\n"
    [submitted] = [job for job in teams.json("jobs") if job["command"] == ["cat", str(model)]]
    assert (submitted["owner"], submitted["role"]) == ("ann", "a")
