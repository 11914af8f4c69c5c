"""Prefetched tasks under a real supervisor, which starts each as the one before it succeeds."""

import time
from types import SimpleNamespace

import pytest

from prorata_agent.core import prefetch
from prorata_agent.keeping import Keeper
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.scripted import is_dead, until

WAIT = "echo ready; until [ -e go ]; do sleep 0.01; done"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a busy machine, half a second would return tasks that are meant to run."""
    monkeypatch.setattr(prefetch, "limits", SimpleNamespace(PREFETCH_SECONDS=60))


async def begin(site, first, *others, **owner):
    """The tasks are `a`, `b` and so on. Returns once `a` runs, and waits to be told to go on."""
    commands = [f"{WAIT}; {first}" if isinstance(first, str) else first, *others]
    launches = [orders.launch(name, c) for name, c in zip("abcd", commands, strict=False)]
    for order in launches if owner else ():
        order.launch.owner.MergeFrom(type(order.launch.owner)(**owner))
    site.send(*orders.chain(*launches))
    await site.line("a", "stdout")


def go(site, name="a"):
    (site.sandbox(name) / "go").touch()


async def outcomes(site, names):
    statuses = [await site.ended(name) for name in names]
    returned = pb.TaskStatus.REASON_TASK_RETURNED
    return ["returned" if s.reason == returned else pb.TaskState.Name(s.state) for s in statuses]


@pytest.mark.parametrize("owner", [{}, {"name": "ann"}], ids=["operator", "isolated"])
async def test_a_chain_runs_in_turn_up_to_its_first_failure(site, owner):
    await begin(site, "true", "echo second", "exit 3", "touch ran", **owner)
    assert not site.statuses("b")
    go(site)
    assert await outcomes(site, "abcd") == [*["TASK_FINISHED"] * 2, "TASK_FAILED", "returned"]
    assert (await site.read("b"), site.statuses("c")[-1].exit_code) == ("second\n", 3)
    assert not (site.sandbox("d") / "ran").exists()


async def test_a_chain_goes_on_while_the_agent_is_busy(site):
    await begin(site, "true", "true", "touch ran")
    go(site)
    give_up_at = time.monotonic() + 30
    while not (site.sandbox("c") / "ran").exists():
        assert time.monotonic() < give_up_at
        time.sleep(0.005)  # The agent shares this thread.
    assert await outcomes(site, "abc") == ["TASK_FINISHED"] * 3


async def test_nothing_starts_once_the_agent_has_gone(site):
    await begin(site, "true", "touch ran")
    pid = await site.running("a")
    await site.agent.stop(keep_tasks=True)
    await site.start_agent()
    go(site)
    await until(lambda: is_dead(pid))
    assert await outcomes(site, "ab") == ["TASK_FINISHED", "returned"]
    assert not (site.sandbox("b") / "ran").exists()


async def test_those_that_wait_are_returned_when_the_master_is_lost(site):
    await begin(site, "true", "true", "true")
    site.hang_up()
    await until(lambda: len(site.heard("register")) == 2)
    states = [known.task.state for known in site.heard("register")[-1].tasks]
    assert states == [pb.TASK_RUNNING, pb.TASK_DROPPED, pb.TASK_DROPPED]


async def test_a_leader_that_is_killed_is_not_followed_though_it_exits_well(site):
    await begin(site, {"value": f"trap 'exit 0' TERM; {WAIT}"}, "true")
    site.send(orders.kill("a"))
    assert await outcomes(site, "ab") == ["TASK_KILLED", "returned"]


@pytest.mark.parametrize(
    ("result", "expected"),
    [("echo > result", ["TASK_FINISHED"] * 2), ("mkdir result", ["TASK_FAILED", "returned"])],
)
async def test_a_leader_with_a_result_is_followed_only_if_that_can_be_read(site, result, expected):
    await begin(site, {"value": f"{WAIT}; {result}", "result_file": "result"}, "true")
    go(site)
    assert await outcomes(site, "ab") == expected


async def test_a_leader_that_leaves_a_checkpoint_is_followed_once_that_is_kept(site, monkeypatch):
    async def keep(self, task, ended):
        kept.append((task.launch_id, (site.sandbox("b") / "ran").exists()))
        return ended

    kept = []
    monkeypatch.setattr(Keeper, "keep", keep)
    saving = {"value": f"{WAIT}; touch $PRORATA_CHECKPOINT_DIR/step", "keeping": {}}
    await begin(site, saving, {"value": "touch ran", "keeping": {}}, "true")
    go(site)
    assert await outcomes(site, "abc") == ["TASK_FINISHED"] * 3
    assert kept == [("a", False)]


async def test_one_whose_lease_runs_out_while_it_waits_is_returned(site):
    leader, follower = orders.chain(orders.launch("a", WAIT), orders.launch("b", "true"))
    follower.launch.items[0].task.lease_seconds = 0.2
    follower.launch.leased_at = time.clock_gettime(time.CLOCK_BOOTTIME)
    site.send(leader, follower)
    assert await outcomes(site, "b") == ["returned"]


async def test_only_the_one_that_runs_is_lost_with_its_supervisor(site):
    killer = f"kill -KILL {site.agent.supervisor_pid}; sleep 600"
    await begin(site, "true", "echo second", killer, "touch ran")
    go(site)
    assert await outcomes(site, "abcd") == [*["TASK_FINISHED"] * 2, "TASK_GONE", "returned"]
    assert await site.read("b") == "second\n"
    assert not (site.sandbox("d") / "ran").exists()


async def after_a_chain(site, first, *, kept=True, **owner):
    """Whether a later launch has the private directory of `a`, and what it finds in its own."""
    inode = "stat -c %i $PRORATA_PRIVATE_DIR"
    command = {"value": f"{inode}; {WAIT}; cd $PRORATA_PRIVATE_DIR; {first}"}
    leader = orders.launch("a", command | ({"keeping": {}} if kept else {}), token="a-longer-one")
    look = f"{inode}; cd $PRORATA_PRIVATE_DIR; ls -A . checkpoint; cat $PRORATA_TOKEN_FILE"
    later = orders.launch("later", {"value": look, "keeping": {}}, token="its-own")
    if owner:
        later.launch.owner.MergeFrom(type(later.launch.owner)(**owner))
    await site.run("earlier", {"value": "true", "keeping": {}}, token="another")
    site.send(*orders.chain(leader, orders.launch("b", "true")))
    await site.line("a", "stdout")
    go(site)
    assert await outcomes(site, "ab") == ["TASK_FINISHED"] * 2
    site.send(later)
    await site.ended("later")
    own, *found = (await site.read("later")).split()
    return own == (await site.read("a")).split()[0], found


AS_NEW = [".:", "checkpoint", "token", "checkpoint:", "its-own"]


async def test_a_private_directory_that_is_left_as_it_was_serves_a_later_launch(site):
    assert await after_a_chain(site, "true") == (True, AS_NEW)


@pytest.mark.parametrize(
    ("first", "kept"),
    [("touch notes", True), ("ln -sf ../other token", True), ("mkdir -p checkpoint/x", False)],
)
async def test_one_that_has_been_changed_does_not(site, first, kept):
    assert await after_a_chain(site, first, kept=kept) == (False, AS_NEW)


async def test_an_isolated_task_gets_none_that_has_been_used(site):
    is_reused, found = await after_a_chain(site, "true", name="ann")
    assert (is_reused, found[-1]) == (False, "its-own")
