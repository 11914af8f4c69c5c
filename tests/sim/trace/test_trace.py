import gzip
import json
from pathlib import Path

import pytest

from prorata_cli.main import run
from prorata_core import limits

EXAMPLE = Path(__file__).parents[3] / "examples" / "traces" / "jobs.csv"
CLEAN = "submit,duration,role,cpus\n0,100,a,1.5\n0,100,b,2\n50,100,a,2\n"


@pytest.fixture
def replay(tmp_path, capsys):
    """Returns the JSON, or the one line of the refusal."""

    def replay(content, *options, name="trace.csv", **files):
        for file, text in {name: content, **files}.items():
            (tmp_path / file).write_bytes(text if isinstance(text, bytes) else text.encode())
        options = [str(tmp_path / o) if o in files else o for o in map(str, options)]
        code = run(["sim", "trace", str(tmp_path / name), "--json", *options])
        out, err = capsys.readouterr()
        if code:
            [line] = err.splitlines()
            return line
        return json.loads(out)

    return replay


def swf(*jobs, header="; MaxProcs: 4\n"):
    """Each job is its submit time, run time, processors, user and group."""
    row = "{0} {1} -1 {2} {3} -1 -1 -1 -1 -1 1 {4} {5} -1 -1 -1 -1 -1\n"
    return header + "".join(row.format(number, *job) for number, job in enumerate(jobs))


def backlog(*roles):
    return "submit,duration,role,cpus\n" + "".join(f"0,100,{r},1\n" for r in roles) * 120


def test_a_small_log_comes_out_as_worked_by_hand(replay):
    # The first job fills the machine until 100; the second waits 90 and ends at 200.
    log = swf((0, 100, 4, 1, 1), (10, 100, 2, 2, 1), (150, 0, 1, 3, 2), (20, -1, 1, 1, 1))
    result = replay(gzip.compress(log.encode()), name="log.swf.gz")
    assert (result["jobs"], result["completed"], result["makespan_seconds"]) == (3, 3, 200)
    assert result["utilisation"] == (4 * 100 + 2 * 100) / (4 * 200)
    assert result["roles"]["group1/user2"]["wait_seconds"]["max"] == 90
    assert result["roles"]["group1"]["jobs"] == 2
    assert list(result["remarks"].values()) == [1]


def test_a_job_wider_than_a_node_runs_as_a_gang(replay):
    result = replay(swf((0, 100, 1, 1, 1), (1, 100, 4, 1, 1)), "--nodes", 2, name="log.swf")
    assert (result["completed"], result["makespan_seconds"]) == (2, 200)


SPREAD = "larger than any node, and spread over several as a gang"


@pytest.mark.parametrize("nodes", ["8,64,2", "8,64,1\n4,32,2", "8,16,5"])
def test_a_csv_job_larger_than_any_node_runs_as_a_gang(replay, nodes):
    jobs = "submit,duration,gpus,cpus\n0,100,16,64\n0,100,8,1\n"
    result = replay(jobs, "--node-list", "n.csv", **{"n.csv": f"gpus,cpus,count\n{nodes}\n"})
    assert (result["completed"], result["remarks"]) == (2, {SPREAD: 1})
    work = result["utilisation_by_resource"]["gpus"] * result["resources"]["gpus"]
    assert work * result["makespan_seconds"] == pytest.approx(100 * (16 + 8))


def test_a_job_larger_than_the_cluster_is_not_said_to_be_spread(replay):
    jobs = "submit,duration,gpus,count\n0,100,16,1\n0,100,16,2\n"
    result = replay(jobs, "--nodes", 2, "--resources", "gpus:8")
    assert (result["completed"], result["remarks"]) == (1, {SPREAD: 1})
    assert sum(result["never_started"].values()) == 1


def test_compression_moves_arrivals_and_not_run_times(replay):
    log = swf((1000, 100, 4, 1, 1), (1200, 100, 4, 1, 1))
    assert replay(log, "--compress", 4, name="log.swf")["wait_seconds"]["max"] == 50


def test_policies_are_compared_and_weights_show_in_the_shares(replay):
    configs = {"even.yaml": "{}", "skewed.yaml": "roles: {a: {weight: 3}}"}
    options = [
        "--config",
        "even.yaml",
        "--config",
        "skewed.yaml",
        "--resources",
        "cpus:8",
        "--nodes",
        1,
    ]
    even, skewed = replay(backlog("a", "b"), *options, **configs)["policies"].values()
    assert even["roles"]["a"]["share_while_waiting"] == pytest.approx(0.5)
    assert skewed["roles"]["a"]["share_while_waiting"] == pytest.approx(0.75)
    assert skewed["roles"]["a"]["due_while_waiting"] == pytest.approx(0.75)


