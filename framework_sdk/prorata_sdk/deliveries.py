"""Updates on their way to a handler. Each is acknowledged only when the handler has returned."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from prorata_core.wire.scheduler_pb2 import Call
from prorata_sdk.tracker import RecentSet
from prorata_sdk.updates import OperationUpdate, Update

AnyUpdate: TypeAlias = Update | OperationUpdate


class Deliveries:
    def __init__(self, handle: Callable[[AnyUpdate], Awaitable[bool]]) -> None:
        """`handle` says whether the handler returned."""
        self._handle = handle
        self._handled = RecentSet[bytes]()
        self._stuck: dict[tuple[type, str], deque[AnyUpdate]] = {}
        """By subject, the update whose handler raised and those behind it. An agent holds
        back a task's changes of health while many are unacknowledged, so they stay few."""
        self._acknowledgements: list[Call] = []

    @property
    def stuck(self) -> bool:
        return bool(self._stuck)

    async def receive(self, update: AnyUpdate, record: Callable[[], bool]) -> None:
        """`record` is called the first time that an update is seen, and says if it is news."""
        uuid = _uuid(update)
        waiting = self._stuck.get(_subject(update)) if self._stuck else None
        if uuid and waiting and any(_uuid(earlier) == uuid for earlier in waiting):
            return
        if uuid in self._handled or not record():
            self._acknowledge(update)
        elif waiting:
            waiting.append(update)
        elif await self._handle(update):
            self._acknowledge(update)
        else:
            self._stuck[_subject(update)] = deque([update])

    async def retry(self) -> None:
        for subject, waiting in list(self._stuck.items()):
            while waiting and await self._handle(waiting[0]):
                self._acknowledge(waiting.popleft())
            if not waiting:
                del self._stuck[subject]

    def acknowledgements(self) -> list[Call]:
        calls, self._acknowledgements = self._acknowledgements, []
        return calls

    def _acknowledge(self, update: AnyUpdate) -> None:
        uuid = _uuid(update)
        if not uuid:
            return
        self._handled.add(uuid)
        if isinstance(update, Update):
            call = Call(type=Call.ACKNOWLEDGE)
            task = call.acknowledge
            task.uuid, task.task_id.value, task.agent_id.value = (
                uuid,
                update.task_id,
                update.agent_id,
            )
        else:
            call = Call(type=Call.ACKNOWLEDGE_OPERATION_STATUS)
            operation = call.acknowledge_operation_status
            operation.uuid = uuid
            operation.operation_id.value = update.operation_id
            if update.agent_id:
                operation.agent_id.value = update.agent_id
        self._acknowledgements.append(call)


def _uuid(update: AnyUpdate) -> bytes:
    return update.status.uuid if isinstance(update, Update) else update.status.uuid.value


def _subject(update: AnyUpdate) -> tuple[type, str]:
    return type(update), update.task_id if isinstance(update, Update) else update.operation_id
