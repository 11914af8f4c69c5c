"""Whether the cluster can do its work: both stores can be written, and the job queue serves."""

from prorata_core.access import ADMIN
from prorata_core.queue_link import ADDRESS_LABEL, FRAMEWORK_KEY, PROBLEM_LABEL
from prorata_master.protocol.state.entities import Framework
from prorata_master.protocol.state.state import State

QUEUE_AWAY = "the job queue is not serving; see logs/jobs.log in the master's home"


def problems(state: State) -> list[str]:
    """A line for each, and none if it is healthy."""
    found = []
    if state.store_failure:
        found.append(f"the master cannot store changes: {state.store_failure}")
    elif state.store_warning:
        found.append(f"the master: {state.store_warning}")
    if queue := _serving_queue(state):
        if problem := _label(queue, PROBLEM_LABEL):
            found.append(f"the job queue: {problem}")
    elif any(map(is_queue, state.frameworks.values())):
        found.append(QUEUE_AWAY)
    return found


def is_queue(framework: Framework) -> bool:
    return (framework.key, framework.principal.name) == (FRAMEWORK_KEY, ADMIN.name)


def awaits_queue(state: State) -> bool:
    """After the master's restart the queue has as long to come back as an agent has."""
    young = state.steady - state.started_at < state.settings.agent_timeout
    return young and any(is_queue(each) and each.recovered for each in state.frameworks.values())


def jobs_address(state: State) -> str | None:
    queue = _serving_queue(state)
    return _label(queue, ADDRESS_LABEL) if queue else None


def _serving_queue(state: State) -> Framework | None:
    """Users' jobs go to its address, so only an operator's framework can be it, and no task's."""
    for framework in state.framework_links.values():
        principal = framework.principal
        if principal.operator and not principal.launch_id and _label(framework, ADDRESS_LABEL):
            return framework
    return None


def _label(framework: Framework, key: str) -> str | None:
    return next((label.value for label in framework.info.labels.labels if label.key == key), None)
