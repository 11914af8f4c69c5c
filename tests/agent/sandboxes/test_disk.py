"""No task takes the disk from the others. tests/integration has this on a disk that is full."""

import pytest

from prorata_agent.core import effects, events
from prorata_core.disk import DiskSpace
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.core.test_agent import Bench

MIB, GIB = 1 << 20, 1 << 30
DISK = pb.TaskStatus.REASON_CONTAINER_LIMITATION_DISK
WRITE = "head -c 6M /dev/zero"


@pytest.mark.parametrize(
    "script",
    [
        f"{WRITE} > file",
        "mkdir -p a/b; for n in 1 2 3; do head -c 2M /dev/zero > a/b/$n; done",
        f'mkdir "$PRORATA_PRIVATE_DIR"; {WRITE} > "$PRORATA_PRIVATE_DIR/spill"',
        f"exec 3> hidden; rm hidden; {WRITE} >&3",
    ],
)
async def test_a_task_that_passes_its_grant_is_ended_as_that(site, script):
    within = "head -c 3M /dev/zero > a; ln a b; truncate -s 1G sparse; ln -s /usr link; echo > ok"
    site.send(orders.launch("within", f"{within}; {WRITE}; sleep 600", "disk:4"))
    await site.line("within", "ok")
    status = await site.run("greedy", f"trap '' TERM; {script}; sleep 600", "disk:4")
    assert (status.state, status.reason, status.node_fault) == (pb.TASK_FAILED, DISK, False)
    assert status.exit_code == 137
    assert "of disk, more than its 4 MiB" in status.message
    assert [resource.name for resource in status.limitation.resources] == ["disk"]
    assert site.states("within") == ["RUNNING"]


@pytest.mark.parametrize("agent_settings", [{"resources": "disk:8"}, {"default_disk": "4MiB"}])
async def test_a_task_that_asks_for_no_disk_is_held_to_the_default(site):
    status = await site.run("greedy", f"{WRITE} > file; sleep 600")
    assert (status.reason, "the default of 4 MiB" in status.message) == (DISK, True)


async def test_a_task_may_fill_its_volume_no_further_and_the_next_may_clear_it(site):
    volume = "cpus:1;disk(eng)[data]:4"
    status = await site.run("greedy", f"{WRITE} > data/file; sleep 600", volume)
    assert (status.reason, "the volume at 'data'" in status.message) == (DISK, True)

    site.send(orders.launch("clearing", "cat data/file > /dev/null; echo > ok; sleep 600", volume))
    await site.line("clearing", "ok")
    assert (await site.run("measured", f"{WRITE} > file; sleep 600", "disk:1")).reason == DISK
    assert site.states("clearing") == ["RUNNING"]


class DiskBench(Bench):
    """Its disk has 100 GiB, and is low at 4 GiB and critical at 256 MiB."""

    def start(self, *names, resources="cpus:1"):
        self.order(*(orders.launch(name, "work", resources) for name in names))

    def measure(self, free, running=None, output=None, **ended):
        """Returns what is removed, as task ids with whether their output stays."""
        sandboxes = {name.partition(".")[0]: name for name in self.agent.ended_sandboxes()}
        remains = {sandboxes[name]: events.Remains(*sizes) for name, sizes in ended.items()}
        uses = {name: events.DiskUse(size, {}) for name, size in (running or {}).items()}
        uses |= {name: events.DiskUse(0, {}, size) for name, size in (output or {}).items()}
        self.instructions.clear()
        self.handle(events.DiskMeasured(DiskSpace(100 * GIB, free), uses, remains))
        removals = [each for each in self.instructions if isinstance(each, effects.RemoveSandbox)]
        return [(each.sandbox.partition(".")[0], each.keep_output) for each in removals]

    @property
    def killed(self):
        signals = [each for each in self.instructions if isinstance(each, effects.Signal)]
        return [each.launch_id for each in signals if each.force]

    def last_status(self, name):
        return self.updates[name][max(self.updates[name])]


def test_a_low_disk_takes_no_more_ended_files_than_it_needs_and_output_last():
    bench = DiskBench()
    bench.start("old", "tiny", "new", "loud")
    bench.end("old"), bench.end("tiny")
    bench.wait(86_400)
    bench.end("new"), bench.end("loud")
    remains = {"old": (GIB, 0), "tiny": (4096, 9), "new": (2 * GIB, 0), "loud": (0, GIB)}
    assert bench.measure(5 * GIB, **remains) == []
    assert bench.measure(3 * GIB, **remains) == [("old", True)]
    assert bench.measure(0, **remains) == [("old", True), ("new", True)]
    bench.wait(60)
    assert bench.measure(0, tiny=(4096, 9), loud=(0, GIB)) == [("loud", False)]


def test_a_critical_disk_ends_who_holds_the_most_beyond_a_grant_and_takes_its_files_first():
    bench = DiskBench()
    bench.start("modest", "greedy", "earlier")
    bench.start("granted", resources="disk:60GiB")
    bench.end("earlier")
    bench.measure(50 * GIB, {"granted": 10 * GIB, "modest": GIB, "greedy": 29 * GIB})
    running = {"granted": 59 * GIB, "modest": GIB, "greedy": 30 * GIB}
    assert bench.measure(0, running, earlier=(GIB, 0)) == [("earlier", True)]
    assert bench.killed == []
    bench.measure(100 * MIB, running)
    assert bench.killed == ["greedy"]

    bench.end("greedy", 137, signalled=True)
    assert bench.last_status("greedy").reason == DISK
    bench.wait(86_400)
    bench.start("later"), bench.end("later")
    assert bench.measure(0, greedy=(30 * GIB, 0), later=(5_000 * GIB, 0)) == [("greedy", True)]


def test_no_task_is_ended_for_a_disk_that_something_else_has_filled():
    bench = DiskBench()
    bench.start("training")
    for free, held in (50 * GIB, 9 * GIB), (200 * MIB, 9 * GIB + MIB), (0, 9 * GIB + 100 * MIB):
        bench.measure(free, {"training": held})
        assert bench.killed == []


def test_tasks_that_fill_the_disk_with_output_between_them_are_ended_and_not_a_bystander():
    bench, loud = DiskBench(), [f"loud-{number}" for number in range(100)]
    bench.start("training", *loud)
    bench.measure(12 * GIB, {"training": GIB})
    bench.measure(0, {"training": GIB}, dict.fromkeys(loud, 120 * MIB))
    assert bench.killed == ["loud-0"]


def test_who_fails_as_another_fills_the_disk_is_not_to_blame():
    bench = DiskBench()
    bench.start("greedy", "victim", "later")
    bench.measure(0, {"greedy": 99 * GIB, "victim": MIB})
    bench.end("greedy", 1), bench.end("victim", 1)
    bench.wait(10)
    bench.end("later", 1)
    statuses = [bench.last_status(name) for name in ("greedy", "victim", "later")]
    assert [(s.reason == DISK, s.node_fault) for s in statuses] == [
        (True, False),
        (False, True),
        (False, False),
    ]
