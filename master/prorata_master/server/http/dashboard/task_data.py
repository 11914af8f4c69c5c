"""The lists of tasks and of frameworks."""

from collections.abc import Callable
from itertools import chain
from operator import attrgetter

from aiohttp import web

from prorata_core.access import Principal
from prorata_core.listing import Facet, Listing
from prorata_core.presenters import Json, select
from prorata_core.presenters.cluster import framework_json, node_name, scalars, task_json
from prorata_core.roles import lineage
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.master_pb2 import Call, Response
from prorata_master.protocol.state.entities import EndedTask, Task
from prorata_master.protocol.state.state import State
from prorata_master.protocol.views.health import is_queue
from prorata_master.server.http.dashboard.lists import found_json, page_of, query_of, shortened
from prorata_master.server.http.site import Site

Framework = Response.GetFrameworks.Framework

_STATES = {number: name.removeprefix("TASK_").lower() for name, number in pb.TaskState.items()}


class TaskView:
    """The tasks as one viewer has them: those of their frameworks, and of the jobs they may see."""

    def __init__(self, state: State, viewer: Principal) -> None:
        self._state, self._viewer = state, viewer
        self._frameworks = {
            f.id: f for f in (*state.completed_frameworks, *state.frameworks.values())
        }
        self._queues = {f.id for f in self._frameworks.values() if is_queue(f)}
        self._nodes: dict[str, str] = {}

    def is_visible(self, task: Task | EndedTask) -> bool:
        record, viewer = task.record, self._viewer
        if isinstance(task, EndedTask):
            launcher = task.seen_by
        elif task.ended:
            return False  # It is among the completed ones too.
        else:
            launcher = task.framework.principal.name if task.framework else ""
        if viewer.may_touch(launcher):
            return True
        of_a_job = record.framework_id.value in self._queues
        return of_a_job and (viewer.may_touch(record.principal) or viewer.may_use(record.role))

    def listing(self) -> Listing[Task | EndedTask]:
        def of_record(read: Callable[[pb.Task], str]) -> Callable[[Task | EndedTask], str]:
            return lambda task: read(task.record)

        state, node = of_record(lambda record: _STATES[record.state]), of_record(self._node)
        role, owner = attrgetter("record.role"), attrgetter("record.principal")
        return Listing(
            text=of_record(self._text),
            sorts={
                "id": attrgetter("record.task_id.value"),
                "state": state,
                "role": role,
                "owner": owner,
                "node": node,
                "launched": attrgetter("record.launched_at"),
            },
            default_sort="-launched",
            facets={
                "state": Facet(state),
                "role": Facet(role, lineage),
                "owner": Facet(owner),
                "node": Facet(node),
            },
        )

    def row(self, record: pb.Task) -> Json:
        row = task_json(record)
        keys = ("id", "name", "role", "state", "exit_code", "revocable", "launched_at")
        return select(row, *keys) | {
            "key": record.launch_id,
            "job": record.charged_to if row["framework"] in self._queues else None,
            "framework": self._framework(record),
            "owner": record.principal,
            "node": self._node(record),
            "message": shortened(row["message"]),
            "resources": scalars(record.resources).to_floats(),
        }

    def _text(self, record: pb.Task) -> str:
        message = record.statuses[-1].message if record.statuses else ""
        where = f"{self._framework(record)} {self._node(record)} {record.agent_id.value}"
        what = f"{record.task_id.value} {record.name} {record.role} {record.principal}"
        return f"{what} {where} {message}"

    def _framework(self, record: pb.Task) -> str:
        framework = self._frameworks.get(record.framework_id.value)
        return framework.info.name if framework else record.framework_id.value

    def _node(self, record: pb.Task) -> str:
        if (agent_id := record.agent_id.value) not in self._nodes:
            agent = self._state.agents.get(agent_id)
            self._nodes[agent_id] = node_name(agent.info) if agent else agent_id
        return self._nodes[agent_id]


def _framework_state(framework: Framework) -> str:
    if framework.HasField("unregistered_time"):
        return "ended"
    return "connected" if framework.connected else "disconnected"


def _framework_text(framework: Framework) -> str:
    info = framework.framework_info
    return " ".join((info.name, info.id.value, info.principal, info.role, *info.roles))


_FRAMEWORKS = Listing[Framework](
    text=_framework_text,
    sorts={
        "name": lambda framework: framework.framework_info.name.casefold(),
        "state": _framework_state,
        "owner": attrgetter("framework_info.principal"),
        "offers": lambda framework: len(framework.offers),
    },
    default_sort="state",
    facets={
        "state": Facet(_framework_state),
        "owner": Facet(attrgetter("framework_info.principal")),
    },
)
_ROLES_SHOWN = 10


class TaskData:
    def __init__(self, site: Site) -> None:
        self._site = site

    async def tasks(self, request: web.Request) -> Json:
        state = self._site.engine.core.state
        view = TaskView(state, self._site.principal(request))
        listing = view.listing()
        live = chain.from_iterable(agent.tasks.values() for agent in state.agents.values())
        tasks: list[Task | EndedTask] = [*live, *state.completed_tasks]
        found = await listing.find(tasks, query_of(request, listing.facets), view.is_visible)
        return found_json(found, (view.row(task.record) for task in found.items))

    async def frameworks(self, request: web.Request) -> Json:
        view = (await self._site.ask(request, Call.GET_FRAMEWORKS)).get_frameworks
        frameworks = [*view.frameworks, *reversed(view.completed_frameworks)]
        return await page_of(request, _FRAMEWORKS, frameworks, _framework_row)


def _framework_row(framework: Framework) -> Json:
    row = framework_json(framework)
    return select(row, "id", "name", owner="principal", used="allocated") | {
        "state": _framework_state(framework),
        "roles": row["roles"][:_ROLES_SHOWN],
        "more_roles": len(row["roles"][_ROLES_SHOWN:]),
        "offers": len(framework.offers),
    }
