"""Who is next: weighted dominant resource fairness over a tree.

Each node keeps its children sorted by rank, their dominant share over their weight, so a change
costs one re-insertion per level.

Under `mesos` a parent's share is that of all that its subtree holds. One child's dominant resource
can then starve its sibling. Under `hdrf` a parent is ranked for the sake of the child that would be
served: a sibling that is more than one of its own tasks ahead of that child counts as level with
it. What is left out of the parent's share in this way is its *discount*.
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections.abc import Callable, Hashable, Iterator, Mapping
from heapq import heappop, heappush
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from prorata_master.allocator.amounts import NOTHING, Amounts, Tally, add, dominant_share

Owner = TypeVar("Owner")
Discount = Mapping[str, float]

_ROUNDING = 1e-12


class Share(Generic[Owner]):
    """A node: a role, a role's own frameworks taken together, or one of those frameworks."""

    __slots__ = (
        "allocated", "copies", "discount", "entry", "line", "next_task", "owner",
        "parent", "ready", "rescales", "resting", "step", "weight",
    )  # fmt: skip

    def __init__(self, parent: Share[Owner] | None, turn: int, owner: Owner | None = None) -> None:
        self.parent = parent
        self.owner = owner
        self.weight = 1.0
        self.allocated: Tally = {}
        self.copies: dict[Hashable, int] = {}
        # Rank, then when it was last served, so that equals take turns.
        self.entry = (0.0, turn, self)
        # Children that want something, and those that do not. `line` is the one that this is in.
        self.ready: list[tuple[float, int, Share[Owner]]] = []
        self.resting: list[tuple[float, int, Share[Owner]]] = []
        self.line = parent.resting if parent else []
        # On a framework that wants something: its next task, or NOTHING if it does not say.
        self.next_task: Amounts | None = None
        self.step = 0.0
        self.rescales = False
        self.discount: Discount = NOTHING


class _Turn(NamedTuple, Generic[Owner]):
    """How a node ranks if `leaf` is the one to be served."""

    rank: float
    discount: Discount
    leaf: Share[Owner]


