"""Short ways to set up a plan and to read it back."""

from collections import Counter

from prorata_core.pieces import finish, unhurried
from prorata_core.resources import Quantities
from prorata_master.plan.model import Caps, Definition, PlanTerms, Stage, shortest_window
from prorata_master.plan.registry import BookingRegistry

q = Quantities.parse
HOUR = 3600
DAY = 24 * HOUR


class Registry(BookingRegistry):
    """Each change is made at once."""

    def create(self, *arguments):
        return finish(super().create(*arguments))

    def update(self, *arguments):
        return finish(super().update(*arguments))

    def cancel(self, *arguments):
        return finish(super().cancel(*arguments))

    def end_due(self, now):
        self.work(now, unhurried)


def stage(count, duration, shape="cpus:1", gang=1):
    return Stage(q(shape), count, duration, gang)


def ask(name, *stages, start=0, deadline=None, **options):
    if deadline is None:
        deadline = start + shortest_window(stages, options.get("combination", "all"))
    return Definition(name, "eng", stages, start, deadline, **options)


def ledger_of(*agents, caps=None):
    """A plan for `eng` on agents a0, a1, ..., each given as CPUs or as quantities."""
    registry = Registry()
    shares = _shares(agents)
    registry.set_terms({"eng": PlanTerms(Quantities.sum(shares.values()), caps or Caps())})
    registry.plans["eng"].set_agents(shares, shares)
    return registry


def shrink(registry, *agents, now=0):
    plan, shares = registry.plans["eng"], _shares(agents)
    plan.set_agents(shares, shares)
    plan.refit_cause = "capacity fell"
    registry.work(now, unhurried)
    registry.validate()
    assert not finish(plan.table.overbooked(now))


def waves(booking):
    """Tasks by (start, end)."""
    tasks = Counter()
    for slot in booking.slots:
        tasks[slot.start, slot.end] += slot.tasks
    return dict(tasks)


def _shares(agents):
    typed = (a if isinstance(a, str) else f"cpus:{a}" for a in agents)
    return {f"a{i}": q(text) for i, text in enumerate(typed) if q(text)}
