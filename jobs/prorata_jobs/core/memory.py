"""How much memory a replica gets if its job names none.

As with Slurm's `DefMemPerCPU`, it follows the CPUs and accelerators that were asked for. Here the
rate comes from the nodes themselves, so that such jobs never fill a node's memory, and leave some
for neighbours that ask for more. The amounts are in thousandths of a MiB.
"""

from collections.abc import Collection, Iterable, Iterator

from prorata_core import accelerators
from prorata_core.resources import Quantities, Resources
from prorata_core.resources.messages import quantities_from_wire
from prorata_core.roles import lineage, parent
from prorata_core.units import MILLI
from prorata_core.wire import jobs_pb2
from prorata_core.wire.bookings_pb2 import Booking
from prorata_core.wire.master_pb2 import Response
from prorata_jobs.core.spec import gang_size, least_default_memory

# MiB for each CPU, and for each accelerator. Past the ample rates, a job would only keep memory
# from others. The modest ones are for a node that is yet to be started, and may be small.
_AMPLE_RATES = 2_048, 16_384
_MODEST_RATES = 1_024, 4_096
# Ray's daemons need as much on a small node as on a large one.
_RAY_DAEMONS = 1_536 * MILLI
_MODEST_RAY_DAEMONS = 512 * MILLI
# Ray Train with two workers peaks at 2,090 MiB.
_RAY_WITH_WORKERS = 2_560 * MILLI


def default_memory(
    spec: jobs_pb2.Spec,
    nodes: Collection[Quantities],
    ceilings: Iterable[Quantities] = (),
    vacancies: Collection[Quantities] = (),
) -> int:
    """The poorest node decides, so the job can run on any of them."""
    shape = _shape(spec)
    modest = _at_rates(shape, _MODEST_RATES) + _MODEST_RAY_DAEMONS * spec.ray
    amounts = [_fitted(_node_share(node, spec), node, spec) for node in nodes] or [modest]
    amounts += [_fitted(min(_shares(pool, shape).values()), pool, spec) for pool in ceilings]
    if vacancies:
        # The job does not wait, beside idle CPUs, for memory that it never asked for.
        spare = max(free["mem"] // _fitting(free, shape, spec.replicas) for free in vacancies)
        amounts.append(max(spare, _needed(spec)))
    return max(least_default_memory(spec), min(amounts) // MILLI * MILLI)


def nodes_for(spec: jobs_pb2.Spec, totals: Iterable[Resources]) -> set[Quantities]:
    """What its role may use of each node that could run a replica with the least memory."""
    return vacancies_for(spec, ((total, Resources()) for total in totals))


def vacancies_for(
    spec: jobs_pb2.Spec, usages: Iterable[tuple[Resources, Resources]]
) -> set[Quantities]:
    """The same of what is free, given each node's total and what is allocated of it."""

    def usable(resources: Resources) -> Quantities:
        return resources.where(lambda k: k.is_open_to(spec.role) and not k.revocable).scalars

    least = _shape(spec) | Quantities({"mem": least_default_memory(spec)})
    frees = (usable(total) - usable(allocated) for total, allocated in usages)
    return {free for free in frees if least <= free}


def ceilings_of(
    spec: jobs_pb2.Spec, tree: Response.GetRoleTree, booking: Booking | None
) -> Iterator[Quantities]:
    """The pools whose memory must last as long as their CPUs and accelerators do."""
    shape, total = _shape(spec), quantities_from_wire(tree.total)
    path = set(lineage(spec.role))
    stages = booking.definition.stages if booking else ()
    bounds = [quantities_from_wire(stage.shape) * stage.count for stage in stages]
    held_for_others = Quantities()
    for role in tree.roles:
        name, guarantee = role.config.role, quantities_from_wire(role.guarantee)
        if name in path:
            bounds.append(quantities_from_wire(role.config.limit))
            # A job that fits in the guarantee should not pass it for its memory alone.
            named = _shares(guarantee, shape)
            fits = named and all(shape[each] <= guarantee[each] for each in named)
            if fits or role.bursts or role.config.bookable:
                bounds.append(guarantee)
        elif parent(name) in path or not parent(name):
            held_for_others += guarantee
    if held_for_others["mem"] and not spec.preemptible:
        bounds.append(total - held_for_others)
    for bound in filter(lambda bound: bound["mem"], bounds):
        # A bound on memory alone is shared by as many replicas as the cluster could run.
        cluster = Quantities({**(total | shape).milli, "mem": bound["mem"]})
        pool = bound if _shares(bound, shape) else cluster
        if _shares(pool, shape):
            yield pool


def _node_share(node: Quantities, spec: jobs_pb2.Spec) -> int:
    """Half of the memory goes with the CPUs, and a quarter with the accelerators."""
    shares = _shares(node, _shape(spec))
    share = shares.pop("cpus", 0) // 2 + max(shares.values(), default=0) // 4
    return min(share, _at_rates(_shape(spec), _AMPLE_RATES) + _RAY_DAEMONS * spec.ray)


def _fitted(share: int, pool: Quantities, spec: jobs_pb2.Spec) -> int:
    """A share is raised to what the replica needs, if that leaves room for the rest of its gang."""
    together = _fitting(pool, _shape(spec), gang_size(spec))
    return min(max(share, _needed(spec)), pool["mem"] // together)


def _needed(spec: jobs_pb2.Spec) -> int:
    has_workers = spec.ray and _shape(spec)["cpus"] > MILLI
    return _RAY_WITH_WORKERS if has_workers else least_default_memory(spec)


def _shares(pool: Quantities, shape: Quantities) -> dict[str, int]:
    """For each resource, the part of the pool's memory that matches the shape's part of it."""
    return {name: shape[name] * pool["mem"] // pool[name] for name in shape if pool[name]}


def _fitting(pool: Quantities, shape: Quantities, most: int) -> int:
    return max(1, min([most, *(pool[name] // shape[name] for name in shape if pool[name])]))


def _shape(spec: jobs_pb2.Spec) -> Quantities:
    asked = quantities_from_wire(spec.resources)
    return Quantities({name: asked[name] for name in ("cpus", *accelerators.NAMES)})


def _at_rates(shape: Quantities, rates: tuple[int, int]) -> int:
    per_cpu, per_accelerator = rates
    return sum(milli * (per_cpu if n == "cpus" else per_accelerator) for n, milli in shape.items())
