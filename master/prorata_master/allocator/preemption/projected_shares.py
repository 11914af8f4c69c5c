"""Fair shares as they will be once every reclaim under way is over, and who may take from whom."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from prorata_master.allocator.state.amounts import Amounts, Tally, add, dominant_share
from prorata_master.allocator.state.cluster_state import ClusterState
from prorata_master.allocator.state.entities import Allocation, Client, Role
from prorata_master.allocator.state.fair_order import Share

_ROUNDING = 1e-9


class ProjectedShares:
    def __init__(self, state: ClusterState) -> None:
        self._state = state
        self._changes: dict[Share[Client], Tally] = {}
        self.lose(state.preempting)

    def gain(self, role: Role, amounts: Amounts, times: int = 1) -> None:
        for share in _branches(role):
            add(self._changes.setdefault(share, {}), amounts, times)

    def lose(self, allocs: Iterable[Allocation], times: int = 1) -> None:
        for alloc in allocs:
            self.gain(alloc.client.role, alloc.charge.exclusive, -times)

    def has_richer_borrower(self, claimant: Role) -> bool:
        """A quick test that fails if `may_take` would for every victim."""
        for role, mine in zip(claimant.path, _branches(claimant), strict=False):
            rivals = [child.share for child in role.children.values() if child.borrowed]
            if role.parent and role.borrowed:
                rivals.append(role.own)
            own = self._rank(mine, claimant)
            if any(r is not mine and self._rank(r, None) > own + _ROUNDING for r in rivals):
                return True
        return False

    def may_take(self, claimant: Role, amounts: Amounts, victims: Sequence[Allocation]) -> bool:
        """Whether the claimant, with `amounts` more, is still within its fair share.

        Where its branch parts from a victim's, it must start behind the victim and not end ahead,
        so nothing is ever taken back again. Nor may it pass an even split among those who wait.
        """
        forks = {role: _fork(claimant, role) for role in {v.client.role: None for v in victims}}
        if claimant in forks or any(
            self._rank(mine, claimant) + _ROUNDING >= self._rank(theirs, role)
            for role, (mine, theirs) in forks.items()
        ):
            return False
        self.gain(claimant, amounts)
        self.lose(victims)
        fair = all(self._is_fair(claimant, role, *fork) for role, fork in forks.items())
        self.gain(claimant, amounts, -1)
        self.lose(victims, -1)
        return fair

    def _is_fair(
        self, claimant: Role, victim: Role, mine: Share[Client], theirs: Share[Client]
    ) -> bool:
        assert mine.parent is not None
        ranks = {share: self._rank(share, None) for _, _, share in mine.parent.ready}
        ranks |= {mine: self._rank(mine, claimant), theirs: self._rank(theirs, victim)}
        even = sum(rank * s.weight for s, rank in ranks.items()) / sum(s.weight for s in ranks)
        return ranks[mine] <= min(ranks[theirs], even) + _ROUNDING

    def _rank(self, share: Share[Client], role: Role | None) -> float:
        """Under `hdrf`, only the resources that `role` itself uses count for its branch."""
        held = self._held(share)
        if role is not None and share.rescales:
            used = {**role.own.allocated, **self._held(role.own)}
            held = {name: amount for name, amount in held.items() if name in used}
        return dominant_share(held, self._state.order.total) / share.weight

    def _held(self, share: Share[Client]) -> Amounts:
        if not self._changes.get(share):
            return share.allocated
        add(held := dict(share.allocated), self._changes[share])
        return held


def _branches(role: Role) -> Iterator[Share[Client]]:
    """The nodes of the fair order, from the role's own frameworks up to its top-level role."""
    yield role.own
    yield from (node.share for node in role.path[:-1])


def _fork(one: Role, other: Role) -> tuple[Share[Client], Share[Client]]:
    """The siblings that the two roles' frameworks lie under."""
    for mine, theirs in zip([*_branches(one)][::-1], [*_branches(other)][::-1], strict=False):
        if mine is not theirs:
            return mine, theirs
    return one.own, other.own
