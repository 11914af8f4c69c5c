"""What needs no cluster, or starts its own: replays, fault runs and benchmarks, all made small."""

import re

import pytest

from benchmarks import packing
from tests.manual.not_run import commands_to_run
from tests.manual.pages import ROOT, commands_in

SMALLEST = {
    "benchmarks agent": "--tasks 50",
    "benchmarks allocator": "--only W1 --runs 1",
    "benchmarks command": "--rounds 1",
    "benchmarks driver": "--tasks 1000",
    "benchmarks failover": "--cuts 1",
    "benchmarks jobs": "--sizes 20x3",
    "benchmarks launch": "--tasks 20 --idle-seconds 0.2",
    "benchmarks packing": "--seeds 0",
    "benchmarks peers": "--only prorata_run xargs --at-once 2 --tasks 20",
    "benchmarks plan": "--sizes 50 100",
    "benchmarks scale": "--agents 10 20 --rate 20 --seconds 1",
    "benchmarks stalls": "--scale 0.004",
    "benchmarks waiting": "",
    "prorata chaos": "--minutes 0.05",
    "prorata sim": "",
    "tests.chaos.simulation": "--seeds 2",
}
LOG = "; MaxProcs: 4\n1 0 -1 60 4 -1 -1 -1 -1 -1 1 1 1 -1 -1 -1 -1 -1"
SLURM_JOB = {
    "JobID": "7",
    "Account": "eng",
    "User": "ann",
    "Submit": "2026-03-02T09:00:00",
    "Start": "2026-03-02T09:05:00",
    "End": "2026-03-02T10:05:00",
    "Elapsed": "01:00:00",
    "Timelimit": "02:00:00",
    "State": "COMPLETED",
    "AllocTRES": "cpu=16,gres/gpu=2,mem=64G,node=1",
}
PLACES = "performance.md", "reliability.md", "high-availability.md#time-to-take-over"
MEASUREMENTS = {command.text: command for place in PLACES for command in commands_to_run(place)}


@pytest.mark.shows("simulation.md")
def test_replays(alone, commands):
    alone.enter_checkout()
    [sacct] = [command for command in commands_in("simulation.md") if "sacct " in command]
    fields = re.search(r"-o (\S+)", sacct.text)[1].split(",")
    alone.write("march.txt", f"{'|'.join(fields)}\n{'|'.join(map(SLURM_JOB.get, fields))}")
    alone.write("jobs.csv", "Created,duration,cpu_milli,licences\n0,60,1500,1")
    printed = alone.type_all(commands)
    assert all(word in printed for word in ("eng/ads", "eng/ann", "seats"))
    assert (alone.directory / "trace.png").read_bytes().startswith(b"\x89PNG")


def smallest(command):
    [options] = [
        options for name, options in SMALLEST.items() if f" {name} " in f" {command.text} "
    ]
    return options


@pytest.mark.shows(*PLACES)
@pytest.mark.parametrize(
    ("command", "options"),
    [pytest.param(each, smallest(each), id=text) for text, each in MEASUREMENTS.items()],
)
def test_a_measurement_runs_to_its_end(hosts, terminal, command, options):
    """As root, which some of them need."""
    user = terminal(hosts(1)[1])
    user.write(f"~/{packing.NODES}", "cpu_milli,memory_mib,gpu\n8000,64,1")
    user.write(f"~/{packing.PODS}", "submit,duration,gpus\n0,1,0.6")
    user.write("~/log.swf", LOG)
    user.run(f"cd {ROOT}")
    logs = dict.fromkeys(["NASA-iPSC-1993-3.1-cln.swf.gz", "FILE"], "~/log.swf")
    words = logs | {"TRACE_DIR": "~", "[OPTIONS]": ""}
    assert re.search(r"\d", user.type(command, words, plus=options))
