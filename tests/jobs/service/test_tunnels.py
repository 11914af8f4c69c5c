"""`exec`, `shell`, `cp` and `forward`, by principals whose tasks are isolated."""

import asyncio
import contextlib
import os
import sys

import psutil
import pytest

from prorata_core import limits
from prorata_core.errors import (
    Conflict,
    Denied,
    Invalid,
    NotFound,
    OverLimit,
    Unauthenticated,
    Unavailable,
)
from prorata_jobs.service import replicas_service
from prorata_sdk.jobs import JobRequest, State

SMALL = "cpus:0.2;mem:128"
# It answers with its name and all that it was sent, once the sender has finished.
ECHO = """
import os, socket, sys
port = int(sys.argv[2] if sys.argv[2:] else os.environ["PORT"])
server = socket.create_server(("127.0.0.1", port), reuse_port=True)
print(server.getsockname()[1], flush=True)
while True:
    with server.accept()[0] as peer:
        peer.sendall(sys.argv[1].encode() + peer.makefile("rb").read())
"""


@pytest.fixture
async def ann(cluster):
    await cluster.add_agents()
    return await cluster.client_of("ads-team")


async def started(client, *command, **options):
    """Returns the job's id and its first output."""
    job = await client.submit(command or ["sh", "-c", "echo; exec sleep 600"], SMALL, **options)
    await client.wait_until_running(job.id)
    async with contextlib.aclosing(client.logs(job.id, follow=True)) as chunks:
        return job.id, (await anext(chunks)).data.decode().strip()


async def run_in(client, job, script, stdin=b"", **options):
    async with client.exec(job, ["sh", "-c", script], **options) as process:
        return await process.communicate(stdin)


async def read_until(process, text):
    seen = b""
    async with asyncio.timeout(60):
        async for chunk in process.output():
            if text in (seen := seen + chunk.stdout):
                return seen
    raise AssertionError(seen)


async def eventually(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.05)


def is_running(marker):
    return any(marker in (p.info["cmdline"] or ()) for p in psutil.process_iter(["cmdline"]))


async def ask(port, data=b""):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        writer.write(data)
        writer.write_eof()
        return await reader.read()
    finally:
        writer.close()


@pytest.mark.parametrize("who", ["ads-team", "admin"])
async def test_a_command_runs_where_the_replica_does(cluster, ann, who):
    client = await cluster.client_of(who)
    place = "echo $(id -u) $PWD $PRORATA_JOB_ID $(readlink /proc/self/ns/pid /proc/self/ns/mnt)"
    job, own = await started(client, "sh", "-c", f"{place}; exec sleep 600", name="train")

    data = os.urandom(3 << 20)
    done = await run_in(client, "train", f"{place} >&2; cat; exit 7", data)
    assert (done.returncode, done.stdout == data, done.stderr.decode().strip()) == (7, True, own)

    async with client.exec(job, ["no-such-program"]) as process:
        done = await process.communicate()
    assert done.returncode == 127
    assert b"cannot run 'no-such-program'" in done.stderr


async def test_a_command_shares_the_replicas_memory(ann):
    hold = "import time; kept = b'x' * (80 << 20); print(flush=True); time.sleep({})"
    job, _ = await started(ann, sys.executable, "-c", hold.format(600))
    async with ann.exec(job, [sys.executable, "-c", hold.format(30)]) as process:
        assert (await process.communicate()).returncode == 137


async def test_a_terminal_has_a_size_and_signals(ann):
    job, _ = await started(ann)
    async with ann.exec(job, ["sh"], terminal=(30, 100)) as process:
        await process.write(b"tty; stty size\n")
        assert b"/dev/pts/" in await read_until(process, b"30 100")
        await process.resize(40, 120)
        await process.write(b"stty size; sh -c 'echo sl''eeping; exec sleep 600'\n")
        assert b"40 120" in await read_until(process, b"sleeping")
        await process.write(b"\x03")
        await process.write(b"exit $?\n")
        assert (await process.communicate()).returncode == 130


@pytest.mark.parametrize("who", ["ads-team", "admin"])
async def test_a_command_ends_with_its_client_or_its_replica(cluster, ann, who):
    client, marker = await cluster.client_of(who), f"600.{os.getpid()}"
    job, _ = await started(client, "sh", "-c", "echo; until [ -e stop ]; do sleep 0.1; done")
    async with client.exec(job, ["sleep", marker]) as process:
        # It reads nothing, so the input backs up to here, and is not gathered on the way.
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(process.write(bytes(200 << 20)), 3)
        assert is_running(marker)
    await eventually(lambda: not is_running(marker))

    assert (await run_in(client, job, f"touch stop; exec sleep {marker}")).returncode == 137
    assert (await client.wait(job)).state == State.SUCCEEDED
    with pytest.raises(Conflict, match="not running"):
        await run_in(client, job, "true")


async def test_output_that_is_not_read_holds_up_only_its_writer(ann):
    job, _ = await started(ann)
    async with ann.exec(job, ["sh", "-c", "head -c 300M /dev/zero; touch done"]) as flood:
        other = await ann.submit(["sleep", "2"], SMALL)
        assert (await ann.wait(other.id)).state == State.SUCCEEDED
        assert (await run_in(ann, job, "test -e done")).returncode == 1
        assert sum([len(chunk.stdout) async for chunk in flood.output()]) == 300 << 20


