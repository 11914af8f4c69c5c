"""The allocator against decisions recorded from the real Mesos allocator."""

import json
from collections import Counter, defaultdict
from dataclasses import asdict
from pathlib import Path

import pytest

from prorata_core.resources import parse_resources
from prorata_master.allocator.model import Policy
from prorata_sim.replay import Player
from prorata_sim.replay_format import read_scenario

DIRECTORY = Path(__file__).parents[1] / "data" / "mesos_scenarios"
RECORDED = {path.stem: json.loads(path.read_text()) for path in sorted(DIRECTORY.glob("*.json"))}
UNTAGGED = [name for name, scenario in RECORDED.items() if not scenario["tags"]]
SAME_UNDER_HDRF = ["tree_weighted", "tree_sibling_inherits", "tree_many_children"]
FLAT = [name for name in UNTAGGED if "/" not in json.dumps(RECORDED[name]["steps"])]


def play(name, fairness):
    scenario = read_scenario(DIRECTORY / f"{name}.json")
    player = Player(Policy(fairness, scenario.options.min_allocatable_resources))
    for step in scenario.steps:
        player.play(step)
        player.allocator.validate()
    return [cycle.offers for cycle in player.cycles]


def sums(offers, key):
    totals = defaultdict(Counter)
    for offer in offers:
        totals[key(offer)].update(parse_resources(offer.resources).quantities.milli)
    return totals


def mismatches(name, fairness):
    expectations = [s["expect"] for s in RECORDED[name]["steps"] if s["op"] == "allocate"]
    for cycle, (expect, offers) in enumerate(zip(expectations, play(name, fairness), strict=True)):
        if expect.get("offer_count", len(offers)) != len(offers):
            yield cycle, "offer_count", offers
        for expected, key in (
            ({"": expect.get("total", {})}, lambda offer: ""),
            (expect.get("by_role", {}), lambda offer: offer.role),
            (expect.get("by_framework", {}), lambda offer: offer.framework),
        ):
            got = sums(offers, key)
            for who, amounts in expected.items():
                if any(got[who][n] != round(amount * 1000) for n, amount in amounts.items()):
                    yield cycle, who, amounts, got[who]
        if listed := expect.get("offers"):
            got = [[asdict(offer)[field] for field in listed[0]] for offer in offers]
            if sorted(got) != sorted([offer[field] for field in listed[0]] for offer in listed):
                yield cycle, listed, got


def test_all_recordings_are_there():
    assert (len(RECORDED), len(UNTAGGED)) == (109, 101)


@pytest.mark.parametrize(
    "name", [*UNTAGGED, "filter_at_least_one_interval", "tree_hdrf_starvation"]
)
def test_matches_mesos(name):
    assert list(mismatches(name, "mesos")) == []


@pytest.mark.parametrize("name", FLAT + SAME_UNDER_HDRF)
def test_hdrf_matches_mesos_where_the_rules_agree(name):
    assert list(mismatches(name, "hdrf")) == []


@pytest.mark.parametrize("fairness", ["hdrf", "mesos"])
@pytest.mark.parametrize(
    ("name", "cpus_by_cycle"),
    [
        ("headroom_subrole_allocation", [{"ads": 4}, {"crm": 10}]),
        ("headroom_withheld_from_own_subrole", [{"ads": 16}, {}]),
        ("quota_nested_guarantee", [{}, {"ads": 8, "crm": 8}, {"ads": 4, "crm": 4}]),
        ("quota_parent_limit_ignored_by_subrole", [{"ads": 4}, {}]),
        ("tree_inner_weight_set_late", [{"ads": 16, "crm": 16}, {"ads": 24, "crm": 8}]),
    ],
)
def test_quota_and_weights_cover_the_subtree(name, cpus_by_cycle, fairness):
    assert [cpus_by_framework(offers) for offers in play(name, fairness)] == cpus_by_cycle


def cpus_by_framework(offers):
    return {who: held["cpus"] / 1000 for who, held in sums(offers, lambda o: o.framework).items()}


def test_a_siblings_gpus_do_not_cost_a_role_its_cpus():
    assert cpus_by_framework(play("tree_hdrf_starvation", "hdrf")[-1]) == {"etl": 3, "web": 3}
    assert list(mismatches("tree_hdrf_starvation", "hdrf"))


def test_a_shared_volume_is_offered_once_a_cycle():
    (offer,) = play("volume_shared_twice_in_cycle", "mesos")[-1]
    assert (offer.framework, offer.resources) == ("f2", "disk(db)[logs]<SHARED>:200")
