import pytest

from prorata_agent.supervisor.eviction import Usage, choose

GIB = 1 << 30
OLD, NEW, TINY = Usage(8 * GIB, 9 * GIB), Usage(6 * GIB, 9 * GIB), Usage(1 << 20, 0)
CASES = {
    "the newest of the largest": ({"old": OLD, "new": NEW, "tiny": TINY}, 1, 0, "new"),
    "one that asked for no memory": ({"hog": Usage(GIB, 0), "old": OLD}, 1, 0, "hog"),
    "one that frees enough": ({"old": OLD, "new": NEW}, 7 * GIB, 0, "old"),
    "none in vain": ({"old": OLD}, 20 * GIB, 0, None),
    "none for plain Ray's sake": ({"old": OLD}, 1, 10 * GIB, None),
    "none of none": ({}, 1, 0, None),
}


@pytest.mark.parametrize(("tasks", "excess", "plain_ray", "victim"), CASES.values(), ids=CASES)
def test_the_victim_is(tasks, excess, plain_ray, victim):
    assert choose(tasks, excess, plain_ray) == victim
