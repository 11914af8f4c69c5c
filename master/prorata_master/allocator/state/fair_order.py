"""Who is next: weighted dominant resource fairness over a tree.

Each node keeps its children sorted by rank, their dominant share over their weight, so a change
costs one re-insertion per level that has siblings.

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

from prorata_master.allocator.state.amounts import NOTHING, Amounts, Tally, add, dominant_share

Owner = TypeVar("Owner")
Discount = Mapping[str, float]

_ROUNDING = 1e-12


class Share(Generic[Owner]):
    """A node: a role, a role's own frameworks taken together, or one of those frameworks."""

    __slots__ = (
        "allocated", "bias", "copies", "discount", "entry", "is_sole", "least_step", "line",
        "next_task", "owner", "parent", "ready", "rescales", "resting", "step", "weight",
    )  # fmt: skip

    def __init__(self, parent: Share[Owner] | None, turn: int, owner: Owner | None = None) -> None:
        self.parent = parent
        self.owner = owner
        self.weight = 1.0
        self.bias = 0.0  # Past usage adds this to the rank.
        self.allocated: Tally = {}
        self.copies: dict[Hashable, int] = {}
        # One that has never had a sibling uses its parent's two tallies, and needs no rank.
        self.is_sole = False
        # Rank, then when it was last served, so that equals take turns.
        self.entry = (0.0, turn, self)
        # Children that want something, and those that do not. `line` is the one that this is in.
        self.ready: list[tuple[float, int, Share[Owner]]] = []
        self.resting: list[tuple[float, int, Share[Owner]]] = []
        self.line = parent.resting if parent else []
        # On a framework that wants something: its next task, or NOTHING if it does not say.
        self.next_task: Amounts | None = None
        self.step = 0.0
        # No ready child's weighted step is below this, and it is -inf if one may have a discount.
        self.least_step = -math.inf
        self.rescales = False
        self.discount: Discount = NOTHING

    def sole_child(self) -> Share[Owner] | None:
        children = self.ready or self.resting
        return children[0][2] if children and children[0][2].is_sole else None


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
        self._pending: dict[Share[Owner], Tally] = {}

    def add(self, parent: Share[Owner], owner: Owner | None = None) -> Share[Owner]:
        node = Share(parent, next(self._arrivals), owner)
        if sole := parent.sole_child():
            self._separate(sole)
        elif parent is not self.root and not parent.ready and not parent.resting:
            node.is_sole, node.allocated, node.copies = True, parent.allocated, parent.copies
        insort(node.line, node.entry)
        return node

    def remove(self, node: Share[Owner]) -> None:
        """It holds and wants nothing."""
        if node in self._pending:
            self._rank_upward(node, self._pending.pop(node))
        del node.line[bisect_left(node.line, node.entry)]
        node.line = []

    def resize(self, amounts: Amounts, agents: int) -> None:
        """Add to the cluster. Every rank changes, so that is left to `refresh`."""
        add(self.total, amounts)
        self._agents += agents
        self._outdated = self._outdated or bool(amounts)

    def refresh(self) -> None:
        """Call it before reading the order or any node."""
        if self._pending:
            for leaf, amounts in self._pending.items():
                if amounts:
                    self._rank_upward(leaf, amounts)
            self._pending.clear()
        if self._outdated:
            self._outdated = False
            self._rank_below(self.root)

    def set_weight(self, node: Share[Owner], weight: float) -> None:
        if weight != node.weight:
            node.weight = weight
            if node.allocated or node.ready or node.next_task is not None:
                self._rank_upward(node)

    def set_bias(self, node: Share[Owner], bias: float) -> None:
        """A node that has been removed, and so is in no line, is left alone."""
        if bias != node.bias and node.line:
            node.bias = bias
            self._rank_upward(node)

    def plain_rank(self, node: Share[Owner]) -> float:
        """The rank that a node has by what it holds now."""
        return self._rank(node, node.discount) - node.bias

    def due(self, node: Share[Owner], weights: Callable[[Share[Owner]], float]) -> float:
        """The share that weights give a node, among those that hold or want something.

        `weights` gives `competing_weight`, which the caller may know.
        """
        share = 1.0
        while parent := node.parent:
            competes = node.line is parent.ready or node.allocated
            share *= node.weight / (weights(parent) + (0 if competes else node.weight))
            node = parent
        return share

    def precedes(self, one: Share[Owner], other: Share[Owner]) -> bool:
        """Whether one leaf has a lower rank than another, where their branches part."""
        branches = fork(one, other)
        return branches[0].entry[0] < branches[1].entry[0]

    def set_next_task(self, leaf: Share[Owner], task: Amounts | None) -> None:
        """`None` takes it out of the order."""
        if task != leaf.next_task:
            leaf.next_task = task
            if task is not None:
                leaf.step = self._step_of(task)
            self._rank_upward(leaf)

    def serve(self, leaf: Share[Owner], amounts: Amounts) -> None:
        """An offer. It takes effect at once, and the leaf goes behind its equals."""
        while leaf.is_sole and leaf.parent:
            leaf = leaf.parent
        self._rank_upward(leaf, amounts, next(self._turns))

    def charge(self, leaf: Share[Owner], amounts: Amounts, sign: int) -> None:
        """Left to `refresh`, since an offer that ends and the task that it becomes cancel out."""
        add(self._pending.setdefault(leaf, {}), amounts, sign)

    def charge_copy(self, leaf: Share[Owner], key: Hashable, amounts: Amounts, sign: int) -> None:
        """A copy of something shared. Only the first below each node counts there."""
        node = leaf
        while node.parent is not None:
            if not node.is_sole:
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

    def first_of(self, eligible: Callable[[Owner], bool]) -> Owner | None:
        """Where `walk` would begin, for a fraction of its cost."""
        best = self._best_below(self.root, eligible)
        return best[3].owner if best else None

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

    def _separate(self, sole: Share[Owner]) -> None:
        """It is getting a sibling, so it needs tallies and a rank of its own."""
        top = sole
        while top.is_sole and top.parent:
            top = top.parent
        sole.is_sole = False
        allocated, copies = dict(sole.allocated), dict(sole.copies)
        node: Share[Owner] | None = sole
        while node:
            node.allocated, node.copies = allocated, copies
            node = node.sole_child()
        sole.line[0] = sole.entry = (self._rank(sole, NOTHING), top.entry[1], sole)

    def _rank_upward(self, node: Share[Owner], amounts: Amounts = NOTHING, turn: int = 0) -> None:
        """The hottest loop of a cycle, so `add` and `dominant_share` are written out in it."""
        total = self.total
        while (parent := node.parent) is not None:
            ready, line = node.ready, node.line
            if ready:
                node.step = ready[0][2].step
            if node.is_sole:
                entry = node.entry
            else:
                held, share, counted = node.allocated, 0.0, 0
                for name, amount in amounts.items():
                    if after := held.get(name, 0) + amount:
                        held[name] = after
                        counted += 1
                        if (part := after / total.get(name, math.inf)) > share:
                            share = part
                    else:
                        del held[name]
                if (node.rescales or node.discount) and self._rescale(node):
                    rank, parent.least_step = self._rank(node, node.discount), -math.inf
                else:
                    if counted != len(held):
                        share = dominant_share(held, total)
                    rank = share / node.weight + node.bias
                    if node.step < parent.least_step * node.weight:
                        parent.least_step = node.step / node.weight
                entry = (rank, turn or node.entry[1], node)
            del line[0 if line[0] is node.entry else bisect_left(line, node.entry)]
            line = parent.ready if ready or node.next_task is not None else parent.resting
            if not line or line[-1] < entry:
                line.append(entry)
            else:
                insort(line, entry)
            node.entry, node.line = entry, line
            node = parent

    def _rank_below(self, parent: Share[Owner]) -> None:
        for line in (parent.ready, parent.resting):
            for _, turn, node in line:
                if node.owner is None:
                    self._rank_below(node)
                if node.ready:
                    node.step = node.ready[0][2].step
                elif node.next_task is not None:
                    node.step = self._step_of(node.next_task)
                node.entry = (self._rank(node, self._rescale(node)), turn, node)
            line[:] = sorted([node.entry for _, _, node in line])
        parent.least_step = -math.inf

    def _rescale(self, node: Share[Owner]) -> Discount:
        """Bring its discount up to date."""
        discount: Discount = NOTHING
        ready, resting = node.ready, node.resting
        if node.rescales and ready:
            rank, _, head = ready[0]
            if ready[-1][0] > rank + _ROUNDING + node.least_step or (
                resting and resting[-1][0] > rank - head.bias
            ):
                discount = self._discount(node, head, rank, head.discount)
                if not discount:
                    node.least_step = min(
                        [-math.inf if c.discount else c.step / c.weight for _, _, c in ready]
                    )
        node.discount = discount
        return discount

    def _discount(
        self, node: Share[Owner], head: Share[Owner], rank: float, own: Discount
    ) -> Discount:
        """What `node` leaves out if it serves `head`, which has that `rank` and `own` discount."""
        discount, rank = dict(own), max(rank - head.bias, 0)
        rivals, resting, level = node.ready, node.resting, rank + _ROUNDING
        if resting and resting[-1][0] > rank:
            rivals = rivals + resting[bisect_left(resting, (rank, math.inf)) :]
        for their_rank, _, child in rivals:
            their_rank -= child.bias
            within_a_task = level + child.step / child.weight
            if (their_rank <= within_a_task and not child.discount) or child is head:
                continue
            # A leaf's resources shrink together, and those of a subtree one by one.
            if not child.rescales:
                excess = 1 - rank / their_rank if their_rank > 0 else 0
                for name, held in child.allocated.items():
                    discount[name] = discount.get(name, 0) + held * excess
                continue
            for name, held in child.allocated.items():
                whole = child.weight * self.total.get(name, 0)
                if held > within_a_task * whole:
                    discount[name] = discount.get(name, 0) + held - rank * whole
        return discount

    def _rank(self, node: Share[Owner], discount: Discount) -> float:
        total, largest = self.total, 0.0
        for name, held in node.allocated.items():
            if name in total and (share := (held - discount.get(name, 0)) / total[name]) > largest:
                largest = share
        return largest / node.weight + node.bias

    def _best_below(
        self, node: Share[Owner], eligible: Callable[[Owner], bool]
    ) -> tuple[float, Discount, Share[Owner], Share[Owner]] | None:
        """The rank and discount of the child to serve, that child, and its leaf."""
        best, to_beat = None, (math.inf, 0)
        for entry in node.ready:
            if best and to_beat < entry:  # passing over a leaf never lowers a stored rank
                break
            rank, last_served, child = entry
            if not child.rescales:
                leaf = child
                while len(leaf.ready) == 1:
                    leaf = leaf.ready[0][2]
                if leaf.owner is not None:
                    if eligible(leaf.owner):
                        return rank, NOTHING, child, leaf
                elif below := self._best_below(leaf, eligible):
                    return rank, NOTHING, child, below[3]
            elif below := self._best_below(child, eligible):
                discount = self._discount(child, below[2], below[0], below[1])
                if (turn := (self._rank(child, discount), last_served)) < to_beat:
                    best, to_beat = (turn[0], discount, child, below[3]), turn
        return best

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


def fork(one: Share[Owner], other: Share[Owner]) -> tuple[Share[Owner], Share[Owner]]:
    """The siblings that two leaves lie under."""
    branches = {}
    while one.parent:
        branches[one.parent], one = one, one.parent
    while other.parent not in branches:
        assert other.parent is not None
        other = other.parent
    return branches[other.parent], other


def competing_weight(parent: Share[Owner]) -> float:
    """The weights of its children that hold or want something."""
    holding = sum(child.weight for _, _, child in parent.resting if child.allocated)
    return sum(child.weight for _, _, child in parent.ready) + holding


def _leaves(node: Share[Owner], eligible: Callable[[Owner], bool]) -> Iterator[Share[Owner]]:
    while len(node.ready) == 1:
        node = node.ready[0][2]
    if node.owner is None:
        for _, _, child in node.ready:
            yield from _leaves(child, eligible)
    elif eligible(node.owner):
        yield node
