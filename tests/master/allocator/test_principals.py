"""Making up sub-roles, frameworks or owners gains a principal no share."""

import random
from collections import Counter

import pytest

from prorata_core.pieces import finish
from prorata_master.allocator.model import RolePolicy
from tests.master.allocator.cluster import GRACE, Cluster, quota

MADE_UP = [f"eng/x{number}" for number in range(18)]


def within_a_task(expected):
    return pytest.approx(expected, abs=1)


class Teams(Cluster):
    """A framework is named `principal:anything`. The job queue is the admin's."""

    def __init__(self, grants, cpus=60, **options):
        super().__init__(f"cpus:{cpus}", **options)
        for name, role in grants.items():
            self.allocator.set_principal(name, [role], operator=False)

    def start(self, principal, role, count=500, **more):
        name = f"{principal}:{len(self.shapes)}"
        self.allocator.set_principal_of(name, principal)
        self.join(role, name, takes_revocable=True)
        self.want(name, "cpus:1", count, **more)
        return name

    def queue(self, owner, role, count=500, **more):
        if (name := f"admin:{role}") not in self.frameworks:
            self.allocator.set_principal_of(name, "admin")
            self.join(role, name, takes_revocable=True)
        self.want(name, "cpus:1", count, owner=owner, **more)

    def leave(self, name):
        self.allocator.remove_framework(name)
        for task in [task for task in self.tasks if task.framework_id == name]:
            self.finish(task)
        del self.frameworks[name]

    def held(self):
        self.run()
        return Counter(map(self.whose, self.tasks))

    def whose(self, task):
        principal = task.framework_id.partition(":")[0]
        return principal if principal != "admin" else self.shapes[task.demand_id].owner or "admin"

    def churn(self):
        """What each holds once every task has been replaced."""
        for task in list(self.tasks):
            self.finish(task)
        return self.held()


@pytest.mark.parametrize("fairness", ["hdrf", "mesos"])
@pytest.mark.parametrize("how", [Teams.start, Teams.queue])
@pytest.mark.parametrize(
    ("granted", "anns", "bobs"),
    [
        ("eng/ads", MADE_UP, "eng/ads"),
        ("eng/ads", [f"eng/ads/deep/{number}" for number in range(18)], "eng/ads"),
        ("eng", MADE_UP, "eng/mine"),
        ("eng", ["eng", *MADE_UP], "eng"),
        ("eng", MADE_UP, MADE_UP[0]),
        ("eng", ["eng"] * 9, "eng"),
    ],
)
def test_two_principals_split_evenly(fairness, how, granted, anns, bobs):
    teams = Teams({"ann": "eng", "bob": granted}, fairness=fairness)
    for role in anns:
        how(teams, "ann", role)
    how(teams, "bob", bobs)
    assert teams.held() == within_a_task({"ann": 30, "bob": 30})


def test_owners_that_a_framework_makes_up_count_for_nothing():
    teams = Teams(dict.fromkeys(("ann", "bob", "cy"), "eng"))
    for owner in ("bob", "cy", "x", "y", "z"):
        teams.start("ann", "eng", owner=owner)
    teams.start("bob", "eng")
    assert teams.held() == {"ann": 30, "bob": 30}


def test_jobs_and_frameworks_of_one_principal_count_together():
    teams = Teams(dict.fromkeys(("ann", "bob", "cy", "dee"), "eng"))
    for owner in ("ann", "bob", "cy"):
        teams.queue(owner, "eng")
    for principal in ("ann", "ann", "dee"):
        teams.start(principal, "eng")
    assert teams.held() == within_a_task(dict.fromkeys(("ann", "bob", "cy", "dee"), 15))


def test_an_operator_has_a_share_for_each_role_and_framework_as_in_mesos():
    teams = Teams({"bob": "eng/ads"})
    for role in MADE_UP[:5]:
        teams.start("admin", role)
    teams.start("bob", "eng/ads")
    assert teams.held() == {"admin": 50, "bob": 10}


