"""Fair shares as they will be once every reclaim under way is over, and who may take from whom."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, pairwise

from prorata_core.resources import Quantities
from prorata_master.allocator.placement.quota import open_guarantee
from prorata_master.allocator.preemption.victims import Victim, parts_of
from prorata_master.allocator.state.amounts import Amounts, Tally, add, dominant_share
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation, Client, Role
from prorata_master.allocator.state.fair_order import Share, competing_weight, fork

_ROUNDING = 1e-9


class ProjectedShares:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._changes: dict[Share[Client], Tally] = {}
        self._lost: dict[Role, Tally] = {}
        self._competing_weight = cache(competing_weight)
        self.lose(state.preempting)

    def gain(self, client: Client, amounts: Amounts, times: int = 1) -> None:
        for share in _branches(client):
            add(self._changes.setdefault(share, {}), amounts, times)

    def lose(self, allocs: Iterable[Allocation], times: int = 1) -> None:
        for alloc in allocs:
            self.gain(alloc.client, alloc.charge.exclusive, -times)
            for role in alloc.client.role.path:
                add(self._lost.setdefault(role, {}), alloc.charge.exclusive, times)

    def spares_guarantees(
        self, claimant: Role, victims: Sequence[Victim], short: Collection[str], last_resort: bool
    ) -> bool:
        """Whether each subtree that the claimant is not in would keep its guarantee.

        As a last resort, one that is above its guarantee can lose the one task or gang that takes
        it under. Otherwise a large borrower could void everyone else's guarantee.
        """
        if not self._state.tree.root.child_guarantees:
            return True
        losses: dict[Role, list[Quantities]] = {}
        for victim in victims:
            for role in victim.role.path:
                if role not in claimant.path and role.guarantee:
                    losses.setdefault(role, []).append(victim.holds)
        for role, lost in losses.items():
            held = Quantities(role.share.allocated) - Quantities(self._lost.get(role))
            guarantee, total = Quantities(role.guarantee), Quantities.sum(lost)
            left = held - total
            if _keeps(guarantee, held, left, short):
                continue
            names = _contested(claimant, guarantee, total, short) if last_resort else ()
            if not any(left[n] + one[n] > guarantee[n] for one in lost for n in names):
                return False
        return True

    def has_richer_borrower(self, claimant: Client) -> bool:
        """A quick test that fails if `may_take` would for every victim."""
        home, branches = claimant.counts_in, [*_branches(claimant)]
        inner = branches.index(home.own)
        # Roles that were made up below it have their clients among its own.
        if home.borrowed and home.children and home in self._state.clients.principals.nodes:
            for mine, parent in pairwise(branches[: inner + 1]):
                lines = chain(parent.ready, parent.resting)
                if self._any_richer(claimant, mine, (share for _, _, share in lines)):
                    return True
        for role, mine in zip(home.path, branches[inner:], strict=False):
            rivals = [child.share for child in role.children.values() if child.borrowed]
            if role.parent and role.borrowed:
                rivals.append(role.own)
            if self._any_richer(claimant, mine, rivals):
                return True
        return False

    def may_take(self, claimant: Client, amounts: Amounts, victims: Sequence[Allocation]) -> bool:
        """Whether the claimant, with `amounts` more, is still within its fair share.

        Where its branch parts from a victim's, it must start behind the victim and not end ahead,
        so nothing is ever taken back again. Nor may it pass an even split among those who wait.
        A role's share is no bar to its taking from itself.
        """
        losers = {victim.client: None for victim in victims}
        forks = {
            each: fork(claimant.share, each.share)
            for each in losers
            if each.role is not claimant.role
        }
        if any(
            self._rank(mine, claimant) + _ROUNDING >= self._rank(theirs, loser)
            for loser, (mine, theirs) in forks.items()
        ):
            return False
        self.gain(claimant, amounts)
        self.lose(victims)
        fair = all(self._is_fair(claimant, loser, *pair) for loser, pair in forks.items())
        self.gain(claimant, amounts, -1)
        self.lose(victims, -1)
        return fair

    def may_take_straddler(
        self, claimant: Client, amounts: Amounts, victims: Sequence[Victim]
    ) -> bool:
        """Whether the claimant stays within its due, and takes only work that passes another's.

        The work must have started before the claimant began to wait. If it started later it was
        not lent the claimant's share but won its turn, and taking it back would starve it.
        """
        losses: dict[tuple[Share[Client], Share[Client]], list[Victim]] = {}
        for victim in victims:
            losses.setdefault(fork(claimant.share, victim.main.client.share), []).append(victim)
        for (mine, theirs), lost in losses.items():
            since = self._state.usage.waiting_since(mine)
            if any(victim.main.started >= since for victim in lost):
                return False
            self.gain(claimant, amounts)
            is_within_due = self._excess(mine, claimant) <= _ROUNDING
            self.gain(claimant, amounts, -1)
            if not (is_within_due and any(self._straddles(theirs, v, lost) for v in lost)):
                return False
        return True

    def _straddles(self, share: Share[Client], last: Victim, victims: Sequence[Victim]) -> bool:
        """Whether a node is still above its due when all of the victims but the `last` are gone."""
        others = parts_of(victim for victim in victims if victim is not last)
        self.lose(others)
        excess = self._excess(share, last.main.client)
        self.lose(others, -1)
        return excess > _ROUNDING

    def _excess(self, share: Share[Client], client: Client) -> float:
        due = self._state.order.due(share, self._competing_weight)
        return self._rank(share, client) * share.weight - due

    def _any_richer(
        self, claimant: Client, mine: Share[Client], rivals: Iterable[Share[Client]]
    ) -> bool:
        own = self._rank(mine, claimant)
        return any(r is not mine and self._rank(r, None) > own + _ROUNDING for r in rivals)

    def _is_fair(
        self, claimant: Client, victim: Client, mine: Share[Client], theirs: Share[Client]
    ) -> bool:
        assert mine.parent is not None
        ranks = {share: self._rank(share, None) for _, _, share in mine.parent.ready}
        ranks |= {mine: self._rank(mine, claimant), theirs: self._rank(theirs, victim)}
        even = sum(rank * s.weight for s, rank in ranks.items()) / sum(s.weight for s in ranks)
        return ranks[mine] <= min(ranks[theirs], even) + _ROUNDING

    def _rank(self, share: Share[Client], client: Client | None) -> float:
        """Under `hdrf`, only the resources that the client's own branch uses count above it."""
        held = self._held(share)
        if client is not None and share.rescales:
            used = {**client.branch.allocated, **self._held(client.branch)}
            held = {name: amount for name, amount in held.items() if name in used}
        return dominant_share(held, self._state.order.total) / share.weight

    def _held(self, share: Share[Client]) -> Amounts:
        if not self._changes.get(share):
            return share.allocated
        add(held := dict(share.allocated), self._changes[share])
        return held


def _keeps(
    guarantee: Quantities, held: Quantities, left: Quantities, short: Collection[str]
) -> bool:
    """Whether going from `held` to `left` takes nothing out of a guarantee.

    A role that is over in GPUs cannot hide behind guaranteed CPUs that it never used up, unless it
    is the CPUs that are short.
    """
    lost = [name for name in guarantee if left[name] < held[name]]
    under = [name for name in lost if left[name] < guarantee[name]]
    if not under:
        return True
    return under != lost and not any(n in short or held[n] >= guarantee[n] for n in under)


def _contested(
    claimant: Role, guarantee: Quantities, lost: Quantities, short: Collection[str]
) -> list[str]:
    """The resources by which a victim counts as above its guarantee.

    What rides along with guaranteed work counts only against a claimant that is guaranteed it.
    """
    named = [name for name in lost if name in guarantee]
    owed = [name for name in short if name in lost and open_guarantee(claimant, name)]
    return [name for name in named if name in short] or [*named, *owed]


def _branches(client: Client) -> Iterator[Share[Client]]:
    """The nodes of the fair order, from the client up to its top-level role."""
    node = client.share
    while node.parent:
        yield node
        node = node.parent
