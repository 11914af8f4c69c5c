"""Usage over time. It is kept in memory; Prometheus is the place for a longer record."""

from collections import deque

from prorata_core.resources import Quantities
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.roles import parent
from prorata_core.units import MILLI
from prorata_core.wire.master_pb2 import Response

SAMPLE_SECONDS = 5.0
OTHERS = ""

_FINE_SAMPLES = 720  # an hour
_COARSE_EVERY = 24  # and so a day
_SERIES = 9

Sample = tuple[float, Quantities, dict[str, Quantities]]
"""The time, the cluster's total, and what each role held."""


class UsageHistory:
    def __init__(self) -> None:
        self._fine: deque[Sample] = deque(maxlen=_FINE_SAMPLES)
        self._coarse: deque[Sample] = deque(maxlen=_FINE_SAMPLES)
        self._count = 0

    def record(self, now: float, tree: Response.GetRoleTree) -> None:
        if not (self._count or tree.total.amounts):
            return  # The agents have yet to register.
        sample = now, quantities_from_wire(tree.total), _split(tree)
        self._fine.append(sample)
        if self._count % _COARSE_EVERY == 0:
            self._coarse.append(sample)
        self._count += 1

    def series(self, resource: str, since: float) -> list[dict[str, object]]:
        fine_is_enough = self._count <= _FINE_SAMPLES or self._fine[0][0] <= since + SAMPLE_SECONDS
        return [
            {
                "time": time,
                "total": total[resource] / MILLI,
                "roles": {role: q[resource] / MILLI for role, q in held.items() if q[resource]},
            }
            for time, total, held in (self._fine if fine_is_enough else self._coarse)
            if time >= since
        ]


def _split(tree: Response.GetRoleTree) -> dict[str, Quantities]:
    """Parts that do not overlap: the largest roles of the top two levels, and the rest as one."""
    held: dict[str, Quantities] = {}
    for entry in tree.roles:
        role = entry.config.role
        if role.count("/") < 2:
            held[role] = quantities_from_wire(entry.allocated)
            if parent(role):
                held[parent(role)] -= held[role]
    total = quantities_from_wire(tree.total)

    def share(role: str) -> float:
        return max((n / total[name] for name, n in held[role].items() if total[name]), default=0)

    ranked = sorted((role for role in held if held[role]), key=share, reverse=True)
    parts = {role: held[role] for role in ranked[:_SERIES]}
    return parts | {OTHERS: Quantities.sum(held[role] for role in ranked[_SERIES:])}
