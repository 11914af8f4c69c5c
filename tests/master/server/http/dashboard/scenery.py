"""Nodes and a past for the pages to show, with no process behind them."""

import copy

from prorata_core.access import AGENT
from prorata_core.wire import agent_link_pb2 as link_pb
from prorata_core.wire.accounting_pb2 import Attempt
from prorata_master.protocol.state.events import AgentReported
from tests.master.protocol.world import wire

HOSTILE = "<img/src=x/onerror=document.title='owned'>"


async def add_node(master, stack, name, resources, *tasks, borrowers=()):
    """Each task is given as its resources. The node is connected until `stack` closes."""
    records = []
    for number, held in enumerate([*tasks, *borrowers]):
        messages = copy.deepcopy(wire(held))
        for message in messages if number >= len(tasks) else ():
            message.revocable.SetInParent()
        task = {
            "name": "",
            "task_id": {"value": f"{name}-{number}"},
            "framework_id": {"value": "f"},
            "agent_id": {"value": name},
            "state": "TASK_RUNNING",
            "resources": messages,
            "launch_id": f"{name}-{number}",
            "launched_at": master.engine.core.state.now,
            "role": "eng",
        }
        records.append({"task": task})
    info = {"hostname": name, "id": {"value": name}, "resources": wire(resources)}
    report = link_pb.Report(register={"agent_info": info, "tasks": records})
    link = stack.enter_context(master.engine.link())
    master.engine.submit(AgentReported(link.id, AGENT, report))
    await master.engine.settled()


def attempt(role, owner, start, end, borrowed=False, **resources):
    return Attempt(
        launch_id=f"{role}-{owner}-{start}-{end}".replace("/", "-"),
        owner=owner,
        resources=resources,
        phases=[{"since": start, "role": role, "borrowed": borrowed}],
        launched_at=start,
        ended_at=end,
        outcome="finished",
    )


async def add_to_ledger(master, attempts):
    ledger = master.engine.core.state.ledger
    ledger.ended += attempts
    ledger.due = True
    await master.engine.settled()
