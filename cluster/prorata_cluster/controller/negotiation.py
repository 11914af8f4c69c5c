"""Finding how much of a floor Ray's autoscaler v2 will grant. Pure: no Ray, no clock.

It ignores a whole request if one bundle does not fit its node types and their `max_workers`, and
says only that it did. So smaller requests are tried, one in each of its rounds. Nodes start as
soon as any is granted.
"""

from collections.abc import Generator, Iterator, Sequence

from prorata_cluster.controller.autoscaling import Bundle, Floor, total

PAUSE_SECONDS = 15.0
"""Between searches, while the cluster cannot have all that is wanted."""
RETRY_SECONDS = 120.0
"""Between searches for the same floor, since Ray's limits can be raised."""
_GROWTH = 8

_Search = Generator[list[Bundle], bool, list[Bundle]]
"""It yields a request, is sent whether that was granted, and returns the largest that was."""


class Negotiation:
    def __init__(self) -> None:
        self.request: list[Bundle] = []
        self._wanted = Floor()
        self._search: _Search | None = None
        self._searched_at = 0.0
        self._cut_short = False

    def step(self, wanted: Floor, granted: bool | None, now: float) -> None:
        """Update `request`. `granted` is the answer to it, or None if there is none yet."""
        if not wanted.waiting:
            self.request, self._wanted, self._search, self._cut_short = [], wanted, None, False
        elif self._is_outdated(wanted, granted, now):
            self._wanted, self._search, self._searched_at = wanted, _search(wanted), now
            self.request = next(self._search)
        elif self._search and granted is not None:
            self._searched_at = now
            try:
                self.request = self._search.send(granted)
            except StopIteration as finished:
                self.request, self._search = finished.value, None
                self._cut_short = len(self.request) < len(self._wanted.bundles)

    def _is_outdated(self, wanted: Floor, granted: bool | None, now: float) -> bool:
        if now >= self._searched_at + RETRY_SECONDS or not self._wanted.waiting:
            return True
        if wanted == self._wanted:
            return False
        if self._search:
            # A backlog changes all the time, so a search goes on unless it would start spare nodes.
            return granted is not False and not _is_within(self.request, wanted)
        if not self._cut_short or not _is_within(self.request, wanted):
            return True
        return now >= self._searched_at + PAUSE_SECONDS


def _is_within(request: Sequence[Bundle], wanted: Floor) -> bool:
    asked, needed = total(request), total(wanted.bundles)
    return all(milli <= needed[name] for name, milli in asked.items() if name != "mem")


def _search(wanted: Floor) -> _Search:
    """Take the longest run of bundles that is granted, drop the like of the next, and go on."""
    granted: list[Bundle] = []
    rest, likely = wanted.bundles, len(wanted.running)
    while rest:
        count = yield from _longest_granted(granted, rest, likely)
        granted += rest[:count]
        rest, likely = list(_still_possible(rest[count:])), 0
    return granted


def _longest_granted(
    base: list[Bundle], more: list[Bundle], likely: int
) -> Generator[list[Bundle], bool, int]:
    """A bisection that tries everything first, and then works up from the `likely` count."""
    granted, refused, trial = 0, len(more) + 1, len(more)
    while granted + 1 < refused:
        if (yield base + more[:trial]):
            granted = trial
        else:
            refused = trial
        if granted <= likely < refused:
            trial = min(likely + 1, refused - 1)
        elif granted > likely:
            trial = min(likely + (granted - likely) * _GROWTH, (granted + refused) // 2)
        else:
            trial = (granted + refused) // 2
    return granted


def _still_possible(bundles: list[Bundle]) -> Iterator[Bundle]:
    """Given that the first was refused, so would be any that needs as much."""
    for bundle in bundles:
        if not _needs_as_much(bundle, bundles[0]):
            yield bundle
        elif bundle.memory_optional and not _needs_as_much(bundle.without_memory(), bundles[0]):
            yield bundle.without_memory()


def _needs_as_much(bundle: Bundle, other: Bundle) -> bool:
    one, two = bundle.shape, other.shape
    return (
        two.amounts <= one.amounts
        and two.gang <= one.gang
        and set(two.requirements) <= set(one.requirements)
    )
