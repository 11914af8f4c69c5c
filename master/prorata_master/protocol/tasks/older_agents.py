"""An agent of an earlier release would ignore what it does not know, so it is not sent that."""

from collections.abc import Iterator, Sequence

from prorata_core import __version__
from prorata_core.containers import container_of
from prorata_core.errors import Unsupported
from prorata_core.queue_link import RAY_CONFIG_VARIABLE
from prorata_core.releases import is_before
from prorata_core.resources import Resources
from prorata_core.units import MILLI
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.agent_link_pb2 import Owner
from prorata_master.protocol.state.entities import Agent, Framework
from prorata_master.protocol.state.state import State
from prorata_master.protocol.tasks import leases

Tasks = Sequence[tuple[pb.TaskInfo, Resources]]


class AgentTooOld(Unsupported):
    """The fault is the node's, and the task may well run on another."""


def check(state: State, framework: Framework, agent: Agent, owner: Owner, tasks: Tasks) -> None:
    if agent.version == __version__:
        return
    for release, ability in _needs(state, framework, owner, tasks):
        if is_before(agent.version, release):
            raise AgentTooOld(
                f"the agent on {agent.info.hostname} is of prorata {agent.version}, which cannot "
                f"{ability}; an operator must upgrade it"
            )


def can_measure(agent: Agent) -> bool:
    return not is_before(agent.version, "0.2.0")


def _needs(
    state: State, framework: Framework, owner: Owner, tasks: Tasks
) -> Iterator[tuple[str, str]]:
    """Each thing that the launch asks of its agent, with the first release that does it."""
    settings = state.settings.agent
    if (settings.isolate_operators or not owner.operator) and not settings.allow_unisolated:
        yield "0.2.0", f"isolate the tasks of {owner.name}"
    for info, resources in tasks:
        if leases.wanted(state, framework, info, resources)[0]:
            yield "0.2.0", "hold a task to a lease"
        if container_of(info) or container_of(info.executor):
            yield "0.2.0", "run an image"
        if info.command.keeping.outputs:
            yield "0.2.0", "keep a job's outputs"
        if any(each.name == RAY_CONFIG_VARIABLE for each in info.command.environment.variables):
            yield "0.2.0", "set up a runtime_env"
        if resources.scalars["gpus"] % MILLI:
            yield "0.2.0", "share a GPU"
        if any(kind.volume and kind.volume.read_only for kind in resources):
            yield "0.2.0", "make a volume read-only"