def test_jobs_that_can_never_run_are_counted_with_the_reason(replay):
    result = replay(CLEAN, "--config", "c.yaml", **{"c.yaml": "roles: {b: {limit: {cpus: 1}}}"})
    assert (result["jobs"], result["completed"]) == (3, 2)
    [(reason, jobs)] = result["never_started"].items()
    assert ("limit" in reason, jobs) == (True, 1)


def test_a_borrower_is_reclaimed_and_runs_again(replay):
    roles = "reclaim_grace: 10\nroles: {a: {burst: revocable}, b: {guarantee: {cpus: 2}}}"
    jobs = "submit,duration,role,cpus\n0,100,a,2\n50,100,b,2\n"
    result = replay(jobs, "--config", "c.yaml", "--nodes", 1, **{"c.yaml": roles})
    assert (result["reclaimed"], result["completed"], result["makespan_seconds"]) == (1, 2, 260)
    assert result["roles"]["b"]["wait_seconds"]["max"] == 10


def test_an_ordinary_job_within_its_guarantee_is_firm(replay):
    roles = "burst: revocable\nroles: {a: {guarantee: {cpus: 2}}}"
    jobs = "submit,duration,role,cpus\n0,100,b,2\n10,100,a,2\n50,100,c,2\n"
    result = replay(jobs, "--config", "c.yaml", "--nodes", 1, **{"c.yaml": roles})
    assert (result["reclaimed"], result["completed"]) == (1, 3)
    assert result["roles"]["a"]["wait_seconds"]["max"] < 90


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("heading", ["time_limit", "Time Limit", "TimeLimit", "time-limit"])
def test_a_job_that_passes_its_limit_is_ended_there(replay, heading, count):
    jobs = f"submit,duration,cpus,count,{heading}\n0,100,1,{count},1m\n"
    result = replay(jobs)
    assert (result["completed"], result["timed_out"], result["reclaimed"]) == (0, 1, 0)
    assert (result["makespan_seconds"], result["utilisation"]) == (60, 1)


@pytest.mark.parametrize("limit", ["", "0", "UNLIMITED", "100", "0:01:40"])
def test_a_job_with_no_limit_or_just_enough_completes(replay, limit):
    assert replay(f"submit,duration,cpus,time_limit\n0,100,1,{limit}\n")["completed"] == 1


def test_swf_gives_the_requested_time(replay):
    log = "1 0 -1 100 4 -1 -1 -1 40 -1 1 1 1 -1 -1 -1 -1 -1\n"
    result = replay(log, name="log.swf")
    assert (result["timed_out"], result["makespan_seconds"]) == (1, 40)


def test_limits_are_compared_and_exact_ones_end_no_job(replay):
    jobs = "submit,duration,cpus,time_limit\n0,100.0000000004,1,60\n0,0,1,\n"
    policies = replay(jobs, "--time-limits", "given,none", "--time-limits", "exact")["policies"]
    assert {name: (p["completed"], p["makespan_seconds"]) for name, p in policies.items()} == {
        "hdrf limits=given": (1, 60),
        "hdrf limits=none": (2, 100),
        "hdrf limits=exact": (2, 100),
    }
    assert "use given or none or exact" in replay(jobs, "--time-limits", "true")


def test_with_limits_a_short_job_fills_in_before_a_wide_one(replay):
    jobs = "submit,duration,role,cpus,priority\n0,100,a,3,0\n1,100,a,4,1\n2,50,a,1,0\n"
    options = ["--nodes", 1, "--time-limits", "none,exact"]
    without, exact = replay(jobs, *options)["policies"].values()
    assert (without["makespan_seconds"], exact["makespan_seconds"]) == (250, 200)


def test_a_roles_time_limits_apply_as_at_submission(replay):
    roles = "roles: {a: {default_time_limit: 30s, max_time_limit: 50s}}"
    jobs = "submit,duration,role,cpus,time_limit\n0,10,a,1,60\n1,100,a/x,1,\n2,10,b,1,60\n"
    result = replay(jobs, "--config", "c.yaml", **{"c.yaml": roles})
    assert result["never_started"] == {"its time limit is over its role's max_time_limit": 1}
    assert (result["timed_out"], result["makespan_seconds"]) == (1, 31)
    assert result["roles"]["b"]["completed"] == 1


