import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from prorata_core.wire import common_pb2 as pb
from tests.agent import orders
from tests.agent.scripted import is_dead, until

QUICK = {
    "delay_seconds": 0,
    "interval_seconds": 0.02,
    "grace_period_seconds": 600,
    "consecutive_failures": 2,
}


def health(site):
    return [status.healthy for status in site.statuses("task") if status.HasField("healthy")]


async def test_a_command_check_runs_as_the_task_does_and_goes_on_after_a_restart(site):
    check = {"type": "COMMAND", "command": {"value": "echo >> tried; test -e $PRORATA_TASK_ID"}}
    site.send(orders.launch("task", "sleep 600", health_check=QUICK | check))
    await site.line("task", "tried")
    await until(lambda: (site.sandbox("task") / "tried").stat().st_size > 3)
    assert health(site) == []  # failures do not count in the grace period

    (site.sandbox("task") / "task").touch()
    await until(lambda: health(site))
    await site.restart_agent()
    (site.sandbox("task") / "task").unlink()
    ended = await site.ended("task")
    assert (ended.state, health(site)) == (pb.TASK_KILLED, [True, False, False, False])
    assert (
        ended.message == "2 health checks in a row failed; the last: the check exited with status 1"
    )


async def test_a_check_that_hangs_fails_and_is_killed(site):
    check = {"command": {"value": "echo $$ > pid; exec sleep 600"}, "timeout_seconds": 0.3}
    limits = {"grace_period_seconds": 0, "consecutive_failures": 1}
    ended = await site.run("task", "sleep 600", health_check=QUICK | check | limits)
    assert "no answer within 0.3s" in ended.message
    pid = int(await site.line("task", "pid"))
    await until(lambda: is_dead(pid))


@pytest.mark.parametrize("kind", ["http", "tcp"])
async def test_a_port_is_checked(site, kind):
    answer = {"/healthz": 302}

    async def serve(request):
        return web.Response(status=answer[request.path], headers={"Location": "/elsewhere"})

    async with RawTestServer(serve) as server:
        target = {"port": server.port} | ({"path": "/healthz"} if kind == "http" else {})
        check = {"type": kind.upper(), kind: target}
        site.send(orders.launch("task", "sleep 600", health_check=QUICK | check))
        assert await until(lambda: health(site)) == [True]
        if kind == "http":
            answer["/healthz"] = 500
            assert "answered 500" in (await site.ended("task")).message
    assert (await site.ended("task")).state == pb.TASK_KILLED
