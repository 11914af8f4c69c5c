import pytest
from hypothesis import given
from hypothesis import strategies as st

from prorata_core.resources import Quantities, parse_resources
from prorata_core.units import MILLI
from prorata_core.wire.bookings_pb2 import Booking
from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core import memory
from prorata_jobs.core.spec import checked_spec

GPU_NODE = "cpus:64;gpus:8;mem:512GiB"


def default_mib(shape, nodes, booking=None, **fields):
    amounts = {"amounts": Quantities.parse(shape).to_floats()}
    spec = checked_spec(Spec(command=["true"], role="eng", resources=amounts, **fields))
    usable = memory.nodes_for(spec, map(parse_resources, nodes))
    return memory.default_memory(spec, usable, memory.ceilings_of(spec, {}, booking)) / MILLI


CASES = {
    "a rich node gives the ample rate": ("cpus:2", [GPU_NODE], {}, 4096),
    "a GPU adds to it": ("cpus:1;gpus:1", [GPU_NODE], {}, 18_432),
    "a node's one GPU leaves some": ("cpus:1;gpus:1", ["cpus:4;gpus:1;mem:8GiB"], {}, 5120),
    "the poorest node decides": ("cpus:1", [GPU_NODE, "cpus:4;mem:2GiB"], {}, 512),
    "unless it is too small": ("cpus:8", [GPU_NODE, "cpus:4;mem:2GiB"], {}, 16_384),
    "another role's memory is not counted": ("cpus:1", ["cpus:2;mem:800;mem(b):9000"], {}, 400),
    "with no node it is modest": ("cpus:2;gpus:1", [], {}, 6144),
    "yet enough for Ray Train": ("cpus:2", [], {"ray": True}, 2560),
    "Ray gets more than its share": ("cpus:2", ["cpus:16;mem:8GiB"], {"ray": True}, 3584),
    "but no more than there is": ("cpus:2", ["cpus:2;mem:2GiB"], {"ray": True}, 2048),
    "and its gang fits": ("cpus:1", ["cpus:4;mem:4GiB"], {"ray": True, "replicas": 2}, 2048),
}


@pytest.mark.parametrize(("shape", "nodes", "fields", "mib"), CASES.values(), ids=CASES)
def test_the_default(shape, nodes, fields, mib):
    assert default_mib(shape, nodes, **fields) == mib


def test_as_many_jobs_fit_in_a_booking_as_it_has_cpus_for():
    stage = {"shape": {"amounts": {"cpus": 1, "mem": 512}}, "count": 4}
    assert default_mib("cpus:1", [GPU_NODE], Booking(definition={"stages": [stage]})) == 512


@given(st.integers(1, 64), st.integers(1, 64), st.integers(256, 100_000))
def test_a_node_runs_out_of_memory_no_sooner_than_of_cpus(cpus, slots, mib_per_slot):
    node = f"cpus:{cpus * slots};mem:{mib_per_slot * slots}"
    assert default_mib(f"cpus:{cpus}", [node]) <= mib_per_slot