@pytest.mark.parametrize(
    ("column", "cells"), [("priority", (-1, -1, 4294901759)), ("owner", ("ann", "ann", "bob"))]
)
def test_priority_and_owners_count_before_the_order_of_arrival(replay, column, cells):
    jobs = "submit,duration,cpus,{}\n0,100,1,{}\n1,1000,1,{}\n2,10,1,{}\n"
    assert replay(jobs.format(column, *cells), "--nodes", 1)["wait_seconds"]["max"] == 109
    assert replay(jobs.format("other", *cells), "--nodes", 1)["wait_seconds"]["max"] == 1098


@pytest.mark.parametrize(
    ("cells", "complaint"),
    [
        ("1:30,1,ann", "write 1h30m or 1m30s"),
        ("-1,1,ann", "not a duration"),
        ("1h,high,ann", "priority is 'high'"),
        ("1h,0.5,ann", "priority is '0.5'"),
        (f"1h,1,{'a' * 300}", "the owner is too long"),
    ],
)
def test_a_bad_limit_priority_or_owner_is_named_with_its_line(replay, cells, complaint):
    line = replay(f"submit,duration,cpus,time_limit,priority,owner\n0,1,1,{cells}\n")
    assert "line 2" in line
    assert complaint in line


@pytest.mark.parametrize(
    ("gpus", "options", "remarks"),
    [(0.25, [], 0), (1.5, [], 1), (20, ["--nodes", 3, "--resources", "gpus:8"], 1)],
)
def test_a_task_gets_whole_gpus_or_a_part_of_one(replay, gpus, options, remarks):
    result = replay(f"submit,duration,gpus\n0,100,{gpus}\n", *options)
    assert (result["completed"], len(result["remarks"])) == (1, remarks)


def test_the_same_seed_gives_the_same_result(replay):
    jobs = "submit,duration,cpus\n" + "".join(f"0,{10 + n * 7 % 50},1\n" for n in range(40))
    first, again, other = (replay(jobs, "--nodes", 3, "--seed", seed) for seed in (1, 1, 2))
    assert first == again != other


def test_the_gpu_preset_is_found_by_its_header(replay):
    pods = (
        "name,cpu_milli,memory_mib,num_gpu,gpu_milli,qos,creation_time,deletion_time,scheduled_time\n"
        "p0,1000,1024,1,500,LS,0,110,10\n"
        "p1,1000,1024,1,500,BE,0,100,\n"
    )
    nodes = {"nodes.csv": "sn,cpu_milli,memory_mib,gpu,model\nn0,8000,4096,1,T4\n"}
    result = replay(pods, "--node-list", "nodes.csv", **nodes)
    assert result["utilisation_by_resource"] == {"cpus": 0.25, "gpus": 1, "mem": 0.5}
    assert list(result["remarks"].values()) == [1]


def test_the_dlrm_preset_takes_empty_times_as_outside_the_trace(replay):
    instances = (
        "app_name,cpu_request,gpu_request,rdma_request,memory_request,disk_request,"
        "creation_time,scheduled_time,deletion_time\n"
        "app,1,0,1,2.0,1,,,\n"
        "app,1,0,1,2.0,1,100,100,300\n"
    )
    result = replay(instances, "--preset", "alibaba-dlrm")
    assert (result["nodes"], result["resources"]["mem"], result["utilisation"]) == (2, 4096, 1)


@pytest.mark.parametrize(
    ("saved", "options"),
    [
        ("\ufeff" + CLEAN.replace("\n", "\r\n"), []),
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), []),
        (CLEAN.replace(",", "\t").encode("utf-16"), ["--encoding", "utf-16"]),
        (CLEAN.replace("submit,duration", ' Submit , "Duration"') + ",,,\n\n", []),
        (
            CLEAN.replace("\n0,", "\n2026-03-01 00:00:00,").replace(
                "\n50,", "\n2026-03-01T01:00:50+01:00,"
            ),
            [],
        ),
        (CLEAN.replace(",100,", ",1m40s,"), []),
        (CLEAN.replace(",100,", ",0:01:40,"), []),
        (CLEAN.replace("\n50,", "\nsubmit,duration,role,cpus\n50,"), []),
        ("JobID,Elapsed," + CLEAN.replace("\n", "\n1.0,7,", 3), []),
        (
            "Team,Sent,Took,milli\na,0,100,1500\nb,0,100,2000\na,50,100,2000\n",
            [
                "--column=role=Team",
                "--column=submit=Sent",
                "--column=duration=Took",
                "--column=cpus=milli/1000",
            ],
        ),
    ],
)
def test_a_file_as_it_is_really_saved_gives_the_same_result(replay, saved, options):
    assert replay(saved, *options) == replay(CLEAN)


