"""Real processes under leases, which the supervisor keeps whatever becomes of the agent."""

import signal
import subprocess
import sys

import psutil
import pytest

from prorata_core.runtime import Clock
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Order
from tests.agent import orders
from tests.agent.scripted import is_dead, until
from tests.agent.test_recovery import AGENT_PROCESS, ESCAPE

now = Clock().since_boot
EXPIRED = (pb.TASK_GONE, pb.TaskStatus.REASON_LEASE_EXPIRED)


def leased(name, command, seconds, at):
    order = orders.launch(name, command)
    order.launch.items[0].task.lease_seconds, order.launch.leased_at = seconds, at
    return order


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_lease_runs_out_though_the_agent_is_dead_or_frozen(idle_site, fate):
    site = idle_site
    command = [sys.executable, "-c", AGENT_PROCESS, site.endpoint.address, site.work_dir]
    with subprocess.Popen(command) as agent:
        try:
            await until(lambda: site.heard("register"))
            began = now()
            site.send(leased("leased", "trap '' TERM; sleep 600", 4, began))
            site.send(orders.launch("plain", "sleep 600"))
            pid, plain_pid = await site.running("leased"), await site.running("plain")
            agent.send_signal(fate)
            await until(lambda: is_dead(pid))
            assert now() >= began + 4
        finally:
            agent.kill()
    await site.start_agent()
    status = await site.ended("leased")
    assert (status.state, status.reason) == EXPIRED
    assert not is_dead(plain_pid)


async def test_a_task_does_not_outlive_a_supervisor_that_dies_with_its_agent(idle_site):
    site = idle_site
    command = [sys.executable, "-c", AGENT_PROCESS, site.endpoint.address, site.work_dir]
    with subprocess.Popen(command) as agent:
        try:
            await until(lambda: site.heard("register"))
            site.send(leased("leased", f"trap '' TERM; {ESCAPE}; sleep 600", 600, now()))
            task = psutil.Process(await site.running("leased"))
            await site.line("leased", "escaped")
            supervisor = next(each for each in task.parents() if each.name() != "shepherd")
            assert "prorata_agent.supervisor" in supervisor.cmdline()
            descendants = supervisor.children(recursive=True)
        finally:
            agent.kill()
    supervisor.kill()
    try:
        await until(lambda: all(is_dead(each.pid) for each in descendants))
    finally:
        await site.start_agent()
    assert (await site.ended("leased")).state == pb.TASK_GONE


async def test_a_lease_that_is_renewed_or_released_outlasts_one_that_is_not(site):
    began = now()
    site.send(leased("renewed", "sleep 600", 60, began - 56))
    site.send(leased("released", "sleep 600", 4, began))
    site.send(Order(renew={"at": began, "released": ["released"]}))
    site.send(leased("left", "sleep 600", 4.5, began))
    await site.ended("left")
    assert site.states("renewed") == site.states("released") == ["RUNNING"]
    assert began <= site.heard("clock")[0].seconds <= now()


async def test_a_launch_that_arrives_after_its_lease_never_starts(site):
    site.send(leased("late", "touch ran", 10, now() - 11))
    status = await site.ended("late")
    assert (status.state, status.reason) == EXPIRED
    assert not status.HasField("exit_code")
    assert not (site.sandbox("late") / "ran").exists()
