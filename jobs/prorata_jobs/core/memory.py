"""How much memory a replica gets if its job names none.

As with Slurm's `DefMemPerCPU`, it follows the CPUs and accelerators that were asked for. Here the
rate comes from the nodes themselves, so that such jobs fill a node's memory no sooner than its
CPUs. The amounts are in thousandths of a MiB.
"""

from collections.abc import Collection, Iterable

from prorata_core import accelerators
from prorata_core.resources import Quantities, Resources
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.roles import lineage
from prorata_core.units import MILLI
from prorata_core.wire import jobs_pb2
from prorata_core.wire.bookings_pb2 import Booking
from prorata_jobs.core.admission import RoleConfigs
from prorata_jobs.core.spec import gang_size, least_default_memory

# MiB for each CPU, and for each accelerator. Past the ample rates, a job would only keep memory
# from others. The modest ones are for a node that is yet to be started, and may be small.
_AMPLE_RATES = 2_048, 16_384
_MODEST_RATES = 1_024, 4_096
# Ray's daemons need as much on a small node as on a large one.
_RAY_DAEMONS = 1_536 * MILLI
_MODEST_RAY_DAEMONS = 512 * MILLI
_RAY_WORKER_RATES = 1_024, 1_024


def default_memory(
    spec: jobs_pb2.Spec, nodes: Collection[Quantities], ceilings: Iterable[Quantities]
) -> int:
    """The poorest node decides, so the job can run on any of them."""
    modest = _at_rates(_shape(spec), _MODEST_RATES) + _MODEST_RAY_DAEMONS * spec.ray
    amounts = [_part_of(node, spec) for node in nodes] or [modest]
    amounts += [_part_of(ceiling, spec) for ceiling in ceilings if ceiling["mem"]]
    return max(least_default_memory(spec), min(amounts) // MILLI * MILLI)


def nodes_for(spec: jobs_pb2.Spec, totals: Iterable[Resources]) -> set[Quantities]:
    """What its role may use of each node that could run a replica with the least memory."""
    least = _shape(spec) | Quantities({"mem": least_default_memory(spec)})
    usable = (
        total.where(lambda kind: kind.is_open_to(spec.role) and not kind.revocable).scalars
        for total in totals
    )
    return {node for node in usable if least <= node}


def ceilings_of(
    spec: jobs_pb2.Spec, configs: RoleConfigs, booking: Booking | None
) -> list[Quantities]:
    """What the job must stay within: the limits of its roles, and each stage of its booking."""
    limits = [configs[role].limit for role in lineage(spec.role) if role in configs]
    stages = booking.definition.stages if booking else ()
    booked = (quantities_from_wire(stage.shape) * stage.count for stage in stages)
    return [*map(quantities_from_wire, limits), *booked]


def _part_of(pool: Quantities, spec: jobs_pb2.Spec) -> int:
    """The replica's share of the pool's memory, which leaves room for the rest of its gang."""
    shape = _shape(spec)
    shares = {name: shape[name] * pool["mem"] // pool[name] for name in shape if pool[name]}
    by_cpus = shares.get("cpus", 0 if shares else pool["mem"])
    # The one GPU of a node must not take all its memory, and leave the other CPUs idle.
    share = (by_cpus + max(shares.values(), default=by_cpus)) // 2
    amount = min(share, _at_rates(shape, _AMPLE_RATES) + _RAY_DAEMONS * spec.ray)
    if spec.ray:
        amount = max(amount, _RAY_DAEMONS + _at_rates(shape, _RAY_WORKER_RATES))
    together = min([gang_size(spec), *(pool[name] // shape[name] for name in shares)])
    return min(amount, pool["mem"] // max(1, together))


def _shape(spec: jobs_pb2.Spec) -> Quantities:
    asked = quantities_from_wire(spec.resources)
    return Quantities({name: asked[name] for name in ("cpus", *accelerators.NAMES)})


def _at_rates(shape: Quantities, rates: tuple[int, int]) -> int:
    per_cpu, per_accelerator = rates
    return sum(milli * (per_cpu if n == "cpus" else per_accelerator) for n, milli in shape.items())
