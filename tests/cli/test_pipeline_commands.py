"""The commands of docs/pipelines.md, against a real master and queue."""

import asyncio
import json
import re
from pathlib import Path

import pytest

from prorata_cli.main import run
from tests.jobs.conftest import cluster, master_settings, queue_store  # noqa: F401


@pytest.fixture
def prorata(cluster, monkeypatch, capsys, tmp_path):  # noqa: F811
    monkeypatch.setenv("PRORATA_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("PRORATA_MASTER", cluster.master.address)
    monkeypatch.setenv("PRORATA_TOKEN", cluster.master.token("ads-team"))

    async def said(*arguments, code=0):
        assert await asyncio.to_thread(run, arguments) == code, capsys.readouterr()
        return capsys.readouterr()[code != 0].strip()

    return said


async def test_the_manuals_file_is_submitted_and_controlled(prorata, tmp_path):
    manual = (Path(__file__).parents[2] / "docs/pipelines.md").read_text()
    (tmp_path / "code").mkdir()
    (file := tmp_path / "code/train.yaml").write_text(
        re.findall(r"```yaml\n(.*?)```", manual, re.S)[0]
    )
    assert "the cluster has no agents" in await prorata("submit", str(file), "--dry-run")
    assert (await prorata("submit", str(file))).split() == ["1", "2", "3", "4"]
    assert "job 2 is waiting: it waits for job 1 (prep) to succeed" in await prorata("why", "2")
    assert await prorata("hold", "--role", "eng", "--name", "train") == "job 2 held"
    [shown] = json.loads(await prorata("jobs", "--name", "train", "--json"))
    assert (shown["waits_for"], shown["held_by"], shown["max_parallel"]) == (["1"], "ads-team", 8)
    assert await prorata("release", "--state", "waiting") == "job 2 released"
    assert await prorata("update", "1", "2", "--priority", "3") == "2 jobs updated: 1, 2"
    assert await prorata("requeue", "1") == "No job matches that is running."
    assert await prorata("kill", "1") == "job 1 killed"
    assert "only if job 1 (prep) succeeded, and that was killed" in await prorata("why", "2")
    assert await prorata("rerun", "1", "-d") == "5"
    assert await prorata("rerun", "2", "--after", "5", "-d") == "6"
    assert await prorata("kill", "--owner", "ads-team") == "3 jobs killed: 4, 5, 6"


async def test_a_schedule_is_made_listed_and_ended(prorata, tmp_path):
    cron = ("--schedule", "30 2 * * *", "--time-zone", "Asia/Tokyo")
    assert await prorata("run", "--role", "eng", *cron, "true") == "1"
    assert re.search(r"30 2 \* \* \* +Asia/Tokyo +in ", await prorata("schedules"))
    [shown] = json.loads(await prorata("schedules", "--json"))
    assert (shown["state"], shown["schedule"]["next_at"] % 86400) == ("scheduled", 17.5 * 3600)
    assert await prorata("kill", "--state", "scheduled") == "job 1 killed"
    assert (await prorata("schedules")).startswith("No schedules.")


async def test_bad_input_gets_one_line_and_changes_nothing(cluster, prorata):  # noqa: F811
    job = await prorata("run", "-d", "--role", "eng", "true")
    await cluster.until(job, lambda job: job.reason_code != "queued")  # The master has a reason.
    before = await prorata("jobs", "--json")
    for arguments, problem in [
        (["run", "--role", "eng", "--after", "9", "true"], "no job '9' to wait for"),
        (["run", "--role", "eng", "--after", "", "true"], "a job with no id"),
        (["run", "--role", "eng", "--schedule", "daily", "true"], "does not have five fields"),
        (["run", "--time-zone", "UTC", "true"], "is that of --schedule"),
        (["kill"], "say which jobs"),
        (["kill", "--name", "", "--state", "waiting"], "--name is empty"),
        (["hold", "1", "9"], "no job '9'"),
        (["update", "1"], "nothing to update"),
        (["update", "1", "--time-limit", "0"], "time limit"),
        (["rerun", "1"], "has not ended"),
    ]:
        [line] = (await prorata(*arguments, code=1)).splitlines()
        assert problem in line
    assert await prorata("jobs", "--json") == before
