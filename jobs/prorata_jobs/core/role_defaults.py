"""The size of a job that leaves it to its role's `job_defaults`."""

from collections.abc import Mapping

from prorata_core import accelerators
from prorata_core.demands import DEFAULT_REPLICAS_KEY
from prorata_core.resources.messages import amounts_from_wire
from prorata_core.roles import lineage
from prorata_core.units import MILLI
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core.admission import RoleConfigs
from prorata_jobs.core.pipelines import copy_of
from prorata_jobs.core.spec import LEAST_RAY_MEM


def with_defaults(given: Spec, role: str, configs: RoleConfigs) -> Spec:
    """A copy in which each amount that is left out is that of the nearest role that has one."""
    defaults: dict[str, int] = {}
    for each in lineage(role):
        if each in configs:
            defaults = amounts_from_wire(configs[each].job_defaults.amounts) | defaults
    spec = copy_of(given)
    # Any other command would be run once for each replica.
    if (replicas := defaults.pop(DEFAULT_REPLICAS_KEY, 0)) and spec.ray:
        least = max(replicas // MILLI, spec.min_replicas)
        spec.replicas = spec.replicas if spec.HasField("replicas") else least
    for name, amount in (fit_for_ray(defaults) if spec.ray else defaults).items():
        spec.resources.amounts.setdefault(name, amount / MILLI)
    return spec


def fit_for_ray(amounts: Mapping[str, int]) -> dict[str, int]:
    """Round up to what a node of Ray can be: whole CPUs and devices, and enough memory."""
    fitted = dict(amounts)
    for name in fitted.keys() & {"cpus", *accelerators.NAMES}:
        fitted[name] += -fitted[name] % MILLI
    if "mem" in fitted:
        fitted["mem"] = max(fitted["mem"], LEAST_RAY_MEM)
    return fitted