async def test_a_cut_tunnel_is_an_error_and_not_an_end(cluster, ann):
    job, _ = await started(ann)
    async with ann.exec(job, ["sleep", "600"]) as process:
        await cluster.master.restart()
        with pytest.raises(Unavailable):
            await process.communicate()


async def test_only_the_owner_gets_in_and_only_while_its_token_holds(cluster, ann, monkeypatch):
    job, _ = await started(ann, name="train")
    teammate = await cluster.client_of("build-team")
    for name in job, "train":
        with pytest.raises(Denied):
            await run_in(teammate, name, "true")
    with pytest.raises(Denied):
        await teammate.copy(job, ".", cluster.directory / "copy")

    monkeypatch.setattr(limits, "TUNNELS", 2)
    async with ann.exec(job, ["sleep", "600"]) as process:
        with pytest.raises(OverLimit, match="its part"):
            await run_in(ann, job, "true")
        await cluster.operator.rotate_token("ads-team")
        with pytest.raises(Unauthenticated):
            await process.communicate()


async def test_a_shell_gives_its_job_its_exit_code(ann):
    async with ann.interactive(JobRequest([], SMALL)) as job:
        async with ann.shell_in(job, terminal=(24, 80)) as process:
            await process.communicate(b"exit 3\n")
        assert process.exit_code == 3
    ended = await ann.wait(job.id)
    assert (ended.state, ended.exit_code) == (State.FAILED, 3)


async def test_a_shells_job_lasts_only_while_it_has_a_client(cluster, ann, monkeypatch):
    monkeypatch.setattr(replicas_service, "ABANDONED_SECONDS", 3)
    async with ann.interactive(JobRequest([], SMALL)) as attended:
        await cluster.restart_queue()
        vanished = JobRequest(["sleep", "600"], SMALL)
        vanished.spec.interactive = True
        ended = await ann.wait((await ann.submit_request(vanished)).id)
        assert (ended.state, "terminal had gone" in ended.reason) == (State.KILLED, True)
        assert (await ann.get(attended.id)).state == State.RUNNING
    assert (await ann.wait(attended.id)).state == State.KILLED


async def test_forward_reaches_the_jobs_own_ports_and_no_other(cluster, ann):
    bob, problems = await cluster.client_of("build-team"), []
    job, own = await started(ann, sys.executable, "-c", ECHO, "ann", "0")
    _, neighbours = await started(bob, sys.executable, "-c", ECHO, "bob", "0")
    data = os.urandom(2 << 20)
    async with ann.forward(job, own) as port:
        assert await asyncio.gather(ask(port, data), ask(port)) == [b"ann" + data, b"ann"]

    for foreign in neighbours, cluster.agents[0].info.port, cluster.master.http_port:
        async with ann.forward(job, foreign, on_problem=problems.append) as port:
            with pytest.raises(ConnectionResetError):
                await ask(port)
        assert problems.pop() == f"no process of the replica listens on port {foreign}"

    async with ann.exec(job, [sys.executable, "-c", ECHO, "beside", "0"]) as process:
        beside = int(await read_until(process, b"\n"))
        async with ann.forward(job, beside) as port:
            assert await ask(port) == b"beside"

    await started(bob, sys.executable, "-c", ECHO, "bob", own)
    async with ann.forward(job, own, on_problem=problems.append) as port:
        with pytest.raises(ConnectionResetError):
            await ask(port)
    assert "shares port" in problems.pop()

    for port in "0", "70000", "web":
        with pytest.raises(Invalid, match="is not a port"):
            async with ann.forward(job, port):
                pass


async def test_cp_follows_no_link_at_either_end(cluster, ann, tmp_path):
    (secret := tmp_path / "secret").write_text("secret")
    script = f"""mkdir -p out/deep out/empty; echo hi >'out/deep/é b'; chmod 4755 out/deep/*
        ln -s {secret} out/link; ln -s {tmp_path} away; ln -s out/deep near; mkfifo out/pipe"""
    job = (await ann.submit(["sh", "-c", script], SMALL)).id
    await ann.wait(job)
    (here := tmp_path / "here").mkdir()

    out = await ann.copy(job, "out", here)
    assert sorted(os.listdir(out)) == ["deep", "empty", "link"]
    assert (out / "deep/é b").read_text() == "hi\n"
    assert (out / "deep/é b").stat().st_mode & 0o7100 == 0o100
    assert (out / "link").readlink() == secret
    assert (await ann.copy(job, "near/é b", here / "named")).read_text() == "hi\n"

    refused = {"out/link": Denied, "away/secret": Denied, "../x": Invalid, "/etc": Invalid}
    for path, refusal in (refused | {"missing": NotFound, "out/pipe": Invalid}).items():
        with pytest.raises(refusal):
            await ann.copy(job, path, here)
    assert sorted(os.listdir(here)) == ["named", "out"]

    (out / "deep/é b").unlink()
    (out / "deep/é b").symlink_to(secret)
    await ann.copy(job, "out", here)
    assert ((out / "deep/é b").read_text(), secret.read_text()) == ("hi\n", "secret")
    (out / "empty").rmdir()
    (out / "empty").symlink_to(tmp_path)
    with pytest.raises(Conflict, match="in the way"):
        await ann.copy(job, ".", here)
