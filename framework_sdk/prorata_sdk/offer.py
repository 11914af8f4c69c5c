"""Offers that await an answer, and the tasks and operations that are carved out of them."""

from __future__ import annotations

import itertools
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Literal

from prorata_core import limits
from prorata_core.errors import Conflict, Invalid, NotFound, quoted
from prorata_core.resources import Kind, Quantities, Reservation, Resources, Volume
from prorata_core.resources.identity import check_sandbox_path, check_volume_id
from prorata_core.resources.messages import resources_from_wire, resources_to_wire
from prorata_core.resources.notation import format_resources
from prorata_core.states import EXTERNAL_POOL_PREFIX
from prorata_core.units import MILLI, format_amount, parse_amount
from prorata_core.wire import common_pb2 as pb
from prorata_core.wire import scheduler_pb2
from prorata_sdk.declarations import Declarations
from prorata_sdk.demand import Demand, Shape, several, to_quantities
from prorata_sdk.task import Task, task_to_wire, to_nanoseconds
from prorata_sdk.tracker import Tracker

_Operation = pb.Offer.Operation
_UNUSED_REFUSE_SECONDS = 5.0
# Past this, one more task with the most files allowed might not fit in the message.
_FULL_ACCEPT_BYTES = limits.MESSAGE_BYTES - limits.SANDBOX_FILES_BYTES - (1 << 20)


