"""The output of Slurm's `sacct`, in the forms that its versions and options give it."""

import pytest

from prorata_core.errors import Invalid
from prorata_core.resources import Quantities
from prorata_sim.trace.csv_jobs import read_csv

T0, T1, T2 = (f"2026-03-01T{time}" for time in ("10:00:00", "10:00:05", "10:00:20"))
HEADER = "JobID|JobName|Account|User|Submit|Start|End|Elapsed|State|NCPUS|NNodes|ReqMem\n"
JOB = f"1|train|ml|ann|{T0}|{T1}|{T2}|00:00:15|COMPLETED|4|1|2800Mc\n"
STEPS = "".join(
    f"1.{step}|{step}|ml||{T1}|{T1}|{T2}|00:00:15|COMPLETED|4|1|2800Mc\n"
    for step in ("batch", "extern", "0", "interactive")
)


@pytest.fixture
def read(tmp_path):
    """Returns each job's duration, role, shape and tasks; and the remarks."""

    def read(text, *columns):
        (tmp_path / "sacct.txt").write_text(text)
        workload = read_csv(tmp_path / "sacct.txt", "utf-8", None, columns)
        return [job[1:5] for job in workload.jobs], workload.remarks

    return read


TRAIN = (15, "ml/ann", Quantities.parse("cpus:4;mem:11200"), 1)
SAME = {
    "-P": HEADER + JOB + STEPS,
    "-p": (HEADER + JOB + STEPS).replace("\n", "|\n"),
    "--delimiter": (HEADER + JOB + STEPS).replace("|", ","),
    "JobIDRaw": HEADER.replace("JobID", "JobIDRaw") + JOB + STEPS,
    "no id": "".join(
        line.partition("|")[2] for line in (HEADER + JOB + STEPS).splitlines(keepends=True)
    ),
    "a header in words": HEADER.replace("ReqMem", "Req Mem") + JOB + STEPS,
    "SLURM_TIME_FORMAT=%s": HEADER + JOB.replace(T0, "1772359200") + STEPS,
    "an array's task": (HEADER + JOB + STEPS).replace("\n1", "\n7_12"),
    "ElapsedRaw": (HEADER + JOB + STEPS).replace("Elapsed", "ElapsedRaw").replace("00:00:15", "15"),
    "no Elapsed": (HEADER + JOB + STEPS).replace("Elapsed|", "").replace("00:00:15|", ""),
    "an Elapsed that sacct cannot show": HEADER + JOB.replace("00:00:15", "INVALID") + STEPS,
    "a bar in a name": HEADER + JOB.replace("train", "a|b|c") + STEPS,
    "a bar in a name, and -p": (HEADER + JOB.replace("train", "a|b") + STEPS).replace("\n", "|\n"),
    "a quote in a name": HEADER + JOB.replace("train", '"train') + STEPS,
    "the clocks went back": HEADER + JOB.replace(T2, "2026-03-01T09:00:20") + STEPS,
}


@pytest.mark.parametrize("text", SAME.values(), ids=SAME)
def test_a_job_is_read_once_and_its_steps_are_left_out(read, text):
    assert read(text) == ([TRAIN], {"left out, being steps of jobs": 4})


@pytest.mark.parametrize(
    ("fields", "cells", "shape", "nodes"),
    [
        ("NCPUS|NNodes|ReqMem", "8|2|2Gc", "cpus:4;mem:8GiB", 2),
        ("NCPUS|NNodes|ReqMem", "8|2|62.50Gn", "cpus:4;mem:64000", 2),
        ("AllocCPUS|AllocNodes|ReqMem", "8|2|16G", "cpus:4;mem:8GiB", 2),
        ("ReqCPUS|NNodes|ReqMem", "4096|2K|0?", "cpus:2", 2048),
        ("NCPUS|ReqMem", "8|0n", "cpus:8", 1),
        ("AllocTRES", "billing=9,cpu=8,gres/gpu=4,mem=1T,node=2", "cpus:4;gpus:2;mem:512GiB", 2),
        ("AllocTRES", "cpu=1,gres/gpu:a100=2,gres/gpu=2,gres/gpumem=9G,node=1", "cpus:1;gpus:2", 1),
        ("ReqTRES", "cpu=1,gres/gpu:a100=2,gres/gpu:t4=1,mem=256", "cpus:1;gpus:3;mem:256", 1),
        ("ReqTRES|AllocTRES", "cpu=1,mem=1G,node=1|cpu=2,mem=2G,node=1", "cpus:2;mem:2GiB", 1),
        ("NCPUS|NNodes|AllocGRES", "2|2|gpu:v100:8", "cpus:1;gpus:4", 2),
        ("NCPUS|NNodes|ReqGRES", "2|2|gpu:4,mps:9", "cpus:1;gpus:4", 2),
    ],
)
def test_a_job_is_a_task_for_each_of_its_nodes(read, fields, cells, shape, nodes):
    jobs, _ = read(f"JobID|Submit|Elapsed|{fields}\n1|{T0}|2-03:04:05|{cells}\n")
    assert jobs == [(183_845, "*", Quantities.parse(shape), nodes)]


