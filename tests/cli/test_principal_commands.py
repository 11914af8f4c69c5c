"""`principal`, `login`, `logout`, `whoami` and `audit`, against a real master."""

import asyncio
import io
import os
import subprocess
import sys

import pytest

from prorata_core.endpoint import Endpoint
from prorata_core.errors import Invalid
from tests.cli.test_operator_commands import Prorata


@pytest.fixture
def home(master, monkeypatch, tmp_path):
    """The master's own."""
    (home := tmp_path / "home").mkdir()
    (home / "address").write_text(master.address)
    (home / "token").write_text(master.token("admin"))
    monkeypatch.setenv("PRORATA_HOME", str(home))
    return home


@pytest.fixture
def prorata(home, capsys):
    return Prorata(capsys)


@pytest.fixture
def log_in(prorata, monkeypatch):
    async def with_token(token, arguments="", code=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(token.encode())))
        return await prorata(f"login {arguments}", code)

    return with_token


async def test_a_person_joins_logs_in_from_a_laptop_and_leaves(
    master, prorata, log_in, home, monkeypatch, tmp_path
):
    token = await prorata("principal add ann --role eng/ads --lead")
    assert len(token.split()) == 1
    await prorata("principal set ann --user ann2")
    [listed] = await prorata.json("principal list")
    assert (listed["roles"], listed["lead"], listed["user"]) == (["eng/ads"], True, "ann2")

    with monkeypatch.context() as laptop:
        laptop.setenv("PRORATA_HOME", str(tmp_path / "laptop"))
        assert "not this cluster's" in await log_in("wrong", master.address, 1)
        assert not (tmp_path / "laptop").exists()
        await log_in("\ufeff" + token.strip() + "\r\n", master.address)
        assert (tmp_path / "laptop/logins.json").stat().st_mode & 0o777 == 0o600
        shown = await prorata("whoami")
        assert ("ann" in shown, master.address in shown, token.strip() in shown) == (
            True,
            True,
            False,
        )
        assert await prorata("principal rotate ann") != token
        assert (await prorata.json("whoami"))["name"] == "ann"
        assert "operator" in await prorata("principal list", 1)
        assert not Endpoint.find("127.0.0.1:1").token

    await prorata("principal remove ann")
    assert not await prorata.json("principal list")
    changes = await prorata.json("audit --no-jobs --since 1h")
    assert [(each["principal"], each["action"]) for each in changes] == [
        ("admin", "add principal"),
        ("admin", "update principal"),
        ("ann", "rotate token"),
        ("admin", "remove principal"),
    ]
    assert len(await prorata.json("audit --no-jobs --principal ann")) == 1
    assert not await prorata.json("audit --no-jobs --until 2020-01-01")


async def test_on_a_terminal_the_token_is_asked_for_and_not_shown(master, prorata, tmp_path):
    token = (await prorata("principal add ann --role a")).strip()

    def log_in():
        ours, theirs = os.openpty()
        command = [sys.executable, "-m", "prorata_cli", "login", master.address]
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        with (
            subprocess.Popen(command, **streams, start_new_session=True),
            open(ours, "r+b", 0) as tty,
        ):
            os.close(theirs)
            assert tty.read(100) == b"Token: "
            tty.write(token.encode() + b"\n")
            return tty.readline() + tty.readline()

    shown = await asyncio.to_thread(log_in)
    assert shown.decode().strip() == f"Logged in to {master.address} as ann"


async def test_a_login_comes_before_the_admins_token_until_logout(prorata, log_in):
    await log_in(await prorata("principal add ann --role a"))
    assert (await prorata.json("whoami"))["name"] == "ann"
    await prorata("logout")
    assert (await prorata.json("whoami"))["name"] == "admin"


@pytest.mark.parametrize("content", [None, ""])
def test_a_task_whose_token_is_lost_does_not_become_the_admin(home, monkeypatch, content):
    monkeypatch.setenv("PRORATA_TOKEN_FILE", str(home / "of-task"))
    if content is not None:
        (home / "of-task").write_text(content)
    with pytest.raises(Invalid, match="of-task"):
        Endpoint.find()


@pytest.mark.parametrize("content", ["", "{", "[1]", '[{"address": 1, "token": ""}]', "\udcff"])
async def test_damaged_logins_get_one_line(prorata, home, content):
    (home / "logins.json").write_text(content, errors="surrogateescape")
    assert "is damaged" in await prorata("whoami", 1)
