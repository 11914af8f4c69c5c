"""Nothing that a task does takes back its output, or lets that fill the disk."""

import os

import pytest

from prorata_core.settings import parse_settings
from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.scripted import until


@pytest.mark.parametrize(
    "harm",
    [
        "echo -n > /dev/stderr; echo -n > /dev/stdout",
        "rm -rf ./* ./.[!.]*",
        'rm -rf "$PRORATA_SANDBOX" "$PRORATA_PRIVATE_DIR"',
        "echo own > stdout; echo own > stderr",
        "truncate -s 0 /proc/self/fd/1 /dev/stdout 2> /dev/null",
    ],
)
async def test_every_byte_is_kept_in_order(site, harm):
    await site.run(
        "task", f"echo a; echo A >&2; {harm}; echo b > /dev/stdout; echo B > /dev/stderr"
    )
    assert (await site.read("task"), await site.read("task", "stderr")) == ("a\nb\n", "A\nB\n")


async def test_the_working_directory_is_empty_and_the_streams_are_shown_in_it(site):
    status = await site.run("task", "ls -A; echo -n 12345; echo own > stdout; touch file")
    assert (status.output.stdout, status.output.stderr) == (5, 0)
    listing = await site.ask("task", "", list=True)
    sizes = [(entry.path, entry.size) for entry in listing.entries]
    assert sizes == [("file", 0), ("stderr", 0), ("stdout", 5)]
    assert await site.read("task", "./stdout") == "own\n"


async def test_a_flood_keeps_its_start_and_its_end_with_a_note_between(idle_site):
    site = idle_site
    site.settings = parse_settings({"logs": {"stream_size": "256KiB"}})
    await site.start_agent()
    status = await site.run("flood", "seq 1000000")
    assert (status.state, status.output.stdout) == (pb.TASK_FINISHED, 6_888_896)
    start, _, end = (await site.read("flood")).partition("\n[prorata: ")
    assert start.startswith("1\n2\n3\n")
    assert end.endswith("\n999999\n1000000\n")
    skipped, _, end = end.partition(" bytes of output were not kept here]\n")
    assert len(start) + int(skipped.replace(",", "")) + len(end) == status.output.stdout
    assert sum(path.stat().st_size for path in site.work_dir.glob("output/*/*")) <= 256 << 10


async def test_output_is_announced_and_is_saved_while_no_agent_runs(site):
    script = "echo one; until [ -e go ]; do sleep 0.01; done; seq 100000; touch done; sleep 600"
    site.send(orders.launch("task", script))
    await until(lambda: [news.sizes.stdout for news in site.heard("output")] == [4])
    await site.agent.stop(keep_tasks=True)
    (site.sandbox("task") / "go").touch()
    await until((site.sandbox("task") / "done").exists)
    await site.start_agent()
    await until(lambda: site.heard("output")[-1].sizes.stdout == 588_899)
    assert (await site.read("task")).endswith("\n100000\n")


async def test_output_that_cannot_be_written_for_a_while_is_written_late(site):
    output = site.work_dir / "output"
    output.rmdir()
    output.touch()
    status = await site.run("task", "echo late")
    assert status.output.stdout == 5
    output.unlink()
    output.mkdir(exist_ok=True)
    await until(lambda: any(os.path.getsize(path) for path in output.glob("*/*")))
    assert await site.read("task") == "late\n"


async def test_output_that_a_filter_passes_on_after_the_script_has_ended_is_kept(site):
    script = "exec > >(sleep 0.2; cat); seq 3; echo last"
    await site.run("task", {"shell": False, "value": "bash", "arguments": ["bash", "-c", script]})
    assert await site.read("task") == "1\n2\n3\nlast\n"