class Offer:
    """Resources on one agent, with those of any external providers that were cut to go with them.

    Launches and operations are sent together once the handler returns, and the rest goes back.
    Each takes effect on `resources` at once, so a task can use a volume made the line before.
    """

    def __init__(
        self, message: pb.Offer, outstanding: OutstandingOffers, demand: Demand | None
    ) -> None:
        self.id = message.id.value
        self.agent_id = message.agent_id.value
        self.role = message.allocation_info.role
        self.demand = demand
        """What it was cut to. None on an offer of a whole agent."""
        self.resources = resources_from_wire(message.resources)
        """What is left of the offer."""
        self._message = message
        self._outstanding = outstanding
        self._parts = {self.id: self.agent_id}
        self._set_aside = Resources()
        self._accept = scheduler_pb2.Call(type=scheduler_pb2.Call.ACCEPT)
        self._operations = self._accept.accept.operations
        self._launching: pb.Offer.Operation.Launch | None = None
        """The last operation, if it is a launch."""
        self._launched = 0
        self._task_count, self._prefetch = message.task_count, message.prefetch
        self._unfollowed: deque[tuple[str, Resources]] = deque()
        self._bytes = 0
        self._held = False
        self._refuse_seconds: float | None = None

    @property
    def hostname(self) -> str:
        return self._message.hostname

    @property
    def ip(self) -> str:
        """Where other nodes reach the agent's tasks."""
        return self._message.url.address.ip

    @property
    def attributes(self) -> dict[str, str]:
        """The agent's text attributes, which include its Ray node's labels."""
        return {a.name: a.text.value for a in self._message.attributes if a.HasField("text")}

    @property
    def reachable_from(self) -> list[str]:
        """On an external provider's own offer, the agents whose offers can `join` it."""
        return [agent.value for agent in self._message.reachable_from]

    @property
    def open(self) -> bool:
        """Whether it can be used: it is not answered, rescinded or lost with the connection."""
        return self._outstanding.is_open(self)

    @property
    def room(self) -> int:
        """How many more tasks of its demand it holds, up to the number that are still wanted."""
        if self.demand is None or self._bytes > _FULL_ACCEPT_BYTES or not self.open:
            return 0
        left = self._task_count + self._prefetch - self._launched
        return max(0, min(left, self._outstanding.wanted(self.role, self.demand)))

    @property
    def leader(self) -> str | None:
        """The task whose resources the next one would wait for, if that would be prefetched."""
        has_place = self._launched < self._task_count + self._prefetch
        if has_place and self._unfollowed and not (self.resources or self._set_aside):
            return self._unfollowed[0][0]
        return None

    @property
    def trial(self) -> bool:
        """Whether its task will show if an agent on which like tasks failed still fails them."""
        return self._message.trial

    def fits(self, shape: Shape) -> bool:
        if self._bytes > _FULL_ACCEPT_BYTES or not self.open:
            return False
        return self.resources.take(to_quantities(shape)) is not None

    def take(self, shape: Shape | None = None) -> Resources:
        """Set a part aside for `Task.resources`, to learn its ports before the task is written."""
        if self.leader:
            return self._leaders_part(shape)
        part = self._part(shape, self.resources)
        self.resources -= part
        self._set_aside += part
        return part

    def launch(self, task: Task) -> str:
        """Returns the task's id. From here on, the framework is sure to be told how it ends."""
        self._check_open()
        task_id = task.id or self._outstanding.new_id()
        info = task_to_wire(task, task_id, self.agent_id)
        follows, wanted = self.leader, task.resources
        part = self._leaders_part(wanted) if follows else self._part(wanted, self.resources)
        volumes = self._mounted(task.volumes)
        info.resources.extend(resources_to_wire(part + volumes if volumes else part, self.role))
        self._outstanding.launched(self, task_id)

        if self._prefetch:
            self._line_up(task_id, part, plain=not info.HasField("executor"))
        if follows:
            self._unfollowed.popleft()
        elif self._set_aside and part <= self._set_aside:
            self._set_aside -= part
        else:
            self.resources -= part
        if volumes:
            self.resources -= volumes.where(lambda kind: not kind.shared)
        if self._launching is None:
            self._launching = self._operations.add(type=_Operation.LAUNCH).launch
        self._launching.task_infos.add().CopyFrom(info)
        self._launched += 1
        self._bytes += info.ByteSize()
        return task_id

    def hold(self) -> None:
        """Keep it after the handler returns, until it is used, declined or rescinded."""
        self._held = True

    def decline(self, seconds: float = _UNUSED_REFUSE_SECONDS) -> None:
        """Give back what is left, and do not be offered it for `seconds` or until `revive`."""
        self._refuse_seconds = to_nanoseconds(seconds) / 1e9
        self._held = False
        self._outstanding.changed(self)

    def join(self, other: Offer) -> None:
        """Merge in an unused offer of this agent, or of an external provider in its reach."""
        self._check_open()
        other._check_open()
        near = other.agent_id == self.agent_id or self.agent_id in other.reachable_from
        if other is self or other.role != self.role or not near or other._operations:
            raise Invalid(
                f"offer {other.id} cannot join {self.id}; it must be unused, in the same role, "
                "and of the same agent or a provider that the agent reaches"
            )
        self._parts |= other._parts
        self._prefetch = 0
        self.resources += other.resources + other._set_aside
        self._outstanding.joined(self, other)

    # Operations. Each returns the id under which `Framework.on_operation` is told the outcome.

    def reserve(
        self, resources: Shape | Resources | None = None, labels: Mapping[str, str] | None = None
    ) -> str:
        """Keep resources on this agent for the offer's role, until they are unreserved."""
        part = self._part(resources, self.resources.where(lambda k: k.role != self.role))
        reserved = reserved_to(part, self.role, labels)
        reserve = _Operation.Reserve(resources=self._wire(reserved))
        return self._apply(_Operation(type=_Operation.RESERVE, reserve=reserve), part, reserved)

    def unreserve(self, resources: Shape | Resources | None = None) -> str:
        """Give up a reservation: by default, all of the role's dynamic ones but its volumes."""
        ours = self.resources.where(
            lambda k: k.role == self.role and k.reservations[-1].dynamic and not k.volume
        )
        if not ours:
            raise Conflict(f"offer {self.id} has nothing free that is reserved to {self.role}")
        part = ours if resources is None else self._part(resources, ours)
        freed = part.relabel(Kind.without_last_reservation)
        unreserve = _Operation.Unreserve(resources=self._wire(part))
        return self._apply(_Operation(type=_Operation.UNRESERVE, unreserve=unreserve), part, freed)

    def create_volume(self, volume_id: str, size: str | float, *, shared: bool = False) -> str:
        """Make a persistent volume from disk that is reserved."""
        milli = parse_amount("disk", size)
        disks = self.resources.where(
            lambda k: k.reservations and k.size in (0, milli) and not (k.volume or _is_raw(k))
        )
        kind = self._disk(disks, milli, "reserved disk")
        volume = Volume(check_volume_id(volume_id), shared)
        made = Resources({kind._replace(volume=volume, size=milli): milli})
        create = _Operation.Create(volumes=self._wire(made))
        operation = _Operation(type=_Operation.CREATE, create=create)
        return self._apply(operation, Resources({kind: milli}), made)

    def destroy_volume(self, volume_id: str) -> str:
        """Delete a volume's data. Its disk stays reserved."""
        kind = self._volume(volume_id)
        volume = Resources({kind: kind.size})
        destroy = _Operation.Destroy(volumes=self._wire(volume))
        operation = _Operation(type=_Operation.DESTROY, destroy=destroy)
        return self._apply(operation, volume, Resources({kind.as_disk(): kind.size}))

    def grow_volume(self, volume_id: str, by: str | float) -> str:
        """The larger volume comes in a later offer, as a smaller one does."""
        kind = self._volume(volume_id)
        volume = Resources({kind: kind.size})
        addition = self._part(Resources({kind.as_disk(): parse_amount("disk", by)}), self.resources)
        grow = _Operation.GrowVolume(volume=self._wire(volume)[0], addition=self._wire(addition)[0])
        operation = _Operation(type=_Operation.GROW_VOLUME, grow_volume=grow)
        return self._apply(operation, volume + addition, Resources())

    def shrink_volume(self, volume_id: str, by: str | float) -> str:
        kind = self._volume(volume_id)
        volume = Resources({kind: kind.size})
        subtract = pb.Value.Scalar(value=parse_amount("disk", by) / MILLI)
        shrink = _Operation.ShrinkVolume(volume=self._wire(volume)[0], subtract=subtract)
        operation = _Operation(type=_Operation.SHRINK_VOLUME, shrink_volume=shrink)
        return self._apply(operation, volume, Resources())

    def create_disk(
        self,
        size: str | float,
        type: Literal["MOUNT", "BLOCK", "PATH"] = "MOUNT",
        *,
        provider: str | None = None,
    ) -> str:
        """Have a provider make a disk from its storage pool. The disk comes in a later offer."""
        milli = parse_amount("disk", size)
        pools = self.resources.where(lambda k: _is_raw(k) and provider in (None, k.provider))
        part = Resources({self._disk(pools, milli, "a provider's storage pool"): milli})
        target = pb.Resource.DiskInfo.Source.Type.Value(type)
        create = _Operation.CreateDisk(source=self._wire(part)[0], target_type=target)
        operation = _Operation(type=_Operation.CREATE_DISK, create_disk=create)
        return self._apply(operation, part, Resources())

    def destroy_disk(self, disk_id: str) -> str:
        """Delete a provider's disk, whose id is the `source.id` of its kind, and its data."""
        disk = self.resources.where(lambda k: k.source and k.source.id == disk_id and not k.volume)
        if not disk:
            raise NotFound(f"offer {self.id} has no disk {quoted(disk_id)} that is free of volumes")
        destroy = _Operation.DestroyDisk(source=self._wire(disk)[0])
        operation = _Operation(type=_Operation.DESTROY_DISK, destroy_disk=destroy)
        return self._apply(operation, disk, Resources())

    def __repr__(self) -> str:
        left = format_resources(self.resources)
        return f"<Offer {self.id} to {self.role} on {self.agent_id}: {left}>"

    def _apply(self, operation: pb.Offer.Operation, used: Resources, made: Resources) -> str:
        self._check_open()
        pools = (EXTERNAL_POOL_PREFIX + kind.provider for kind in used)
        pool = next((pool for pool in pools if pool in self._parts.values()), self.agent_id)
        operation.id.value = self._outstanding.applied(self, pool)
        self.resources = self.resources - used + made
        self._operations.append(operation)
        self._launching, self._prefetch = None, 0
        return operation.id.value

    def _check_open(self) -> None:
        if not self.open:
            raise Conflict(f"offer {self.id} has been answered or rescinded; wait for another")

    def _part(self, wanted: Shape | Resources | None, among: Resources) -> Resources:
        if isinstance(wanted, Resources):
            if wanted and (wanted <= among or wanted <= self._set_aside):
                return wanted
            raise self._lacks(format_resources(wanted), among)
        if wanted is None and self.demand is None:
            raise Invalid(f"offer {self.id} was cut to no demand; say which resources to use")
        shape = to_quantities(self.demand.shape if wanted is None and self.demand else wanted or "")
        part = among.take(shape)
        if not part:
            raise self._lacks(str(shape), among)
        return part

    def _leaders_part(self, wanted: Shape | Resources | None) -> Resources:
        part = self._unfollowed[0][1]
        if not (wanted is None or wanted is part or self._part(wanted, part) == part):
            raise Conflict(f"offer {self.id} has room only for tasks of its demand's shape")
        return part

    def _line_up(self, task_id: str, part: Resources, *, plain: bool) -> None:
        """Only commands of the demand's shape can be followed."""
        if plain and self.demand and part.scalars == to_quantities(self.demand.shape):
            self._unfollowed.append((task_id, part))
        else:
            self._prefetch = 0

    def _lacks(self, wanted: str, among: Resources) -> Conflict:
        left = format_resources(among) or "nothing"
        return Conflict(f"offer {self.id} cannot give {wanted!r}: for that, it has {left} left")

    def _disk(self, among: Resources, milli: int, description: str) -> Kind:
        for kind in among:
            if Quantities({"disk": milli}) <= among.where(kind.__eq__).scalars and milli:
                return kind
        raise self._lacks(f"{format_amount(milli)} MiB of {description}", among)

    def _volume(self, volume_id: str) -> Kind:
        for kind in self.resources:
            if kind.volume and kind.volume.id == volume_id:
                return kind
        raise NotFound(
            f"offer {self.id} has no volume {quoted(volume_id)}; name it in the demand's volumes"
        )

    def _mounted(self, paths: Mapping[str, str]) -> Resources | None:
        if not (paths or (self.demand and self.demand.volumes)):
            return None
        needed = {id: id for id in several(self.demand.volumes)} if self.demand else {}
        mounted = {}
        for volume_id, path in {**needed, **paths}.items():
            kind = self._volume(volume_id)
            assert kind.volume
            volume = replace(kind.volume, container_path=check_sandbox_path(path))
            mounted[kind._replace(volume=volume)] = kind.size
        return Resources(mounted)

    def _wire(self, resources: Resources) -> list[pb.Resource]:
        return resources_to_wire(resources, self.role)

    def _answer(self) -> scheduler_pb2.Call:
        seconds = self._refuse_seconds
        if seconds is None:
            seconds = 0 if self._operations or self.demand else _UNUSED_REFUSE_SECONDS
        ids = [pb.OfferID(value=id) for id in self._parts]
        filters = pb.Filters(refuse_seconds=seconds)
        Call = scheduler_pb2.Call
        if not self._operations:
            return Call(type=Call.DECLINE, decline=Call.Decline(offer_ids=ids, filters=filters))
        self._accept.accept.MergeFrom(Call.Accept(offer_ids=ids, filters=filters))
        return self._accept