class FairOrder(Generic[Owner]):
    def __init__(self) -> None:
        self._turns = count(1)
        self._arrivals = count(-(2**60))  # among equals, those never served go first
        self.root: Share[Owner] = Share(None, 0)
        self.total: Tally = {}
        self._agents = 0
        self._outdated = False

    def add(self, parent: Share[Owner], owner: Owner | None = None) -> Share[Owner]:
        node = Share(parent, next(self._arrivals), owner)
        insort(node.line, node.entry)
        return node

    def remove(self, node: Share[Owner]) -> None:
        """It holds and wants nothing."""
        del node.line[bisect_left(node.line, node.entry)]

    def resize(self, amounts: Amounts, agents: int) -> None:
        """Add to the cluster. Every rank changes, so that is left to `refresh`."""
        add(self.total, amounts)
        self._agents += agents
        self._outdated = self._outdated or bool(amounts)

    def refresh(self) -> None:
        if self._outdated:
            self._outdated = False
            self._rank_below(self.root)

    def set_weight(self, node: Share[Owner], weight: float) -> None:
        if weight != node.weight:
            node.weight = weight
            self._rank_upward(node)

    def set_next_task(self, leaf: Share[Owner], task: Amounts | None) -> None:
        """`None` takes it out of the order."""
        if task != leaf.next_task:
            leaf.next_task = task
            if task is not None:
                leaf.step = self._step_of(task)
            self._rank_upward(leaf)

    def charge(self, leaf: Share[Owner], amounts: Amounts, sign: int, served: bool = False) -> None:
        self._rank_upward(leaf, amounts, sign, next(self._turns) if served else 0)

    def charge_copy(self, leaf: Share[Owner], key: Hashable, amounts: Amounts, sign: int) -> None:
        """A copy of something shared. Only the first below each node counts there."""
        node = leaf
        while node.parent is not None:
            before = node.copies.pop(key, 0)
            if after := before + sign:
                node.copies[key] = after
            if not before or not after:
                add(node.allocated, amounts, sign)
            node = node.parent
        self._rank_upward(leaf)

    def first(self) -> Owner | None:
        node = self.root
        while node.ready:
            node = node.ready[0][2]
        return node.owner

    def walk(self, eligible: Callable[[Owner], bool]) -> Iterator[Owner]:
        """Frameworks in order, each on the premise that those before it could not be served.

        Nothing may be charged until the walk is abandoned.
        """
        for _, turn in self._merge(self.root, eligible):
            assert turn.leaf.owner is not None
            yield turn.leaf.owner

    def _step_of(self, task: Amounts | None) -> float:
        """The share that one more task adds. An average agent stands in for an unknown one."""
        return dominant_share(task, self.total) if task else 1 / max(self._agents, 1)

    def _rank_upward(
        self, node: Share[Owner], amounts: Amounts = NOTHING, sign: int = 1, turn: int = 0
    ) -> None:
        total, share, ranked = self.total, 0.0, NOTHING
        change = amounts.items() if sign > 0 else [(name, -n) for name, n in amounts.items()]
        while (parent := node.parent) is not None:
            held, ready, line = node.allocated, node.ready, node.line
            for name, amount in change:  # `add`, written out: this is the hottest loop of a cycle
                if after := held.get(name, 0) + amount:
                    held[name] = after
                else:
                    del held[name]
            del line[bisect_left(line, node.entry) if line[0] is not node.entry else 0]
            if ready:
                node.step = ready[0][2].step
            if node.rescales or node.discount:
                rank = self._rescaled_rank(node)
            else:
                if held != ranked:  # a role often holds just what its one framework does
                    share, ranked = dominant_share(held, total), held
                rank = share / node.weight
            entry = node.entry = (rank, turn or node.entry[1], node)
            line = node.line = (
                parent.ready if ready or node.next_task is not None else parent.resting
            )
            if not line or line[-1] < entry:
                line.append(entry)
            else:
                insort(line, entry)
            node = parent

    def _rank_below(self, parent: Share[Owner]) -> None:
        for line in (parent.ready, parent.resting):
            for _, turn, node in line:
                self._rank_below(node)
                if node.ready:
                    node.step = node.ready[0][2].step
                elif node.next_task is not None:
                    node.step = self._step_of(node.next_task)
                node.entry = (self._rescaled_rank(node), turn, node)
            line[:] = sorted(node.entry for _, _, node in line)

    def _rescaled_rank(self, node: Share[Owner]) -> float:
        node.discount = NOTHING
        if node.rescales and node.ready:
            rank, _, head = node.ready[0]
            node.discount = self._discount(node, head, rank, head.discount)
        return self._rank(node, node.discount)

    def _discount(
        self, node: Share[Owner], head: Share[Owner], rank: float, own: Discount
    ) -> Discount:
        """What `node` leaves out if it serves `head`, which has that `rank` and `own` discount."""
        discount = dict(own)
        rivals, resting, level = node.ready, node.resting, rank + _ROUNDING
        if resting and resting[-1][0] > rank:
            rivals = rivals + resting[bisect_left(resting, (rank, math.inf)) :]
        for their_rank, _, child in rivals:
            within_a_task = level + child.step / child.weight
            if (their_rank <= within_a_task and not child.discount) or child is head:
                continue
            # A leaf's resources shrink together, and those of a subtree one by one.
            if not child.rescales:
                excess = 1 - rank / their_rank
                for name, held in child.allocated.items():
                    discount[name] = discount.get(name, 0) + held * excess
                continue
            for name, held in child.allocated.items():
                whole = child.weight * self.total.get(name, 0)
                if held > within_a_task * whole:
                    discount[name] = discount.get(name, 0) + held - rank * whole
        return discount

    def _rank(self, node: Share[Owner], discount: Discount) -> float:
        held: Mapping[str, float] = node.allocated
        if discount:
            held = {name: amount - discount.get(name, 0) for name, amount in held.items()}
        return dominant_share(held, self.total) / node.weight

    def _turns_of(
        self, node: Share[Owner], eligible: Callable[[Owner], bool]
    ) -> Iterator[_Turn[Owner]]:
        for child, (rank, discount, leaf) in self._merge(node, eligible):
            discount = self._discount(node, child, rank, discount)
            yield _Turn(self._rank(node, discount), discount, leaf)

    def _merge(
        self, node: Share[Owner], eligible: Callable[[Owner], bool]
    ) -> Iterator[tuple[Share[Owner], _Turn[Owner]]]:
        """The children's turns, lowest first. A child's stored rank is that of its first turn."""
        begun: list[tuple[float, int, _Turn[Owner], Share[Owner], Iterator[_Turn[Owner]]]] = []

        def advance(child: Share[Owner], turns: Iterator[_Turn[Owner]]) -> None:
            if turn := next(turns, None):
                heappush(begun, (turn.rank, child.entry[1], turn, child, turns))

        def drain(below: tuple[float, int] | None) -> Iterator[tuple[Share[Owner], _Turn[Owner]]]:
            while begun and (below is None or begun[0] < below):
                _, _, turn, child, turns = heappop(begun)
                yield child, turn
                advance(child, turns)

        for rank, last_served, child in node.ready:
            if begun:
                yield from drain((rank, last_served))
            if child.rescales:
                advance(child, self._turns_of(child, eligible))
            else:
                for leaf in _leaves(child, eligible):
                    yield child, _Turn(rank, NOTHING, leaf)
        yield from drain(None)


def _leaves(node: Share[Owner], eligible: Callable[[Owner], bool]) -> Iterator[Share[Owner]]:
    while len(node.ready) == 1:
        node = node.ready[0][2]
    if node.owner is None:
        for _, _, child in node.ready:
            yield from _leaves(child, eligible)
    elif eligible(node.owner):
        yield node
