"""What an agent holds of its Ray node, in placement groups, so that Ray runs nothing else there.

A group cannot grow, so another is added whenever plain Ray work has freed something. The groups
are detached: they last through the agent's restarts, as its tasks do. Every call here blocks.
"""

import itertools
import math
import time
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from prorata_agent.node import Node
from prorata_core import accelerators
from prorata_core.ray_glue import private
from prorata_core.settings.agent import AgentSettings

Devices = Mapping[str, Collection[str]]

# Ray's name for each kind of device, and ours.
_DEVICES = {"GPU" if name == "gpus" else name: name for name in accelerators.NAMES}
_PLACING_SECONDS = 5.0
_POLL_SECONDS = 0.1
_ASKING_SECONDS = 60.0
# Two GPUs that are each half used look like one that is free, which can never be had.
_RETRY_SECONDS = 30.0
# Groups are found by their numbers. Giving devices back leaves gaps, none longer than this.
_LONGEST_GAP = 64


@dataclass(frozen=True, slots=True)
class _Group:
    handle: Any
    bundle: Mapping[str, float]
    device_ids: Devices


class Reservation:
    def __init__(self, node: Node, settings: AgentSettings) -> None:
        self._node = node
        self._wanted = node.bundle(settings)
        self._groups: dict[int, _Group] = {}
        self._refused_until: dict[frozenset[tuple[str, float]], float] = {}

    @property
    def node(self) -> Node:
        """The node, with what is held of it now."""
        return replace(self._node, held=dict(self._held()), device_ids=self._device_ids())

    @property
    def is_complete(self) -> bool:
        return not self._lacking()

    def resume(self, in_use: Devices) -> None:
        """Take over the groups of the node's last agent, and add what is free.

        Tasks may have outlived those groups, so the devices that they use come first.
        """
        self._groups.clear()
        for number, handle in _existing(self._node.id).items():
            self._adopt(number, handle)
        for theirs, ours in _DEVICES.items():
            if used := set(in_use.get(ours, ())):
                self._recover(theirs, ours, used)
        count = len(self._groups)
        self._give_back_spare(in_use)
        # Ray takes a moment to show that as free, and an agent that registered with less than
        # before would upset the bookings that count on it.
        give_up_at = time.monotonic() + (_PLACING_SECONDS if len(self._groups) < count else 0)
        self.grow()
        while not self.is_complete and time.monotonic() < give_up_at:
            time.sleep(_POLL_SECONDS)
            self.grow()

    def grow(self) -> None:
        """Add what is free of all that is still lacking."""
        if not (lacking := self._lacking()):
            return
        free = private.available_resources(self._node.id)
        amounts = {name: min(amount, free.get(name, 0)) for name, amount in lacking.items()}
        if scalars := {name: n for name, n in amounts.items() if n and name not in _DEVICES}:
            self._add(scalars)
        for name in sorted(amounts.keys() & _DEVICES):
            # One to a group, so that a device which others use in part keeps no other away.
            for _ in range(min(math.ceil(lacking[name]), int(free.get(name, 0)))):
                if not self._add({name: 1}):
                    break

    def _recover(self, theirs: str, ours: str, used: set[str]) -> None:
        """Ray cannot be asked for a device by its id, so each is taken in turn."""
        for _ in range(int(private.available_resources(self._node.id).get(theirs, 0))):
            if used <= set(self._device_ids().get(ours, ())) or not self._add({theirs: 1}):
                break

    def _give_back_spare(self, in_use: Devices) -> None:
        """Settings may have come to leave Ray more, or other devices were taken on the way."""
        for number, group in sorted(self._groups.items(), reverse=True):
            held = self._held()
            spare = any(round(held[n] - self._wanted.get(n, 0), 4) > 0 for n in group.bundle)
            used = any({*ids} & {*in_use.get(name, ())} for name, ids in group.device_ids.items())
            if spare and not used:
                ray.util.remove_placement_group(self._groups.pop(number).handle)

    def _add(self, bundle: dict[str, float]) -> bool:
        key, now = frozenset(bundle.items()), time.monotonic()
        self._refused_until = {k: until for k, until in self._refused_until.items() if until > now}
        if key in self._refused_until:
            return False
        number = next(n for n in itertools.count() if n not in self._groups)
        name = _name(self._node.id, number)
        handle = _find(name) or ray.util.placement_group(
            [bundle],
            name=name,
            lifetime="detached",
            bundle_label_selector=[{"ray.io/node-id": self._node.id}],
        )
        if not self._adopt(number, handle):
            self._refused_until[key] = now + _RETRY_SECONDS
        return number in self._groups

    def _adopt(self, number: int, handle: Any) -> bool:
        """Other work may have come first. A group left waiting would be demand for new nodes."""
        try:
            if handle.wait(_PLACING_SECONDS):
                bundle = handle.bundle_specs[0]
                self._groups[number] = _Group(handle, bundle, _device_ids_in(handle, bundle))
        finally:
            if number not in self._groups:
                ray.util.remove_placement_group(handle)
        return number in self._groups

    def _held(self) -> Counter[str]:
        held: Counter[str] = Counter()
        for group in self._groups.values():
            held.update(group.bundle)
        return held

    def _lacking(self) -> dict[str, float]:
        held = self._held()
        # Ray counts in ten-thousandths.
        lacking = {name: round(amount - held[name], 4) for name, amount in self._wanted.items()}
        return {name: amount for name, amount in lacking.items() if amount > 0}

    def _device_ids(self) -> dict[str, list[str]]:
        ids: dict[str, list[str]] = {}
        for group in self._groups.values():
            for name, own in group.device_ids.items():
                ids.setdefault(name, []).extend(own)
        return ids


def release(node_id: str) -> None:
    """Give Ray back all that the node's agent held."""
    for handle in _existing(node_id).values():
        ray.util.remove_placement_group(handle)


def _device_ids_in(handle: Any, bundle: Mapping[str, float]) -> Devices:
    """Ray tells the ids of devices only to work that asks for them."""
    if bundle.keys().isdisjoint(_DEVICES):
        return {}
    # Without `max_calls=0`, Ray would start a new process for each GPU.
    ask = ray.remote(max_calls=0)(_own_device_ids).options(
        num_cpus=0,
        num_gpus=bundle.get("GPU", 0),
        resources=private.requestable_accelerators(bundle),
        scheduling_strategy=PlacementGroupSchedulingStrategy(handle, 0),
    )
    ids = ray.get(ask.remote(), timeout=_ASKING_SECONDS)
    return {ours: ids.get(theirs, []) for theirs, ours in _DEVICES.items() if theirs in bundle}


def _own_device_ids() -> dict[str, list[str]]:
    return ray.get_runtime_context().get_accelerator_ids()


def _existing(node_id: str) -> dict[int, Any]:
    found: dict[int, Any] = {}
    number = 0
    while number <= max(found, default=0) + _LONGEST_GAP:
        if handle := _find(_name(node_id, number)):
            found[number] = handle
        number += 1
    return found


def _name(node_id: str, number: int) -> str:
    """The first has the name of the one group that release 0.1.0 made."""
    return f"agent-{node_id}-{number}" if number else f"agent-{node_id}"


def _find(name: str) -> Any:
    with suppress(ValueError):
        return ray.util.get_placement_group(name)
    return None
