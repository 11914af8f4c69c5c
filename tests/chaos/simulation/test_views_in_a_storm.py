"""Every long query is answered a piece at a time while the cluster changes under it."""

from collections import Counter
from itertools import count

from prorata_core.access import ADMIN
from prorata_core.pieces import take_turn
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.protocol import Master, calls
from tests.chaos.simulation.storm import Storm

STEPS_PER_PIECE = 5


def begin(master, kind):
    view = getattr(Response(), Call.Type.Name(kind).lower())
    call = Call(type=kind, bookings={"type": "LIST"})
    return calls._LONG_QUERIES[kind](master.state, ADMIN, call, view)


def test_no_view_fails_whatever_happens_between_its_pieces(monkeypatch):
    step, steps, under_way, answered, failures = Master.step, count(), {}, Counter(), []

    def step_and_read(master, *arguments):
        effects = step(master, *arguments)
        for kind in () if next(steps) % STEPS_PER_PIECE else calls._LONG_QUERIES:
            work = under_way.pop((master, kind), None) or begin(master, kind)
            try:
                if take_turn(work, lambda: range(1)):
                    answered[kind] += 1
                else:
                    under_way[master, kind] = work
            except Exception as error:  # The engine would only start again.
                failures.append((Call.Type.Name(kind), error))
        return effects

    monkeypatch.setattr(Master, "step", step_and_read)
    for seed in range(6):
        Storm.simulate(seed)
    assert not failures
    assert answered.keys() == calls._LONG_QUERIES.keys()
