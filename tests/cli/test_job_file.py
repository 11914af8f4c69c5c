from dataclasses import fields

import pytest

from prorata_cli.job_file import read_job_file
from prorata_core.errors import Invalid
from prorata_jobs.options.flags import JobFlags
from prorata_sdk.jobs import JobRequest


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "jobs.yaml").write_bytes(text.encode())
        return read_job_file(tmp_path / "jobs.yaml")

    return read


def test_a_job_has_the_files_options_and_its_own(read, tmp_path):
    text = """
    role: eng
    working-dir: code
    env: {A: 1.10, B: no}
    jobs:
      prep: &shared
        command: python prep.py | tee log
        time_limit: 1:30:00
        preemptible: no
      train:
        <<: *shared
        command: [train, --lr, 1e-3, 010, true]
        role: ads
        after: prep
        replicas: 4
        env: [B=2]
        resource: {seats: 2}
    """
    prep, train = read("\N{BYTE ORDER MARK}" + text.replace("\n", "\r\n")).jobs
    shared = {"time_limit_seconds": 5400, "preemptible": False, "priority": 0, "retries": 0}
    shared |= {"gang": False, "ray": False}
    own = {"name": "prep", "role": "eng", "env": {"A": "1.10", "B": "no"}}
    assert (
        prep.spec == JobRequest(["sh", "-c", "python prep.py | tee log"], {}, **shared, **own).spec
    )
    own = {"name": "train", "role": "ads", "replicas": 4, "env": {"A": "1.10", "B": "2"}}
    command = ["train", "--lr", "1e-3", "010", "true"]
    assert train.spec == JobRequest(command, "seats:2", after=["prep"], **shared, **own).spec
    assert train.working_dir == tmp_path / "code"


def test_jobs_may_be_a_list_and_one_job_needs_no_list(read):
    [listed] = read("jobs:\n- {name: a, command: x}").jobs
    alone = read("name: a\ncommand: x\nschedule: '@daily'\ntime-zone: UTC")
    assert (alone.jobs[0].spec, alone.schedule, alone.time_zone) == (listed.spec, "@daily", "UTC")


@pytest.mark.parametrize("flag", [field.name for field in fields(JobFlags)])
def test_every_flag_of_run_is_a_key(read, flag):
    with pytest.raises(Invalid, match=f"{flag} should be"):
        read(f"command: x\n{flag}: [[]]")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("", "it should be keys with values"),
        ("role: a", "command is missing"),
        ("jobs: {a: {comand: x}}", "job 'a': unknown key 'comand'; did you mean command?"),
        ("jobs: {a: {command: x, schedule: y}}", "belongs at the top"),
        ("jobs:\n a:\n  command: x\n a:\n  command: y", "line 4: found duplicate key"),
        ("jobs: [{name: a, command: x}, {name: a, command: x}]", "job 2: another is named 'a'"),
        ("jobs: [{command: x}]", "job 1: it has no name"),
        ("jobs:\na:\n  command: x", "jobs has no value"),
        ("command: x\nreplicas: two", "replicas should be a whole number, not 'two'"),
        ("command: x\nafter-any: 1\nafter_any: 2", "after_any is given twice"),
        ("command: x\nschedule: */5 * * * *", "put quotes round"),
        ("command: echo\N{NO-BREAK SPACE}hi", "it has non-breaking spaces"),
        ("command: [echo, a: b]", "command should be a list of texts"),
    ],
)
def test_a_wrong_file_gets_one_line_that_names_the_cause(read, text, problem):
    with pytest.raises(Invalid, match=r"jobs\.yaml: ") as refusal:
        read(text)
    assert problem in str(refusal.value)
    assert "\n" not in str(refusal.value)
