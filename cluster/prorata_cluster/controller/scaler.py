"""Passes the master's unmet demand to Ray's autoscaler."""

import logging
from collections.abc import Mapping, Sequence
from typing import Protocol

from prorata_cluster.controller import autoscaling
from prorata_cluster.controller.autoscaling import Bundle, NodeSize
from prorata_cluster.controller.core import Agent
from prorata_cluster.controller.demand import Demand, Requirement, Shape
from prorata_cluster.controller.negotiation import Negotiation
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.runtime import Clock
from prorata_core.settings.cluster import AutoscalerSettings
from prorata_core.wire.master_pb2 import Call, Response
from prorata_sdk import Operator

_log = logging.getLogger("prorata.keeper")


class RayAutoscaler(Protocol):
    def autoscaler_is_running(self) -> bool: ...

    def autoscaler_is_v2(self) -> bool: ...

    def node_sizes(self) -> Mapping[str, NodeSize]:
        """The nodes that the autoscaler counts, by id."""

    def request_resources(self, bundles: Sequence[Bundle]) -> None: ...

    def request_was_granted(self) -> bool | None:
        """What v2 made of the latest request, or None if it has yet to look."""


class Scaler:
    def __init__(
        self, ray: RayAutoscaler, operator: Operator, settings: AutoscalerSettings, clock: Clock
    ) -> None:
        self._ray = ray
        self._operator = operator
        self._settings = settings
        self._clock = clock
        self._node_types: dict[str, NodeSize] = {}
        self._negotiation = Negotiation()
        self._request: list[Bundle] | None = None

    def is_on(self) -> bool:
        enabled = self._settings.enabled
        return self._ray.autoscaler_is_running() if enabled is None else enabled

    async def demand(self) -> Demand:
        waiting = (await self._operator.execute(Call(type=Call.GET_DEMAND))).get_demand.shapes
        if not waiting:
            return Demand()
        tree = (await self._operator.execute(Call(type=Call.GET_ROLE_TREE))).get_role_tree
        return Demand(
            {_shape(each): each.count for each in waiting},
            quantities_from_wire(tree.required_headroom),
            quantities_from_wire(tree.available_headroom),
        )

    def review(self, agents: Sequence[Agent], demand: Demand) -> None:
        sizes = self._ray.node_sizes()
        autoscaling.learn_node_types(self._node_types, agents, sizes)
        if not self._ray.autoscaler_is_v2():
            # Version 1 grants what it can. It gives no answer, so memory cannot be tried on it.
            wanted = autoscaling.floor(agents, demand, sizes)
            self._ask([bundle.without_memory() for bundle in wanted.bundles])
            return
        wanted = autoscaling.floor(agents, demand, sizes, self._node_types.values())
        was_asked = self._request and self._request == self._negotiation.request
        granted = self._ray.request_was_granted() if was_asked else None
        self._negotiation.step(wanted, granted, self._clock.steady())
        self._ask(self._negotiation.request)

    def lift_floor(self) -> None:
        if self._request:
            self._ask([])

    def _ask(self, bundles: list[Bundle]) -> None:
        if bundles != self._request:
            _log.info("asking Ray's autoscaler for %s", autoscaling.total(bundles) or "nothing")
            self._ray.request_resources(bundles)
            self._request = bundles


def _shape(waiting: Response.GetDemand.Shape) -> Shape:
    requirements = (Requirement(r.attribute, tuple(r.values), r.negated) for r in waiting.requires)
    return Shape(quantities_from_wire(waiting.shape), tuple(requirements), waiting.gang)