@pytest.mark.parametrize(
    "row",
    [
        f"2|x|ml|bo|{T0}|Unknown|Unknown|00:00:00|PENDING|4|1-4|1Gn",
        f"2_[1-99%4]|x|ml|bo|{T0}|Unknown|Unknown|00:00:00|PENDING|4|1|1Gn",
        f"2|x|ml|bo|{T0}|None|{T1}|00:00:00|CANCELLED by 1000|0|1|1Gn",
        f"2|x|ml|bo|{T0}|{T1}|{T1}|00:00:00|CANCELLED by 1000|4|1|1Gn",
    ],
)
def test_a_job_that_never_ran_is_left_out(read, row):
    assert read(HEADER + JOB + row) == ([TRAIN], {"left out, having never run": 1})


def test_a_job_that_failed_at_once_did_run(read):
    jobs, remarks = read(f"{HEADER}2|x|ml|ann|{T0}|{T1}|{T1}|00:00:00|FAILED|4|1|2800Mc")
    assert (jobs, remarks) == ([(0, *TRAIN[1:])], {})


@pytest.mark.parametrize("elapsed", [True, False])
def test_a_job_that_still_runs_lasts_as_long_as_it_has(read, elapsed):
    text = f"{HEADER}{JOB}2|x|ml|ann|{T0}|{T1}|Unknown|00:00:15|RUNNING|4|1|2800Mc"
    if not elapsed:
        text = text.replace("Elapsed|", "").replace("00:00:15|", "")
    assert read(text) == ([TRAIN] * 2, {"still running, taken to end when the trace does": 1})


def test_the_parts_of_a_heterogeneous_job_are_jobs(read):
    parts = "".join((JOB + STEPS).replace("1", f"9+{n}", 1) for n in (0, 1))
    jobs, remarks = read(HEADER + parts.replace("\n1.0", "\n9+1.0+1"))
    assert jobs == [TRAIN] * 2
    assert remarks["in heterogeneous jobs, whose parts start on their own"] == 2


def test_joined_outputs_count_a_job_once_and_a_requeued_one_for_each_run(read):
    unfinished = JOB.replace(f"{T2}|00:00:15|COMPLETED", "Unknown|00:00:03|RUNNING")
    jobs, remarks = read(HEADER + unfinished + HEADER + JOB + JOB.replace(T1, T2))
    assert (jobs, remarks["left out, being repeated further down"]) == ([TRAIN] * 2, 1)


def test_a_resource_that_is_not_replayed_is_mentioned(read):
    _, remarks = read(f"JobID|Submit|Elapsed|AllocTRES\n1|{T0}|00:00:01|cpu=1,node=1,license/x=1")
    assert remarks == {"with 'license/x', which is not replayed": 1}


def test_columns_can_be_named_and_steps_are_still_left_out(read):
    assert read(HEADER + JOB + STEPS, "role=Account")[0] == [(15, "ml", *TRAIN[2:])]
    jobs, _ = read(HEADER + JOB + STEPS, "cpus=NCPUS/2")
    assert jobs == [(15, "*", Quantities.parse("cpus:2"), 1)]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("JobID|JobName|Partition|AllocCPUS|State|ExitCode\n", "without Submit or Elapsed; run"),
        ("Account|Submit|Elapsed|NCPUS\n", "without JobID"),
        (HEADER + JOB.replace("2800Mc", "lots"), "line 2: mem is 'lots'"),
        (HEADER + JOB.replace("|4|", "|2.5|"), "line 2: the number of CPUs is '2.5'"),
        (HEADER + JOB.replace(T0, "Ystday 10:00"), "line 2: submit is 'Ystday 10:00'"),
        (HEADER + JOB.replace(T0, "46082.4167"), "line 2: .* not seconds since 1970"),
        (f"JobID|JobName|Submit|Comment|Elapsed|NCPUS\n1|a|b|{T0}|c|1|1", "line 2: it has 7 cells"),
    ],
)
def test_what_cannot_be_read_is_refused_with_the_cause(read, text, complaint):
    with pytest.raises(Invalid, match=complaint):
        read(text)


@pytest.mark.parametrize(
    ("field", "cell", "seconds"),
    [
        ("Timelimit", "1-02:00:00", 26 * 3600),
        ("Timelimit", "30:00", 1800),
        ("TimelimitRaw", "90", 5400),
        ("Timelimit", "UNLIMITED", None),
        ("TimelimitRaw", "Partition_Limit", None),
        ("Timelimit", "00:00:00", None),
    ],
)
def test_a_job_has_its_time_limit_priority_and_user(tmp_path, field, cell, seconds):
    path = tmp_path / "sacct.txt"
    path.write_text(f"{HEADER.strip()}|{field}|Priority\n{JOB.strip()}|{cell}|4294901759\n")
    [job] = read_csv(path, "utf-8", None, ["role=Account"]).jobs
    assert (job.role, job.owner) == ("ml", "ann")
    assert (job.time_limit_seconds, job.priority) == (seconds, 4294901759)
