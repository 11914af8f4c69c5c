from prorata_master.plan.shares import choose_shares
from tests.master.plan.plans import q


def choose(target, rooms, current=None, booked=None):
    parsed = ({a: q(text) for a, text in (m or {}).items()} for m in (rooms, current, booked))
    return {agent: str(share) for agent, share in choose_shares(q(target), *parsed).items()}


def test_the_fewest_agents_are_used():
    rooms = {"a": "cpus:2", "b": "cpus:8", "c": "cpus:2", "d": "cpus:4"}
    assert choose("cpus:11", rooms) == {"b": "cpus:8", "d": "cpus:3"}


def test_each_agent_gets_cpus_beside_its_gpus():
    rooms = {"a": "cpus:32;gpus:4", "b": "cpus:32;gpus:4", "c": "cpus:64"}
    alone = {"a": "cpus:16;gpus:4"}
    assert choose("cpus:16;gpus:8", rooms, alone) == {"a": "cpus:8;gpus:4", "b": "cpus:8;gpus:4"}


def test_the_choice_is_stable():
    current = {"y": "cpus:3", "z": "cpus:3"}
    assert choose("cpus:6", dict.fromkeys("abyz", "cpus:4"), current) == current


def test_only_unbooked_shares_move_to_a_larger_agent():
    rooms, current = {"a": "cpus:4", "b": "cpus:4", "c": "cpus:16"}, {"a": "cpus:4", "b": "cpus:4"}
    assert choose("cpus:8", rooms, current) == {"c": "cpus:8"}
    assert choose("cpus:8", rooms, current, {"a": "cpus:1", "b": "cpus:1"}) == current


def test_a_smaller_target_gives_up_unbooked_room_first():
    both = {"a": "cpus:4", "b": "cpus:4"}
    assert choose("cpus:5", both, both, {"b": "cpus:3"}) == {"b": "cpus:4", "a": "cpus:1"}


def test_a_cluster_that_is_too_small_gives_what_it_has():
    assert choose("cpus:8;gpus:1", {"a": "cpus:2.5;mem:9", "b": "mem:9"}) == {"a": "cpus:2.5"}