def test_a_sub_role_that_is_set_has_a_share_but_only_of_its_parents():
    teams = Teams({"ann": "eng", "bob": "eng/ads", "cy": "sales"})
    for principal, role in [*(("ann", r) for r in MADE_UP), ("bob", "eng/ads"), ("cy", "sales")]:
        teams.start(principal, role)
    assert teams.held() == {"ann": 15, "bob": 15, "cy": 30}
    teams.allocator.set_roles({MADE_UP[0]: RolePolicy(weight=3)})
    teams.allocator.name_role(MADE_UP[1], True)
    assert teams.churn() == {"ann": 25, "bob": 5, "cy": 30}
    teams.allocator.set_roles({MADE_UP[0]: RolePolicy()})
    teams.allocator.name_role(MADE_UP[1], False)
    assert teams.churn() == {"ann": 15, "bob": 15, "cy": 30}


def test_the_role_tree_shows_what_made_up_roles_hold_and_are_due():
    teams = Teams({"ann": "eng", "bob": "eng/ads"})
    for principal, role in [("ann", "eng/x/1"), ("ann", "eng/x/2"), ("bob", "eng/ads")]:
        teams.start(principal, role)
    teams.run()
    said = {
        r.role: (r.allocated["cpus"], r.share, r.due)
        for r in finish(teams.allocator.report()).roles
    }
    half, quarter = (30_000, 0.5, 0.5), (15_000, 0.25, 0.25)
    assert said == {
        "eng": (60_000, 1, 1),
        "eng/ads": half,
        "eng/x": half,
        "eng/x/1": quarter,
        "eng/x/2": quarter,
    }


@pytest.mark.parametrize(("granted", "bobs"), [("eng/ads", "eng/ads"), ("eng", "eng/mine")])
@pytest.mark.parametrize("first", ["ann", "bob"])
def test_reclaim_goes_by_principal_and_settles(granted, bobs, first):
    teams = Teams({"ann": "eng", "bob": granted}, cpus=18, burst_revocable=True)
    roles = {"ann": MADE_UP[:9], "bob": [bobs]}
    for principal in sorted(roles, key=lambda name: name != first):
        for role in roles[principal]:
            teams.queue(principal, role, count=40, revocable="by_role")
        teams.run(GRACE + 5)
    teams.run(5 * GRACE)
    assert teams.held() == {"ann": 9, "bob": 9}
    assert sum(teams.whose(task) == "bob" for task in teams.killed) == 9 * (first == "bob")
    assert not teams.deadlines


@pytest.mark.parametrize("granted", ["eng/ads", "eng"])
def test_a_new_role_for_each_job_does_not_shed_the_past(granted):
    """The node runs one job at a time, and Ann's are five times as long as Bob's."""
    teams, seconds = Teams({"ann": "eng", "bob": granted}, cpus=1), Counter()
    teams.queue("bob", granted)
    for number in range(40):
        teams.queue("ann", f"eng/run{number}", count=1)
    for _ in range(60):
        [whose] = teams.held()
        seconds[whose] += (run := 5_000 if whose == "ann" else 1_000)
        teams.now += run
        teams.finish(next(iter(teams.tasks)))
    assert seconds["ann"] == pytest.approx(seconds["bob"], rel=0.25)


@pytest.mark.parametrize("seed", range(10))
def test_totals_hold_while_clients_move_and_nothing_is_left_behind(seed):
    rng, names = random.Random(seed), ["ann", "bob", "cy"]
    roles = ["eng", "eng/a", "eng/a/b", "eng/c", "sales/d"]
    teams = Teams(dict.fromkeys(names, "eng"), cpus=12, burst_revocable=bool(seed % 2))
    for _ in range(80):
        who, role, roll = rng.choice([*names, "admin"]), rng.choice(roles), rng.random()
        if roll < 0.5:
            how = rng.choice([teams.start, teams.queue, teams.queue])
            how(who, role, rng.randint(1, 4), revocable="by_role")
        elif roll < 0.6:
            policy = rng.choice([RolePolicy(), RolePolicy(weight=2), quota(limit="cpus:5")])
            teams.allocator.set_roles({role: policy})
        elif roll < 0.7:
            teams.allocator.set_principal(rng.choice(names), [role], rng.random() < 0.3)
        elif roll < 0.85:
            for name in rng.sample(list(teams.frameworks), len(teams.frameworks) * 3 // 4):
                teams.leave(name)
        else:
            for task in rng.sample(list(teams.tasks), len(teams.tasks) // 2):
                teams.finish(task)
        teams.now += rng.choice([0, 20, 100])
        teams.run()
    for name in list(teams.frameworks):
        teams.leave(name)
    assert not teams.churn()
    assert not teams.allocator._state.clients.principals.nodes
