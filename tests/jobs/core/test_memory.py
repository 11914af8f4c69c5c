import pytest
from hypothesis import given
from hypothesis import strategies as st

from prorata_core.resources import Quantities, parse_resources
from prorata_core.units import MILLI
from prorata_core.wire.bookings_pb2 import Booking
from prorata_core.wire.jobs_pb2 import Spec
from prorata_core.wire.master_pb2 import Response
from prorata_jobs.core import memory
from prorata_jobs.core.spec import checked_spec

GPU_NODE = "cpus:64;gpus:8;mem:512GiB"


def amounts(text):
    return {"amounts": Quantities.parse(text).to_floats() if text else {}}


def role(name, guarantee="", limit="", bursts=False, **config):
    config |= {"role": name, "limit": amounts(limit)}
    return {"config": config, "guarantee": amounts(guarantee), "bursts": bursts}


def default_mib(shape, nodes, booking=None, roles=(), used=None, **fields):
    spec = checked_spec(Spec(command=["true"], role="eng/a", resources=amounts(shape), **fields))
    totals = list(map(parse_resources, nodes))
    total = Quantities.sum(each.scalars for each in totals)
    tree = Response.GetRoleTree(roles=roles, total={"amounts": total.to_floats()})
    usages = zip(totals, map(parse_resources, used), strict=True) if used else ()
    ceilings, free = memory.ceilings_of(spec, tree, booking), memory.vacancies_for(spec, usages)
    return memory.default_memory(spec, memory.nodes_for(spec, totals), ceilings, free) / MILLI


CASES = {
    "a rich node gives the ample rate": ("cpus:2", [GPU_NODE], {}, 4096),
    "a GPU adds to it": ("cpus:1;gpus:1", [GPU_NODE], {}, 18_432),
    "a node's one GPU leaves some": ("cpus:1;gpus:1", ["cpus:4;gpus:1;mem:8GiB"], {}, 3072),
    "the poorest node decides": ("cpus:1", [GPU_NODE, "cpus:4;mem:4GiB"], {}, 512),
    "unless it is too small": ("cpus:8", [GPU_NODE, "cpus:4;mem:2GiB"], {}, 16_384),
    "another role's memory is not counted": ("cpus:1", ["cpus:2;mem:1600;mem(b):9000"], {}, 400),
    "with no node it is modest": ("cpus:2;gpus:1", [], {}, 6144),
    "yet enough for Ray Train": ("cpus:2", [], {"ray": True}, 2560),
    "Ray gets more than its share": ("cpus:2", ["cpus:16;mem:8GiB"], {"ray": True}, 2560),
    "yet two run in 6 GiB": ("cpus:2", ["cpus:4;mem:6GiB"], {"ray": True}, 2560),
    "but no more than there is": ("cpus:2", ["cpus:2;mem:2GiB"], {"ray": True}, 2048),
    "and its gang fits": ("cpus:2", ["cpus:4;mem:4GiB"], {"ray": True, "replicas": 2}, 2048),
}


@pytest.mark.parametrize(("shape", "nodes", "fields", "mib"), CASES.values(), ids=CASES)
def test_the_default(shape, nodes, fields, mib):
    assert default_mib(shape, nodes, **fields) == mib


ROLES = {
    "with none it has half of its share": ([], 1024),
    "a limit on memory alone lasts for all CPUs": ([role("eng", limit="mem:2GiB")], 512),
    "or for those of the limit": ([role("eng", limit="cpus:2;mem:1500")], 750),
    "another's guarantee is left alone": ([role("db", "mem:6GiB")], 512),
    "as is a sibling's": ([role("eng", "mem:6GiB"), role("eng/b", "mem:6GiB")], 512),
    "and counts once": ([role("db", "mem:6GiB"), role("db/x", "mem:6GiB")], 512),
    "its own lasts for its CPUs": ([role("eng", "cpus:2;mem:1GiB")], 512),
    "a role may pass one of memory alone": ([role("eng", "mem:1GiB")], 1024),
    "unless it must then borrow": ([role("eng", "mem:2GiB", bursts=True)], 512),
}


@pytest.mark.parametrize(("roles", "mib"), ROLES.values(), ids=ROLES)
def test_quota_runs_out_of_memory_no_sooner_than_of_cpus(roles, mib):
    assert default_mib("cpus:1", ["cpus:2;mem:4GiB"] * 2, roles=roles) == mib


@pytest.mark.parametrize(
    ("used", "replicas", "mib"),
    [
        (["cpus:1;mem:7400", "cpus:4"], 1, 792),
        (["cpus:2;mem:7400", "cpus:4"], 9, 396),
        (["cpus:1;mem:7400", "cpus:1"], 1, 1024),
        (["cpus:4;mem:7400", "cpus:4"], 1, 1024),
    ],
)
def test_it_takes_less_only_if_that_lets_it_start_now(used, replicas, mib):
    assert default_mib("cpus:1", ["cpus:4;mem:8GiB"] * 2, used=used, replicas=replicas) == mib


@given(st.lists(st.tuples(st.integers(1, 16), st.integers(0, 2)), min_size=1), st.integers(32, 512))
def test_any_mix_of_cpu_and_gpu_jobs_leaves_a_quarter_of_a_node(shapes, gib):
    cpus, gpus = (sum(each) for each in zip(*shapes, strict=True))
    node = [f"cpus:{cpus};gpus:{gpus};mem:{(mib := gib * 1024 * cpus // 32)}"]
    assert sum(default_mib(f"cpus:{c};gpus:{g}", node) for c, g in shapes) <= mib * 3 / 4


def test_as_many_jobs_fit_in_a_booking_as_it_has_cpus_for():
    stage = {"shape": {"amounts": {"cpus": 1, "mem": 512}}, "count": 4}
    assert default_mib("cpus:1", [GPU_NODE], Booking(definition={"stages": [stage]})) == 512


@given(st.integers(1, 64), st.integers(1, 64), st.integers(256, 100_000))
def test_a_node_runs_out_of_memory_no_sooner_than_of_cpus(cpus, slots, mib_per_slot):
    node = f"cpus:{cpus * slots};mem:{mib_per_slot * slots}"
    assert default_mib(f"cpus:{cpus}", [node]) <= mib_per_slot
