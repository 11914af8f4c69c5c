import pytest

from prorata_master.allocator.model import Constraint
from prorata_master.protocol.views.requirements import requirements

IN_A, IN_B = Constraint("zone", "equals", "a"), Constraint("zone", "equals", "b")
SPOT = Constraint("market", "equals", "spot")
CASES = {
    "none": ([], []),
    "a value": ([[IN_A]], [("zone", ["a"], False)]),
    "values to avoid": (
        [[IN_A._replace(negated=True), IN_B._replace(negated=True)]],
        [("zone", ["a", "b"], True)],
    ),
    "a list, less one": (
        [[Constraint("zone", "matches", "a|b|c"), IN_B._replace(negated=True)]],
        [("zone", ["a", "c"], False)],
    ),
    "only what every alternative needs": (
        [[IN_A, SPOT], [IN_B, SPOT]],
        [("market", ["spot"], False)],
    ),
    "no patterns or host names": (
        [[Constraint("zone", "matches", "a.*"), Constraint(None, "equals", "host")]],
        [],
    ),
}


@pytest.mark.parametrize(("alternatives", "expected"), CASES.values(), ids=CASES)
def test_an_autoscaler_is_told_of_constraints(alternatives, expected):
    assert [(r.attribute, r.values, r.negated) for r in requirements(alternatives)] == expected
