"""Ray's real autoscaler, in the names and units of agents."""

import re
from collections.abc import Sequence

from prorata_agent.node import Node, from_rays_units, in_rays_units
from prorata_cluster.controller.autoscaling import Bundle, NodeSize
from prorata_cluster.controller.demand import Requirement
from prorata_core.ray_glue import driver, private, private_autoscaler
from prorata_core.settings.agent import AgentSettings

# Ray allows no other label, and would read punctuation as part of the selector.
_LABEL_VALUE = re.compile(r"[A-Za-z0-9_.-]*")


class RealAutoscaler:
    def __init__(self, settings: AgentSettings) -> None:
        self._agent_settings = settings
        self._ticket = 0

    def autoscaler_is_running(self) -> bool:
        return private_autoscaler.is_running()

    def autoscaler_is_v2(self) -> bool:
        return private_autoscaler.is_v2()

    def node_sizes(self) -> dict[str, NodeSize]:
        draining = private.draining_nodes()
        nodes = [Node.from_ray(entry) for entry in driver.living_nodes()]
        if self.autoscaler_is_v2():
            types = private_autoscaler.node_types()
        else:
            types = {node.id: "" for node in nodes}
        return {
            node.id: NodeSize(
                types[node.id],
                from_rays_units(node.resources),
                node.offerable(self._agent_settings),
                node.labels,
            )
            for node in nodes
            if node.id in types and node.id not in draining
        }

    def request_resources(self, bundles: Sequence[Bundle]) -> None:
        asked = [
            (in_rays_units(shape.amounts), label_selector(shape.requirements))
            for shape, _ in bundles
            for _ in range(shape.gang)
        ]
        self._ticket = private_autoscaler.request(asked)

    def request_was_granted(self) -> bool | None:
        return private_autoscaler.was_granted(self._ticket)


def label_selector(requirements: Sequence[Requirement]) -> dict[str, str]:
    selector = {}
    for label, values, negated in requirements:
        # No node has the value `?`, which stands for those that Ray could not read.
        listed = ",".join(value if _LABEL_VALUE.fullmatch(value) else "?" for value in values)
        selector[label] = f"{'!' * negated}in({listed})"
    return selector
