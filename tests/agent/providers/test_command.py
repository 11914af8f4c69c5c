"""Providers that the agent starts, with the one in examples/ among them."""

import asyncio
import re
import subprocess
import sys
from pathlib import Path

import psutil

from prorata_agent.providers import command
from prorata_core.resources import parse_resources
from prorata_core.wire import common_pb2 as pb
from tests.agent.providers.rig import capacities, until

EXAMPLE = Path(__file__).parents[3] / "examples/api_key_provider.py"
# Neither it nor its child heeds SIGTERM.
STUBBORN = "trap '' TERM; sleep 600 & echo $$ $! > pids.new; mv pids.new pids; wait"


def provider(argv, **settings):
    return {"name": "mine", "type": "command", "command": argv, **settings}


async def processes_in(file):
    await until(file.exists)
    return [psutil.Process(int(pid)) for pid in file.read_text().split()]


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_the_example_is_started_follows_its_file_and_is_restarted(rig):
    keys = rig.root / "keys.txt"
    keys.write_text("k-one\nk-two\n")
    hub = await rig.hub(provider(f"echo $$ > pids; exec python '{EXAMPLE}' keys.txt"))
    await until(lambda: capacities(hub) == ["api_keys@mine:2"])
    assert hub.providers[0].info.external

    units = [pb.Units(provider="mine", resource="api_keys", numbers=[1])]
    published = await hub.publish(parse_resources("api_keys@mine:1"), units, rig.sandbox())
    assert published.environment == {"API_KEYS": "k-two"}

    (process,) = await processes_in(rig.root / "pids")
    process.kill()
    keys.write_text("k-one\nk-two\nk-three\n")
    await until(lambda: capacities(hub) == ["api_keys@mine:3"])
    assert [len(reports) for reports in rig.changes] == [1, 0, 1]


def test_the_example_says_how_to_start_it():
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (1, "usage: python api_key_provider.py FILE\n")


async def test_the_provider_of_the_manual_runs_as_written(rig):
    manual = (EXAMPLE.parents[1] / "docs/providers.md").read_text()
    source = re.search(r"```python\n(.*?)```", manual, re.S)[1]
    hub = await rig.hub(provider(["python", "-c", source]))
    await until(lambda: capacities(hub) == ["test_dbs@mine:8"])
    units = [pb.Units(provider="mine", resource="test_dbs", numbers=[5])]
    published = await hub.publish(parse_resources("test_dbs@mine:1"), units, rig.sandbox())
    assert published.environment == {"DATABASE": "test_5"}


async def test_one_that_keeps_failing_is_restarted_ever_more_slowly(rig, monkeypatch, caplog):
    monkeypatch.setattr(command, "_FIRST_PAUSE_SECONDS", 0.02)
    await rig.hub(provider(["no-such-program"]))
    await until(lambda: len(caplog.records) >= 5)
    times = [record.created for record in caplog.records]
    assert times[4] - times[3] >= 0.16
    log_file = rig.root / "a/providers/mine.log"
    assert caplog.messages[0] == f"provider mine exited with 127; see {log_file}"
    assert "no-such-program: not found" in log_file.read_text()


async def test_stopping_the_hub_ends_all_its_processes(rig, monkeypatch):
    monkeypatch.setattr(command, "_GRACE_SECONDS", 0.05)
    hub = await rig.hub(provider(STUBBORN))
    processes = await processes_in(rig.root / "pids")
    await hub.stop()
    await until(lambda: all(map(has_ended, processes)), timeout_seconds=10)


async def test_it_dies_with_an_agent_that_is_killed(tmp_path):
    program = f"""
import asyncio, pathlib
from prorata_agent.providers import command
from prorata_core.settings.providers import ProviderSettings
command._GRACE_SECONDS = 0
pathlib.Path("providers").mkdir()
settings = ProviderSettings(**{provider(STUBBORN)!r})
asyncio.run(command.Command(settings, pathlib.Path.cwd(), {{}}).keep_running())
"""
    agent = await asyncio.create_subprocess_exec(sys.executable, "-c", program, cwd=tmp_path)
    try:
        processes = await processes_in(tmp_path / "pids")
        assert not any(map(has_ended, processes))
    finally:
        agent.kill()
        await agent.wait()
    await until(lambda: all(map(has_ended, processes)))
