"""How the roles share the number of demands that one framework may declare."""

from collections.abc import Iterable, Mapping

from prorata_core import limits

_MOST_EXTRA = 256
# All of a role's demands travel in one message.
_MOST_KINDS = limits.MESSAGE_BYTES // limits.DEMAND_BYTES - _MOST_EXTRA


class DemandBudget:
    """Every kind of job is declared if all can be. If not, only the largest roles go short."""

    def __init__(self) -> None:
        self.kinds = _MOST_KINDS
        """The most kinds that a role may declare at once."""
        self.extra = _MOST_EXTRA
        """How many more demands each role has, for its retries and the exact order of its jobs."""
        self.short_roles: set[str] = set()
        """These have more kinds than they may declare."""
        self._wanted: dict[str, int] = {}

    def update(self, wanted: Mapping[str, int]) -> set[str]:
        """Note how many kinds wait in these roles. Returns the roles whose allowance changed."""
        for role, kinds in wanted.items():
            self._wanted[role] = kinds
            if not kinds:
                del self._wanted[role]
        kinds, extra, was_short = self.kinds, self.extra, self.short_roles
        counts = self._wanted.values()
        self.kinds, self.short_roles = _MOST_KINDS, set()
        if (total := sum(counts)) > min(_MOST_KINDS, limits.DEMANDS_PER_FRAMEWORK):
            self.kinds = min(_MOST_KINDS, _fair_level(counts, limits.DEMANDS_PER_FRAMEWORK))
            self.short_roles = {role for role, n in self._wanted.items() if n > self.kinds}
            total = sum(min(count, self.kinds) for count in counts)
        # A change costs a declaration in every role. Halving keeps that rare.
        self.extra = _MOST_EXTRA
        while total + self.extra * len(counts) > limits.DEMANDS_PER_FRAMEWORK:
            self.extra //= 2
        if self.extra != extra:
            return set(self._wanted)
        return was_short | self.short_roles if self.kinds != kinds else set()


def _fair_level(counts: Iterable[int], total: int) -> int:
    """The highest cap on each of `counts` under which they add up to at most `total`."""
    ascending = sorted(counts)
    for index, count in enumerate(ascending):
        if count > (even := total // (len(ascending) - index)):
            return even
        total -= count
    return _MOST_KINDS
