"""Fairness under churn, against static H-DRF (Bhattacharya et al., SoCC 2013)."""

import random
from pathlib import Path

import pytest

from prorata_core.roles import is_within, lineage, parent
from prorata_sim.fairness import Case, mean_tasks, read_cases

pytestmark = pytest.mark.simulation

CASES = {c.name: c for c in read_cases(Path(__file__).parents[1] / "data" / "fairness_cases.json")}
TOLERANCE = 0.03
SLIVER = 0.05


def worst_shortfall(case, fairness="hdrf"):
    return max(case.shortfall(role, mean) for role, mean in mean_tasks(case, fairness).items())


def static_hdrf(case):
    """From empty, give a sliver of a task to the leaf that the lowest weighted shares lead to."""
    leaves = {name: role for name, role in case.roles.items() if role.task}
    tasks = dict.fromkeys(leaves, 0.0)
    held = {n: dict.fromkeys(case.cluster, 0.0) for leaf in leaves for n in (*lineage(leaf), "")}

    def rank(node):
        weight = case.roles[node].weight if node in case.roles else 1
        return max(held[node][name] / total for name, total in case.cluster.items()) / weight

    def wants(leaf):
        return tasks[leaf] + SLIVER <= leaves[leaf].max_tasks + 1e-6 and all(
            held[""][name] + amount * SLIVER <= case.cluster[name] + 1e-6
            for name, amount in leaves[leaf].task.items()
        )

    while wanting := [leaf for leaf in leaves if wants(leaf)]:
        node = ""
        while node not in leaves:
            wanting = [leaf for leaf in wanting if is_within(leaf, node)]
            children = {n: None for leaf in wanting for n in lineage(leaf) if parent(n) == node}
            node = min(children, key=rank)
        tasks[node] += SLIVER
        for above in (*lineage(node), ""):
            for name, amount in leaves[node].task.items():
                held[above][name] += amount * SLIVER
    return tasks


def random_case(seed):
    chance = random.Random(seed)
    shapes = ["cpus:1", "cpus:2", "gpus:1", "cpus:1;gpus:1", "cpus:2;gpus:1", "cpus:1;gpus:2"]
    roles = {}

    def grow(name, depth):
        roles[name] = {"weight": chance.randint(1, 3)}
        if depth < 3 and chance.random() < 0.55:
            for child in "xyz"[: chance.randint(2, 3)]:
                grow(f"{name}/{child}", depth + 1)
        else:
            roles[name]["task"] = chance.choice(shapes)
            if chance.random() < 0.25:
                roles[name]["max_tasks"] = chance.randint(5, 60)

    for top in "abc"[: chance.randint(2, 3)]:
        grow(top, 1)
    case = Case(name=f"seed-{seed}", cluster={"cpus": 121, "gpus": 120}, roles=roles)
    case.fair_tasks = static_hdrf(case)
    return case


@pytest.mark.parametrize("name", CASES)
def test_no_leaf_falls_short_of_its_fair_share(name):
    assert worst_shortfall(CASES[name]) <= TOLERANCE


def test_summing_children_as_mesos_does_starves_a_sibling():
    assert worst_shortfall(CASES["sibling-starvation"], "mesos") > 0.4


@pytest.mark.parametrize("name", ["blocked-sibling", "tree-1", "tree-3"])
def test_the_reference_gives_the_recorded_answers(name):
    assert static_hdrf(CASES[name]) == pytest.approx(CASES[name].fair_tasks, abs=0.3)


@pytest.mark.parametrize("seed", range(4))
def test_other_trees_are_fair_too(seed):
    assert worst_shortfall(random_case(seed)) <= TOLERANCE
