"""Measures fairness under churn: what each leaf role holds while tasks keep ending.

Almost any rule fills an empty cluster fairly. Starvation shows only as tasks turn over.
"""

import random
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, TypeAdapter, model_validator

from prorata_core import limits
from prorata_core.errors import Invalid, quoted
from prorata_core.resources import Kind, Quantities, Resources
from prorata_master.allocator.allocator import Allocator
from prorata_master.allocator.model import Demand, Grant, Policy, RolePolicy, Subscription
from prorata_sim.json_input import read_json
from prorata_sim.replay_format import RoleName

ROUNDS = 1200
MOST_TASKS = 1_000_000


def _quantities(typed: object) -> Quantities:
    if not isinstance(typed, dict | str) or not (quantities := Quantities.parse(typed)):
        raise ValueError('give some resources, like {"cpus": 2}')
    return quantities


Amounts = Annotated[Quantities, PlainValidator(_quantities)]


class CaseRole(BaseModel):
    model_config = ConfigDict(extra="forbid")

    weight: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1.0
    task: Amounts | None = None
    max_tasks: Annotated[int, Field(ge=0, le=limits.TASKS_PER_DEMAND)] = limits.TASKS_PER_DEMAND


class Case(BaseModel):
    """One big agent, and a framework in each role that has a task."""

    name: str
    cluster: Amounts
    roles: dict[RoleName, CaseRole]
    fair_tasks: dict[str, float] = {}

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        for name, role in self.roles.items():
            if role.task and min(self.cluster // role.task, role.max_tasks) > MOST_TASKS:
                raise ValueError(f"over {MOST_TASKS:,} tasks of {name} fit; make them larger")
        return self

    def shortfall(self, role: str, mean_tasks: float) -> float:
        """How far a role is below `fair_tasks`, as a share of the cluster."""
        task = self.roles[role].task or Quantities()
        share = max((task[name] / total for name, total in self.cluster.items()), default=0.0)
        return (self.fair_tasks[role] - mean_tasks) * share


def read_cases(path: Path) -> list[Case]:
    cases = read_json(path, TypeAdapter(list[Case]), "a list of fairness cases")
    for name, times in Counter(case.name for case in cases).items():
        if times > 1:
            raise Invalid(f"{path} has {times} cases named {quoted(name)}; rename them")
    return cases


def mean_tasks(case: Case, fairness: Literal["hdrf", "mesos"], seed: int = 0) -> dict[str, float]:
    """Fill the cluster, end one random task at a time, and average over the second half."""
    cluster = _Cluster(case, fairness)
    chance = random.Random(seed)
    held: Counter[str] = Counter()
    cluster.fill()
    for finished in range(ROUNDS):
        if cluster.tasks:
            cluster.finish(chance.randrange(len(cluster.tasks)))
            cluster.fill()
        if finished >= ROUNDS // 2:
            held.update(cluster.running)
    return {role: held[role] / (ROUNDS // 2) for role in cluster.running}


class _Cluster:
    def __init__(self, case: Case, fairness: Literal["hdrf", "mesos"]) -> None:
        self._case = case
        self._allocator = Allocator(Policy(fairness))
        self._allocator.set_roles({name: RolePolicy(r.weight) for name, r in case.roles.items()})
        self._allocator.add_agent("agent", _as_resources(case.cluster), "agent", {})
        self._shapes = {name: _as_resources(r.task) for name, r in case.roles.items() if r.task}
        self.tasks: list[Grant] = []
        self.running = dict.fromkeys(self._shapes, 0)
        for role in self._shapes:
            self._allocator.set_framework(role, Subscription(frozenset([role])))
            self._declare(role)

    def fill(self) -> None:
        for offer in self._allocator.allocate(now=0):
            self._allocator.release(offer)
            role = offer.role
            self.running[role] += offer.tasks
            self.tasks += [
                self._allocator.record_task(
                    role, role, "agent", self._shapes[role], now=0, demand_id=role
                )
                for _ in range(offer.tasks)
            ]

    def finish(self, index: int) -> None:
        self.tasks[index], self.tasks[-1] = self.tasks[-1], self.tasks[index]
        task = self.tasks.pop()
        self._allocator.release(task)
        self.running[task.role] -= 1
        self._declare(task.role)

    def _declare(self, role: str) -> None:
        wanted = self._case.roles[role].max_tasks - self.running[role]
        self._allocator.declare(role, role, [Demand(role, self._shapes[role].scalars, wanted)])


def _as_resources(quantities: Quantities) -> Resources:
    return Resources({Kind(name): amount for name, amount in quantities.items()})
