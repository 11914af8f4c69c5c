"""The queue's back-offs while the machine's wall clock is set."""

from itertools import pairwise

import pytest

from prorata_core.wire.jobs_pb2 import Spec
from prorata_jobs.core import views
from prorata_jobs.core.spec import checked_spec
from prorata_sim import Cluster
from prorata_sim.clock import VirtualClock
from tests.simulated_queue import SimulatedQueue

BACKOFFS = [0.25, 0.5, 1, 2, 4, 8, 16, 32]


@pytest.fixture
def service():
    """Its one job has just failed for the sixth time, and waits 8 s."""
    with Cluster() as cluster:
        cluster.add_agent()
        service = SimulatedQueue(cluster)
        cluster.wait(service.start())
        spec = Spec(command=["sh", "-c", "exit 1"], role="ml", retries=len(BACKOFFS))
        service.job = cluster.wait(service.submit(checked_spec(spec)))
        cluster.advance_until(lambda: service.job.restarts == 6)
        cluster.advance()
        yield service


def backoffs(cluster):
    cluster.advance_until(lambda: len(cluster.processes) > len(BACKOFFS), 120)
    return [later.started_at - run.ended_at for run, later in pairwise(cluster.processes)]


@pytest.mark.parametrize("step", [3600, -3600, 5, -5])
def test_a_step_makes_no_backoff_longer_or_shorter(service, step):
    storage = service.storage
    storage.clock.ahead_seconds = step
    service.cluster.advance(1)
    told = views.summary(service.queue, service.job, views.MasterView(storage.now()))
    assert "in 7s" in str(told)
    assert backoffs(service.cluster) == pytest.approx(BACKOFFS, abs=0.1)


def test_nor_does_a_step_back_while_the_queue_is_down(service, monkeypatch):
    service.cluster.crash_framework(service.scheduler)
    service.storage.halt()
    monkeypatch.setattr(VirtualClock, "now", lambda clock: clock.loop.now - 3600)
    service.cluster.wait(service.start())
    assert backoffs(service.cluster) == pytest.approx(BACKOFFS, abs=0.1)
