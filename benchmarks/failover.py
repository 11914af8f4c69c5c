"""How long no offer is made when the leading master's host loses power. It needs root.

It uses the hosts of tests/hosts: two masters, and a third with PostgreSQL, Ray's head and a
framework that declines every offer and notes its time.
"""

import argparse
import importlib
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

from benchmarks.report import Target, show_against

_TARGETS = {"longest_seconds": Target("at most", 10), "median_seconds": Target("at most", 2)}
_SETTLING_SECONDS = 5.0
_FRAMEWORK = """
import time
from prorata_sdk import Demand, Framework

class Declining(Framework):
    async def on_start(self):
        self.driver.declare(Demand("cpus:1", count=1))

    async def on_offers(self, offers):
        with open("/mnt/offers", "a") as file:
            print(time.time(), file=file)
        for offer in offers:
            offer.decline(0.05)

Declining().run()
"""


def main(argv: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks failover", description=__doc__)
    parser.add_argument("--cuts", type=int, default=6)
    parser.add_argument("--leader-lease", default="3s")
    options = parser.parse_args(argv)
    # The tests have no types.
    hosts = importlib.import_module("tests.hosts.network")
    standbys = importlib.import_module("tests.hosts.standbys")
    gaps = []
    with tempfile.TemporaryDirectory() as disks, hosts.Network(Path(disks), 3) as network:
        head, offers = network[3], network.shared / "offers"
        cluster = standbys.Standbys(network, head, leader_lease=options.leader_lease)
        head.spawn(sys.executable, "-c", _FRAMEWORK)
        hosts.until(offers.exists)
        for _ in range(options.cuts):
            leader, _ = cluster.await_masters(head)
            time.sleep(_SETTLING_SECONDS)
            cut_at = time.time()
            leader.crash()
            # An offer that was on its way at the cut does not count.
            late = time.time() + 0.5
            hosts.until(lambda: _times(offers)[-1] > late)  # noqa: B023
            times = [cut_at, *(at for at in _times(offers) if at > cut_at)]
            gaps.append(max(pairwise(times), key=lambda pair: pair[1] - pair[0])[1] - cut_at)
            cluster.boot(leader)
    figures = {"median_seconds": statistics.median(gaps), "longest_seconds": max(gaps)}
    show_against(_TARGETS, f"{options.cuts} power cuts, lease {options.leader_lease}", figures)


def _times(offers: Path) -> list[float]:
    return [float(line) for line in offers.read_text().split()]