def test_slips_that_change_the_result_are_mentioned(replay):
    rows = ["sales,1,8", "sales,1,", "Sales.,1,8", "caf\u00e9,1,8", "cafe\u0301,1,8"]
    result = replay("submit,duration,role,cpus,mem\n" + "".join(f"0,9,{row}\n" for row in rows))
    assert result["roles"]["caf\u00e9"]["jobs"] == 2
    assert result["remarks"] == {
        "in the role 'Sales.', which is kept apart from 'sales'": 1,
        "with no mem, taken as 0": 1,
    }


def test_dates_that_a_spreadsheet_made_into_numbers_are_mentioned(replay):
    [remark] = replay("submit,duration,cpus\n46082.4167,60,1\n46083.5,60,1\n")["remarks"]
    assert "a spreadsheet's date" in remark


def test_a_title_above_the_header_is_mentioned(replay):
    result = replay("March jobs\n\n" + CLEAN)
    assert (result["completed"], list(result["remarks"].values())) == (3, [1])


@pytest.mark.parametrize(
    ("row", "complaint"),
    [
        ('"1,234",1,a,1', "may or may not group thousands"),
        ("01/02/2026,1,a,1", "a time such as"),
        ("1,-5,a,1", "not a duration"),
        ("1,1:30,a,1", "write 1h30m or 1m30s"),
        ("1,5,a,lots", "cpus is 'lots'"),
        ("1,5,a b,1", "role 'a b'"),
        ("1,,a,1", "a duration or an end"),
        ("Total,300,,5.5", "a row of totals"),
        ("1,5,a", "3 cells"),
        ("1,5,a,1,5", "5 cells"),
        ("1,5,caf\xe9,1", "not utf-8"),
    ],
)
def test_a_bad_row_is_named_with_its_line(replay, row, complaint):
    line = replay((CLEAN + row).encode("latin-1"))
    assert "line 5" in line
    assert complaint in line


@pytest.mark.parametrize(
    ("content", "name", "complaint"),
    [
        ("", "t.csv", "no header"),
        ("submit,duration,cpus\n", "t.csv", "no jobs"),
        ("submit,duration,cpus,cpus\n0,1,1,2\n", "t.csv", "two columns named cpus"),
        (swf((0, 1, 1, 1, 1)) + "1 2 3\n", "t.swf", "line 3: it has 3 columns"),
        (gzip.compress(CLEAN.encode(), mtime=0)[:30], "t.csv.gz", "cannot read"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(replay, content, name, complaint):
    assert complaint in replay(content, name=name)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.swf.gz"])
@pytest.mark.parametrize(
    ("repeated", "complaint"),
    [(b"1 ", "line 2: it is over 1 MiB long"), (b"\n\n", "lines"), (b"\r\r", "lines")],
)
def test_a_file_that_unpacks_to_no_end_is_refused_before_its_end(replay, name, repeated, complaint):
    mebibyte = gzip.compress(repeated * (1 << 19))
    assert complaint in replay(gzip.compress(b"\n") + mebibyte * 300 + b"damage", name=name)


def test_a_line_may_be_as_long_as_the_limit_and_no_longer(replay):
    log = swf((0, 1, 1, 1, 1)) + ";" * limits.TRACE_LINE_BYTES
    assert replay(log + "\n", name="t.swf")["completed"] == 1
    assert "line 3: it is over 1 MiB" in replay(log + ";\n", name="t.swf")


def test_the_example_is_shown_and_drawn(tmp_path, capsys):
    picture = tmp_path / "out.png"
    assert (
        run(
            [
                "sim",
                "trace",
                str(EXAMPLE),
                "--nodes=3",
                "--fairness=hdrf,mesos",
                f"--plot={picture}",
            ]
        )
        == 0
    )
    assert capsys.readouterr().out.count("6 of 6") == 2
    assert picture.read_bytes().startswith(b"\x89PNG")
