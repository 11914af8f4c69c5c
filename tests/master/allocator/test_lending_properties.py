"""Random teams whose endless tasks come back when they are preempted, against lending's rules."""

import random
from collections import Counter

import pytest

from prorata_core.resources import Quantities
from prorata_core.roles import is_within
from tests.master.allocator.cluster import Cluster, is_borrowed, quota

LEAVES = ["a/x", "a/y", "b", "c"]
QUIET_CYCLES = 8
MOST_CYCLES = 100


class Site(Cluster):
    """A cluster that checks each notice and each promotion as it comes."""

    def __init__(self, rng):
        guarantees = {name: rng.choice([0, 0, 1, 2, 3]) for name in LEAVES}
        guarantees["a"] = guarantees["a/x"] + guarantees["a/y"] + rng.choice([0, 2])
        self.guarantees = guarantees
        self.min_run = rng.choice([0, 0, 3])
        roles = {
            name: quota(
                f"gpus:{gpus}",
                rng.choice(["", "", f"gpus:{gpus + 3}"]),
                weight=rng.choice([1, 1, 3]),
                burst_revocable=rng.choice([None, None, True]),
                min_run_seconds=self.min_run,
            )
            for name, gpus in guarantees.items()
        }
        agents = rng.randint(2, 4) * ["cpus:8;gpus:4"]
        burst = rng.random() < 0.5
        super().__init__(*agents, roles=roles, reclaim_grace_seconds=2, burst_revocable=burst)
        self.relaunching = set(LEAVES)
        self.launches = {}

    def accept(self, offer):
        super().accept(offer)
        gang = offer.bundle if self.shapes[offer.demand_id].gang > 1 else None
        for task in self.tasks:
            self.launches.setdefault(task, (self.now, gang or task))

    def gpus(self, role, but=()):
        tasks = (task for task in self.tasks if is_within(task.role, role) and task not in but)
        return Quantities.sum(task.resources.scalars for task in tasks)["gpus"] / 1000

    def _settle(self):
        noticed = set(self.deadlines)
        reclaims = super()._settle()
        for reclaim in reclaims:
            assert is_borrowed(reclaim.grant)
            assert self.now >= self.launches[reclaim.grant][0] + self.min_run
        for role, guarantee in self.guarantees.items():
            self.check_guarantee(role, guarantee, reclaims, noticed)
        fates = {(self.launches[t][1], t in self.deadlines, is_borrowed(t)) for t in self.tasks}
        assert len(fates) == len({gang for gang, *_ in fates}), "a gang was split"
        return reclaims

    def allocate(self):
        offers = super().allocate()
        claims = self.allocator._claims.by_claimant
        assert self.deadlines or not claims, "what was reclaimed is free, and was not offered"
        return offers

    def check_guarantee(self, role, guarantee, reclaims, noticed):
        ours = [each for each in reclaims if is_within(each.grant.role, role)]
        taken = [each for each in ours if not is_within(each.claimant, role)]
        left = self.gpus(role, but={*noticed, *(each.grant for each in taken)})
        lost = Counter()
        for each in taken:
            if each.reason.endswith("guarantee"):
                lost[self.launches[each.grant][1]] += each.grant.resources.scalars["gpus"] / 1000
        if any(each.grant.resources.scalars["gpus"] for each in taken) and left < guarantee:
            assert left + max(lost.values(), default=0) > guarantee, f"{role} was left {left}"

    def run_until_quiet(self):
        for _ in range(MOST_CYCLES // QUIET_CYCLES):
            before = len(self.reclaims)
            self.run(QUIET_CYCLES)
            if len(self.reclaims) == before:
                return
        raise AssertionError(f"reclaim loops: {self.reclaims[-4:]}")


@pytest.mark.parametrize("seed", [*range(40), 74, 535])
def test_reclaim_settles_and_keeps_every_promise(seed):
    rng = random.Random(seed)
    site = Site(rng)
    for _ in range(8):
        gang, gpus = rng.choice([1, 1, 2, 3]), rng.choice([1, 1, 2, 4])
        site.want(
            rng.choice(LEAVES),
            f"cpus:{rng.randint(1, 2 * gpus)};gpus:{gpus}",
            gang * rng.randint(1, 4),
            gang=gang,
            priority=rng.randint(0, 1),
            revocable=rng.choice(["never", "by_role", "by_role", "allowed", "only", "only"]),
        )
        site.run(rng.randint(1, 4))
        if site.tasks and rng.random() < 0.4:
            _, gang = site.launches[rng.choice([*site.tasks])]
            for task in [task for task in site.tasks if site.launches[task][1] == gang]:
                site.finish(task)
    site.run_until_quiet()
