"""Passes the master's unmet demand to Ray's autoscaler."""

import logging
from collections.abc import Sequence
from typing import Protocol

from prorata_cluster.controller.autoscaling import floor
from prorata_cluster.controller.core import Agent
from prorata_cluster.controller.demand import Demand
from prorata_core.resources import Quantities
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.runtime import Clock
from prorata_core.settings.cluster import AutoscalerSettings
from prorata_core.wire.master_pb2 import Call
from prorata_sdk import Operator

_log = logging.getLogger("prorata.keeper")


class RayAutoscaler(Protocol):
    def autoscaler_is_running(self) -> bool: ...

    def request_resources(self, bundles: Sequence[Quantities]) -> None: ...


class Scaler:
    def __init__(
        self, ray: RayAutoscaler, operator: Operator, settings: AutoscalerSettings, clock: Clock
    ) -> None:
        self._ray = ray
        self._operator = operator
        self._settings = settings
        self._clock = clock
        self._floor: list[Quantities] | None = None

    def is_on(self) -> bool:
        enabled = self._settings.enabled
        return self._ray.autoscaler_is_running() if enabled is None else enabled

    async def demand(self) -> Demand:
        return await _demand(self._operator)

    def review(self, agents: Sequence[Agent], demand: Demand) -> None:
        self._set_floor(floor(agents, demand))

    def lift_floor(self) -> None:
        if self._floor:
            self._set_floor([])

    def _set_floor(self, bundles: list[Quantities]) -> None:
        if bundles != self._floor:
            _log.info("asking Ray's autoscaler for %s", Quantities.sum(bundles) or "nothing")
            self._ray.request_resources(bundles)
            self._floor = bundles


async def _demand(operator: Operator) -> Demand:
    counts: dict[Quantities, int] = {}
    for waiting in (await operator.execute(Call(type=Call.GET_DEMAND))).get_demand.shapes:
        shape = quantities_from_wire(waiting.shape)
        counts[shape] = counts.get(shape, 0) + waiting.count
    if not counts:
        return Demand()
    tree = (await operator.execute(Call(type=Call.GET_ROLE_TREE))).get_role_tree
    required, available = tree.required_headroom, tree.available_headroom
    return Demand(counts, quantities_from_wire(required), quantities_from_wire(available))
