import math
from types import SimpleNamespace

from prorata_master.allocator.state.fair_order import FairOrder
from prorata_master.allocator.state.usage import Usage


def test_ranks_stay_finite_while_the_longest_run_fades_to_nothing():
    order = FairOrder()
    usage = Usage(order, remembers=True)
    usage.now = 0.0
    nodes = [order.add(order.root, SimpleNamespace()) for _ in range(2)]
    accounts = [usage._open(order.root, node) for node in nodes]
    accounts[0].used, usage.longest_run_seconds = 1.0, 1e-315
    usage._rerank(accounts)
    assert math.isfinite(nodes[0].bias - nodes[1].bias)
    assert nodes[0].bias > nodes[1].bias
