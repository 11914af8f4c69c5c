"""Ending all that prorata runs on this machine, with no need of Ray."""

import asyncio
import signal

from prorata_cluster.nanny import agents
from prorata_cluster.nanny.commands import SERVICE, Nanny


def dismiss(nanny: Nanny, *, spare: str = SERVICE) -> set[str]:
    """End the nanny's commands, and its agents' tasks within their grace periods.

    Ray itself is left as it is. Returns the ids of the nodes that those agents last had.
    """
    work_dirs = agents.work_directories(nanny)
    # An actor lingers for a minute after Ray's head has gone, and would keep its directory.
    for actor in agents.living_actors(nanny):
        actor.send(signal.SIGKILL)
    for name in set(nanny.names()) - {SERVICE, spare, *map(agents.name_for, work_dirs)}:
        nanny.release(name)
    node_ids = set()
    for work_dir in work_dirs:
        # Imported here because the agent is large, and most calls find none left.
        from prorata_agent.standalone import end_tasks

        nanny.release(agents.name_for(work_dir))
        node_ids.add(asyncio.run(end_tasks(work_dir)))
    return node_ids