class OutstandingOffers:
    """The offers that are not yet answered. It joins each `Offer` to the rest of the driver."""

    def __init__(
        self, declarations: Declarations, tracker: Tracker, wake: Callable[[], None]
    ) -> None:
        self._declarations = declarations
        self._tracker = tracker
        self._wake = wake
        self._open: dict[str, Offer] = {}
        """Each open offer, under its own id and those of the offers that joined it."""
        self._due: dict[str, Offer] = {}
        """The offers that may need an answer now."""
        self._id_prefix = secrets.token_hex(5)
        self._id_numbers = itertools.count(1)

    def receive(self, messages: Iterable[pb.Offer]) -> tuple[list[Offer], list[list[Offer]]]:
        """The single offers and the gangs, less those cut to a demand that has since changed."""
        offers = [self._add(message) for message in messages if message.id.value not in self._open]
        for offer in offers:
            if mate := self._open.get(offer._message.paired_offer_id.value):
                mate.join(offer)
        singles: list[Offer] = []
        gangs: dict[str, list[Offer]] = {}
        for offer in filter(self.is_open, offers):
            if not offer._message.HasField("demand_id"):
                if self._declarations.takes_whole_agents:
                    singles.append(offer)
                else:
                    offer.decline(0)
            elif offer.demand is None or not offer.fits(offer.demand.shape):
                offer.decline(0)
            elif offer.demand.gang > 1:
                gangs.setdefault(offer._message.bundle_id or offer.id, []).append(offer)
            else:
                singles.append(offer)
        return singles, list(gangs.values())

    def rescind(self, offer_id: str) -> Offer | None:
        """The offer, if it was being held. The master itself fails what was launched on one."""
        offer = self._open.get(offer_id)
        if offer is None or offer._operations:
            return None
        del offer._parts[offer_id], self._open[offer_id]
        self._close(offer)
        if offer._parts:  # what was joined to it goes back
            offer._refuse_seconds = 0
            self._due[offer.id] = offer
        else:
            self._due.pop(offer.id, None)
        return offer if offer._held else None

    def forget_all(self) -> list[Offer]:
        """Forget all, as the master does when the connection ends. Returns the held ones."""
        held = [o for id, o in self._open.items() if id == o.id and o._held and not o._operations]
        self._open.clear()
        self._due.clear()
        return held

    def answers(self) -> list[scheduler_pb2.Call]:
        due, self._due = self._due, {}
        answered = [o for o in due.values() if o._operations or not (o._held and o.open)]
        for offer in answered:
            self._close(offer)
        return [offer._answer() for offer in answered]

    # What an offer asks.

    def is_open(self, offer: Offer) -> bool:
        return self._open.get(offer.id) is offer

    def wanted(self, role: str, demand: Demand) -> int:
        return self._declarations.wanted(role, demand.id)

    def new_id(self) -> str:
        return f"{self._id_prefix}-{next(self._id_numbers)}"

    def launched(self, offer: Offer, task_id: str) -> None:
        self._tracker.launched(task_id, offer.agent_id, offer.role)
        if offer.demand:
            self._declarations.launched(offer.role, offer.demand.id)
        self.changed(offer)

    def applied(self, offer: Offer, pool_id: str) -> str:
        operation_id = self.new_id()
        self._tracker.applied(operation_id, pool_id)
        self.changed(offer)
        return operation_id

    def joined(self, offer: Offer, other: Offer) -> None:
        self._open.update(dict.fromkeys(other._parts, offer))
        self._due.pop(other.id, None)

    def changed(self, offer: Offer) -> None:
        if self.is_open(offer):
            self._due[offer.id] = offer
            self._wake()

    def _add(self, message: pb.Offer) -> Offer:
        demand = None
        if message.HasField("demand_id"):
            demand = self._declarations.demand(message.allocation_info.role, message.demand_id)
        offer = Offer(message, self, demand)
        self._open[offer.id] = self._due[offer.id] = offer
        return offer

    def _close(self, offer: Offer) -> None:
        for part in offer._parts:
            self._open.pop(part, None)


def reserved_to(
    resources: Resources, role: str, labels: Mapping[str, str] | None = None
) -> Resources:
    added = Reservation(role, dynamic=True, labels=tuple(sorted((labels or {}).items())))
    return resources.relabel(lambda kind: kind._replace(reservations=(*kind.reservations, added)))


def _is_raw(kind: Kind) -> bool:
    return kind.source is not None and kind.source.type == "RAW"
