"""The benchmarks of the schedule, on workloads that are small enough to work out on paper."""

import json
import random

import pytest

from benchmarks import packing, references, waiting
from prorata_core.resources import Quantities
from prorata_sim.trace.workload import Job


def shapes(*texts):
    return [Quantities.parse(text) for text in texts]


@pytest.mark.parametrize("name", packing.PACKERS)
def test_a_fraction_must_fit_one_device_and_what_finds_no_room_is_dropped(name):
    pods = shapes(*(f"cpus:1;gpus:{gpus}" for gpus in (0.6, 0.7, 0.5, 1, 0.3, 0.4, 0.1)))
    placed = packing.PACKERS[name](shapes("cpus:8;gpus:2"), [*pods, *shapes("cpus:5", "cpus:4")], 0)
    assert placed == [True, True, False, False, True, True, False, False, True]


def test_each_placement_picks_its_own_node():
    nodes, pods = shapes("cpus:8;gpus:2", "cpus:8;gpus:1"), shapes("gpus:1", "gpus:2")

    def room_for_both(name):
        return {all(packing.PACKERS[name](nodes, pods, seed)) for seed in range(10)}

    assert room_for_both("first fit") == {False}
    assert room_for_both("best fit") == {True}
    assert room_for_both("random") == {False, True}


def test_every_pod_arrives_before_any_is_drawn_again():
    pods = shapes("gpus:1", "gpus:2", "cpus:1")
    drawn = packing.arrivals(pods, 20_000, random.Random(0))
    assert {*drawn[:3]} == {*pods}
    assert 18_000 < Quantities.sum(drawn)["gpus"] <= 20_000


def job(at, seconds, cpus, limit=None):
    return Job(at, seconds, "a", Quantities.parse({"cpus": cpus}), time_limit_seconds=limit)


@pytest.mark.parametrize(
    ("discipline", "starts"),
    [
        (references.first_come_first_served, [0, 100, 100, 110, 110, 110]),
        (references.whatever_fits, [0, 203, 2, 3, 4, 54]),
        # The second is promised time 100 and leaves one CPU over, which the third takes.
        # The fourth would delay it, and so would the last, going by its limit.
        (references.easy_backfill, [0, 100, 2, 110, 4, 110]),
    ],
)
def test_each_discipline_starts_jobs_as_its_rule_says(discipline, starts):
    jobs = [job(0, 100, 3, 100), job(1, 10, 5, 10), job(2, 300, 1, 300), job(3, 200, 1, 200)]
    jobs += [job(4, 50, 1, 50), job(5, 20, 1, 500)]
    assert references.start_times(discipline, jobs, 6000) == starts


@pytest.mark.parametrize("seed", range(5))
def test_easy_never_overfills_the_machine_nor_delays_the_first_in_line(seed):
    dice = random.Random(seed)
    sizes = [(dice.randint(1, 50), dice.randint(1, 8)) for _ in range(60)]
    jobs = [job(at, seconds, cpus, seconds) for at, (seconds, cpus) in enumerate(sizes)]
    starts = references.start_times(references.easy_backfill, jobs, 8000)
    runs = [(at, at + seconds, cpus) for at, (seconds, cpus) in zip(starts, sizes, strict=True)]
    for index, (start, _, cpus) in enumerate(runs):
        assert sum(n for began, end, n in runs if began <= start < end) <= 8
        first_since = max([index, *starts[:index]])
        ahead = runs[:index] + [run for run in runs[index + 1 :] if run[0] < first_since]
        moments = [first_since, *(end for _, end, _ in ahead if end > first_since)]
        room_at = [t for t in moments if sum(n for _, end, n in ahead if end > t) + cpus <= 8]
        assert start <= min(room_at)


def test_waiting_gives_every_scheduler_the_same_log(tmp_path, capsys):
    row = "1 {} -1 {} 4 -1 -1 -1 -1 -1 1 1 1 -1 -1 -1 -1 -1\n".format
    (tmp_path / "log.swf").write_text("; MaxProcs: 4\n" + row(0, 7200) + row(7200, 3600))
    waiting.main([str(tmp_path / "log.swf"), "--json"])
    results = json.loads(capsys.readouterr().out)
    assert results.keys() == waiting.SCHEDULERS.keys()
    for figures in results.values():
        assert (figures["percent_utilisation"], figures["hours_waited_max"]) == (100, 1)


def test_packing_says_whether_its_target_is_met(tmp_path, capsys):
    (tmp_path / packing.NODES).write_text("cpu_milli,memory_mib,gpu\n8000,64,1\n8000,64,0\n")
    (tmp_path / packing.PODS).write_text("submit,duration,gpus\n0,1,0.6\n")
    packing.main([str(tmp_path), "--only", "prorata"])
    assert "60   target at least 95: MISSED" in capsys.readouterr().out
