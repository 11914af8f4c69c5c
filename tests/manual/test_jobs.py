"""Running jobs, on the shared cluster. Small programs stand in for the reader's own."""

import re
import sys
from datetime import date

import pytest

from tests.manual.pages import ROOT, blocks_in

RAY_SCRIPT = """
import ray
ray.init()
print("it has", *(ray.cluster_resources().get(name, 0) for name in ("CPU", "GPU")))
"""
IMAGE = """
import pathlib, tempfile
from tests.images.python_layer import python_layer
from tests.images.registry import Registry, busybox, layer
public, private = (Registry(pathlib.Path(tempfile.mkdtemp()), private=p) for p in (False, True))
public.push("library/python", busybox(), python_layer(), layer({"mark": b"inside"}), tag="3.12")
print(public.address, private.address)
"""


@pytest.mark.shows("jobs.md#jobs")
def test_first_jobs(user, commands):
    user.write("train.py", "import os; print('trained in', os.environ['PRORATA_ROLE'])")
    printed = user.type_all(commands)
    assert "trained in eng/ads" in printed
    assert set(re.findall(r"shard (\d)", printed)) == set("0123456789")


@pytest.mark.shows("jobs.md#pytorch")
def test_each_form_of_a_gang_has_eight_ranks(user, commands):
    user.write("train.py", "import os; print('rank {RANK} of {WORLD_SIZE}'.format(**os.environ))")
    for command in commands:
        assert sorted(re.findall(r"rank (\d) of 8", user.type(command))) == list("01234567")


@pytest.mark.shows("jobs.md#why-a-job-waits")
def test_why_a_job_waits(user, commands):
    user.run("prorata role set eng --limit cpus:80")
    user.submit("--role eng --cpus 40 --replicas 5 -- sleep 600")
    job = user.submit("--role eng --cpus 40 -- true")
    user.until("prorata tasks --role eng | grep -c running | grep 2")
    user.type_all(commands, {"12": job})
    user.run("prorata role set eng --limit none")


@pytest.mark.shows("jobs.md#ray-scripts")
def test_a_ray_script_has_its_grant(user, commands):
    user.write("train.py", RAY_SCRIPT)
    assert "it has 4.0 0" in user.type_all(commands)


@pytest.mark.shows("ray-jobs.md")
def test_rays_own_client(user, commands):
    user.write("train.py", RAY_SCRIPT)
    assert "it has 4.0 8.0" in user.type_all(commands, {"...": "$(<~/.prorata/tokens/ads-team)"})


@pytest.mark.shows("pipelines.md#pipelines-and-control-of-the-queue")
def test_a_sweep_is_run_again_where_it_failed(user, commands):
    user.write("prep.py", "")
    fails_once = "os.environ['PRORATA_RANK'] == '7' and not os.path.exists('/mnt/failed')"
    user.write(
        "trial.py", f"import os\nif {fails_once}: os.mkdir('/mnt/failed'); exit(1)\nprint(1)"
    )
    assert user.type_all(commands).splitlines().count("[7] 1") == 1


@pytest.mark.shows("pipelines.md#dependencies")
def test_a_dependency_fails(user, commands):
    first = user.submit("--name prep -- false")
    second = user.submit(f"--after {first} -- true")
    user.run(f"prorata wait {second}", exit_code=125)
    user.type_all(commands, {"1": first, "2": second})


@pytest.mark.shows("pipelines.md#schedules")
def test_schedules(user, commands):
    user.write("train.yaml", blocks_in("pipelines.md#a-file-of-jobs", "yaml")[0].text)
    user.type_all(commands)
    crons = {job["schedule"]["cron"] for job in user.json("schedules")}
    assert crons == {"30 2 * * 1-5", "0 0 * * *"}


@pytest.mark.shows("pipelines.md#control-of-the-queue")
def test_filters_pick_jobs(user, commands):
    user.run("export PRORATA_TOKEN=$(<~/.prorata/tokens/ads-team)")
    job = user.submit("--name sweep --constraint nowhere -- true")
    user.run("unset PRORATA_TOKEN")
    hold, update, kill = commands
    user.type_all([hold, update])
    assert [user.json(f"jobs {job}")[key] for key in ("reason_code", "priority")] == ["held", 10]
    user.type(kill)
    assert user.json(f"jobs {job}")["state"] == "killed"


@pytest.mark.shows("unreachable.md#leases")
def test_a_job_with_a_lease(user, commands):
    user.write("train.py", "print('trained')")
    assert "trained" in user.type_all(commands)


@pytest.mark.shows("bookings.md")
def test_a_job_runs_in_its_booking(user, commands):
    user.write("train.py", "import os; print(os.environ['PRORATA_ROLE'])")
    words = {"+10m": "+3s", "2030-02-01T09:00": f"{date.today().year + 1}-02-01T09:00"}
    assert user.type_all(commands, words).count("] ml/train\n") == 8


@pytest.mark.shows("providers.md")
def test_a_job_takes_a_seat(user, commands):
    user.type_all(commands)


@pytest.mark.shows("volumes.md")
def test_a_volume_outlives_a_job(user, commands):
    user.type_all(commands)


@pytest.mark.shows("containers.md")
def test_an_image_and_a_login(user, commands):
    public, private = user.run(f"PYTHONPATH={ROOT} {sys.executable}", keys=IMAGE).split()
    mirror = f'[[registry]]\nprefix = "docker.io"\nlocation = "{public}"\ninsecure = true\n'
    (user.host.disk / "etc/containers").mkdir(exist_ok=True)
    (user.host.disk / "etc/containers/registries.conf").write_text(mirror)
    user.write("train.py", "print(open('/mark').read())")
    run, login = commands
    assert "inside" in user.type(run)
    answers = "--username ann --password-stdin --tls-verify=false"
    user.type(login, {"registry.example.com": private}, plus=answers, keys="secret")
    assert user.run("stat --format %a /etc/prorata/ads-team.json") == "600\n"
