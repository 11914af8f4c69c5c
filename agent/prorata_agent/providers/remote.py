"""A provider in another process, at the far end of one stream."""

import asyncio
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from uuid import uuid4

from prorata_agent.providers.roster import Publication, Roster
from prorata_core import limits
from prorata_core.errors import Invalid, OverLimit, ProrataError, Unavailable, quoted
from prorata_core.resources import Resources
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.rpc import Outbox
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire.resource_provider_pb2 import Call, Event

_ENDED = (pb.OPERATION_FINISHED, pb.OPERATION_FAILED, pb.OPERATION_DROPPED)
_REASON_LENGTH = 1_000
_Published = Call.UpdatePublishResourcesStatus


class RemoteProvider:
    def __init__(self, info: pb.ResourceProviderInfo, roster: Roster) -> None:
        self.info = info
        self.outbox: Outbox[Event] = Outbox()
        self._roster = roster
        self._version = pb.UUID()
        self._closed = False
        self._awaited: dict[tuple[int, bytes], asyncio.Future[Any]] = {}
        """By the type of the call that answers, and the uuid that it repeats."""
        subscribed = Event.Subscribed(provider_id=info.id)
        self.outbox.put(Event(type=Event.SUBSCRIBED, subscribed=subscribed))

    def receive(self, call: Call) -> None:
        if call.type == Call.UPDATE_STATE and call.HasField("update_state"):
            self._version = call.update_state.resource_version_uuid
            self._roster.report(self, self.info, resources_from_wire(call.update_state.resources))
        elif call.type == Call.UPDATE_OPERATION_STATUS and call.HasField("update_operation_status"):
            update = call.update_operation_status
            if update.status.state in _ENDED:
                self._answer(call.type, update.operation_uuid.value, update.status)
        elif call.type == Call.UPDATE_PUBLISH_RESOURCES_STATUS and call.HasField(
            "update_publish_resources_status"
        ):
            published = call.update_publish_resources_status
            self._answer(call.type, published.uuid.value, published)
        else:
            raise Invalid(
                f"a call of type {Call.Type.Name(call.type)} is out of place or lacks its body; "
                "after SUBSCRIBE, send only updates"
            )

    def close(self) -> None:
        self._closed = True
        self._roster.remove(self.info.name)
        self.outbox.close(discard=True)
        for answer in self._awaited.values():
            if not answer.done():
                answer.set_exception(Unavailable("it went away before it answered"))

    async def publish(
        self, resources: Resources, units: Sequence[pb.Units], sandbox: Path
    ) -> Publication:
        request = Event.PublishResources(
            uuid=pb.UUID(value=uuid4().bytes),
            resources=resources_to_wire(resources),
            units=units,
            sandbox=str(sandbox),
        )
        event = Event(type=Event.PUBLISH_RESOURCES, publish_resources=request)
        answer = await self._ask(event, Call.UPDATE_PUBLISH_RESOURCES_STATUS, request.uuid.value)
        return _publication(answer)

    async def apply(self, operation: pb.Offer.Operation, uuid: bytes) -> pb.OperationStatus:
        request = Event.ApplyOperation(
            info=operation, operation_uuid=pb.UUID(value=uuid), resource_version_uuid=self._version
        )
        event = Event(type=Event.APPLY_OPERATION, apply_operation=request)
        answer = await self._ask(event, Call.UPDATE_OPERATION_STATUS, uuid)
        return pb.OperationStatus(
            state=answer.state,
            message=_one_line(answer.message) or None,
            converted_resources=answer.converted_resources,
        )

    async def _ask(self, event: Event, answer_type: int, uuid: bytes) -> Any:
        if self._closed:
            raise Unavailable("it has gone away")
        if self.outbox.pending_bytes > limits.MESSAGE_BYTES:
            raise OverLimit("it is not reading what it is sent; restart it")
        answer = self._awaited[answer_type, uuid] = asyncio.get_running_loop().create_future()
        self.outbox.put(event)
        try:
            return await answer
        finally:
            del self._awaited[answer_type, uuid]

    def _answer(self, call_type: int, uuid: bytes, body: object) -> None:
        answer = self._awaited.get((call_type, uuid))
        if answer is not None and not answer.done():  # Otherwise it is late, or a repeat.
            answer.set_result(body)


def _publication(answer: _Published) -> Publication:
    if answer.status != _Published.OK:
        raise ProrataError(_one_line(answer.message) or "it gave no reason")
    for name, value in answer.environment.items():
        if not name or "=" in name or "\0" in name + value:
            raise Invalid(f"it set {quoted(name)}, which no environment can hold")
    for target in answer.links.values():
        if not target.startswith("/") or "\0" in target:
            raise Invalid(f"it asked for a link to {quoted(target)}, which is not an absolute path")
    links = {place: Path(target) for place, target in answer.links.items()}
    return Publication(dict(answer.environment), links)


def _one_line(reason: str) -> str:
    return " ".join(reason[:_REASON_LENGTH].split())
