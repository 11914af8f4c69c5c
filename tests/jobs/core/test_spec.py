import io
import math
import os
import zipfile

import pytest

from prorata_core.containers import IMAGES_LABEL
from prorata_core.errors import Invalid, OverLimit
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core.spec import Requirements, checked_spec
from prorata_sdk.jobs import working_dir


@pytest.mark.parametrize(("ray", "mem"), [(False, 256), (True, 1536)])
def test_a_replica_has_a_default_size(ray, mem):
    spec = checked_spec(Spec(command=["true"], ray=ray))
    assert dict(spec.resources.amounts) == {"cpus": 1, "mem": mem}


def test_a_job_with_an_image_needs_an_agent_that_runs_images():
    spec = checked_spec(Spec(command=["true"], image="python:3.12", constraints=["zone=a"]))
    assert Requirements.of(spec).constraints == (IMAGES_LABEL, "zone=a")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"image": ""}, "does not name an image"),
        ({"image": "oci:/srv/image"}, "push it to a registry"),
        ({"command": []}, "no command"),
        ({"command": ["a\0b"]}, "NUL"),
        ({"command": ["x" * 200_000]}, "128 KiB"),
        ({"environment": {"A=B": ""}}, "cannot name"),
        ({"outputs": ["*.pt"]}, "is a pattern"),
        ({"outputs": ["slurm-%j.out"]}, "is a pattern"),
        ({"outputs": ["out-$PRORATA_RANK"]}, "is a pattern"),
        ({"replicas": 0}, "use 1 to"),
        ({"replicas": 2**31}, "use 1 to"),
        ({"min_replicas": 1}, "add --ray"),
        ({"ray": True, "min_replicas": 2}, "raise --replicas"),
        ({"ray": True, "resources": {"amounts": {"mem": 300}}}, "more memory"),
        ({"resources": {"amounts": {"gpus": 1.5}}}, "less than 1"),
        ({"resources": {"amounts": {"TPU": 0.5}}}, "whole number"),
        ({"ray": True, "resources": {"amounts": {"gpus": 0.5}}}, "whole number"),
        ({"same": "rack", "spread": "zone"}, "keep one"),
        ({"same": "rack=a"}, "name alone"),
        ({"spread": "r" * 300}, "too long"),
        ({"resources": {"amounts": {"cpus": math.nan}}}, "cpus is nan"),
        ({"resources": {"amounts": {"cpus": 0, "mem": 0}}}, "no resources"),
        ({"time_limit_seconds": math.nan}, "time limit"),
        ({"role": "a//b"}, "empty part"),
        ({"booking": "demo", "preemptible": True}, "not borrowed"),
        ({"constraints": ["=x"]}, "cannot read the constraint"),
        ({"constraints": ["zone~("]}, "RE2"),
        ({"constraints": ["zone=" + "a" * 100_000]}, "give fewer"),
        ({"volumes": [{"volume_id": "data", "path": "../out"}]}, "leave the sandbox"),
        ({"volumes": [{"volume_id": "a"}, {"volume_id": "b", "path": "./a/"}]}, "two volumes"),
    ],
)
def test_a_bad_job_is_refused_with_the_cause(fields, words):
    with pytest.raises((Invalid, OverLimit), match=words):
        checked_spec(Spec(**{"command": ["true"]} | fields))


def test_a_working_directory_has_the_same_bytes_whenever_it_is_packed(tmp_path):
    for name in ("run.sh", "src/a.py", "src/a.log", ".git/HEAD", "env/pyvenv.cfg", "data/x"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    (tmp_path / "src/loop").symlink_to(tmp_path)
    (tmp_path / "dangling").symlink_to("nowhere")
    packed = working_dir.pack(tmp_path, ["*.log", "./data/"])
    assert zipfile.ZipFile(io.BytesIO(packed)).namelist() == ["run.sh", "src/", "src/a.py"]
    os.utime(tmp_path / "run.sh", (0, 0))
    assert working_dir.pack(tmp_path, ["*.log", "data"]) == packed


def test_a_huge_working_directory_is_refused_before_it_is_read(tmp_path):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(OverLimit, match="--exclude"):
        working_dir.pack(tmp_path)
